"""What an island knows of the job's members, and how a batch is divided by that."""

import heapq
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from dtf.rpc.island import Seat
from dtf.wan.client import RoundClient
from dtf.wan.monitoring import TrafficMonitor

#: Speeds that change by less leave the shares as they are, and so what has been loaded ahead.
_NOTICEABLE = 0.05
#: How many times larger than usual a blob's largest value may be.
OUTLIER_FACTOR = 1000
_MOST_STRIKES, _FORGIVENESS = 2.5, 0.99


@dataclass
class MemberStats:
    """The islands' speeds and faults. They follow from the rounds alone, so every island has the same.

    Checkpoints store the fields by name.
    """

    #: By island: the samples a second by which its share of a batch is set.
    speeds: dict[int, float] = field(default_factory=dict)
    #: By island: its bad blobs, which are slowly forgiven.
    strikes: dict[int, float] = field(default_factory=dict)
    #: By the name of a payload: its recent largest value, scaled to a whole batch.
    usual: dict[str, float] = field(default_factory=dict)
    #: The kinds of device and build that have stepped the weights.
    kinds: list[str] = field(default_factory=list)
    #: Whether the islands compare their weights in the next step.
    compares: bool = False

    def is_banned(self, island: int) -> bool:
        """Whether the island has sent so many bad blobs that no further one counts."""
        return self.strikes.get(island, 0) >= _MOST_STRIKES

    def strike(self, island: int) -> None:
        """Count a bad blob."""
        self.strikes[island] = self.strikes.get(island, 0) + 1

    def eligible(self, members: Sequence[Seat], without: Collection[int] = ()) -> list[Seat]:
        """The members that can be assigned samples. Those in `without` are used only if there is no other."""
        trusted = [seat for seat in members if not self.is_banned(seat.island)]
        return [seat for seat in trusted if seat.island not in without] or trusted or list(members)

    def assign(self, places: range, grain: int, seats: Sequence[Seat]) -> dict[int, range]:
        """A range of `places` for each island, in multiples of `grain`, so that the slowest finishes soonest.

        An island whose speed is not known gets one grain for each rank, to measure it on.
        """
        left, counts = -(-len(places) // grain), dict.fromkeys((seat.island for seat in seats), 0)
        speeds = {seat.island: self.speeds[seat.island] for seat in seats if seat.island in self.speeds}
        for seat in seats if speeds else ():
            if seat.island not in speeds:
                counts[seat.island] = min(seat.ranks, left // 2)
                left -= counts[seat.island]
        speeds = speeds or {seat.island: float(seat.ranks) for seat in seats}
        whole = sum(map(int, (scaled := {island: speed * 2**20 + 1 for island, speed in speeds.items()}).values()))
        counts |= {island: left * int(speed) // whole for island, speed in scaled.items()}
        queue = [((counts[island] + 1) / speed, order, island) for order, (island, speed) in enumerate(speeds.items())]
        heapq.heapify(queue)
        for _ in range(left - sum(counts[island] for island in speeds)):
            _, order, island = queue[0]
            counts[island] += 1
            heapq.heapreplace(queue, ((counts[island] + 1) / speeds[island], order, island))
        assigned, start = {}, 0
        for island, count in counts.items():
            assigned[island] = places[start : (start := start + count * grain)]
        return assigned

    def update_speeds(self, speeds: Mapping[int, float | None], members: Sequence[Seat]) -> None:
        """After a round, take the speeds that its islands have reported."""
        known = {
            seat.island: speed for seat in members if (speed := speeds.get(seat.island, self.speeds.get(seat.island)))
        }
        if known.keys() != self.speeds.keys() or any(
            abs(speed / self.speeds[island] - 1) > _NOTICEABLE for island, speed in known.items()
        ):
            self.speeds = known

    def outliers(self, name: str, sizes: Mapping[int, float]) -> set[int]:
        """The islands whose largest value is far beyond both the usual one and most others' in this round."""
        found = set()
        for island, size in sizes.items():
            others = [theirs for other, theirs in sizes.items() if other != island]
            measure = max(self.usual.get(name, 0.0), statistics.median_low(others or [0.0]))
            if measure and size > OUTLIER_FACTOR * measure:
                found.add(island)
        return found

    def record_accepted(self, name: str, sizes: Collection[float]) -> None:
        """After a round, take the largest values of its accepted payloads, and forgive a little of each strike."""
        self.usual[name] = max(0.9 * self.usual.get(name, 0.0), statistics.median_low(sizes))
        self.strikes = {
            island: strikes if strikes >= _MOST_STRIKES else strikes * _FORGIVENESS
            for island, strikes in self.strikes.items()
            if strikes > 0.01
        }


class Membership:
    """Which islands are in the job, and how far each is trusted."""

    def __init__(self, client: RoundClient) -> None:
        self.client, self.stats, self.traffic = client, MemberStats(), TrafficMonitor(client)

    def shares_by_ranks(self) -> dict[int, float]:
        """By island, its fraction of the job's ranks."""
        members = self.client.members
        size = sum(member.ranks for member in members)
        return {member.island: member.ranks / size for member in members}

    def believed(self, doubted: Collection[int] = ()) -> list[int]:
        """The islands whose values count even if extreme: a lone island, or those that redo `doubted` ones' work."""
        eligible = self.stats.eligible(self.client.members, doubted)
        return [seat.island for seat in eligible if doubted or len(eligible) == 1]

    def blame(self, seat: Seat, fault: str) -> None:
        """Count a bad blob against an island, which leaves the job at its third."""
        self.stats.strike(seat.island)
        if seat == self.client.seat and self.stats.is_banned(seat.island):
            self.client.quit("failed", f"{seat.name} has sent three bad blobs, of which the last {fault}")
