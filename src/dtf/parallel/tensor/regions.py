"""Applies a tensor-parallel plan. A region's activations stay split only once a parity check has passed."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from dtf.comm.mesh import Axis, Mesh
from dtf.log import get_logger
from dtf.parallel import blocks, mappings
from dtf.parallel.dropout import has_dropout
from dtf.parallel.parity_check import CallKind, Parity, ParityCheck, signature
from dtf.parallel.tensor.layers import ParallelLayer, RegionInputs, SequenceState
from dtf.parallel.tensor.linear import summing_gradients
from dtf.parallel.tensor.plan import HEAD_COUNT, WIDTH, TensorPlan

#: Which of a region's attributes are divided by the ranks while its activations stay split. None gathers them.
_Way = Sequence[re.Pattern[str]] | None
_WAYS: Sequence[_Way] = ((HEAD_COUNT, WIDTH), (HEAD_COUNT,), None)

log = get_logger()


class TensorParallel(NamedTuple):
    """What `apply_tensor` has made, by the names of the modules."""

    layers: dict[str, ParallelLayer]
    blocks: dict[str, "TensorBlock"]


def apply_tensor(module: nn.Module, plan: TensorPlan, mesh: Mesh, repeated: Sequence[blocks.Block]) -> TensorParallel:
    """Replace the forward of each layer in `plan`. The `repeated` blocks can then also take a part of a sequence."""
    axis, seed_rank = mesh.axis("tensor"), mesh.rank("context", "tensor")
    layers = {
        name: ParallelLayer(module.get_submodule(name), cut, axis, plan.splits_logits, seed_rank)
        for name, cut in plan.cuts.items()
    }
    for name in plan.paired:
        layers[name].paired = True
    split = plan.split_parameters(module)

    def parity_check(name: str, *, splits_sequence: bool) -> ParityCheck:
        own = frozenset(key.removeprefix(f"{name}.") for key in split if blocks.within(key, name))
        return ParityCheck(module.get_submodule(name), axis, own, splits_sequence=splits_sequence)

    regions, kinds = {}, dict[Any, _RegionKind]()
    for name, members in plan.regions.items():
        region = blocks.Block(name, module.get_submodule(name))
        kind = kinds.setdefault((signature(region.module), *(plan.cuts[key] for key in members)), _RegionKind())
        check = parity_check(name, splits_sequence=False)
        regions[name] = _Region(region, [layers[key] for key in members], kind, check, axis)
    made = {}
    for name, block in repeated:
        inside = [layer for key, layer in layers.items() if blocks.within(key, name)]
        own_regions = [region for key, region in regions.items() if blocks.within(key, name)]
        made[name] = TensorBlock(block, own_regions, inside, parity_check(name, splits_sequence=True), axis)
    return TensorParallel(layers, made)


def _slots_of(module: nn.Module, names: Iterable[str]) -> list[tuple[nn.Module, str]]:
    """For each of these parameters, its layer and its key there."""
    return [(module.get_submodule(path), key) for path, _, key in (name.rpartition(".") for name in sorted(names))]


@dataclass
class _RegionKind:
    """Regions of the same structure, and what the parity checks of one of them have found."""

    regions: list["_Region"] = field(default_factory=list)
    checked: list[CallKind] = field(default_factory=list)
    #: Those that no check has ruled out.
    ways: Sequence[_Way] = _WAYS
    #: The parameters that all ranks hold, but of whose gradient each computes only a term.
    partial_gradients: frozenset[str] = frozenset()


class _Region:
    """A module, such as an attention or an MLP, whose own code runs between column- and row-parallel layers."""

    def __init__(
        self, region: blocks.Block, layers: list[ParallelLayer], kind: _RegionKind, check: ParityCheck, axis: Axis
    ) -> None:
        self.name, self.module = region
        self._layers, self._kind, self._parity_check, self._axis = layers, kind, check, axis
        self.inputs, self._partial_slots = RegionInputs(), list[tuple[nn.Module, str]]()
        for layer in layers:
            layer.has_dropout, layer.inputs = has_dropout(self.module), self.inputs
        attributes = vars(self.module).items()
        sizes = {key: size for key, size in attributes if HEAD_COUNT.fullmatch(key) or WIDTH.fullmatch(key)}
        self._numbers = {key: size for key, size in sizes.items() if type(size) is int and size % axis.size == 0}
        kind.regions.append(self)
        blocks.intercept_inside_block(self.module, self._forward)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A compiled block has had its own check, which ran this region.
        if not (torch.compiler.is_compiling() and self._kind.checked):
            self._check(forward, args, kwargs)
        if self.inputs.are_gathered and self._layers[0].sequence.is_split():
            whole = mappings.gather_sequence(mappings.as_autocast(blocks.first_input(args, kwargs)), self._axis)
            args, kwargs = blocks.with_first_input(whole, args, kwargs)
        return self._run(forward, *args, **kwargs)

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.inputs.seen = []
        try:
            return blocks.call_replacing(summing_gradients(self._partial_slots, self._axis), forward, *args, **kwargs)
        finally:
            self.inputs.seen = None

    def _run_as(self, way: _Way, partial_gradients: Iterable[str] = ()) -> None:
        """Keep the activations split and divide the attributes that `way` matches; with None, gather them."""
        self._partial_slots = _slots_of(self.module, partial_gradients)
        for layer in self._layers:
            layer.paired = way is not None
        for key, number in self._numbers.items():
            divided = any(pattern.fullmatch(key) for pattern in way or ())
            setattr(self.module, key, number // self._axis.size if divided else number)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Find the way to run regions of this kind, unless a check has covered such a call."""
        kind, check, wanted = self._kind, self._parity_check, CallKind.of(self.module, args, kwargs)
        if any(checked.covers(wanted) for checked in kind.checked):
            return
        self._run_as(None)
        reference, parity = check.reference(forward, (args, kwargs)), Parity()
        if reference.error is not None:
            self._run_as(kind.ways[0], kind.partial_gradients)
            raise reference.error
        while (way := kind.ways[0]) is not None:
            self._run_as(way)
            parity = check.compare(partial(self._run, forward), reference)
            if parity.problem is None:
                kind.partial_gradients |= parity.partial_gradients
                break
            kind.ways, kind.partial_gradients = kind.ways[1:], frozenset()
            if kind.ways[0] is None:
                log.warning(
                    "On a slice of its features, %s %s. So its features, and those of its like, are gathered on every "
                    "rank, which is slower. Let shapes follow the layers' outputs: view(B, T, -1, head_dim).",
                    self.name or "the model",
                    parity.problem,
                )
        kind.checked.append(wanted)
        for region in kind.regions:
            region._run_as(kind.ways[0], kind.partial_gradients)
            for layer in region._layers:  # Its rate may be in no attribute.
                layer.has_dropout |= parity.has_dropout


