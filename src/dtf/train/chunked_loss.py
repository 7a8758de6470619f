"""A language model's head and cross-entropy, a chunk of tokens at a time.

As in Liger Kernel's fused linear cross-entropy, each chunk's gradients are computed in the forward pass, so its logits
are neither kept nor computed twice. Autograd does that here, so the head may be any module.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from dtf.parallel import mappings
from dtf.parallel.mappings import DimSharding
from dtf.parallel.precision import widen

_OfLogits = Callable[[Tensor, Tensor, "LogitTransform"], Tensor]


class LogitTransform(NamedTuple):
    """What a model does to its head's output: it scales the logits, and then soft-caps them."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


@dataclass(frozen=True)
class ChunkedHead:
    """A head, and how to run it."""

    head: nn.Module
    transform: LogitTransform
    chunk_tokens: int
    #: The backend with which to compile the cross-entropy, or None to run it eagerly. The model's other compile options
    #: are not used, because a CUDA graph would overwrite each chunk's results with the next chunk's.
    backend: Any
    #: The loss scale under fp16, and otherwise 1. The forward pass scales the gradients by it, to keep them in range.
    scale: Tensor | float
    #: What the summed loss is divided by: the number of labels, with those at other ranks' positions.
    count: int
    #: How the vocabulary is divided, if the head gives only this rank's slice of the logits.
    vocabulary: DimSharding | None = None

    def mean_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of `head(hidden)` over `count`, with a row of `hidden` for each target."""
        if self.vocabulary is not None:
            hidden = mappings.copy_to_tp_region(mappings.as_autocast(hidden), self.vocabulary.axis)
        trained = {name: parameter for name, parameter in self.head.named_parameters() if parameter.requires_grad}
        if not torch.is_grad_enabled() or not (trained or hidden.requires_grad):
            return self.loss_and_gradients(hidden, targets, None)[0]
        function: Any = _PrecomputedGradients
        loss: Tensor = function.apply(self, targets, list(trained), hidden, *trained.values())
        return loss

    def loss_and_gradients(
        self, hidden: Tensor, targets: Tensor, trained: list[str] | None
    ) -> tuple[Tensor, list[Tensor]]:
        """The loss, and unless `trained` is None, the scaled gradients of `hidden` and of the parameters so named."""
        weights, count = self._detached_weights(hidden.device, trained or []), max(self.count, 1)
        leaves = [weights[name] for name in trained or ()]
        sums = [torch.zeros_like(leaf, dtype=torch.promote_types(leaf.dtype, torch.float32)) for leaf in leaves]
        losses, hidden_gradients = [], []
        for rows, labels in zip(hidden.split(self.chunk_tokens), targets.split(self.chunk_tokens), strict=True):
            with torch.set_grad_enabled(trained is not None):
                rows = rows.detach().requires_grad_(trained is not None)
                loss = self._loss_of_chunk(torch.func.functional_call(self.head, weights, rows), labels) / count
                if trained is not None:
                    hidden_gradients.append(_add_gradients(loss * self.scale, rows, leaves, sums))
            losses.append(loss.detach())
        return torch.stack(losses).sum(), [torch.cat(hidden_gradients), *sums] if hidden_gradients else []

    def _loss_of_chunk(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A sum over tokens. With a split vocabulary, the ranks exchange two numbers for each, as in Megatron-LM."""
        if self.vocabulary is None:
            return _compiled(_cross_entropy, self.backend)(logits, labels, self.transform)
        axis = self.vocabulary.axis
        ((first_word, _),) = self.vocabulary.spans[axis.rank]
        own = _compiled(_terms_of_slice, self.backend)(logits, labels - first_word, self.transform)
        normalisers, label_logits = mappings.even_sharding(1, 0, axis).join(own[None]).unbind(1)
        return (normalisers.logsumexp(0) - label_logits.sum(0)).sum()

    def _detached_weights(self, device: torch.device, trained: list[str]) -> dict[str, Tensor]:
        """Copies without the parameters' hooks, and cast as autocast would cast them again for every chunk."""
        casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
        weights = {}
        for name, parameter in self.head.named_parameters():
            if casts and parameter.dim() == 2 and parameter.dtype == torch.float32 and type(parameter) is nn.Parameter:
                weights[name] = parameter.detach().to(torch.get_autocast_dtype(device.type))
            elif name in trained:
                weights[name] = parameter.detach()
        for name in trained:
            weights[name].requires_grad_()
        return weights


def _add_gradients(loss: Tensor, rows: Tensor, leaves: list[Tensor], sums: list[Tensor]) -> Tensor:
    """Add the gradients of `leaves` to `sums`, and return that of `rows`."""
    hidden_gradient, *weight_gradients = torch.autograd.grad(loss, [rows, *leaves], materialize_grads=True)
    for total, gradient in zip(sums, weight_gradients, strict=True):
        total.add_(gradient)
    return hidden_gradient


def _cross_entropy(logits: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
    return F.cross_entropy(transform(widen(logits)), labels, reduction="sum")


def _terms_of_slice(logits: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
    """For each token: the log-sum-exp of these logits, and its label's logit, or 0 if another slice has that."""
    logits, own_labels = transform(widen(logits)), labels.clamp(0, logits.shape[1] - 1)
    label_logits = logits.gather(1, own_labels[:, None])[:, 0]
    return torch.stack([logits.logsumexp(1), torch.where(own_labels == labels, label_logits, 0)])


@functools.cache
def _compiled(function: _OfLogits, backend: Any) -> _OfLogits:
    return function if backend is None else torch.compile(function, backend=backend)


class _PrecomputedGradients(torch.autograd.Function):
    """The loss as a node of the model's graph. Its backward pass only scales the gradients that it has kept."""

    @staticmethod
    def forward(ctx: Any, chunked: ChunkedHead, targets: Tensor, names: list[str], *inputs: Tensor) -> Tensor:
        loss, gradients = chunked.loss_and_gradients(inputs[0], targets, names)
        ctx.scale, ctx.dtypes = chunked.scale, [tensor.dtype for tensor in inputs]
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_output / ctx.scale
        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return None, None, None, *((widen(gradient) * factor).to(dtype) for gradient, dtype in pairs)
