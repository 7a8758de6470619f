"""What one micro-batch costs, block by block, measured on a copy of the model whose tensors have only shapes."""

import copy
import logging
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from dtf.comm import compat, generators
from dtf.comm.batches import map_tensors, tensors_in
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.options import Tensor as TensorOptions
from dtf.parallel.tensor.plan import make_plan


@dataclass
class Cost:
    """The FLOPs and bytes of one block, or of what comes before or after the blocks."""

    flops: float = 0
    #: What the forward pass leaves for the backward pass, and how much of that tensor parallelism would split.
    saved: int = 0
    splittable: int = 0
    #: Besides: autocast's copies of the weights.
    casts: int = 0
    #: How far memory rises above that, going back through it.
    extra: int = 0
    #: Of its first input.
    hidden: int = 0
    keys_and_values: int = 0
    #: Under tensor parallelism: what is all-reduced in both passes together, and in how many calls.
    exchanged: int = 0
    exchanges: int = 0


@dataclass
class Profile:
    """The costs of one micro-batch, by part of the model."""

    before: Cost = field(default_factory=Cost)
    blocks: dict[str, Cost] = field(default_factory=dict)
    after: Cost = field(default_factory=Cost)


def profile(module: nn.Module, example: Any, dtype: torch.dtype | None, *, on_gpu: bool) -> Profile:
    """Run a forward and a backward pass on fake tensors, with autocast to `dtype`, and measure their costs.

    The loss is the model's own if it returns one, and else a cross-entropy of its output.
    """
    with compat.tensors_without_data(), generators.preserved(), torch.enable_grad():
        fakes = {id(tensor): _fake(tensor) for _, _, _, tensor in blocks.slots(module)}
        plain = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor))
        fakes |= {id(tensor): _fake(tensor) for tensor in plain}
        fake, example = copy.deepcopy(module, dict(fakes)).train(), map_tensors(_fake, example)
        meter = _Meter(fake, fakes.values())
        try:
            with meter, _quietly():
                with torch.autocast("cpu", dtype, dtype is not None), _AttentionMeter(meter, on_gpu):
                    arguments = example if isinstance(example, list | tuple) else [example]
                    output = fake(**example) if isinstance(example, Mapping) else fake(*arguments)
                loss = _loss_of(output)
                meter.begin_backward()
                loss.backward()
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(
                f"The planner could not run the model on shapes alone ({type(error).__name__}: {reason}). "
                "It must run on that one input, and read no values as routers do. Else choose a layout yourself."
            ) from error
    return meter.profile


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch logs a traceback for each operation that it cannot do without data, besides raising."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _fake(tensor: Tensor) -> Tensor:
    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


def _loss_of(output: Any) -> Tensor:
    first = next(tensor for tensor in tensors_in(output) if tensor.requires_grad)
    if first.dim() < 2:
        return first.mean()
    logits = first.flatten(0, -2).to(torch.promote_types(first.dtype, torch.float32))
    return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long, device="cpu"))


class _Meter(compat.DispatchMode):
    """Counts each operation's FLOPs and memory towards the block that is running."""

    def __init__(self, module: nn.Module, weights: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.profile = Profile()
        self.cost = self.profile.before
        self._known = {id(tensor.untyped_storage()) for tensor in weights}
        self._weights = set(self._known)
        #: Each storage's bytes, whose cost it is, and what it is: "whole", "split" or "cast".
        self._live: dict[int, tuple[int, Cost, str]] = {}
        self._bytes = self._floor = 0
        self._forward, self._kind = True, "whole"
        for block in blocks.main_stack(module):
            cost = self.profile.blocks[block.name] = Cost()
            block.module.register_forward_pre_hook(partial(self._enter, cost), with_kwargs=True)
            block.module.register_forward_hook(partial(self._leave, cost))
        with suppress(UsageError):
            plan = make_plan(module, TensorOptions(), 1)
            paired = plan.paired.union(*plan.regions.values())
            for name, cut in plan.cuts.items():
                layer = module.get_submodule(name)
                layer.register_forward_pre_hook(partial(self._before_layer, name in paired and cut.role == "row"))
                layer.register_forward_hook(partial(self._after_layer, cut.role, name in paired))

    def begin_backward(self) -> None:
        """Count what is still alive as saved for the backward pass."""
        for size, cost, kind in self._live.values():
            if kind == "cast":
                cost.casts += size
            else:
                cost.saved += size
            if kind == "split":
                cost.splittable += size
        self._forward = False
        self._reach(self.profile.after)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if self._forward and (formula := flop_registry.get(func.overloadpacket)):
            self.cost.flops += formula(*args, **kwargs or {}, out_val=output)
        for tensor in output if isinstance(output, tuple | list) else [output]:
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in self._known:
                self._known.add(id(storage))
                is_cast = func is compat.CAST_OP and id(args[0].untyped_storage()) in self._weights
                self._live[id(storage)] = storage.nbytes(), self.cost, "cast" if is_cast else self._kind
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        if not self._forward:
            self.cost.extra = max(self.cost.extra, self._bytes - self._floor)
        return output

    def _free(self, key: int) -> None:
        self._known.discard(key)
        self._bytes -= self._live.pop(key)[0]

    def _enter(self, cost: Cost, _: nn.Module, args: Any, kwargs: Any) -> None:
        hidden = blocks.first_input(args, kwargs)
        self.cost, cost.hidden = cost, getattr(hidden, "nbytes", 0)

    def _leave(self, cost: Cost, _: nn.Module, __: Any, output: Any) -> None:
        self.cost = self.profile.after
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, Tensor) and first.requires_grad:
            first.register_hook(lambda _: self._reach(cost))

    def _reach(self, cost: Cost) -> None:
        self.cost, self._floor = cost, self._bytes

    def _before_layer(self, takes_split: bool, *_: Any) -> None:
        self._kind = "split" if takes_split else "whole"

    def _after_layer(self, role: str, paired: bool, _: nn.Module, args: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        self._kind = "split" if paired and role == "column" else "whole"
        if (key := id(output.untyped_storage())) in self._live:
            self._live[key] = *self._live[key][:2], self._kind
        taken, given = args[0].nbytes, output.nbytes
        self.cost.exchanged += (given if role == "row" else taken) if paired else taken + given
        self.cost.exchanges += 1 if paired else 2


class _AttentionMeter(TorchFunctionMode):
    """Counts attention's FLOPs, and the bytes of the keys and values that context parallelism would gather."""

    def __init__(self, meter: _Meter, on_gpu: bool) -> None:
        super().__init__()
        self._meter, self._on_gpu = meter, on_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
        if self._on_gpu:  # With dropout only the CPU falls back to a kernel that keeps the whole score matrix.
            given["dropout_p"] = 0.0
        cost = self._meter.cost
        flops, output = cost.flops, func(**given)
        pairs = given["query"].numel() * given["key"].shape[-2]
        cost.flops = flops + pairs * (2 if given.get("is_causal") else 4)
        cost.keys_and_values += given["key"].nbytes + given["value"].nbytes
        return output
