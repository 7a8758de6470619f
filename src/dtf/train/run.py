"""Run: the training loop, with the same result on any number of ranks and after any break."""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf import rundir
from dtf.checkpoint.checkpointer import RunCheckpointer
from dtf.checkpoint.contents import as_list, list_of
from dtf.checkpoint.samples import fingerprints_of
from dtf.cluster.variables import is_on
from dtf.comm import generators, islands
from dtf.comm.world import init, island
from dtf.errors import UsageError, require_int
from dtf.keeping.course import Course
from dtf.keeping.stops import Stop
from dtf.keeping.timetable import Place
from dtf.link.channel import PROFILE
from dtf.log import get_logger
from dtf.metrics import spans
from dtf.metrics.history import History
from dtf.metrics.records import Records
from dtf.metrics.trackers import Trackers, choose
from dtf.metrics.values import Entry
from dtf.parallel.pipeline.order import default_micro_batch
from dtf.sampling.schedule import Schedule
from dtf.sampling.seeds import derive
from dtf.train import evaluation
from dtf.train.across import Across
from dtf.train.data import Collate, IndexedData, NoData, Share, Source, is_indexed
from dtf.train.profile import Profile
from dtf.train.step import OfBatch, Step
from dtf.train.stream import Stream, StreamEnded
from dtf.train.trainees import Trainees

_IDLE_STEPS = 20

log = get_logger()