class TensorBlock:
    """A block that can run on a part of each sequence, which it gathers only for its matrices.

    A call does so if it has the keyword `dtf_partial_gradients`, with those that `check_sequence` has found.
    """

    def __init__(
        self, block: nn.Module, regions: list[_Region], layers: list[ParallelLayer], check: ParityCheck, axis: Axis
    ) -> None:
        self._block, self._layers, self._parity_check, self._axis = block, layers, check, axis
        self.sequence = SequenceState()
        for layer in layers:
            layer.sequence = self.sequence
        for region in regions:  # Its code may read the sequence's length before it calls a column.
            region.inputs.are_gathered = region.module is not block
        blocks.intercept(block, self._forward)
        self._call = block.forward

    def check_regions(self, arguments: blocks.Arguments) -> None:
        """Run the block once, so that its regions get their parity checks."""
        self._parity_check.reference(self._call, arguments)

    def check_sequence(self, arguments: blocks.Arguments, *, is_required: bool, has_hooks: bool) -> Parity:
        """Check the block on a split sequence.

        Unless the script requires the split, anything that might notice it rules it out: a hook, a result that the
        block keeps, and a weight that the check did not reach.
        """
        check, had_run = self._parity_check, [layer.has_run for layer in self._layers]
        for layer in self._layers:
            layer.has_run = False
        reference = check.reference(self._call, arguments)
        is_complete = reference.reaches_all and all(layer.has_run for layer in self._layers)
        for layer, before in zip(self._layers, had_run, strict=True):
            layer.has_run |= before
        if reference.error is not None:
            return Parity(f"raises {reference.error!r}", reference.error)
        problems = {
            "gives another result": reference.uses_other_tensors,
            "has a hook that might notice being run": has_hooks and not is_required,
            "keeps a result that would be partial": reference.keeps_results and not is_required,
            "has a weight that could not be checked": not is_complete and not is_required,
        }
        if problem := next(itertools.compress(problems, check.on_any_rank(list(problems.values()))), None):
            return Parity(problem)
        parity = check.compare(self._split_and_join, reference)
        if parity.has_dropout and not all(layer.paired for layer in self._layers):
            # All ranks need the same masks for gathered features, and other masks for their own positions.
            return Parity("would have dropout beside gathered features")
        return parity

    def _split_and_join(self, *args: Any, **kwargs: Any) -> Any:
        hidden = blocks.first_input(args, kwargs)
        sharding = mappings.even_sharding(hidden.shape[1] // self._axis.size, 1, self._axis)
        args, kwargs = blocks.with_first_input(sharding.split(hidden), args, kwargs)
        return blocks.map_first_output(sharding.join, self._call(*args, **kwargs, dtf_partial_gradients=frozenset()))

    def _forward(
        self, forward: Any, /, *args: Any, dtf_partial_gradients: frozenset[str] | None = None, **kwargs: Any
    ) -> Any:
        self.sequence.was_split, self.sequence.is_running = dtf_partial_gradients is not None, True
        try:
            summing = summing_gradients(_slots_of(self._block, dtf_partial_gradients or ()), self._axis)
            return blocks.call_replacing(summing, forward, *args, **kwargs)
        finally:
            self.sequence.is_running = False
