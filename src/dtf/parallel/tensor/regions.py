"""Applies a tensor-parallel plan. A region's activations stay split only once a parity check has passed."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from dtf.comm.mesh import Axis
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel import blocks
from dtf.parallel.dropout import has_dropout
from dtf.parallel.mappings import all_reduced, copy_to_tp_region
from dtf.parallel.parity_check import ParityCheck, Results, signature
from dtf.parallel.tensor.layers import ParallelLayer, sequence_sharding, splits_sequence
from dtf.parallel.tensor.plan import HEAD_COUNT, TensorPlan

_WIDTH = re.compile(r"split_size|embed_dim|n_embd|all_head_size|inner_dim|d_model|hidden_size|(q|kv)_size|dim")
#: Ways to run a region with split activations: which of its attributes are then divided by the ranks.
_WAYS = ((HEAD_COUNT, _WIDTH), (HEAD_COUNT,))
_Way = Sequence[re.Pattern[str]] | None

log = get_logger()


@dataclass(frozen=True)
class _CheckResult:
    """What a parity check found out about one kind of block."""

    #: For each region; None if its layers must take and give whole tensors.
    ways: Sequence[_Way]
    #: The parameters that all ranks hold, but of whose gradient each computes only a term.
    summed: frozenset[str]


def apply_tensor(
    module: nn.Module, plan: TensorPlan, axis: Axis, runs: Sequence[Sequence[blocks.Block]]
) -> dict[str, ParallelLayer]:
    """Replace the forward of each layer in `plan`. Sequences are split along each of `runs` of consecutive blocks."""
    layers = {name: ParallelLayer(module.get_submodule(name), cut, axis) for name, cut in plan.cuts.items()}
    for name in plan.paired:
        layers[name].paired = True
    ends = {block.name: (block is run[0], block is run[-1]) for run in runs for block in run}
    outer = [*ends, *plan.regions]
    own, results = plan.split_parameters(module), dict[Any, _CheckResult]()
    for name in dict.fromkeys(outer):
        if not any(other != name and blocks.within(name, other) for other in outer):
            regions = [
                _Region(region, module.get_submodule(region), [layers[member] for member in members], axis)
                for region, members in plan.regions.items()
                if blocks.within(region, name)
            ]
            inside = [layer for key, layer in layers.items() if blocks.within(key, name)]
            mine = frozenset(key.removeprefix(f"{name}.") for key in own if blocks.within(key, name))
            block = blocks.Block(name, module.get_submodule(name))
            _CheckedModule(block, regions, inside, mine, ends.get(name), axis, results)
    return layers


class _Region:
    """A module, such as an attention or an MLP, whose own code runs between column- and row-parallel layers."""

    def __init__(self, name: str, module: nn.Module, layers: list[ParallelLayer], axis: Axis) -> None:
        self.name, self.module, self.layers, self._axis = name, module, layers, axis
        for layer in layers:
            layer.has_dropout = has_dropout(module)
        sizes = {key: size for key, size in vars(module).items() if HEAD_COUNT.fullmatch(key) or _WIDTH.fullmatch(key)}
        self._numbers = {key: size for key, size in sizes.items() if type(size) is int and size % axis.size == 0}

    def run_as(self, way: _Way) -> None:
        """Keep the activations split and divide the attributes that `way` matches; with None, gather them."""
        for layer in self.layers:
            layer.paired = way is not None
        for key, number in self._numbers.items():
            divided = any(pattern.fullmatch(key) for pattern in way or ())
            setattr(self.module, key, number // self._axis.size if divided else number)

    def gather_at_entry(self) -> None:
        """Gather a split sequence once for all columns, before the region's code reads its length."""
        for layer in self.layers:
            layer.gathered = True
        blocks.intercept(self.module, self._gather)

    def _gather(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.layers[0].in_sequence and splits_sequence(self.module):
            x = blocks.first_input(args, kwargs)
            args, kwargs = blocks.with_first_input(sequence_sharding(x.shape[1], self._axis).gather(x), args, kwargs)
        return forward(*args, **kwargs)


class _CheckedModule:
    """A module that gets a parity check at its first call: a region, or a block that splits the sequence."""

    def __init__(
        self,
        block: blocks.Block,
        regions: list[_Region],
        layers: list[ParallelLayer],
        own: frozenset[str],
        ends: tuple[bool, bool] | None,
        axis: Axis,
        results: dict[Any, _CheckResult],
    ) -> None:
        self._block, self._regions, self._layers, self._ends = block, regions, layers, ends
        self._axis, self._results, self._kind = axis, results, signature(block.module)
        self._parity_check = ParityCheck(block.module, axis, island().device, own)
        self._own, self._summed = own, list[str]()
        self._configured: set[bool] = set()
        for region in regions if ends else ():
            if region.module is not block.module:
                region.gather_at_entry()
        blocks.intercept(block.module, self._forward)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Checked again once there are gradients, since only then do the arguments tell which of them have one.
        if True not in self._configured and torch.is_grad_enabled() not in self._configured:
            self._configure(forward, args, kwargs)
        with ExitStack() as stack:
            for name in self._summed if torch.is_grad_enabled() else ():
                path, _, key = name.rpartition(".")
                layer = self._block.module.get_submodule(path)
                stack.callback(blocks.put, layer, key, getattr(layer, key))
                blocks.put(layer, key, copy_to_tp_region(getattr(layer, key), self._axis))
            if self._ends and splits_sequence(self._block.module):
                return self._in_sequence(forward, *self._ends, *args, **kwargs)
            return forward(*args, **kwargs)

    def _in_sequence(self, forward: Any, first: bool, last: bool, /, *args: Any, **kwargs: Any) -> Any:
        if first:
            x = blocks.first_input(args, kwargs)
            args, kwargs = blocks.with_first_input(self._sharding_of(x).split(x), args, kwargs)
        output = forward(*args, **kwargs)
        if last:
            return blocks.map_first_output(lambda y: sequence_sharding(y.shape[1], self._axis).join(y), output)
        return output

    def _sharding_of(self, x: torch.Tensor) -> Any:
        if x.dim() < 3 or x.shape[1] % self._axis.size:
            raise UsageError(
                f"Tensor(sequence=True) needs (batch, sequence, features), with a length that divides by "
                f"{self._axis.size}, but {self._block.name} got {list(x.shape)}. Pad the sequences."
            )
        return sequence_sharding(x.shape[1] // self._axis.size, self._axis)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _configure(self, forward: Any, args: Any, kwargs: Any) -> None:
        key = self._kind, self._ends is None, torch.is_grad_enabled()
        if key not in self._results:
            self._results[key] = self._check_parity(forward, args, kwargs)
        self._apply(self._results[key].ways, in_sequence=self._ends is not None)
        self._configured.add(torch.is_grad_enabled())
        self._summed = sorted(self._results[key].summed)

    def _apply(self, ways: Sequence[_Way], *, in_sequence: bool) -> None:
        for region, way in zip(self._regions, ways, strict=True):
            region.run_as(way)
        for layer in self._layers:
            layer.in_sequence = in_sequence

    def _check_parity(self, forward: Any, args: Any, kwargs: Any) -> _CheckResult:
        if self._ends and not self._ends[0] and splits_sequence(self._block.module):
            x = blocks.first_input(args, kwargs)
            args, kwargs = blocks.with_first_input(sequence_sharding(x.shape[1], self._axis).join(x), args, kwargs)
        ways: list[_Way] = [None] * len(self._regions)
        self._apply(ways, in_sequence=False)
        expected, summed = self._parity_check.run(forward, args, kwargs, gradients=True), frozenset[str]()
        for number, region in enumerate(self._regions):
            for way in _WAYS:
                self._apply([*ways[:number], way, *ways[number + 1 :]], in_sequence=False)
                if (terms := self._compare(forward, args, kwargs, expected)) is not None:
                    ways[number], summed = way, terms
                    break
            else:
                log.warning(
                    "%s and its like compute something else on a slice of their features, so those are gathered on "
                    "every rank, which is slower. Let shapes follow the layers' outputs: view(B, T, -1, head_dim).",
                    region.name or "The model",
                )
        if self._ends and splits_sequence(self._block.module):
            self._sharding_of(blocks.first_input(args, kwargs))
            self._apply(ways, in_sequence=True)
            terms = self._compare(partial(self._in_sequence, forward, True, True), args, kwargs, expected)
            if terms is None:
                raise UsageError(
                    f"{self._block.name} gives another result on a split sequence. Leave out sequence=True."
                )
            summed = terms
        return _CheckResult(ways, summed)

    def _compare(self, forward: Any, args: Any, kwargs: Any, expected: Results) -> frozenset[str] | None:
        """The parameters whose gradients are right only once they are summed; None if anything else is wrong."""
        found = self._parity_check.attempt(forward, args, kwargs, gradients=True)
        wrong = self._parity_check.differing(found, expected)
        if not wrong <= dict(self._block.module.named_parameters()).keys() - self._own:
            return None
        found |= {name: all_reduced(found[name], self._axis) for name in sorted(wrong)}
        return None if wrong and self._parity_check.differing(found, expected) else frozenset(wrong)
