"""What a loss is a mean of, where the script does not say.

A cross-entropy with ignored labels or class weights is not a mean over samples. Autograd has saved its denominator,
so the count is right for any model, however it shifts its labels. A loss of any other form is a mean over samples.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtf.comm import compat
from dtf.comm.batches import tensors_in
from dtf.errors import UsageError

IGNORED = -100
_MEAN_REDUCTION = 1
_CROSS_ENTROPIES = ("NllLossBackward0", "NllLoss2DBackward0")
#: On a scalar, these operations change nothing but its type, place or sign.
_UNCHANGING = re.compile(r"(ToCopy|Clone|Alias|View|Mean|Sum|Neg|Redistribute|_ToTorchTensor)Backward\d?")
_KEEP_THE_MEAN = (Tensor.item, Tensor.__float__, Tensor.float, Tensor.detach, Tensor.cpu, Tensor.mean)
_COMPILED = "CompiledFunctionBackward"
#: In a node's metadata: for each output that is a model's own loss, its labels' count, or None if that is hidden.
_OWN_LOSSES = "dtf own losses"


class Count(NamedTuple):
    """The denominator of the one cross-entropy in a loss."""

    #: None if the model computed its loss in compiled code, which hides it.
    value: Tensor | None
    #: The Python number by which the script has multiplied the cross-entropy.
    coefficient: float
    #: Whether each sample has one label, so that this is a count of samples.
    is_of_samples: bool


def count_of(loss: Tensor, samples: int) -> Count | None:
    """If `loss` is one mean cross-entropy, times a number and plus other terms."""
    found = _find_means(loss)
    if len(found) != 1:
        return None
    (node, output), coefficient = found.popitem()
    if math.isnan(coefficient):
        return None
    if node.name() not in _CROSS_ENTROPIES:
        return Count(node.metadata[_OWN_LOSSES][output], coefficient, False)
    is_of_samples = compat.saved(node, "weight") is None and compat.saved(node, "target").numel() == samples
    return Count(compat.local(compat.saved(node, "total_weight")).detach(), coefficient, is_of_samples)


def note_own_losses(module: nn.Module, kwargs: Mapping[str, Any], output: Any) -> None:
    """After a model's call. Where the graph does not show its loss's denominator, count the labels for `count_of`."""
    for loss in tensors_in(output):
        if loss.dim() or loss.grad_fn is None or len(_find_means(loss)) == 1:
            continue
        count = count_labels(module, kwargs) if loss is _loss_in(output) else None
        if count is not None or any(term.name() == _COMPILED for term, _, _ in _terms(loss)):
            node: Any = loss.grad_fn
            node.metadata.setdefault(_OWN_LOSSES, {})[loss.output_nr] = count


def count_labels(module: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
    """The labels that a Transformers model's loss is a mean of, if it is one over tokens."""
    labels, config = kwargs.get("labels"), getattr(module, "config", None)
    if not isinstance(labels, Tensor) or "num_items_in_batch" in kwargs or not hasattr(module, "can_generate"):
        return None
    if kwargs.get("shift_labels") is not None:
        labels = kwargs["shift_labels"]
    elif module.can_generate():
        labels = labels if getattr(config, "is_encoder_decoder", False) else labels[..., 1:]
    elif not any(re.search("For(MaskedLM|TokenClassification)$", type(layer).__name__) for layer in module.modules()):
        return None
    return (labels != IGNORED).sum()


def has_ignored_labels(batch: Any) -> bool:
    """Among the tensors of `batch` that are on the host."""
    return any(
        tensor.is_cpu and tensor.dtype in (torch.int64, torch.int32) and bool((tensor == IGNORED).any())
        for tensor in tensors_in(batch)
    )


def refuse_hidden_count(fix: str) -> None:
    raise UsageError(
        f"The batch has labels of {IGNORED}, and the model computes its loss in compiled code, where dtf cannot see "
        f"what it is a mean of. {fix}, such as (labels != {IGNORED}).sum(), or the number of samples."
    )


