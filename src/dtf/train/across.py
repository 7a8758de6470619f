"""A run's side of rounds: what each step sends, and when the islands may stop, save or compare their weights."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dtf.comm import compat
from dtf.comm.islands import Islands
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.link import control
from dtf.log import get_logger
from dtf.metrics.values import Entry, average, resolve
from dtf.parallel.across import Used, crossing_of
from dtf.parallel.tally import Fleet, Verdict
from dtf.rounds.drift import Fingerprint
from dtf.rounds.logbook import Logbook
from dtf.rounds.note import Note
from dtf.rounds.roster import Roster
from dtf.rounds.statistics import Sent
from dtf.store import manifest
from dtf.train.data import MicroBatch, Share
from dtf.train.dealing import Dealer, Lot
from dtf.train.legs import Legs
from dtf.train.local_steps import LocalSteps
from dtf.train.trainees import Trainees

#: Weights are compared this often, unless that would take more than this share of the time.
_COMPARE_EVERY_S, _COMPARING_SHARE = 20.0, 0.01

log = get_logger()


class Across:
    def __init__(self, islands: Islands, trainees: Trainees, micro_batch_size: int | None, local_steps: int) -> None:
        self.islands, self._fleet, self._trainees = islands, Fleet.of(islands), trainees
        self.dealer = Dealer(self._fleet, trainees, micro_batch_size)
        self._local_steps, self._logbook = local_steps, Logbook(islands)
        kinds = {crossing_of(it).sends_updates or local_steps > 1 for it in trainees.replicas if it.parameters}
        if len(kinds) > 1:
            raise UsageError('Across islands, all of a run\'s models use gradient_compression="sparse", or none does.')
        #: None where islands send gradients, which they do in `Legs`.
        self._updates: LocalSteps | None = None
        if True in kinds:
            note = partial(self._note, 0.0)
            self._updates = LocalSteps(self._fleet, self.dealer, trainees.optimizers, local_steps, note, self._hear)
        self._is_over = self._was_over = self._wants_to_stop = False
        self._compare_at = 0.0
        #: Each model's, as the last round left them.
        self._buffers: list[Sent] = []
        self._fingerprint: Fingerprint | None = None
        #: Whether the last inner loop's gradients are to change nothing.
        self.is_spoilt = False

    @property
    def is_settled(self) -> bool:
        """Whether all islands have the same weights, and no sample is owed."""
        return self._updates is None or self._updates.is_settled

    def join(self, settings: dict[str, Any], done: int, stored: dict[str, Any] | None) -> None:
        """Once the run has resumed. A checkpoint from these very rounds spares the replay of those before it."""
        is_ours = stored is not None and stored["log"] == self.islands.setup.log
        mine = {**settings, "local_steps": self._local_steps, "resumed at step": done}
        digests = (
            [] if is_ours else [it for replica in self._trainees.replicas for it in crossing_of(replica).digests()]
        )
        weights = control.current().on_first("the start of the run", hashlib.sha256(repr(digests).encode()).hexdigest)
        theirs = self.islands.meet("the start of the run", {**mine, "weights": weights})
        for other in theirs:
            if odd := [key for key in mine if other[key] != mine[key] and not (is_ours and key == "resumed at step")]:
                raise UsageError(
                    f"Run must be the same on every island, but {odd[0]} is {mine[odd[0]]} on "
                    f"{self.islands.seat.name} and {other[odd[0]]} on another."
                )
        if not is_ours and len({it["weights"] for it in theirs}) > 1:
            for replica in self._trainees.replicas:
                crossing_of(replica).equalise(self.islands)
        elif not is_ours and weights != theirs[0]["weights"]:
            self.islands.quit("broken", "its first weights differ from the others', so it needs a checkpoint to join")
        self._fleet.roster = Roster(kinds=self._fleet.roster.kinds, compares=True)
        if stored is not None and is_ours:
            self.islands.load_state_dict(stored["islands"])
            self._fleet.roster, self._was_over = Roster(**stored["roster"]), stored["is_over"]

    def state_for(self, checkpoint: Path) -> dict[str, Any]:
        """Once that folder is on the server, the rounds so far can go."""
        self.islands.tell("saved", path=str(checkpoint / manifest.NAME), number=self.islands.number)
        rounds = {"log": self.islands.setup.log, "islands": self.islands.state_dict()}
        return {**rounds, "roster": asdict(self._fleet.roster), "is_over": self._is_over}

    @contextmanager
    def running(self) -> Iterator[None]:
        crossings = [crossing_of(replica) for replica in self._trainees.replicas]
        for crossing in crossings:
            crossing.local_steps, crossing.pilot = (
                self._local_steps,
                self._updates.after_optimizer if self._updates else None,
            )
        self.islands.is_in_run, self.islands.is_asked_to_stop = True, False
        self.dealer.take_speed()
        self._logbook = Logbook(self.islands)
        try:
            yield
        finally:
            self.islands.is_in_run = False
            self.islands.reseat()
            if self._updates and self._updates.leave():
                self._return_to_last_round()
            for crossing in crossings:
                crossing.local_steps, crossing.pilot, crossing.anchors = 1, None, {}

    def has_ended(self) -> bool:
        """Whether the members had stopped at the checkpoint that this island has come by."""
        was_over, self._was_over, self._is_over = self._was_over, False, False
        return was_over

    def ends(self, *, stop: bool, signalled: bool) -> bool:
        """After a step. Only the keeper must reach a state that can be saved before it leaves."""
        self._wants_to_stop |= stop
        if signalled and (self.is_settled or not self.islands.is_keeper):
            self.islands.tell("leave")
            return True
        if self.is_settled and (self.islands.is_asked_to_stop or (self._wants_to_stop and self.islands.all_stop())):
            self._is_over, self._wants_to_stop = True, False
        return self._is_over

    def begin_step(self, number: int, share: Share, hand_over: Callable[[], list[Entry]], *, is_last: bool) -> None:
        """`hand_over` gives the step's metrics so far, which come back in `entries`, from all islands."""
        self.islands.reseat()
        self._share, self._hand_over, self.entries = share, hand_over, list[Entry]()
        self.entries += self._logbook.changes() if island().rank == 0 else []
        roster = self._fleet.roster
        if not (self._updates and self._updates.unsent) and (roster.compares or is_last):
            roster.compares = False
            self._take_fingerprint()
        if self._updates:
            if self._local_steps > 1 and not self._updates.unsent:
                self._buffers = [crossing_of(replica).statistics.copy() for replica in self._trainees.replicas]
            self._updates.begin_step(number, share, is_last=is_last)

    def begin_sweep(self, *, is_dealt: bool) -> list[MicroBatch]:
        if self._updates:
            return self._load(self._updates.deal() if is_dealt else [])
        self._legs = Legs(self._fleet, self.dealer, self._trainees, self._share.samples if is_dealt else None)
        return self._load([(self._share, self._legs.begin())])

    def end_leg(self, what: str, used: Used, weight: float) -> tuple[Used, float] | list[MicroBatch]:
        """With the island's own sums. Returns the job's, or else this rank's micro-batches for another leg."""
        self.dealer.done(self._samples)
        if self._updates:
            return used, weight
        self._hear(self._legs.end(what, used, self._note(weight)))
        if not self._legs.is_over:
            return self._load([(self._share, self._legs.begin())])
        legs = vars(self).pop("_legs")
        self.is_spoilt = legs.gradients.tally.is_spoilt
        return legs.gradients.deliver(what), legs.gradients.tally.weight

    def end_step(self) -> None:
        if self._updates:
            self._updates.end_step()

    def end_steps(self) -> None:
        if self._updates:
            self._updates.end_steps()

    def _return_to_last_round(self) -> None:
        """Only there do all islands have the same model. A further loop deals the samples since then again."""
        for replica, buffers in zip(self._trainees.replicas, self._buffers, strict=False):
            crossing = crossing_of(replica)
            crossing.statistics.load(buffers)
            for _, parameter in replica.named_parameters():
                if (anchor := crossing.anchors.get(id(parameter))) is not None:
                    compat.local(parameter).detach().copy_(anchor)
        if self._buffers:
            log.warning("The loop was left between rounds, so the model is the last round's. run.stop() loses no step.")

    def _load(self, lots: list[Lot]) -> list[MicroBatch]:
        self._samples = sum(len(places) for _, places in lots)
        return self.dealer.load(lots)

    def _note(self, weight: float) -> Note:
        entries = control.current().meet("the metrics", resolve(self._hand_over()), _summarise)
        entries += self._logbook.times()
        note = Note(
            weight, speed=self.dealer.take_speed(), entries=entries, weights=self._fingerprint, mark=self._share.mark
        )
        note.wants_comparison = self.islands.is_keeper and time.monotonic() > self._compare_at
        self._fingerprint = None
        return note

    def _hear(self, verdict: Verdict) -> None:
        self.entries += [entry for note in verdict.accepted.values() for entry in note.entries if island().rank == 0]

    def _take_fingerprint(self) -> None:
        if self.islands.seat not in self.islands.members:
            return
        began, here = time.monotonic(), island()
        device = torch.backends.cpu.get_cpu_capability() + f" {torch.get_num_threads()}"
        device = device if here.device.type == "cpu" else torch.get_device_module(here.device).get_device_name()
        kind = f"{device} {torch.__version__} {[it.parts.layout.sizes['sharded'] for it in self._trainees.replicas]}"
        wholes = (
            whole
            for replica in self._trainees.replicas
            for whole in crossing_of(replica).wholes([it for it in replica.named_parameters() if it[1].requires_grad])
        )
        self._fingerprint = Fingerprint.take(kind, wholes)
        now = time.monotonic()
        self._compare_at = now + max(_COMPARE_EVERY_S, (now - began) / _COMPARING_SHARE)


def _summarise(sent: list[list[Entry]]) -> list[Entry]:
    entries, weights = [entry for theirs in sent for entry in theirs], defaultdict[str, float](float)
    for name, _, weight in entries:
        weights[name] += weight
    return [(name, mean, weights[name]) for name, mean in average(entries).items()]
