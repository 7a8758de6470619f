"""Local SGD: islands step their own optimizers, and every few steps average the changes (Stich, 2019).

The samples of an island whose blob does not count are *owed*, and are assigned again with the next step's.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence

from torch.optim import Optimizer

from dtf.data.sources import RankBatch
from dtf.log import get_logger
from dtf.parallel.ddp.grad_sync import in_order
from dtf.parallel.optimizer import OptimizerGuard
from dtf.rpc.island import Seat
from dtf.wan.aggregator import Verdict
from dtf.wan.batch_assigner import Assignment, BatchAssigner
from dtf.wan.gradients import send_updates
from dtf.wan.membership import Membership
from dtf.wan.report import Report


class LocalSGD:
    """Tracks the steps from one round of updates to the next."""

    def __init__(
        self,
        membership: Membership,
        assigner: BatchAssigner,
        optimizers: Sequence[Optimizer],
        count: int,
        make_report: Callable[[], Report],
        on_verdict: Callable[[Verdict], None],
    ) -> None:
        """There is a round every `count` steps. `make_report` gives what goes with a blob."""
        self._membership, self._assigner, self._optimizers, self._count = membership, assigner, optimizers, count
        self._make_report, self._on_verdict = make_report, on_verdict
        #: The steps since the last round.
        self.unsent = 0
        self._number: int | None = None
        self._batch: RankBatch
        #: By island, the samples that it was assigned in those steps.
        self._unsent_samples: defaultdict[int, list[Assignment]] = defaultdict(list)
        self._owed: list[Assignment] = []
        #: Islands whose updates were refused for extreme values: in this round, and in the one before, whose samples
        #: other islands now train on again.
        self._doubted: dict[Seat, str] = {}
        self._rechecked: dict[Seat, str] = {}

    @property
    def is_settled(self) -> bool:
        """Whether all islands have the same weights, and no sample is owed."""
        return not (self.unsent or self._owed or self._rechecked)

    def begin_step(self, number: int, batch: RankBatch, *, is_last: bool) -> None:
        """Count a step, and decide whether it ends with a round."""
        if number == self._number:  # The loop was left in this step, whose samples are now assigned anew.
            self._owed = [assignment for assignment in self._owed if assignment[0] is not self._batch]
        self._number, self._batch, self.unsent = number, batch, self.unsent + 1
        self._is_due = self.unsent >= self._count or is_last
        self._waiting = list(self._optimizers) if self._is_due else []
        self._missed: set[int] = set()
        self._assignments: list[Assignment] | None = None

    def assign(self) -> list[Assignment]:
        """This island's samples. They are assigned once in a step, however often the step is iterated."""
        if self._assignments is None:
            todo = [*self._owed, (self._batch, range(self._batch.samples))]
            self._assignments, self._owed = [], []
            doubted = [seat.island for seat in self._rechecked]
            for batch, places in todo:
                assigned = self._assigner.assign(places, () if batch is self._batch else doubted)
                for island, part in assigned.items():
                    self._unsent_samples[island].append((batch, part))
                self._assignments.append((batch, self._assigner.own(assigned)))
        return self._assignments

    def after_optimizer(self, optimizer: Optimizer) -> None:
        """If a round is due, exchange the updates of that optimizer's parameters."""
        if not self._is_due:
            return
        self._waiting = [other for other in self._waiting if other is not optimizer]
        counts = {island: _count(assignments) for island, assignments in self._unsent_samples.items()}
        total = sum(counts.values())
        shares = {island: count / total for island, count in counts.items()} or self._membership.shares_by_ranks()
        believed = self._membership.believed([seat.island for seat in self._rechecked])
        what, grad_syncs = f"the update of step {self._number}", in_order(OptimizerGuard.of(optimizer).grad_syncs)
        verdict = send_updates(self._membership, what, optimizer, grad_syncs, self._make_report(), shares, believed)
        self._doubted |= verdict.doubted
        self._rechecked = {} if verdict.is_confirmed else self._rechecked
        self._missed |= shares.keys() - verdict.accepted.keys()
        self._on_verdict(verdict)

    def end_step(self) -> None:
        """If a round was due, finish it, and note which samples are owed."""
        if not self._is_due:
            return
        while self._waiting:  # The script has skipped its step, perhaps on this island alone.
            self.after_optimizer(self._waiting[0])
        self._owe(self._missed)
        for seat, fault in self._rechecked.items():
            self._membership.blame(seat, fault)
        self.unsent, self._rechecked, self._doubted = 0, self._doubted, {}

    def leave(self) -> bool:
        """At a `break` or an exception. Returns whether the steps since the last round must be undone.

        There can be no round for them: this island may be leaving alone, and would put the others out of step.
        """
        if self.unsent and self._is_due and not self._waiting:
            self.end_step()
        if self.unsent:
            self._owe(self._unsent_samples)
        return bool(self.unsent)

    def end_run(self) -> None:
        """Send what is unsent, and warn of samples that are still owed."""
        if self.unsent:  # A stream has ended between two rounds.
            self._is_due, self._waiting = True, list(self._optimizers)
            self.end_step()
        if lost := _count(self._owed):
            text = "An island was lost in the run's last round, so %d of the samples were not trained on."
            get_logger().warning(text, lost)
        self._owed = []

    def _owe(self, lost: Container[int]) -> None:
        """Forget the unsent samples, and owe those of the `lost` islands."""
        for island, assignments in self._unsent_samples.items():
            if island in lost:
                self._owed += [(batch, places) for batch, places in assignments if places]
        self._unsent_samples = defaultdict(list)


def _count(assignments: list[Assignment]) -> int:
    return sum(len(places) for _, places in assignments)
