"""What every island knows of the others. Pure, and the same on all of them, since it follows from the rounds alone."""

import heapq
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from dtf.link.rounds import Seat

#: Speeds that change by less leave the shares as they are, and so what has been loaded ahead.
_NOTICEABLE = 0.05
#: How many times larger than usual a blob's largest value may be.
ABSURD = 1000
_MOST_STRIKES, _FORGIVENESS = 2.5, 0.99


@dataclass
class Roster:
    #: By island: the samples a second by which they are dealt.
    speeds: dict[int, float] = field(default_factory=dict)
    #: By island: its bad blobs, which are slowly forgiven.
    strikes: dict[int, float] = field(default_factory=dict)
    #: By what was sent: its largest value lately, as for a whole batch.
    usual: dict[str, float] = field(default_factory=dict)
    #: The kinds of device and build that have stepped the weights.
    kinds: list[str] = field(default_factory=list)
    #: Whether the islands compare their weights in the next step.
    compares: bool = False

    def is_barred(self, island: int) -> bool:
        return self.strikes.get(island, 0) >= _MOST_STRIKES

    def strike(self, island: int) -> None:
        self.strikes[island] = self.strikes.get(island, 0) + 1

    def able(self, members: Sequence[Seat], without: Collection[int] = ()) -> list[Seat]:
        """Those to whom samples can be dealt. Those `without` only if there is nobody else."""
        trusted = [seat for seat in members if not self.is_barred(seat.island)]
        return [seat for seat in trusted if seat.island not in without] or trusted or list(members)

    def deal(self, places: range, grain: int, seats: Sequence[Seat]) -> dict[int, range]:
        """A run of `places` for each island, in whole grains, so that the last to finish does so soonest.

        One whose speed is not known gets a grain for each rank, to measure it on.
        """
        left, counts = -(-len(places) // grain), dict.fromkeys((seat.island for seat in seats), 0)
        speeds = {seat.island: self.speeds[seat.island] for seat in seats if seat.island in self.speeds}
        for seat in seats if speeds else ():
            if seat.island not in speeds:
                counts[seat.island] = min(seat.ranks, left // 2)
                left -= counts[seat.island]
        speeds = speeds or {seat.island: float(seat.ranks) for seat in seats}
        whole = sum(map(int, (scaled := {it: speed * 2**20 + 1 for it, speed in speeds.items()}).values()))
        counts |= {island: left * int(speed) // whole for island, speed in scaled.items()}
        queue = [((counts[island] + 1) / speed, order, island) for order, (island, speed) in enumerate(speeds.items())]
        heapq.heapify(queue)
        for _ in range(left - sum(counts[island] for island in speeds)):
            _, order, island = queue[0]
            counts[island] += 1
            heapq.heapreplace(queue, ((counts[island] + 1) / speeds[island], order, island))
        dealt, start = {}, 0
        for island, count in counts.items():
            dealt[island] = places[start : (start := start + count * grain)]
        return dealt

    def hear(self, speeds: Mapping[int, float | None], members: Sequence[Seat]) -> None:
        """After a round, with what its islands have said of themselves."""
        known = {it.island: speed for it in members if (speed := speeds.get(it.island, self.speeds.get(it.island)))}
        if known.keys() != self.speeds.keys() or any(
            abs(speed / self.speeds[island] - 1) > _NOTICEABLE for island, speed in known.items()
        ):
            self.speeds = known

    def absurd(self, name: str, sizes: Mapping[int, float]) -> set[int]:
        """The islands whose largest value is far beyond both the usual one and most others' in this round."""
        found = set()
        for island, size in sizes.items():
            others = [it for other, it in sizes.items() if other != island]
            measure = max(self.usual.get(name, 0.0), statistics.median_low(others or [0.0]))
            found |= {island} if measure and size > ABSURD * measure else set()
        return found

    def accept(self, name: str, sizes: Collection[float]) -> None:
        self.usual[name] = max(0.9 * self.usual.get(name, 0.0), statistics.median_low(sizes))
        self.strikes = {
            island: strikes if strikes >= _MOST_STRIKES else strikes * _FORGIVENESS
            for island, strikes in self.strikes.items()
            if strikes > 0.01
        }
