"""Measures what one micro-batch costs, block by block, on a copy of the model whose tensors have only shapes."""

import bisect
import logging
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from dtf.checkpoint.torch.weights.adapters import is_adapter_layer
from dtf.comm import compat, generators
from dtf.comm.batches import map_tensors, tensors_in
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.expert import plan as expert_plan
from dtf.parallel.options import Expert
from dtf.parallel.options import Tensor as TensorOptions
from dtf.parallel.planner.costs import Attention, Cost, Use, by_use, chunked_loss_cost
from dtf.parallel.planner.shapes import FusedAttention, OnShapes, as_divided_experts, as_on_gpu, has_fused_kernel
from dtf.parallel.planner.stages import is_encoder_decoder
from dtf.parallel.precision import widen
from dtf.parallel.tensor.plan import make_plan

#: The operations that lie between the product that makes a weight's gradient and its `.grad`.
_PASSING_GRADIENTS = (compat.CAST_OP, torch.ops.aten.add.Tensor, torch.ops.aten.clone.default)
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def profile(
    module: nn.Module,
    example: Any,
    dtype: torch.dtype | None,
    *,
    on_gpu: bool,
    mixed_precision: bool = False,
    chunked_loss: bool = False,
    divides_experts: bool = False,
) -> list[Cost]:
    """The costs of a forward and a backward pass with autocast to `dtype`, part by part in the order of the first.

    `mixed_precision` is FSDP's. Unless the loss is `CausalLMLoss`, it is the model's own if that returns one, and else
    a cross-entropy of its output.
    """
    shapes = OnShapes()
    fake = shapes.copy_of(module, torch.bfloat16 if mixed_precision else None).train()
    for config in (getattr(layer, "config", None) for layer in fake.modules()):
        if getattr(config, "use_cache", False):  # A cache holds only what the backward pass needs anyway.
            config.use_cache = False  # type: ignore[union-attr]
    example, meter = map_tensors(shapes.input_like, example), _Meter(fake, dtype)
    shapes.observe = meter.observe
    for experts in expert_plan.make_plan(fake, Expert(), 1).sets if divides_experts else ():
        experts.module.register_forward_pre_hook(partial(meter.count_routed, experts.is_stacked))
        if experts.is_stacked:
            vars(experts.module)["forward"] = partial(as_divided_experts, experts.module)
    if chunked_loss:
        meter.skip_head(_head_of(fake))
        if isinstance(example, Mapping):
            example = {name: value for name, value in example.items() if name != "labels"}
    try:
        with generators.preserved(), torch.enable_grad(), shapes, _FunctionMeter(meter, on_gpu), _quietly():
            with torch.autocast("cpu", dtype, dtype is not None), compat.checkpoints_not_reentrant(lambda: True):
                arguments = example if isinstance(example, list | tuple) else [example]
                output = fake(**example) if isinstance(example, Mapping) else fake(*arguments)
            meter.begin_loss()
            output, loss = _with_loss(output)
            meter.begin_backward(output)
            # From the loss itself, torch would turn the function meter off, which a checkpoint needs to run again.
            torch.autograd.backward(get_gradient_edge(loss), torch.ones_like(loss))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"The planner could not run the model on shapes alone ({type(error).__name__}: {reason}). It must run on "
            "that one input, and read no values but integers and the choices of topk. Else choose a layout yourself."
        ) from error
    return meter.costs()


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch logs a traceback for each operation that it cannot do without data, besides raising."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _head_of(module: Any) -> nn.Module:
    linear = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    head = module.get_output_embeddings() if blocks.is_transformers(module) else next(reversed(linear), None)
    if not isinstance(head, nn.Module) or is_encoder_decoder(module):
        raise UsageError(f"The chunked loss needs a causal language model, which this {type(module).__name__} is not.")
    return head


def _with_loss(output: Any) -> tuple[Any, Tensor]:
    """What a script holds of the model's `output`, and its loss."""
    named = [getattr(output, name, None) for name in ("loss", "logits")]
    first = next(tensor for tensor in tensors_in([named, output]) if tensor.requires_grad)
    if first.dim() < 2:
        return output, first.mean()
    logits = widen(first).flatten(0, -2)
    return logits, F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long, device="cpu"))


