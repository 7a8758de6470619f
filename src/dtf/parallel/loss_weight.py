"""Infers a loss's denominator, by which micro-batches and ranks are weighted, where the script gives none.

A cross-entropy with ignored labels or class weights is not a mean over samples. Autograd has saved its denominator,
so the count is right for any model, however it shifts its labels.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtf.comm import compat
from dtf.comm.batches import IGNORED, tensors_in
from dtf.errors import UsageError
from dtf.parallel.blocks import is_transformers

_MEAN_REDUCTION = 1
_CROSS_ENTROPIES = ("NllLossBackward0", "NllLoss2DBackward0")
#: On a scalar, these operations change nothing but its type, place or sign.
_UNCHANGING = re.compile(rf"(ToCopy|Clone|Alias|View|Mean|Sum|Neg|Redistribute)Backward\d?|{compat.TO_LOCAL_NODE}\d?")
_KEEP_THE_MEAN = (Tensor.item, Tensor.__float__, Tensor.float, Tensor.detach, Tensor.cpu, Tensor.mean)
#: In a node's metadata: the Count of each output that is a model's own loss.
_OWN_LOSSES = "dtf own losses"


class Count(NamedTuple):
    """What a loss is a mean of."""

    #: "labels" of a cross-entropy; "classes" if there is one for each sample; a "divisor" that the script has counted;
    #: "samples"; "zero" for a loss times 0; "unclear" if it has means over labels but no one count.
    kind: Literal["labels", "classes", "divisor", "samples", "zero", "unclear"]
    value: Tensor | None = None
    #: The Python number by which the script has multiplied the mean.
    coefficient: float = 1.0
    #: Equal for two counts that are surely the same.
    source: Any = None
    #: Of a cross-entropy without class weights: its labels, with the ignored ones.
    length: int | None = None


def count_of(loss: Tensor, samples: int | None) -> Count:
    """Read from its autograd graph what `loss` is a mean of. `samples` is the micro-batch's size, if known."""
    terms = [_count_of_term(*term) for term in _terms(loss, samples) if term[2]]
    terms = [term._replace(kind="classes") if samples and term.length == samples else term for term in terms]
    if not terms:
        return Count("zero" if loss.grad_fn else "samples")
    if len({term.source for term in terms}) == 1 and all(term.value is not None for term in terms):
        return terms[0]._replace(coefficient=sum(term.coefficient for term in terms))
    return Count("samples" if all(term.kind in ("samples", "classes") for term in terms) else "unclear")


def note_own_losses(module: nn.Module, kwargs: Mapping[str, Any], output: Any) -> None:
    """After a model's call, for `count_of`. Auxiliary terms of the model's own loss count as its labels do."""
    for loss in tensors_in(output):
        node: Any = loss.grad_fn
        if loss.dim() or node is None:
            continue
        terms = _terms(loss, None)
        means = [term for edge in terms if (term := _count_of_term(*edge)).kind == "labels"]
        if len(means) == 1:
            count = means[0]._replace(coefficient=1.0) if len(terms) > 1 else None
        elif loss is _loss_in(output) and (labels := count_labels(module, kwargs)) is not None:
            count = Count("labels", labels, source=id(labels))
        else:
            count = Count("unclear") if any(term.name() == compat.COMPILED_NODE for term, _, _ in terms) else None
        if count is not None:
            node.metadata.setdefault(_OWN_LOSSES, {})[loss.output_nr] = count


def note_label_count(loss: Tensor, labels: int) -> None:
    """Record for `count_of` that `loss` is a mean over so many labels."""
    node: Any = loss.grad_fn
    if node is not None:
        count = Count("labels", torch.tensor(labels, device="cpu"), source=id(node))
        node.metadata.setdefault(_OWN_LOSSES, {})[loss.output_nr] = count


