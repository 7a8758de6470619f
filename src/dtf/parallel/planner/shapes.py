"""Running a model on tensors that have only shapes.

Masks, positions and a router's choices decide which code runs, so small integer tensors keep their real values.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dtf.comm import compat
from dtf.comm.batches import map_tensors, tensors_in
from dtf.parallel import blocks
from dtf.parallel.expert.expert_list import sort_tokens, weighted_sum
from dtf.parallel.expert.plan import stacked_names
from dtf.parallel.mappings import as_autocast

aten = torch.ops.aten
_LARGEST_REAL_BYTES = 1 << 27
_READING_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
#: Common functions that autocast runs in float32 on a GPU, but not on the CPU.
_FLOAT32_ON_GPU = {"layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "pow", "rsqrt", "exp", "log"}


class OnShapes(compat.DispatchMode):
    """Runs each operation without data, unless its inputs are known and its results are scalars or integers.

    A choice among unknown scores, such as `topk`, is balanced: it picks every place equally often.
    `observe(func, args, kwargs, output)` is called after each operation.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observe: Callable[[Any, Any, Any, Any], None] = lambda *_: None
        self._without_data = compat.tensors_without_data()
        #: Real storages to which unknown values were written.
        self._stale: Any = WeakIdKeyDictionary()

    def copy_of(self, module: nn.Module, dtype: torch.dtype | None) -> nn.Module:
        """A copy of `module` without data. With a `dtype`, its floating-point parameters have that type."""
        plain = [value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor)]
        tensors = [slot.tensor for slot in blocks.slots(module)] + plain
        return copy.deepcopy(module, {id(tensor): self._fake(tensor, dtype) for tensor in tensors})

    def input_like(self, tensor: Tensor) -> Tensor:
        """A copy of an input on the CPU, which keeps its values only if they are integers."""
        return self._fake(tensor, None) if tensor.is_meta or tensor.is_floating_point() else tensor.cpu().clone()

    def _fake(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        shape, requires_grad = tensor.shape, tensor.requires_grad
        dtype = dtype if dtype and is_parameter and tensor.is_floating_point() else tensor.dtype
        with self._without_data:
            fake = torch.empty(shape, dtype=dtype, device="cpu")
            return nn.Parameter(fake, requires_grad) if is_parameter else fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        output = self._run(func, args, kwargs)
        self.observe(func, args, kwargs, output)
        return output

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_known = all(map(self._is_known, tensors_in([args, kwargs])))
        if is_known and _READING_VALUES.intersection(func.tags):
            return func(*args, **kwargs)
        if func is aten.index.Tensor:
            args = args[0], [place for index in args[1] for place in self._as_places(index)]
        with self._without_data:
            output = _grouped_product(*args) if compat.is_grouped_mm(func) else func(*args, **kwargs)
        if is_known and all(map(_may_be_real, tensors_in(output))):
            output = func(*args, **kwargs)
            return output.fill_(1) if func is aten.rand.default else output  # So that LayerDrop drops no block.
        if compat.is_in_place(func):
            for written in tensors_in([args[:1], kwargs.get("out")]):
                self._stale[written.untyped_storage()] = True
        if func is aten.topk.default or func is aten.max.dim:
            return output[0], _balanced(output[1], args[0], args[2 if func is aten.topk.default else 1 :])
        if func is aten.argmax.default and len(args) > 1 and args[1] is not None:
            return _balanced(output, args[0], args[1:])
        return output

    def _is_known(self, tensor: Tensor) -> bool:
        is_real = type(tensor) is Tensor and not tensor.is_meta
        return is_real and tensor.untyped_storage() not in self._stale

    def _as_places(self, index: Tensor | None) -> Any:
        """Torch cannot tell how much a mask selects from a tensor without data, even if the mask has values."""
        is_mask = index is not None and index.dtype == torch.bool and self._is_known(index)
        return index.nonzero().unbind(1) if index is not None and is_mask else [index]


def as_on_gpu(func: Any, args: Any, kwargs: Any) -> Any:
    """Call a torch function so that it keeps for the backward pass what it would keep on a GPU."""
    if func is F.dropout and kwargs["training"] and kwargs["p"]:  # On the CPU its mask has the input's type.
        return torch.native_dropout(args[0], kwargs["p"], True)[0]
    if getattr(func, "__name__", "") in _FLOAT32_ON_GPU and torch.is_autocast_enabled("cpu"):
        args, kwargs = map_tensors(_widened, (args, kwargs))
    return func(*args, **kwargs)


def has_fused_kernel(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    """Whether a GPU attends without keeping all scores."""
    if query.dim() != 4 or (mask is not None and mask.stride(-1) != 1):
        return False
    return query.element_size() == 2 or query.shape[1] == key.shape[1]


class FusedAttention(torch.autograd.Function):
    """Allocates what a GPU's attention kernel does. The CPU keeps all scores if there is dropout or a trained bias."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        *batch, heads, length, _ = query.shape
        output = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-2, -3)
        ctx.save_for_backward(query, key, value, mask, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors[:3]
        # The queries' gradient is summed in float32, and those of shared keys and values are first made for each head.
        workspace = [torch.empty_like(query, dtype=torch.float32), torch.empty_like(query), torch.empty_like(query)]
        of_scores = query.new_empty(*query.shape[:-1], key.shape[-2]) if ctx.needs_input_grad[3] else None
        gradients = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), of_scores
        del workspace
        return gradients


def as_divided_experts(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Transformers' stacked experts, with the FLOPs and activations that they have under expert parallelism.

    Every expert has as many tokens, so one batched product stands for the loop over them.
    """
    up, down = (getattr(layer, key) if layer.is_transposed else getattr(layer, key).mT for key in stacked_names(layer))
    order = top_k_index.flatten().argsort(stable=True)
    sent = sort_tokens(as_autocast(hidden_states), top_k_index, order)
    inner = F.pad(sent, (0, 0, 0, -len(sent) % len(up))).view(len(up), -1, sent.shape[1]) @ up
    rows = (layer._apply_gate(inner) if layer.has_gate else layer.act_fn(inner)) @ down
    return weighted_sum(rows.flatten(0, 1)[: len(sent)].clone(), order, top_k_weights).to(hidden_states.dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _may_be_real(tensor: Tensor) -> bool:
    is_integer = not tensor.is_floating_point() and not tensor.is_complex()
    return tensor.dim() == 0 or (is_integer and tensor.numel() * tensor.element_size() <= _LARGEST_REAL_BYTES)


def _balanced(indices: Tensor, scores: Tensor, from_dim: Any) -> Tensor:
    """Real `indices` into `scores`. `from_dim` has the operation's arguments from its dimension on."""
    places = scores.shape[from_dim[0] if from_dim else -1]
    return torch.arange(math.prod(indices.shape), device="cpu").remainder(places).view(indices.shape)


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_: Any) -> Tensor:
    """The result of `F.grouped_mm`, for which torch knows the shape only in bf16."""
    groups = [] if left.dim() != right.dim() else [len(left if offsets is None else offsets)]
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])