@dataclass(eq=False)
class _Allocation:
    """One storage. Its use and its part may show only after it was made."""

    size: int
    use: Use
    part: int
    #: In the backward pass: those of which it is a copy or the sum.
    sources: list["_Allocation"] = field(default_factory=list)


class _Place(NamedTuple):
    """Where in the model an operation is."""

    part: int
    use: Use = Use.BETWEEN
    #: In a column-parallel layer: its input features. Tensors of that width are not split.
    width: int | None = None


class _Meter:
    """Counts each operation's FLOPs and memory towards the part of the model that is running."""

    def __init__(self, module: nn.Module, dtype: torch.dtype | None) -> None:
        self._costs, self._dtype = [Cost()], dtype
        self._weights = {id(slot.tensor.untyped_storage()) for slot in blocks.slots(module)}
        self._live: dict[int, _Allocation] = {}
        #: Each allocation and release, with the part that was running and whether it was going backward.
        self._events: list[tuple[_Allocation, int, int, bool]] = []
        #: The forward pass's places, and the number of the first autograd node that was made at each.
        self._places, self._first_nodes = [_Place(0)], [0]
        self._place, self._is_backward = self._places[0], False
        self._saved: list[_Allocation] = []
        self._passed: list[Tensor] = []
        self._shared_input: Any = None
        self._repeats_input = False
        self._chunked_loss: Cost | None = None
        self._watch(module)

    @property
    def cost(self) -> Cost:
        """That of the running part."""
        return self._costs[self._place.part]

    def _watch(self, module: nn.Module) -> None:
        for block in (block for found in blocks.block_lists(module) for block in found):
            block.module.register_forward_pre_hook(partial(self._enter, block.name), with_kwargs=True)
            block.module.register_forward_hook(self._leave)
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._take_gradient)
        with suppress(UsageError):
            plan = make_plan(module, TensorOptions(), 1)
            paired = plan.paired.union(*plan.regions.values())
            for name, cut in plan.cuts.items():
                layer = module.get_submodule(name)
                layer.register_forward_pre_hook(partial(self._before_layer, cut.role, name in paired))
                layer.register_forward_hook(partial(self._after_layer, cut.role, name in paired))

    def skip_head(self, head: nn.Module) -> None:
        """Leave the head to `CausalLMLoss`, whose cost follows from its shapes."""

        def forward(hidden: Tensor) -> Tensor:
            weights = [(p.numel(), p.element_size(), p.requires_grad) for p in head.parameters()]
            self._chunked_loss = chunked_loss_cost(weights, hidden.shape, (self._dtype or hidden.dtype).itemsize)
            return hidden[..., :1].clone().requires_grad_()

        vars(head)["forward"] = forward

    def begin_loss(self) -> None:
        """The model has returned."""
        self._begin_part(Cost(in_model=False))

    def begin_backward(self, output: Any) -> None:
        """Count what is still alive as saved for the backward pass."""
        for tensor in tensors_in(output):
            self.relabel(tensor, Use.OUTPUT)
        self._saved, self._is_backward = list(self._live.values()), True

    def costs(self) -> list[Cost]:
        """The result, after the backward pass."""
        for allocation in self._saved:
            self._costs[allocation.part].saved[allocation.use] += allocation.size
        earlier = np.cumsum([by_use(), *(cost.saved for cost in self._costs)], 0)
        later = np.cumsum([0, *(cost.gradients for cost in reversed(self._costs))])[-2::-1]
        live, moments = by_use(), dict[tuple[int, bool], list[Any]]()
        for allocation, sign, part, is_backward in self._events:
            live[allocation.use] += sign * allocation.size
            if sign > 0:
                moments.setdefault((part, is_backward), []).append(live.copy())
        for (part, is_backward), rows in moments.items():
            if is_backward:
                self._costs[part].backward = np.array(rows) - earlier[part] - by_use(gradient=later[part])
            else:
                self._costs[part].forward = np.array(rows) - earlier[part]
        # Between most blocks nothing happens.
        used = {part for part, _ in moments}
        costs = [cost for part, cost in enumerate(self._costs) if cost.name or part in used or cost.saved.any()]
        return costs if self._chunked_loss is None else [*costs, self._chunked_loss]

    def observe(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Count one operation."""
        if self._is_backward and not torch.is_grad_enabled():  # With gradients, a checkpoint is running again.
            number = compat.running_node_number()
            if number is not None and number < compat.next_node_number():
                place = self._places[bisect.bisect_right(self._first_nodes, number) - 1]
                self._place = place if place.part <= self._place.part else self._place
        self._count_flops(func, args, kwargs, output)
        inputs = {id(tensor.untyped_storage()) for tensor in tensors_in(args)}
        if self._is_backward and func is torch.ops.aten.copy_.default:  # A gradient is put into its weight's order.
            target, source = (self._live.get(id(tensor.untyped_storage())) for tensor in args[:2])
            if target and source and target.size == source.size:
                target.sources = [source]
        for tensor in tensors_in(output):
            storage = tensor.untyped_storage()
            if id(storage) not in inputs and id(storage) not in self._live:
                allocation = _Allocation(storage.nbytes(), self._use_of(tensor, func, inputs), self._place.part)
                if self._is_backward and func in _PASSING_GRADIENTS:
                    allocation.sources = [self._live[key] for key in inputs if key in self._live]
                self._live[id(storage)] = allocation
                self._note(allocation, 1)
                weakref.finalize(storage, self._free, id(storage))

    def count_flops(self, flops: float, dtype: torch.dtype) -> None:
        """Add to the FLOPs of the running part and pass."""
        if self._is_backward:
            self.cost.backward_flops += flops
        else:
            self.cost.flops += flops
            self.cost.float32_flops += flops if dtype.itemsize > 2 else 0

    def count_routed(self, is_stacked: bool, _: nn.Module, args: Any) -> None:
        """Before a set of experts: count the tokens that go to them."""
        if not self._is_backward:
            hidden, chosen = args[:2]
            dtype = self._dtype if is_stacked and self._dtype else hidden.dtype
            self.cost.routed.append(chosen.numel() * hidden.shape[-1] * dtype.itemsize)

    def relabel(self, tensor: Tensor, use: Use, part: int | None = None) -> None:
        """Correct the use of a tensor's storage, and perhaps its part."""
        if allocation := self._live.get(id(tensor.untyped_storage())):
            allocation.use, allocation.part = use, allocation.part if part is None else part

    def _count_flops(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        if compat.is_grouped_mm(func):
            self.count_flops(2 * args[0].shape[-2] * args[0].shape[-1] * args[1].shape[-1], output.dtype)
        elif formula := flop_registry.get(func.overloadpacket):
            self.count_flops(formula(*args, **kwargs, out_val=output), args[0].dtype)

    def _use_of(self, tensor: Tensor, func: Any, inputs: set[int]) -> Use:
        if func is compat.CAST_OP and inputs <= self._weights:
            return Use.CAST
        if tensor.dim() and tensor.shape[-1] == self._place.width:
            return Use.REPEATED if self._repeats_input and func is compat.CAST_OP else Use.GATHERED
        return self._place.use

    def _note(self, allocation: _Allocation, sign: int) -> None:
        self._events.append((allocation, sign, self._place.part, self._is_backward))

    def _free(self, key: int) -> None:
        self._note(self._live.pop(key), -1)

    def _take_gradient(self, parameter: Any) -> None:
        """Count a gradient apart from the tensors that led to it, since it may be added to one that exists."""
        key = id(parameter.grad.untyped_storage()) if parameter.grad.layout == torch.strided else None
        found = [self._live[key]] if key in self._live else []
        while found:
            allocation = found.pop()
            found += allocation.sources
            allocation.use, allocation.sources = Use.SCRATCH, []
        parameter.grad = None
        self.cost.gradients += parameter.nbytes
        self._note(_Allocation(parameter.nbytes, Use.GRADIENT, self._place.part), 1)

    def _move(self, place: _Place) -> None:
        self._place = place
        if not self._is_backward:
            self._places.append(place)
            self._first_nodes.append(compat.next_node_number())

    def _begin_part(self, cost: Cost) -> None:
        self._costs.append(cost)
        self._move(_Place(len(self._costs) - 1))

    def _enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_backward:
            return
        hidden = blocks.first_input(args, kwargs)
        for tensor in tensors_in([args, kwargs]):
            if tensor is not hidden and not any(tensor is other for other in self._passed):
                self._passed.append(tensor)  # A checkpoint would keep it.
                self.relabel(tensor, Use.WHOLE, self._place.part)
        self._begin_part(Cost(name))
        if isinstance(hidden, Tensor):
            self.cost.hidden, self.cost.length = hidden.nbytes, hidden.shape[1] if hidden.dim() > 2 else None
            self.relabel(hidden, Use.BETWEEN, self._place.part)

    def _leave(self, _: nn.Module, __: Any, output: Any) -> None:
        if not self._is_backward:
            self._begin_part(Cost())
            for hidden in tensors_in(output)[:1]:
                self.relabel(hidden, Use.BETWEEN, self._place.part)

    def _before_layer(self, role: str, paired: bool, layer: nn.Module, args: Any) -> None:
        if not args:
            return
        x, part = args[0], self._place.part
        is_shared = self._shared_input is not None and self._shared_input() is x
        if role in ("column", "logits", "attention") and not is_shared:
            self._exchange(x.numel() * (self._dtype or x.dtype).itemsize)
        if role == "column":
            self._shared_input, self._repeats_input = weakref.ref(x), is_shared and not is_adapter_layer(layer)
            if self._dtype in (None, x.dtype) and not any(x is other for other in self._passed):
                self.relabel(x, Use.GATHERED)
            self._move(_Place(part, Use.INSIDE if paired else Use.GATHERED, x.shape[-1]))
        elif role in ("row", "attention"):
            self._move(_Place(part, Use.INSIDE if paired else Use.GATHERED))

    def _after_layer(self, role: str, paired: bool, _: nn.Module, args: Any, output: Any) -> None:
        output, self._repeats_input = tensors_in(output)[0], False
        if role in ("row", "attention", "embedding"):
            self._exchange(output.nbytes)
        if not paired and role in ("column", "logits", "row") and args:  # An all-gather is half an all-reduce.
            self._exchange((args[0] if role == "row" else output).nbytes / 2)
        use = Use.BETWEEN if role != "column" else Use.INSIDE if paired else Use.GATHERED
        self.relabel(output, use)
        self._move(_Place(self._place.part, use))

    def _exchange(self, size: float) -> None:
        if not self._is_backward:
            self.cost.exchanged += size
            self.cost.exchanges += 1


class _FunctionMeter(TorchFunctionMode):
    """Counts attention, and for a GPU has functions keep what they would keep there."""

    def __init__(self, meter: _Meter, on_gpu: bool) -> None:
        super().__init__()
        self._meter, self._on_gpu = meter, on_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return self._attend(dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs)
        return as_on_gpu(func, args, kwargs) if self._on_gpu else func(*args, **kwargs)

    def _attend(self, given: dict[str, Any]) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else given["query"].dtype
        query, key, value = (given[name].to(dtype) for name in _ATTENTION_ARGUMENTS[:3])
        if (mask := given.get("attn_mask")) is not None:
            mask = mask.to(dtype)  # Every kernel takes a mask that it adds to the scores.
            if not mask.requires_grad:
                self._meter.relabel(mask, Use.WHOLE)
        given |= {"query": query, "key": key, "value": value, "attn_mask": mask}
        heads, key_heads = (x.shape[-3] if x.dim() > 3 else 1 for x in (query, key))
        cost = self._meter.cost
        before = cost.flops, cost.float32_flops, cost.backward_flops
        output: Tensor
        if not self._on_gpu:
            output = F.scaled_dot_product_attention(**given)
        elif not has_fused_kernel(query, key, mask):
            with sdpa_kernel(SDPBackend.MATH):
                output = F.scaled_dot_product_attention(**given)
        else:
            output = FusedAttention.apply(query, key, value, mask)  # type: ignore[no-untyped-call]
        flops = query.numel() * key.shape[-2] * (2 if given.get("is_causal") else 4)
        has_counted_products = before != (cost.flops, cost.float32_flops, cost.backward_flops)
        cost.flops, cost.float32_flops, cost.backward_flops = before
        self._meter.count_flops(flops, dtype)
        if not compat.in_backward():
            cost.backward_flops += 0 if has_counted_products else 2 * flops  # Else theirs are counted too.
            cost.attention.append(Attention(heads, key_heads, query.nbytes // heads))
        return output
