"""Synchronous data parallelism across islands."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from dtf.comm.coordinator import Used
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.rpc.island import Seat
from dtf.wan.aggregator import Verdict
from dtf.wan.batch_assigner import BatchAssigner
from dtf.wan.gradients import GradientSum, coordinator_of
from dtf.wan.membership import Membership
from dtf.wan.report import Report


class _Pending(NamedTuple):
    """Samples whose gradients are not in the sum yet."""

    places: range
    #: The island that had them last.
    island: int | None = None
    #: An island and its blob's fault, if other islands are to show whether the samples caused the fault.
    doubt: tuple[Seat, str] | None = None


class SyncSGD:
    """Sums the gradients of one inner loop. That takes a round, and one more for each lost or refused blob."""

    def __init__(
        self, membership: Membership, assigner: BatchAssigner, grad_syncs: Sequence[GradSync], samples: int | None
    ) -> None:
        """With no `samples`, each rank brings its own, and a missing island's cannot be made up for."""
        self._membership, self._assigner, self._samples = membership, assigner, samples
        self._statistics = [coordinator_of(grad_sync).statistics for grad_sync in grad_syncs]
        for statistics in self._statistics:
            statistics.remember()
        self.gradients = GradientSum(membership, grad_syncs)
        self._pending = deque([_Pending(range(samples or 0))])
        self._assigned: dict[int, range] = {}

    @property
    def is_over(self) -> bool:
        return not self._pending or self.gradients.aggregator.is_non_finite

    def begin(self) -> range:
        """Assign the next pending samples, and return this island's positions."""
        pending = self._pending[0]
        self._assigned = self._assigner.assign(pending.places, () if pending.island is None else [pending.island])
        for statistics in self._statistics:
            statistics.rewind()
        return self._assigner.own(self._assigned)

    def end(self, what: str, used: Used, report: Report) -> Verdict:
        """Exchange the gradients of those samples. The samples of blobs that are not accepted are pending again."""
        pending, membership = self._pending.popleft(), self._membership
        shares = (
            {island: len(part) / self._samples for island, part in self._assigned.items()}
            if self._samples
            else membership.shares_by_ranks()
        )
        believed = membership.believed([pending.doubt[0].island] if pending.doubt else [])
        places = {island: part.start for island, part in self._assigned.items()}
        verdict = self.gradients.add(what, used, 1.0, report, shares, places=places, believed=believed)
        doubts = {seat.island: (seat, fault) for seat, fault in verdict.doubted.items()}
        missing = [(island, part) for island, part in self._assigned.items() if part and island not in verdict.accepted]
        carried = None if verdict.is_confirmed else pending.doubt
        self._pending += [_Pending(part, island, doubts.pop(island, carried)) for island, part in missing]
        for doubt in [*doubts.values(), *([carried] if carried and not missing else [])]:
            membership.blame(*doubt)
        return verdict