def count_labels(module: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
    """The labels that a Transformers model's loss is a mean of, if it is one over tokens."""
    labels, config = kwargs.get("labels"), getattr(module, "config", None)
    if not isinstance(labels, Tensor) or "num_items_in_batch" in kwargs or not is_transformers(module):
        return None
    if kwargs.get("shift_labels") is not None:
        labels = kwargs["shift_labels"]
    elif module.can_generate():
        labels = labels if getattr(config, "is_encoder_decoder", False) else labels[..., 1:]
    elif not any(
        re.search("For(MaskedLM|PreTraining|TokenClassification)$", type(layer).__name__) for layer in module.modules()
    ):
        return None
    return (labels != IGNORED).sum()


def has_ignored_labels(batch: Any) -> bool:
    """Whether an integer tensor of `batch` that is on the host holds the ignore index, -100."""
    return any(
        tensor.is_cpu and tensor.dtype in (torch.int64, torch.int32) and bool((tensor == IGNORED).any())
        for tensor in tensors_in(batch)
    )


def refuse_unclear(fix: str) -> None:
    """Raise the error for a loss whose denominator cannot be inferred. `fix` says how to give one."""
    raise UsageError(
        f"The batch has labels of {IGNORED}, and dtf cannot tell what the loss is a mean of: it has other terms beside "
        f"a mean over labels, or is compiled. {fix}, such as (labels != {IGNORED}).sum(), or the number of samples."
    )


class CrossEntropyCounts(TorchFunctionMode):
    """For evaluation, which has no graph: notes the denominator of each mean cross-entropy under it."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: list[tuple[Any, Tensor]] = []

    def of(self, result: Any) -> Tensor | None:
        """The denominator of `result`, if that is a noted cross-entropy, a multiple of one, or its `item()`."""
        return next((count for mean, count in self._counts if mean is result), None)

    @property
    def has_any(self) -> bool:
        return bool(self._counts)

    def clear(self) -> None:
        self._counts.clear()

    def note_own_loss(self, module: nn.Module, kwargs: Mapping[str, Any], output: Any) -> None:
        """After a Transformers model's call: note the number of labels behind the loss that it returned."""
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


def _count_of_term(node: Any, output: int, coefficient: float) -> Count:
    own: Count | None = node.metadata.get(_OWN_LOSSES, {}).get(output)
    if own is not None:
        return own._replace(coefficient=coefficient)
    if node.name() in _CROSS_ENTROPIES and compat.saved(node, "reduction") == _MEAN_REDUCTION:
        target, count = compat.local(compat.saved(node, "target")), compat.local(compat.saved(node, "total_weight"))
        if compat.saved(node, "weight") is not None:
            return Count("labels", count.detach(), coefficient, id(node))
        source = target.data_ptr(), target.shape, compat.saved(node, "ignore_index")
        return Count("labels", count.detach(), coefficient, source, target.numel())
    if node.name() == "DivBackward0" and _is_sum(node.next_functions[0][0]):
        divisor = compat.saved(node, "other")
        if not divisor.is_floating_point() and _python_factor(node) is None:
            return Count("divisor", divisor, coefficient, id(divisor))
    return Count("samples")


def _is_sum(node: Any) -> bool:
    return node is not None and (node.name() == "SumBackward0" or node.name() in _CROSS_ENTROPIES)


def _terms(loss: Tensor, samples: int | None) -> list[tuple[Any, int, float]]:
    """The scalars of which `loss` is a sum: each one's node and output, and the Python number that multiplies it."""
    terms = []
    todo: list[Any] = [(loss.grad_fn, loss.output_nr, 1.0)]
    while todo:
        node, output, coefficient = todo.pop()
        if node is None:
            continue
        name, inputs = node.name(), node.next_functions
        if output in node.metadata.get(_OWN_LOSSES, ()) or not compat.is_scalar_output(node, output):
            terms.append((node, output, coefficient))
        elif _UNCHANGING.fullmatch(name):
            todo.append((*inputs[0], coefficient))
        elif name in ("AddBackward0", "SubBackward0"):
            # Label smoothing adds a second term with the same denominator. Python's own * makes other nodes.
            is_smoothed = all(edge is not None and edge.name() == "MulBackward1" for edge, _ in inputs)
            todo += [(*edge, coefficient) for edge in (inputs[:1] if is_smoothed else inputs)]
        elif (factor := _python_factor(node)) is None or _is_mean_of_samples(node, factor, samples):
            terms.append((node, output, coefficient))
        else:
            todo.append((*inputs[0], coefficient * factor))
    return terms


def _is_mean_of_samples(node: Any, factor: float, samples: int | None) -> bool:
    """Whether it is `sum(losses) / len(losses)`, with a loss for each sample."""
    additions, (node, _) = 0, node.next_functions[0]
    while node is not None and node.name() == "AddBackward0":
        additions, ((node, _), (other, _)) = additions + 1, node.next_functions
        if other is None:  # The 0 that the sum begins with.
            return factor == 1 / additions and samples in (None, additions)
    return False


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
