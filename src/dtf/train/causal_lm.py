"""CausalLMLoss: the next-token loss of a language model, without the logits of a whole micro-batch.

For one call, the model's head is replaced by a function that keeps its input and returns a few known logits. What the
model makes of those shows how it scales or caps its logits. The real head then runs in chunks, still inside the
model's forward pass, where a sharded head is gathered and autocast is on.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.batches import IGNORED, tensors_in, to_device
from dtf.comm.world import island
from dtf.errors import UsageError, require_int
from dtf.parallel import loss_weight
from dtf.parallel.blocks import is_transformers, replacing_forwards
from dtf.parallel.mappings import reduce_from_tp_region, scale_gradient
from dtf.parallel.model import DistributedModel
from dtf.train.chunked_loss import ChunkedHead, LogitTransform

#: The names that Transformers' families have for these settings.
_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap", "softcap")
_AUXILIARY_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")
#: The known logits reach this size, which is beyond any soft cap.
_LARGEST_LOGIT = 100
_OWN_LOSS = "Use the model's own loss instead: step.forward_backward(lambda output, _: output.loss)."


class CausalLMLoss:
    """The mean next-token cross-entropy over a batch's labelled tokens, plus the model's auxiliary loss.

    Give it to `step.forward_backward` or `run.evaluate`, or call it as `loss(model, batch)`. The head runs on
    `chunk_tokens` tokens at a time. `head` names the last layer of a model that is not from Transformers.
    """

    def __init__(self, *, chunk_tokens: int = 1024, head: str | None = None) -> None:
        self._chunk_tokens, self._head_name = require_int("chunk_tokens", chunk_tokens), head

    def __call__(self, model: DistributedModel, batch: Any) -> Tensor:
        """The loss. If the batch is on the host, the host waits for nothing."""
        if not isinstance(model, DistributedModel):
            raise UsageError(
                f"CausalLMLoss is called with a DistributedModel and a batch, not with a {type(model).__name__}. "
                "Give it to step.forward_backward as it is, not inside another function."
            )
        head = self._find_head(model.module)
        # It is kept with the model, since scripts may make a new CausalLMLoss for every step.
        if model._loss_runner is None or model._loss_runner.head is not head:
            model._loss_runner = _LossRunner(model, head)
        runner: _LossRunner = model._loss_runner
        return runner.run(_as_inputs(batch), self._chunk_tokens)

    def _find_head(self, module: Any) -> nn.Module:
        if self._head_name is not None:
            head = dict(module.named_modules()).get(self._head_name)
        else:
            head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None
        is_seq2seq = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        if not isinstance(head, nn.Module) or not _vocabulary(head) or is_seq2seq:
            raise UsageError(
                f"CausalLMLoss finds no causal language model's head in this {type(module).__name__}. Load it with "
                "AutoModelForCausalLM, or give the name of its last linear layer as CausalLMLoss(head=...)."
            )
        return head


class _LossRunner:
    """Runs one model so that its forward pass returns the loss."""

    def __init__(self, model: DistributedModel, head: Any) -> None:
        self._model, self.head = model, head
        state = model._parallel_state
        self._sequences = state.sequences if state.mesh.size("context") > 1 else None
        layer = state.tensor_layers.get(head)
        #: The head, if tensor parallelism has split it by the vocabulary.
        self._split_head = layer if layer is not None and layer.role == "logits" else None
        # Made once, since torch.compile would compile the model again for each new object.
        self._forwards = {
            head: partial(self._keep_hidden, self._split_head.own_logits if self._split_head else head.forward),
            model.module: partial(self._forward, model.module.forward),
        }
        #: The number of labels in the last call.
        self.count = 0
        #: Known after the first call.
        self._transform: LogitTransform | None = None

    def run(self, inputs: dict[str, Any], chunk_tokens: int) -> Tensor:
        """The loss of a batch."""
        model = self._model
        self._prepare(_targets(inputs), chunk_tokens)
        inputs.pop("labels", None)
        args = () if is_transformers(model.module) else (inputs.pop("input_ids"),)
        # The first packed batch makes dtf test the model, which must happen before the head is replaced.
        model._document_masks.check(inputs)
        if is_transformers(model.module):
            inputs |= {"labels": self._known_labels, "use_cache": False, "return_dict": True}
        with (
            replacing_forwards(self._forwards),
            self._sequences.split_throughout() if self._sequences else nullcontext(),
        ):
            loss: Tensor = model(*args, **inputs)
        loss_weight.note_label_count(loss, self.count)
        return loss

    def _prepare(self, targets: Tensor, chunk_tokens: int) -> None:
        """Set the values of one call."""
        vocabulary, device = _vocabulary(self.head), island().device
        labels = targets[targets != IGNORED]
        if len(wrong := labels[(labels < 0) | (labels >= vocabulary)]):
            raise UsageError(
                f"The batch has the label {int(wrong[0])}, but the model's head has {vocabulary:,} tokens. "
                f"Use {IGNORED} for no label. After adding tokens, call resize_token_embeddings before wrapping."
            )
        self._shape, self._chunk_tokens, self.count = targets.shape, chunk_tokens, len(labels)
        #: The positions whose loss this rank computes, if it is not all of them.
        self._own = self._sequences.own_positions(targets.shape[1]) if self._sequences else None
        own_targets = targets[:, self._own or slice(None)].flatten()
        places = (own_targets != IGNORED).nonzero().flatten()
        self._places, self._labels = to_device((places, own_targets[places]), device)
        ramp = torch.linspace(-_LARGEST_LOGIT, _LARGEST_LOGIT, vocabulary, dtype=torch.float32, device=device)
        #: Each row has two tokens, because the model shifts its labels and so has no loss for a single token.
        self._known_logits = ramp.expand(len(targets), 2, -1)
        self._known_labels = torch.full((len(targets), 2), vocabulary - 1, device=device)
        self._hidden: list[Tensor] = []
        self._has_model_returned = False

    def _keep_hidden(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Replaces the head's forward: keeps the hidden states, and gives the model the known logits."""
        if self._has_model_returned:
            return forward(hidden)
        if hidden.shape[:-1] != self._shape:
            raise UsageError(
                f"The model gave its head the shape {list(hidden.shape)} for input_ids of {list(self._shape)}. "
                f"CausalLMLoss needs one position for each token, which prompt tuning does not keep. {_OWN_LOSS}"
            )
        self._hidden.append(hidden)
        return self._known_logits.clone()

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        """Replaces the model's forward, and returns the loss instead of its output, or else a stage's activation."""
        output, stages = forward(*args, **kwargs), self._model._parallel_state.stages
        result: Tensor = output if stages is not None and stages.is_before_last() else self._loss(output)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _loss(self, output: Any) -> Tensor:
        model, module = self._model, self._model.module
        if len(self._hidden) != 1:
            raise UsageError(f"The model called its head {len(self._hidden)} times, and not once. {_OWN_LOSS}")
        if any(map(compat.is_dtensor, self.head.parameters())):
            raise UsageError("CausalLMLoss needs the head to be gathered. Leave it out of Sharded(blocks=...).")
        auxiliary = _auxiliary_loss(module, output)
        if self._transform is None:
            self._transform = self._find_transform(output, auxiliary)
        scale = model._grad_sync.loss_scale.value if model._grad_sync.loss_scale else 1.0
        backend = None if model._compile_options is None else model._compile_options.get("backend", "inductor")
        vocabulary = self._split_head.features if self._split_head else None
        chunked = ChunkedHead(self.head, self._transform, self._chunk_tokens, backend, scale, self.count, vocabulary)
        self._has_model_returned, hidden = True, self._hidden.pop()
        sequences = self._sequences if self._own else None
        hidden = (sequences.context_part(hidden) if sequences else hidden).flatten(0, 1)
        hidden = hidden.index_select(0, self._places)
        loss = chunked.mean_loss(hidden, self._labels)
        del self._places, self._labels, self._known_logits, self._known_labels  # Or they would add to the peak memory.
        if sequences:
            loss = reduce_from_tp_region(scale_gradient(loss, sequences.context.size), sequences.context)
        return loss if auxiliary is None else loss + auxiliary

    @torch.no_grad()
    def _find_transform(self, output: Any, auxiliary: Tensor | None) -> LogitTransform:
        """The transform that gives the model's own logits. The model's own loss must hold nothing more than ours."""
        module, known = self._model.module, self._known_logits
        name, logits = type(module).__name__, getattr(output, "logits", None)
        logits = next(iter(tensors_in(output)), None) if logits is None else logits
        if known.is_meta:
            return LogitTransform()
        fitting = (transform for transform in _possible_transforms(module) if _is_close(logits, transform(known)))
        if (transform := next(fitting, None)) is None:
            raise UsageError(f"{name} changes its head's logits in a way that CausalLMLoss does not know. {_OWN_LOSS}")
        if is_transformers(module):
            expected = F.cross_entropy(transform(known[:, 0]), self._known_labels[:, 1])
            if not _is_close(output.loss, expected if auxiliary is None else expected + auxiliary):
                raise UsageError(f"The loss of {name} has a term that CausalLMLoss does not know. {_OWN_LOSS}")
        return transform


