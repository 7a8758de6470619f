"""What the replays of a bad step mean, and which ranks or samples they point to. Pure: it gets only numbers.

The idea is that of Megatron-LM's rerun state machine: a step that gives another result when it runs again shows faulty
hardware. Here a second replay must confirm the first, so that a script that is itself not repeatable blames no device.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dtf.parallel.ddp.norm_trace import Key, Kind

#: One rank's norms in one pass, in their order.
Trace = Mapping[Key, float]

#: Two norms are the same if they are this close. Kernels that are not deterministic stay far below it, even in bf16.
TOLERANCE = 0.02


class Difference(NamedTuple):
    """The first value that differs between two passes on one rank. It travels as a list."""

    kind: Kind
    label: str


class RankGroups(NamedTuple):
    """The ranks between which a wrong value can spread before the gradients are reduced."""

    #: The ranks of each group exchange tensors that no trace records, as tensor-parallel ranks do.
    stages: Sequence[Sequence[int]]
    #: Each of these joins the groups that form one pipeline.
    pipelines: Sequence[Sequence[int]]


class Diagnosis(NamedTuple):
    """The meaning of a first pass and two replays, of which the first replay gave another result than the pass."""

    #: Whether the two replays agree, so that their gradients can be trusted.
    is_confirmed: bool
    #: The faulty device belongs to one of these ranks. Empty if that cannot be known.
    suspects: list[int]


def first_difference(first: Trace, second: Trace) -> Difference | None:
    """The earliest value of the `first` pass that the `second` does not repeat."""
    # Some gradients, such as that of a key's bias, are nothing but rounding. So they count against the largest one.
    largest = [
        max(norms)
        for trace in (first, second)
        if (norms := [norm for key, norm in trace.items() if key.kind == "gradient" and math.isfinite(norm)])
    ]
    for key, value in first.items():
        floor = min(largest, default=0.0) if key.kind == "gradient" else 0.0
        if key in second and not _is_same(value, second[key], floor):
            return Difference(key.kind, key.label)
    return None


def _is_same(first: float, second: float, floor: float) -> bool:
    if not math.isfinite(first) or not math.isfinite(second):
        return math.isfinite(first) == math.isfinite(second)
    return abs(first - second) <= TOLERANCE * max(abs(first), abs(second), floor)


def differing_ranks(differences: Sequence[Difference | None]) -> list[int]:
    """The ranks that differ before the reduction. If there are none, those that differ after it."""
    kinds = {rank: difference.kind for rank, difference in enumerate(differences) if difference}
    return [rank for rank, kind in kinds.items() if kind != "reduced"] or list(kinds)


def find_suspects(differences: Sequence[Difference | None], groups: RankGroups) -> list[int]:
    """The fewest ranks among which a fault must have begun, from each rank's first difference; or none.

    A fault that comes into a group from outside shows first in something that one of the group's ranks has received.
    """
    differing = set(differing_ranks(differences))
    receivers = {rank for rank, difference in enumerate(differences) if difference and difference.kind == "received"}
    origins = [ranks for ranks in groups.stages if differing.intersection(ranks) and receivers.isdisjoint(ranks)]
    if len(origins) == 1:
        return list(origins[0])
    # The fault may have come back to its own group from another stage.
    pipelines = [ranks for ranks in groups.pipelines if differing.intersection(ranks)]
    return list(pipelines[0]) if len(pipelines) == 1 and differing - receivers else []


def diagnose(
    from_first: Sequence[Difference | None], between_replays: Sequence[Difference | None], groups: RankGroups
) -> Diagnosis:
    """From each rank's first difference between the pass and its first replay, and between the two replays."""
    suspects = find_suspects(from_first, groups)
    if not any(between_replays):
        return Diagnosis(True, suspects)
    # Only ranks that do repeat their results show that the script is repeatable.
    is_hardware = suspects == find_suspects(between_replays, groups) and len(suspects) < len(from_first)
    return Diagnosis(False, suspects if is_hardware else [])


def micro_batch_scores(trace: Trace, *, by_loss: bool) -> dict[int, float]:
    """By place, each micro-batch's loss, or else the most that it has added to the norm of a gradient.

    A score that is not finite becomes infinity. Micro-batches of weight 0 are left out, since theirs may well be NaN.
    """
    weighted = {key.place for key, weight in trace.items() if key.kind == "weight" and weight}
    scores: dict[int, float] = {}
    earlier: dict[str, float] = {}
    for key, value in trace.items():
        if key.place is None or key.place not in weighted or key.kind != ("loss" if by_loss else "gradient"):
            continue
        before = 0.0 if by_loss else earlier.get(key.label, 0.0)
        earlier[key.label] = value
        if math.isfinite(before):
            score = value - before if math.isfinite(value) else math.inf
            scores[key.place] = max(scores.get(key.place, -math.inf), score)
    return scores


def standing_out(scores: Mapping[int, float], usual: float) -> list[int]:
    """The places whose scores exceed the `usual` one by at least half as much as the highest does."""
    threshold = (usual + max(scores.values(), default=usual)) / 2
    return sorted(place for place, score in scores.items() if score >= threshold)
