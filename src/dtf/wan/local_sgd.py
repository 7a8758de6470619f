"""Where islands step their own optimizers and send the changes: the steps from one round to the next.

The samples of an island whose blob does not count are *owed*, and are dealt again with the next step's.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch.optim import Optimizer

from dtf.link.rounds import Seat
from dtf.log import get_logger
from dtf.parallel.across import send_updates, shares_by_ranks
from dtf.parallel.optimizer import Guard
from dtf.parallel.tally import Fleet, Verdict
from dtf.rounds.note import Note
from dtf.train.data import Share
from dtf.train.dealing import Dealer, Lot


class LocalSteps:
    def __init__(
        self,
        fleet: Fleet,
        dealer: Dealer,
        optimizers: Sequence[Optimizer],
        count: int,
        note: Callable[[], Note],
        hear: Callable[[Verdict], None],
    ) -> None:
        """There is a round every `count` steps. `note` gives what goes with a blob, and `hear` takes each result."""
        self._fleet, self._dealer, self._optimizers, self._count = fleet, dealer, optimizers, count
        self._note, self._hear = note, hear
        #: The steps since the last round.
        self.unsent = 0
        self._number: int | None = None
        self._share: Share
        #: By island, what it has been dealt in them.
        self._spent: defaultdict[int, list[Lot]] = defaultdict(list)
        self._owed: list[Lot] = []
        #: Those whose updates were refused for their values: in this round, and in the one whose samples it repeats.
        self._doubted: dict[Seat, str] = {}
        self._on_trial: dict[Seat, str] = {}

    @property
    def is_settled(self) -> bool:
        return not (self.unsent or self._owed or self._on_trial)

    def begin_step(self, number: int, share: Share, *, is_last: bool) -> None:
        if number == self._number:  # The loop was left in this step, which is now dealt anew.
            self._owed = [lot for lot in self._owed if lot[0] is not self._share]
        self._number, self._share, self.unsent = number, share, self.unsent + 1
        self._is_due = self.unsent >= self._count or is_last
        self._waiting = list(self._optimizers) if self._is_due else []
        self._missed: set[int] = set()
        self._lots: list[Lot] | None = None

    def deal(self) -> list[Lot]:
        """This island's samples. Once a step, however often it is iterated."""
        if self._lots is None:
            self._lots, lots, self._owed = [], [*self._owed, (self._share, range(self._share.samples))], []
            doubted = [seat.island for seat in self._on_trial]
            for share, places in lots:
                for at, part in (dealt := self._dealer.deal(places, () if share is self._share else doubted)).items():
                    self._spent[at].append((share, part))
                self._lots.append((share, self._dealer.own(dealt)))
        return self._lots

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if not self._is_due:
            return
        self._waiting = [it for it in self._waiting if it is not optimizer]
        counts = {at: sum(len(places) for _, places in lots) for at, lots in self._spent.items()}
        shares = {at: count / sum(counts.values()) for at, count in counts.items()} or shares_by_ranks()
        believed = self._fleet.believed([it.island for it in self._on_trial])
        what, replicas = f"the update of step {self._number}", Guard.of(optimizer).in_order
        verdict = send_updates(what, optimizer, replicas, self._note(), shares, believed)
        self._doubted |= verdict.doubted
        self._on_trial = {} if verdict.is_confirmed else self._on_trial
        self._missed |= shares.keys() - verdict.accepted.keys()
        self._hear(verdict)

    def end_step(self) -> None:
        if not self._is_due:
            return
        while self._waiting:  # The script has passed over it, perhaps on this island alone.
            self.after_optimizer(self._waiting[0])
        self._owed += [lot for at, lots in self._spent.items() if at in self._missed for lot in lots if lot[1]]
        for seat, fault in self._on_trial.items():
            self._fleet.blame(seat, fault)
        self._spent, self.unsent, self._on_trial, self._doubted = defaultdict(list), 0, self._doubted, {}

    def leave(self) -> bool:
        """At a `break` or an exception. Returns whether the steps since the last round must be undone.

        There can be no round for them: this island may be leaving alone, and would put the others out of step.
        """
        if self.unsent and self._is_due and not self._waiting:
            self.end_step()
        if self.unsent:
            self._owed += [lot for lots in self._spent.values() for lot in lots if lot[1]]
            self._spent = defaultdict(list)
        return bool(self.unsent)

    def end_steps(self) -> None:
        if self.unsent:  # A stream has ended between two rounds.
            self._is_due, self._waiting = True, list(self._optimizers)
            self.end_step()
        if lost := sum(len(places) for _, places in self._owed):
            text = "An island was lost in the run's last round, so %d of the samples were not trained on."
            get_logger().warning(text, lost)
        self._owed = []