class CrossEntropyCounts(TorchFunctionMode):
    """For evaluation, which has no graph: notes the denominator of each mean cross-entropy under it."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: list[tuple[Any, Tensor]] = []

    def of(self, result: Any) -> Tensor | None:
        """If `result` is such a cross-entropy, a multiple of it, or its `item()`."""
        return next((count for mean, count in self._counts if mean is result), None)

    def clear(self) -> None:
        self._counts.clear()

    def note_own_loss(self, module: nn.Module, kwargs: Mapping[str, Any], output: Any) -> None:
        if (loss := _loss_in(output)) is not None and (count := count_labels(module, kwargs)) is not None:
            self._counts.append((loss, count))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        count = None
        if func in (F.cross_entropy, F.nll_loss) and not result.dim():
            count = _denominator(*args, **kwargs or {})
        elif func in _KEEP_THE_MEAN or (func in (Tensor.mul, Tensor.div) and isinstance(args[-1], int | float)):
            count = self.of(args[0])
        if count is not None:
            self._counts.append((result, count))
        return result


def _denominator(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = IGNORED,
    reduction: str = "mean",
    **_: Any,
) -> Tensor | None:
    if reduction != "mean" or target.is_floating_point():
        return None
    counts = target != ignore_index
    return counts.sum() if weight is None else (weight[target.long() * counts] * counts).sum()


def _loss_in(output: Any) -> Tensor | None:
    """Of a Transformers model."""
    loss = output[0] if isinstance(output, tuple) and output else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) and not loss.dim() else None


def _find_means(loss: Tensor) -> dict[tuple[Any, int], float]:
    """Each mean over labels among the terms of `loss`, as a node and its output, with its coefficient."""
    found: dict[tuple[Any, int], float] = {}
    for node, output, coefficient in _terms(loss):
        is_mean = node.name() in _CROSS_ENTROPIES and compat.saved(node, "reduction") == _MEAN_REDUCTION
        if is_mean or output in node.metadata.get(_OWN_LOSSES, ()):
            found[node, output] = found.get((node, output), 0.0) + coefficient
    return found


def _terms(loss: Tensor) -> list[tuple[Any, int, float]]:
    """The scalars of which `loss` is a sum: each one's node and output, and the Python number that multiplies it."""
    terms = []
    todo: list[Any] = [(loss.grad_fn, loss.output_nr, 1.0, False)]
    while todo:
        node, output, coefficient, is_scaled = todo.pop()
        if node is None or not compat.is_scalar_output(node, output):
            continue
        name, inputs = node.name(), node.next_functions
        if output in node.metadata.get(_OWN_LOSSES, ()):
            terms.append((node, output, coefficient))
        elif _UNCHANGING.fullmatch(name):
            todo.append((*inputs[0], coefficient, is_scaled))
        elif name in ("AddBackward0", "SubBackward0"):
            # A sum that begins with a constant and is then scaled is sum(losses) / len(losses): a mean over samples.
            is_of_samples = is_scaled and not all(edge for edge, _ in inputs)
            todo += [(*edge, math.nan if is_of_samples else coefficient, is_scaled) for edge in inputs]
        elif (factor := _python_factor(node)) is not None:
            todo.append((*inputs[0], coefficient * factor, True))
        else:
            terms.append((node, output, coefficient))
    return terms


def _python_factor(node: Any) -> float | None:
    """The number by which the operation multiplies. A tensor, such as a sample's reward, is not one."""
    name = node.name()
    if not re.fullmatch(r"(Mul|Div)Backward[01]", name) or node.next_functions[0][0] is None:
        return None
    if isinstance(other := compat.saved(node, "other"), Tensor):
        # Torch has wrapped a Python number in a 64-bit tensor, which still does not widen another's type.
        narrow = torch.empty((), dtype=torch.float16 if other.is_floating_point() else torch.int8, device="cpu")
        if other.element_size() < 8 or torch.result_type(narrow, other) != narrow.dtype:
            return None
    if name.startswith("Mul"):
        return float(other)
    return 1 / float(other) if other else math.inf