def last_label_count(model: DistributedModel) -> int:
    """The number of tokens of which the model's last `CausalLMLoss` was the mean."""
    runner: _LossRunner = model._loss_runner
    return runner.count


def _vocabulary(head: Any) -> int:
    """The width of the head's output, or 0 if it holds no linear layer."""
    return next((layer.out_features for layer in head.modules() if hasattr(layer, "out_features")), 0)


def _as_inputs(batch: Any) -> dict[str, Any]:
    inputs = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    tokens = inputs.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.dim() != 2 or tokens.is_floating_point():
        raise UsageError(
            "CausalLMLoss needs a batch whose input_ids are one tensor of integers, of the shape (rows, tokens). "
            "Train on dtf.pack(documents, length), or give Run a collate_fn that pads."
        )
    labels = inputs.get("labels", tokens)
    if not isinstance(labels, Tensor) or labels.shape != tokens.shape:
        raise UsageError(f"The labels must be a tensor of the shape of input_ids, {list(tokens.shape)}, unshifted.")
    return inputs


def _targets(inputs: dict[str, Any]) -> Tensor:
    """The token that each position is to predict."""
    targets = inputs.get("labels", inputs["input_ids"])[:, 1:].long()
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if "labels" not in inputs and mask is not None and mask.dim() == 2:
        targets = targets.masked_fill((mask[:, 1:] == 0) | (mask[:, :-1] == 0), IGNORED)
    if positions is not None and positions.dim() == 2:  # One packed document does not predict the next.
        targets = targets.masked_fill(positions[:, 1:] == 0, IGNORED)
    return F.pad(targets, (0, 1), value=IGNORED)


