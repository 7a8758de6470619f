"""Where to cut a model into stages, and which stages need each of its tensors."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from dtf.comm import compat
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.options import LayoutError, Pipeline


@dataclass(frozen=True)
class PipelinePlan:
    """A model's division into pipeline stages."""

    stack: Sequence[blocks.Block]
    #: The place in `stack` at which each stage begins, and then its length.
    bounds: Sequence[int]
    ranks: int
    #: For each name of a parameter or buffer, the ranks that hold it.
    holders: dict[str, frozenset[int]]
    #: For each such name, the one rank that owns the tensor.
    owners: dict[str, int]

    @property
    def stages(self) -> int:
        return len(self.bounds) - 1

    def runs(self, rank: int | None = None) -> list[Sequence[blocks.Block]]:
        """The blocks of each stage, or of each of one rank's."""
        runs = [self.stack[start:stop] for start, stop in itertools.pairwise(self.bounds)]
        return runs if rank is None else runs[rank :: self.ranks]


def make_plan(module: nn.Module, options: Pipeline, ranks: int) -> PipelinePlan:
    """Cut the model's blocks into stages, at `options.cuts` or so that their parameters are balanced."""
    stack = blocks.main_stack(module)
    places = {block.name: place for place, block in enumerate(stack)}
    if not stack:
        raise LayoutError("A pipeline needs an nn.Sequential, or a model with its blocks in an nn.ModuleList.")
    # A tensor outside the blocks goes with the block that was registered last before it, and a table with the first.
    place_of, costs, latest = {}, [0.0] * len(stack), 0
    for name, layer, _, tensor in blocks.slots(module):
        inside = places.get(blocks.enclosing(name, places) or "")
        latest = latest if inside is None else inside
        is_table = isinstance(layer, nn.Embedding)
        place_of[name] = 0 if is_table and inside is None else latest
        # A look-up costs memory but next to no time.
        if isinstance(tensor, nn.Parameter):
            costs[place_of[name]] += tensor.numel() * (0.1 if is_table else 1)
    if options.cuts is None:
        stages = ranks * (2 if options.schedule == "interleaved" else 1)
        if (usable := sum(map(bool, costs))) < stages:
            raise LayoutError(f"A pipeline of {stages} stages needs as many blocks, but the model has {usable}.")
        starts = balance(costs, stages)
    else:
        starts = _named_starts(options, places, ranks)
    shared = blocks.matching(options.shared, dict(module.named_modules()).keys() | place_of, "Pipeline(shared=...)")
    needs: dict[int, set[int]] = {}
    owners = {name: (bisect.bisect_right(starts, place) - 1) % ranks for name, place in place_of.items()}
    for name, layer, key, tensor in blocks.slots(module):
        # Any stage's code may read a buffer outside the blocks, and the code before them a block's small constants.
        is_constant = compat.is_non_persistent(layer, key) and tensor.numel() < 1 << 16
        is_outside = not blocks.enclosing(name, places)
        is_common = key in compat.buffer_table(layer) and (is_constant or is_outside)
        is_shared = is_common or any(blocks.within(name, outer) for outer in shared)
        needs.setdefault(id(tensor), set()).update(range(ranks) if is_shared else [owners[name]])
        # A last norm is often defined before the blocks, as OPT's is, and is cheap to hold twice.
        if "Norm" in type(layer).__name__ and not compat.buffer_table(layer) and is_outside and not place_of[name]:
            needs[id(tensor)].add(ranks - 1)
    holders = {name: frozenset(needs[id(tensor)]) for name, _, _, tensor in blocks.slots(module)}
    return PipelinePlan(stack, [*starts, len(stack)], ranks, holders, owners)


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """Where each stage begins, so that their costs are as even as they can be. Only the first begins with a 0."""
    sums = [0.0, *itertools.accumulate(costs)]
    first = next(place for place, cost in enumerate(costs) if cost)
    ends = [place for place, cost in enumerate(costs) if cost and place > first] + [len(costs)]
    # For each end: the dearest stage so far, the sum of squares, and the starts.
    best = {end: (sums[end], sums[end] ** 2, [0]) for end in ends}
    for _ in range(stages - 1):
        options = {
            end: [
                (max(most, sums[end] - sums[start]), squares + (sums[end] - sums[start]) ** 2, [*starts, start])
                for start, (most, squares, starts) in best.items()
                if start < end
            ]
            for end in ends
        }
        best = {end: min(found) for end, found in options.items() if found}
    return best[len(costs)][2]


def _named_starts(options: Pipeline, places: dict[str, int], ranks: int) -> list[int]:
    cuts = [options.cuts] if isinstance(options.cuts, str) else list(options.cuts or ())
    starts = [0, *(places.get(name, -1) for name in cuts)]
    if starts != sorted(set(starts)):
        names = list(places)
        raise UsageError(
            f"cuts must be blocks after the first, in order: some of {names[0]} to {names[-1]}, not {cuts}."
        )
    if len(starts) % ranks or (len(starts) > ranks) != (options.schedule == "interleaved"):
        wanted = f"a multiple of {ranks} above it" if options.schedule == "interleaved" else ranks
        raise UsageError(f"{len(cuts)} cut(s) make {len(starts)} stages, but the schedule needs {wanted}.")
    return starts