class Run:
    """Iterate over it for the steps that are left. It resumes, saves and keeps the metrics by itself.

    `batch_size` is global. Checkpoints are written every `checkpoint_every` steps (by default every ten
    minutes) and at the end. `allow_changes` lets a run resume with another script, data set, seed or batch size,
    and a finished one with other settings.
    Where rounds join islands, each takes `local_steps` steps by itself between two rounds.
    `trackers` are as for `History`. `profile` traces a few steps, and says where their time goes.
    """

    def __init__(
        self,
        dataset: Any,
        model: nn.Module | Sequence[nn.Module],
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        scheduler: Any = None,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        micro_batch_size: int | None = None,
        seed: int = 0,
        clip_norm: float | None = None,
        directory: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        keep: int | None = 3,
        state: Mapping[str, Any] | None = None,
        shuffle: bool = True,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        allow_changes: bool = False,
        local_steps: int = 1,
        trackers: Trackers = None,
        profile: bool = False,
    ) -> None:
        self._world = island()
        self._course = course = Course(
            has_data=dataset is not None,
            steps=steps,
            epochs=epochs,
            batch_size=batch_size,
            seed=seed,
            shuffle=shuffle,
            checkpoint_every=checkpoint_every,
            allow_changes=allow_changes,
        )
        self._limit = course.steps
        optimizers = list_of(torch.optim.Optimizer, "optimizer", optimizer)
        self._trainees = Trainees(as_list(model), optimizers, as_list(scheduler), clip_norm)
        parts = self._trainees.parts
        samples = course.batch_size or self._trainees.models[0].data_size
        if micro_batch_size is None and parts.stages is not None:
            micro_batch_size = default_micro_batch(samples, parts.data_size, parts.stages.ranks)
        length = None if micro_batch_size is None else require_int("micro_batch_size", micro_batch_size)
        require_int("local_steps", local_steps)
        self._across = Across(it, self._trainees, length, local_steps) if (it := islands.current()) else None
        schedule = course.schedule(samples, parts.data_rank, parts.data_size)
        dealer = self._across.dealer.foresee if self._across else None
        self._schedule = replace(schedule, micro_batch_size=length, dealer=dealer)
        self._collate, self._workers = collate_fn, require_int("num_workers", num_workers, 0)
        self._source = NoData(self._schedule) if dataset is None else self._open(dataset, self._schedule, collate_fn)
        course.data_length, self._dataset = self._source.length, dataset
        if isinstance(self._source, Stream):
            self._source.allows_changes = allow_changes
        self._trackers = choose(trackers)
        self._wants_profile = profile or is_on(PROFILE)
        #: Holds metrics.jsonl, logs/, and checkpoints/ unless those go to object storage.
        self.directory: Path = rundir.claim(directory, "metrics", "checkpoints")
        place, every = directory if rundir.is_url(directory) else self.directory, course.checkpoint_every
        options: dict[str, Any] = {"every": every, "keep": keep, "state": state, "allow_changes": allow_changes}
        self._checkpointer = RunCheckpointer(self._trainees.models, optimizer, scheduler, directory=place, **options)
        #: Its metrics so far, to summarise, plot or export.
        self.history = Records(self.directory)
        #: How many steps the run has in all, if that is known.
        self.steps = self._source.count_steps({}) if self._limit is None else self._limit
        self._done = 0
        self._position: dict[str, Any] = {}
        self._started = self._looping = False
        self._stop = Stop()

    @property
    def state(self) -> dict[str, Any]:
        """Further objects to save, by name. Add to it until the loop starts."""
        return self._checkpointer.state

    def stop(self) -> None:
        """On any rank: make the running step the last for all ranks, and save it."""
        self._stop.is_asked = True

    def evaluate(
        self,
        dataset: Any,
        fn: evaluation.Fn,
        *,
        weight: OfBatch | None = None,
        inputs: OfBatch | None = None,
        model: nn.Module | None = None,
        collate_fn: Collate | None = None,
    ) -> Any:
        """The mean over `dataset` of `fn(output, batch)`, which is a batch's mean or a dict of them."""
        model = self._trainees.models[0] if model is None else model
        return evaluation.evaluate(model, self._open_once(dataset, collate_fn, model), self._world, fn, inputs, weight)

    def predict(
        self,
        dataset: Any,
        fn: evaluation.Fn | None = None,
        *,
        inputs: OfBatch | None = None,
        model: nn.Module | None = None,
        collate_fn: Collate | None = None,
    ) -> Any:
        """`fn(output, batch)` for all of `dataset`, joined in order on the CPU of every rank."""
        model = self._trainees.models[0] if model is None else model
        return evaluation.predict(model, self._open_once(dataset, collate_fn, model), self._world, fn, inputs)

    def __iter__(self) -> Iterator[Step]:
        if self._looping:
            raise UsageError("This run is being iterated already. For a step's micro-batches: for batch in step.")
        if not self._started:
            self._resume()
        with ExitStack() as stack:
            self._looping = True
            stack.callback(setattr, self, "_looping", False)
            stack.enter_context(self._checkpointer)
            stack.enter_context(generators.kept_together())
            history = stack.enter_context(History(self.directory, steps=self.steps, trackers=self._trackers))
            history._write_ahead_of(self.history)
            profile = None
            if self._wants_profile:
                self._wants_profile = False
                profile = stack.enter_context(
                    Profile(self.directory, self._trainees, self._workers, self._done, self.steps)
                )
            if self._trainees.parts.stages is not None:  # Its stages wait unequally by design.
                history._stragglers = None
            try:
                with self._across.running() if self._across else nullcontext():
                    signalled = yield from self._take_steps(history, profile)
            except StreamEnded:
                self._checkpointer._save_last(partial(self._save, history, wait=True), is_patient=False)
                raise
            self._checkpointer._save_last(partial(self._save, history, wait=True), is_patient=not signalled)
            if signalled:
                self._checkpointer._leave(self._done, signalled)
        self._course.end(self._done)
        # So that what follows the loop does not depend on whether the run was resumed.
        generators.seed(derive(self._schedule.seed, "end", self._done), self._world.device)
        generators.mark_parted(False)

    def _take_steps(self, history: History, profile: Profile | None) -> Generator[Step, None, int]:
        """Returns the signal that ended the steps, or 0."""
        first, has_data, across = self._done, not isinstance(self._source, NoData), self._across
        self._trainees.note_progress()
        if self._stop.skips_loop() or (across and across.has_ended()):
            return 0
        due: Place | None = None
        with closing(self._source.shares(self._position)) as shares:
            while self._done != self._limit:
                if profile:
                    profile.before_step(self._done)
                with spans.span(spans.DATA):
                    if not (share := next(shares, None)):
                        break
                step = Step(self._done, share, self._trainees, self._world, self._schedule.seed, has_data, across)
                if across:
                    across.begin_step(self._done, share, step._hand_over, is_last=self._done + 1 == self.steps)
                try:
                    yield step
                except GeneratorExit:  # A break, or an exception. Either may be on this rank alone.
                    entries = step._end()
                    if step._was_trained():
                        self._count(share, entries, history)
                    raise
                if across and step._sweep is None:
                    across.end_step()
                entries = step._end()
                step._check_not_left()
                self._count(share, entries, history)
                self._checkpointer._check_step(self._done)
                if self._done - first == _IDLE_STEPS:
                    self._trainees.warn_of_idle(schedulers=False)
                with spans.span(spans.WAITING):
                    stop, signalled, place = self._checkpointer._agree(self._done, stop=self._stop.is_asked)
                self._stop.is_asked, due = False, place or due
                if due and not (stop or signalled) and (not across or across.is_settled):
                    with profile.saving(due) if profile else nullcontext():
                        self._save(history, place=due)
                    due = None
                if profile:
                    save = None if across else partial(self._save, history)
                    profile.after_step(self._done, save, self._checkpointer._timetable)
                    if self._done == profile.end:
                        history._leave_out_pause()
                if across.ends(stop=stop, signalled=bool(signalled)) if across else stop or signalled:
                    self._stop.has_come = stop and not across  # Islands settle that in a round.
                    return signalled
        if across:
            across.end_steps()
        if self._done > first:
            self._trainees.warn_of_idle(schedulers=True)
        elif self._done == self._checkpointer._resumed_at:
            if self.steps is None:  # A stream tells only now that it has no more.
                self._course.identity.require_own_result(self._checkpointer._label)
            self._checkpointer._check_finished()
        return 0

    def _open(self, dataset: Any, schedule: Schedule, collate: Collate | None) -> Source:
        kind = IndexedData if is_indexed(dataset) else Stream
        return kind(dataset, schedule, collate, self._workers, self._world.device.type == "cuda")

    def _open_once(self, dataset: Any, collate: Collate | None, model: nn.Module) -> Source:
        parts, length = evaluation.parts_of(model), self._schedule.micro_batch_size
        rank, size = (parts.data_rank, parts.data_size) if parts else (self._world.rank, self._world.size)
        size_in_all = init().size if self._across else size
        batch_size = length * size_in_all if length else max(self._schedule.batch_size, size_in_all)
        schedule = replace(self._schedule, batch_size=batch_size, shuffle=False, epochs=1, sets_epoch=False)
        return self._open(dataset, replace(schedule, rank=rank, size=size), collate or self._collate)

    def _resume(self) -> None:
        course, length = self._course, self._schedule.micro_batch_size
        course.require_alike(steps=self.steps, micro_batch_size=length)
        course.describe(self.directory, *fingerprints_of(self._dataset, self._collate, in_worker=self._workers > 0))
        self._done, loop = self._checkpointer._resume(self._accept)
        self._position = loop["position"] if loop else {}
        self._stop.resume(loop)
        if self._across:
            agreed = {**course.settings, "steps": course.steps, "micro_batch_size": length}
            self._across.join(agreed, self._done, loop and loop.get("rounds"))
        if self._limit is not None:
            self._limit = max(self._limit, self._done)
        elif (left := self._source.count_steps(self._position)) is not None:
            self.steps = self._done + left
        if loop and self.steps is not None and self._done >= self.steps:
            log.info("That run has finished: there is no step left to take.")
        self._started = True

    def _accept(self, done: int, loop: dict[str, Any] | None, differences: list[str]) -> bool:
        """Refuse a checkpoint that is not this run's. Returns whether the script's settings take effect."""
        course, where, clip_norm = self._course, self._checkpointer._label, self._trainees.clip_norm
        has_steps_left = True
        if loop:
            course.require_unchanged(where, loop)
            left = self._source.count_steps(loop["position"]) if self._limit is None else self._limit - done
            has_steps_left = left is None or left > 0
            if loop.get("clip_norm", clip_norm) != clip_norm:
                differences = [*differences, f"clip_norm {loop['clip_norm']} (now {clip_norm})"]
        start = self._checkpointer._start
        given: dict[str, Any] = {"given": [start.record, clip_norm], "weights": start.weights()}
        course.begin(where, done, loop, has_steps_left=has_steps_left, differences=differences, **given)
        return has_steps_left and not course.identity.repeats_stage

    def _count(self, share: Share, entries: list[Entry], history: History) -> None:
        history._add(self._done, entries)
        self._done, self._position = self._done + 1, share.position

    def _save(self, history: History, *, wait: bool = False, place: Place = "disk") -> None:
        if self._checkpointer._saved != self._done:
            history._flush()
            source, position = self._source, self._position
            position = source.with_current_state(position) if isinstance(source, Stream) else position
            loop = {**self._course.state(), "position": position, **self._stop.state()}
            loop["clip_norm"] = self._trainees.clip_norm
            if self._across and self._across.islands.is_keeper:
                loop["rounds"] = self._across.state_for(self._checkpointer._shelf.path(self._done))
            self._checkpointer._save(self._done, loop, wait=wait, place=place)