def _settings(module: Any, names: tuple[str, ...]) -> list[float]:
    """The numbers that the model's config has under these names."""
    config = module.config.get_text_config() if is_transformers(module) else getattr(module, "config", None)
    values = (getattr(config, name, None) for name in names)
    return [value for value in values if isinstance(value, int | float)]


def _possible_transforms(module: nn.Module) -> list[LogitTransform]:
    """Under one name, some families multiply by a setting, others divide by it, and others apply it earlier."""
    scales = [1.0, *(factor for scale in _settings(module, _SCALES) if scale for factor in (scale, 1 / scale))]
    return [LogitTransform(scale, cap) for scale in scales for cap in [None, *filter(None, _settings(module, _CAPS))]]


def _auxiliary_loss(module: nn.Module, output: Any) -> Tensor | None:
    """A mixture of experts' load-balancing loss, times its weight."""
    loss, weights = getattr(output, "aux_loss", None), _settings(module, _AUXILIARY_WEIGHTS)
    return loss * weights[0] if isinstance(loss, Tensor) and weights else None


def _is_close(found: Tensor | None, expected: Tensor) -> bool:
    if found is None or found.shape != expected.shape:
        return False
    tolerance = 1e-5 if found.element_size() > 2 else 1e-2
    return not ((found.float() - expected).abs() > tolerance * (10 + expected.abs())).any()
