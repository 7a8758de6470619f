"""The sum of the islands' gradients or updates, over one round or several, without the blobs that are bad.

Every island judges the very same bytes, its own too, by arithmetic that does not round. So all reach one verdict.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dtf.comm.islands import Delivery, Islands
from dtf.comm.world import island
from dtf.compress.memory import Memory
from dtf.errors import UsageError
from dtf.link import control
from dtf.link.rounds import Seat
from dtf.log import get_logger
from dtf.parallel.crossing import FlatParameters
from dtf.rounds import drift
from dtf.rounds.advice import Adviser
from dtf.rounds.note import Note
from dtf.rounds.roster import ABSURD, Roster

_NOT_FINITE, _ABSURD = "holds a value that is not finite", f"holds a value over {ABSURD} times the usual largest"
_DRIFTED = "comes from weights that have drifted from the others'"

log = get_logger()


class Fleet:
    """What outlasts a sum."""

    def __init__(self, islands: Islands) -> None:
        self.islands, self.roster, self.adviser = islands, Roster(), Adviser(islands)

    @staticmethod
    @functools.cache
    def of(islands: Islands) -> "Fleet":
        return Fleet(islands)

    def believed(self, doubted: Collection[int] = ()) -> list[int]:
        """The islands whose values count whatever they are: one that is alone, or those that check on the `doubted`."""
        able = self.roster.able(self.islands.members, doubted)
        return [seat.island for seat in able if doubted or len(able) == 1]

    def blame(self, seat: Seat, fault: str) -> None:
        self.roster.strike(seat.island)
        if seat == self.islands.seat and self.roster.is_barred(seat.island):
            self.islands.quit("failed", f"{seat.name} has sent three bad blobs, of which the last {fault}")


@dataclass
class Verdict:
    accepted: dict[int, Note] = field(default_factory=dict)
    #: Blobs that are well formed, and whose values may be the samples' fault.
    doubted: dict[Seat, str] = field(default_factory=dict)
    #: Whether such values came where they were to be believed.
    is_confirmed: bool = False


class Tally:
    def __init__(self, fleet: Fleet, flats: Sequence[FlatParameters]) -> None:
        self._fleet, self.flats = fleet, flats
        self.weight, self.used = 0.0, [0] * len(flats)
        #: Whether the gradients are truly not finite, so that the step is to be skipped.
        self.is_spoilt = False
        self._buffers: list[tuple[int, list[Any]]] = []

    def add(
        self,
        what: str,
        payloads: Sequence[torch.Tensor | None],
        note: Note,
        shares: Mapping[int, float],
        *,
        places: Mapping[int, int] | None = None,
        believed: Collection[int] = (),
    ) -> Verdict:
        """One round. `shares` say how much of the whole each island was to send, and `places` in which order."""
        islands, roster, before = self._fleet.islands, self._fleet.roster, self._fleet.islands.members
        buffers = [flat.crossing.statistics.take() for flat in self.flats]
        self._fleet.adviser.before_round()
        islands.note_pace()
        sent = islands.exchange(what, {"note": note.to_json(), "payloads": list(payloads), "buffers": buffers})
        self._fleet.adviser.after_round(self.flats[0].crossing.codec if self.flats else None)
        sent = [it for it in sent if not roster.is_barred(it.seat.island)]
        reports = control.current().on_first(what, lambda: list(map(self._inspect, sent)))
        notes = {it.seat.island: Note.parse(said) for it, (_, said, _) in zip(sent, reports, strict=True) if said}
        faults = {it.seat.island: fault for it, (fault, _, _) in zip(sent, reports, strict=True) if fault}
        sizes = {
            it.seat.island: [size and size / shares[it.seat.island] for size in largest]
            for it, (fault, _, largest) in zip(sent, reports, strict=True)
            if not fault and shares.get(it.seat.island)
        }
        faults |= dict.fromkeys(self._compare(notes), _DRIFTED)
        for number, flat in enumerate(self.flats):
            column = {at: size for at, it in sizes.items() if at not in faults and (size := it[number]) is not None}
            faults |= dict.fromkeys(roster.absurd(flat.name, column), _ABSURD)
        verdict = Verdict()
        for it in sent:
            fault, at = faults.get(it.seat.island), it.seat.island
            is_believed = (at in believed and fault in (_NOT_FINITE, _ABSURD)) or (
                fault == _NOT_FINITE and notes[at].may_overflow
            )
            if fault and not is_believed:
                self._refuse(it.seat, fault, what, verdict)
                continue
            verdict.accepted[at], verdict.is_confirmed = notes[at], verdict.is_confirmed or is_believed
            if fault == _NOT_FINITE:
                self.is_spoilt = True
                self._forget_residuals()
                continue
            if fault and it.seat == islands.seat:  # What is left of the spike would be taken for its own fault.
                self._forget_residuals()
            if shares.get(at):
                self._take(it, notes[at], (places or {}).get(at, 0))
        for number, flat in enumerate(self.flats):
            if good := [size for at, it in sizes.items() if at in verdict.accepted and (size := it[number])]:
                roster.accept(flat.name, good)
        roster.hear({at: it.speed for at, it in notes.items()}, islands.members)
        # The first step of a newcomer is a time to compare.
        roster.compares |= any(it.wants_comparison for it in notes.values()) or not {*islands.members} <= {*before}
        return verdict

    def settle_buffers(self) -> None:
        """On all ranks, after the last round."""
        in_order = [buffers for _, buffers in sorted(self._buffers, key=lambda it: it[0])]
        for number, flat in enumerate(self.flats):
            if (statistics := flat.crossing.statistics).has_any:
                statistics.rewind()
                sent = [it[number] for it in in_order]
                statistics.load(self._fleet.islands.share("the buffers", functools.partial(statistics.merge, sent)))

    def _inspect(self, delivery: Delivery) -> tuple[str | None, Any, list[float | None]]:
        """Its fault, its note, and for each model its largest value."""
        if delivery.fault:
            return delivery.fault, None, []
        try:
            note, largest = Note.parse(delivery.value["note"]), list[float | None]()
            parts = zip(self.flats, note.used, delivery.value["payloads"], delivery.value["buffers"], strict=True)
            is_finite = True
            for flat, _, payload, buffers in parts:
                is_finite &= flat.crossing.statistics.check(buffers)
                largest.append(None if payload is None else flat.largest(payload))
        except Exception as error:  # A script's own codec can raise anything.
            is_ours = type(error) is ValueError and str(error).startswith("has ")
            return str(error) if is_ours else "cannot be read", None, []
        is_finite &= all(size is None or math.isfinite(size) for size in largest)
        return None if is_finite else _NOT_FINITE, note.to_json(), largest

    def _compare(self, notes: Mapping[int, Note]) -> set[int]:
        roster = self._fleet.roster
        if len({note.mark for note in notes.values()}) > 1:
            raise UsageError(
                "The islands' streams differ. One that shards itself cannot follow islands that come and go: "
                "give every rank the whole stream, with any generator of its own seeded alike."
            )
        fingerprints = {at: note.weights for at, note in notes.items() if note.weights}
        roster.kinds = sorted({*roster.kinds, *(it.kind for it in fingerprints.values())})
        return drift.drifted(fingerprints, by_digest=len(roster.kinds) == 1)

    def _refuse(self, seat: Seat, fault: str, what: str, verdict: Verdict) -> None:
        log.warning("In %s, the blob of %s %s, and is left out.", what, seat.name, fault)
        if seat == self._fleet.islands.seat:
            self._forget_residuals()
            if fault == _DRIFTED:
                self._fleet.islands.quit("broken", "its weights had drifted, so it starts again from the checkpoint")
        if fault in (_NOT_FINITE, _ABSURD):
            verdict.doubted[seat] = fault
        elif fault != _DRIFTED:
            self._fleet.blame(seat, fault)

    def _forget_residuals(self) -> None:
        for flat in self.flats:
            flat.crossing.memory = Memory()

    def _take(self, delivery: Delivery, note: Note, place: int) -> None:
        self.weight += note.weight
        self.used = [ours | theirs for ours, theirs in zip(self.used, note.used, strict=True)]
        if island().rank == 0:
            # Copies, or each would keep its whole blob alive.
            buffers = [{name: value.clone() for name, value in it.items()} for it in delivery.value["buffers"]]
            self._buffers.append((place, buffers))
            for flat, payload in zip(self.flats, delivery.value["payloads"], strict=True):
                if payload is not None:
                    flat.add(payload)
