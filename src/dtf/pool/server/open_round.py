"""The open round of a job: who takes part, and when it closes. Pure: times come as arguments.

Only outcomes are stored. After a restart the islands send the rest again.
"""

from collections import Counter
from collections.abc import Collection

from dtf.rpc.island import Seat
from dtf.wan.protocol import Kind, Label, Outcome


class OpenRound:
    """The round that is collecting blobs: its members, the blobs that have come, and the islands that ask to join."""

    def __init__(self, number: int, members: list[Seat], kind: Kind) -> None:
        """`kind` is the kind of the previous round."""
        self.number, self.members, self.kind = number, members, kind
        self._labels: dict[int, Label] = {}
        self._newcomers: dict[int, Seat] = {}
        self._deadline: float | None = None
        self._patience_s = 0.0
        #: An island that is late again and again costs the others a deadline each time, so it waits ever longer.
        self._times_late = Counter[int]()
        self._barred_until: dict[int, float] = {}

    def awaits(self, island: int) -> bool:
        """Whether `island` is a member whose blob has not arrived."""
        return island not in self._labels and any(seat.island == island for seat in self.members)

    def hand_in(self, label: Label, kind: Kind, patience_s: float | None, now: float) -> None:
        """Record that a member's whole blob has arrived. The first blob that has a `patience_s` sets the deadline."""
        if not self.awaits(label.island):
            return
        self.kind = kind if not self._labels or self.kind == "elastic" else self.kind
        self._labels[label.island] = label
        if self._deadline is None and patience_s is not None:
            self._deadline, self._patience_s = now + patience_s, patience_s

    def request_join(self, seat: Seat, kind: Kind = "elastic") -> None:
        """An island that has replayed every earlier round asks to join. It cannot once the run's loop has ended."""
        if seat not in self.members and kind == "elastic":
            self._newcomers[seat.island] = seat
        elif seat not in self.members and not self._labels:
            self.kind = kind

    def lacks(self, gone: Collection[int]) -> list[Seat]:
        """The members that are `gone`, and without which the round cannot close."""
        is_strict = bool(self._labels) and self.kind != "elastic"
        return [seat for seat in self.members if is_strict and seat.island in gone and self.awaits(seat.island)]

    def judge(self, gone: Collection[int], now: float, *, may_be_empty: bool = True) -> Outcome | None:
        """The round's outcome, or None if it cannot close yet. An outcome with no blob hands the job to newcomers."""
        labels = [self._labels[seat.island] for seat in self.members if seat.island in self._labels]
        if self.kind != "elastic":
            return Outcome(labels, self.members) if labels and len(labels) == len(self.members) else None
        is_overdue = self._deadline is not None and now >= self._deadline
        if not is_overdue and any(self.awaits(seat.island) and seat.island not in gone for seat in self.members):
            return None
        staying = [seat for seat in self.members if seat.island in self._labels and seat.island not in gone]
        joining = [
            seat
            for seat in self._newcomers.values()
            if seat.island not in gone and (not staying or now >= self._barred_until.get(seat.island, now))
        ]
        if not (staying or joining) or not (labels or may_be_empty):
            return None
        return Outcome(labels, staying + joining)

    def advance(self, outcome: Outcome, now: float) -> None:
        """Open the next round. Call this once `outcome` is stored."""
        for seat in self.members:
            if self.awaits(seat.island):
                self._barred_until[seat.island] = now + self._patience_s * (2 ** self._times_late[seat.island] - 1)
                self._times_late[seat.island] = min(self._times_late[seat.island] + 1, 6)
        self.number, self.members = self.number + 1, outcome.members
        self._labels, self._newcomers, self._deadline = {}, {}, None
