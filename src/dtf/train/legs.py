"""One inner loop across islands. It has a further *leg* for each run of samples whose blob has not been accepted."""

from collections import deque
from typing import NamedTuple

from dtf.link.rounds import Seat
from dtf.parallel.across import Gradients, Used, shares_by_ranks
from dtf.parallel.tally import Fleet, Verdict
from dtf.rounds.note import Note
from dtf.train.dealing import Dealer
from dtf.train.trainees import Trainees


class _Gap(NamedTuple):
    places: range
    #: The island that had them last.
    island: int | None = None
    #: Its seat and its fault, if other islands are to show whether that was the samples'.
    doubt: tuple[Seat, str] | None = None


class Legs:
    def __init__(self, fleet: Fleet, dealer: Dealer, trainees: Trainees, samples: int | None) -> None:
        """With no `samples`, each rank brings its own, and a missing island's cannot be made up for."""
        self._fleet, self._dealer, self._samples = fleet, dealer, samples
        self._statistics = [it.crossing.statistics for it in trainees.replicas if it.crossing]
        for statistics in self._statistics:
            statistics.remember()
        self.gradients = Gradients(trainees.replicas)
        self._gaps = deque([_Gap(range(samples or 0))])
        self._dealt: dict[int, range] = {}

    @property
    def is_over(self) -> bool:
        return not self._gaps or self.gradients.tally.is_spoilt

    def begin(self) -> range:
        """This island's places in the next leg."""
        gap = self._gaps[0]
        self._dealt = self._dealer.deal(gap.places, () if gap.island is None else [gap.island])
        for statistics in self._statistics:
            statistics.rewind()
        return self._dealer.own(self._dealt)

    def end(self, what: str, used: Used, note: Note) -> Verdict:
        gap, fleet = self._gaps.popleft(), self._fleet
        shares = {at: len(it) / self._samples for at, it in self._dealt.items()} if self._samples else shares_by_ranks()
        believed = fleet.believed([gap.doubt[0].island] if gap.doubt else [])
        places = {at: it.start for at, it in self._dealt.items()}
        verdict = self.gradients.add(what, used, 1.0, note, shares, places=places, believed=believed)
        doubts = {seat.island: (seat, fault) for seat, fault in verdict.doubted.items()}
        missing = [(at, it) for at, it in self._dealt.items() if it and at not in verdict.accepted]
        carried = None if verdict.is_confirmed else gap.doubt
        self._gaps += [_Gap(it, at, doubts.pop(at, carried)) for at, it in missing]
        for doubt in [*doubts.values(), *([carried] if carried and not missing else [])]:
            fleet.blame(*doubt)
        return verdict
