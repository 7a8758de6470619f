"""Run: the training loop, with the same result on any number of ranks and after any break."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf import renames
from dtf.checkpoint import origin
from dtf.checkpoint.torch.checkpointer import TorchCheckpointer
from dtf.checkpoint.torch.contents import as_list, list_of
from dtf.cluster.variables import is_on
from dtf.comm import generators
from dtf.comm.world import coordinator, island
from dtf.data.schedule import Schedule
from dtf.data.sources import Collate, IndexedData, NoData, RankBatch, Source, fingerprints_of, is_indexed
from dtf.data.stream.sharded import ShardedSource, as_sharded
from dtf.data.stream.shards import Stream, in_own_order
from dtf.data.stream.source import IterableSource, StreamEnded
from dtf.errors import UsageError, require_int
from dtf.launch.recovery import reports
from dtf.loop.best import KeepBest
from dtf.loop.config import RunConfig
from dtf.loop.training_loop import TrainingLoop
from dtf.metrics import spans
from dtf.metrics.trackers import Trackers, choose
from dtf.parallel.pipeline.schedules import default_micro_batch
from dtf.record import settings
from dtf.record.writer import writer_of
from dtf.rpc.channel import PROFILE
from dtf.seeds import derive
from dtf.train import evaluation
from dtf.train.bad_steps import BadStepMonitor, OnBadStep
from dtf.train.profile import Profile
from dtf.train.step import OfBatch, Step, StepState
from dtf.train.train_state import TrainState

#: After this many steps, an optimizer that has never stepped gets a warning.
_IDLE_STEPS = 20
_STREAM_SOURCES = (IterableSource, ShardedSource)


class Run:
    """Iterate over it for the steps that are left. It resumes, saves and keeps the metrics by itself.

    `batch_size` is global. Checkpoints are written every `checkpoint_every` steps (by default every ten
    minutes) and at the end. `allow_changes` lets a run resume with another script, data set, seed or batch size,
    and a finished one with other settings. `keep_best` also keeps the checkpoint with a metric's lowest value, or with
    `(name, "max")` its highest. `resume_from` names a checkpoint to start from, unless the directory has gone on from
    it already; `fresh` then begins any of "optimizer", "scheduler" and "data" anew.
    Where rounds join islands, each takes `local_steps` steps by itself between two rounds.
    `trackers` are as for `History`. `profile` traces a few steps, and says where their time goes.
    A step is bad if its loss or gradient norm is not finite, or spikes by `spike_factor`. `on_bad_step="replay"` runs
    such a step again, to tell faulty hardware from bad data, and "skip" also drops gradients that stay bad. The steps
    in `skip_steps` get no gradients at all. `config` is a dict of settings to record with the run.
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
        keep_best: KeepBest = None,
        resume_from: str | os.PathLike[str] | None = None,
        fresh: str | Iterable[str] = (),
        state: Mapping[str, Any] | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        allow_changes: bool = False,
        local_steps: int = 1,
        trackers: Trackers = None,
        profile: bool = False,
        on_bad_step: OnBadStep = "warn",
        spike_factor: float = 10.0,
        skip_steps: Iterable[int] = (),
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self._world, config = island(), settings.of_config(config)
        self._config = run_config = RunConfig(
            steps, epochs, batch_size, seed, shuffle, checkpoint_every, allow_changes, dataset is not None, drop_last
        )
        self._step_limit = run_config.steps
        optimizers = list_of(torch.optim.Optimizer, "optimizer", optimizer)
        self._train_state = TrainState(as_list(model), optimizers, as_list(scheduler), clip_norm)
        parallel = self._train_state.parallel_state
        samples = run_config.batch_size or self._train_state.models[0].data_size
        if micro_batch_size is None and parallel.stages is not None:
            micro_batch_size = default_micro_batch(samples, parallel.data_size, parallel.stages.ranks)
        micro_size = None if micro_batch_size is None else require_int("micro_batch_size", micro_batch_size)
        require_int("local_steps", local_steps)
        self._coordinator = coordinator().for_run(self._train_state, micro_size, local_steps)
        schedule = run_config.schedule(samples, parallel.data_rank, parallel.data_size)
        self._schedule = replace(
            schedule, micro_batch_size=micro_size, assigner=self._coordinator.predict_micro_batches
        )
        self._collate, self._workers = collate_fn, require_int("num_workers", num_workers, 0)
        self._source = NoData(self._schedule) if dataset is None else self._open(dataset, self._schedule, collate_fn)
        self._dataset, self._allows_changes = dataset, allow_changes
        run_config.data_length, chosen = self._source.length, origin.choose(resume_from, fresh)
        if keep_best is not None and not self._coordinator.decides_alone:
            raise UsageError("keep_best does not work across islands. Use keep=None, and choose by the metrics.")
        has_loss_scale = bool(self._train_state.loss_scales)
        self._monitor = BadStepMonitor(on_bad_step, spike_factor, skip_steps, has_loss_scale=has_loss_scale)
        if self._monitor.settings and not self._coordinator.decides_alone:
            raise UsageError(
                "on_bad_step and skip_steps do not work across islands, which cannot take back a round. Leave them "
                "out, or run the job within one island."
            )
        trackers, self._wants_profile = choose(trackers), profile or is_on(PROFILE)
        place = run_config.claim_directory(directory)
        given: dict[str, Any] = {"steps": steps, "epochs": epochs, "batch_size": samples, "seed": seed}
        given |= {"micro_batch_size": micro_size, "clip_norm": clip_norm}
        given |= settings.of_torch(self._train_state.models, optimizers)
        writer_of(run_config.directory).describe(given, config)
        state = state if isinstance(state, dict) else dict(state or {})
        self._checkpointer = TorchCheckpointer(
            self._train_state.models,
            optimizer,
            scheduler,
            state,
            place,
            run_config.checkpoint_every,
            keep,
            allow_changes,
            chosen=chosen,
        )
        self._manager = self._checkpointer.manager
        # Not a method, since a cycle through the loop's metrics would keep the models in memory.
        self._locate_directory = partial(renames.locate, run_config.directory)
        self._loop = TrainingLoop(run_config, self._checkpointer, trackers, keep_best)
        #: Its metrics so far, to summarise, plot or export.
        self.history = self._loop.history
        #: How many steps the run has in all, if that is known.
        self.steps = self._steps_after({}) if self._step_limit is None else self._step_limit
        self._position: dict[str, Any] = {}
        self._started = self._looping = False

    @property
    def directory(self) -> Path:
        """Holds metrics.jsonl, logs/, and checkpoints/ unless those go to object storage. It follows a rename."""
        return self._manager.directory

    @property
    def best_checkpoint(self) -> str | None:
        """The path or URL of the checkpoint that `keep_best` keeps, once the loop has started and there is one."""
        return self._loop.best.label if self._loop.best else None

    @property
    def state(self) -> dict[str, Any]:
        """Further objects to save, by name. Add to it until the loop starts."""
        return self._checkpointer.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._checkpointer.require_same_state(state)

    def stop(self) -> None:
        """On any rank: make the running step the last for all ranks, and save it."""
        self._loop.wants_stop = True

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
        model = self._train_state.models[0] if model is None else model
        return evaluation.evaluate(model, self._open_once(dataset, collate_fn, model), self._world, fn, inputs, weight)

    def predict(
        self,
        dataset: Any,
        fn: evaluation.Fn | None = None,
        *,
        forward: OfBatch | None = None,
        inputs: OfBatch | None = None,
        model: nn.Module | None = None,
        collate_fn: Collate | None = None,
    ) -> Any:
        """`fn(output, batch)` for all of `dataset`, joined in order on the CPU of every rank.

        `forward(batch)` gives the output in place of a call of the model, for example with `model.generate`.
        """
        model = self._train_state.models[0] if model is None else model
        dataset = in_own_order(dataset)
        return evaluation.predict(model, self._open_once(dataset, collate_fn, model), self._world, fn, inputs, forward)

    def __iter__(self) -> Iterator[Step]:
        if self._looping:
            raise UsageError("This run is being iterated already. For a step's micro-batches: for batch in step.")
        if not self._started:
            self._resume()
        loop, profile = self._loop, None
        with ExitStack() as stack:
            self._looping = True
            stack.callback(setattr, self, "_looping", False)
            may_step = stack.enter_context(loop.running(self.steps, self._loop_state))
            loop.metrics.on_record = partial(self._monitor.note_record, self._locate_directory)
            stack.enter_context(generators.without_per_rank_seeds())
            if self._wants_profile:
                self._wants_profile = False
                profile = Profile(self.directory, self._train_state, self._workers, loop.done, self.steps)
                stack.push(profile.close)
            if self._train_state.parallel_state.stages is not None:  # A pipeline's stages wait unequally by design.
                loop.metrics.stragglers = None
            try:
                with self._coordinator.running():
                    may_step = may_step and not self._coordinator.has_ended()
                    signal = (yield from self._take_steps(profile)) if may_step else 0
            except StreamEnded:
                loop.finish(0, is_patient=False)
                raise
            loop.finish(signal)
        # So that what follows the loop does not depend on whether the run was resumed.
        generators.seed(derive(self._schedule.seed, "end", loop.done), self._world.device)
        generators.mark_seeded_per_rank(False)

    def _take_steps(self, profile: Profile | None) -> Generator[Step, None, int]:
        """Returns the signal that ended the steps, or 0."""
        loop, first = self._loop, self._loop.done
        self._train_state.note_progress()
        with closing(self._source.batches(self._position)) as batches:
            while loop.done != self._step_limit:
                if profile:
                    profile.before_step(loop.done)
                with spans.span(spans.DATA):
                    if not (batch := next(batches, None)):
                        break
                yield from self._take_step(batch)
                if loop.done - first == _IDLE_STEPS:
                    self._train_state.warn_of_idle(schedulers=False)
                with spans.span(spans.WAITING):
                    decision = loop.end_step()
                if decision.place and self._coordinator.can_save:
                    with profile.saving(decision.place) if profile else nullcontext():
                        loop.save(decision.place)
                if profile and loop.done == profile.end:
                    profile.report(loop.save if self._coordinator.decides_alone else None, self._manager.save_policy)
                    loop.metrics.leave_out_pause()
                if self._coordinator.should_stop(stop=decision.stop, signalled=bool(decision.signal)):
                    loop.has_stopped = decision.stop and self._coordinator.decides_alone
                    return decision.signal
                if self._monitor.fault and loop.done != self.steps:
                    loop.finish(0, is_patient=False)  # So the restart loses no step.
                    reports.report_faulty_hardware(*self._monitor.fault)
        self._end_run(first)
        return 0

    def _take_step(self, batch: RankBatch) -> Iterator[Step]:
        """Yield one step to the script, and then count it."""
        number, has_data = self._loop.done, not isinstance(self._source, NoData)
        samples = self._monitor.begin_step(number, batch, self._schedule, self._source.length, has_data=has_data)
        seed, locate = self._schedule.seed, self._locate_directory
        step = StepState(
            number, batch, self._train_state, self._world, seed, self._coordinator, self._monitor, samples, locate
        )
        self._coordinator.begin_step(number, batch, step.take_metrics, is_last=number + 1 == self.steps)
        try:
            yield Step(step, has_data)
        except GeneratorExit:  # A break, or an exception. Either may be on this rank alone.
            entries = step.end()
            if step.inner_loops and step.accumulator is None:
                self._loop.count_step(entries)
                self._position = batch.position
            raise
        if step.accumulator is None:
            self._coordinator.end_step()
        entries = step.end()
        step.require_inner_loop_ended()
        self._loop.count_step(entries)
        self._position = batch.position
        self._checkpointer.check_step(self._loop.done)

    def _end_run(self, first_step: int) -> None:
        self._coordinator.end_run()
        if self._loop.done > first_step:
            self._train_state.warn_of_idle(schedulers=True)
        elif self._loop.done == self._checkpointer.resumed_at:
            if self.steps is None:  # A stream tells only now that it has no more.
                self._config.identity.require_own_result(self._manager.label)
            self._checkpointer.check_finished()

    def _steps_after(self, position: dict[str, Any]) -> int | None:
        """How many steps the data has left, if that is known and finite."""
        return self._schedule.count_steps(self._source.length, **position) if self._source.length else None

    def _open(self, dataset: Any, schedule: Schedule, collate: Collate | None) -> Source:
        if isinstance(dataset, Stream):
            return ShardedSource(dataset, schedule, collate, self._workers)
        kind = IndexedData if is_indexed(dataset) else IterableSource
        return kind(dataset, schedule, collate, self._workers, self._world.device.type == "cuda")

    def _open_once(self, dataset: Any, collate: Collate | None, model: nn.Module) -> Source:
        parallel, micro_size = evaluation.parallel_state_of(model), self._schedule.micro_batch_size
        rank, size = (parallel.data_rank, parallel.data_size) if parallel else (self._world.rank, self._world.size)
        size_in_all = coordinator().data_size(size)
        batch_size = micro_size * size_in_all if micro_size else max(self._schedule.batch_size, size_in_all)
        schedule = replace(self._schedule, batch_size=batch_size, shuffle=False, epochs=1, sets_epoch=False)
        schedule = replace(schedule, rank=rank, size=size, drop_last=False)
        return self._open(dataset, schedule, collate or self._collate)

    def _prepare_stream(self) -> None:
        """Choose how to read an iterable data set, which depends on the checkpoint."""
        if isinstance(self._source, IterableSource):
            schedule = self._source.schedule
            if stream := as_sharded(self._dataset, schedule, self._position):
                self._source = self._open(stream, schedule, self._collate)
        if isinstance(self._source, _STREAM_SOURCES):
            self._source.allows_changes = self._allows_changes

    def _resume(self) -> None:
        config, micro_size = self._config, self._schedule.micro_batch_size
        config.require_alike(steps=self.steps, micro_batch_size=micro_size, **self._monitor.settings)
        config.describe(*fingerprints_of(self._dataset, self._collate, in_worker=self._workers > 0))
        done, loop = self._checkpointer.resume(self._accept)
        self._position = loop["position"] if loop and "data" not in self._manager.fresh else {}
        self._monitor.resume(None if "data" in self._manager.fresh else loop)
        origins = [start for start in self._manager.origins if not start.get("is_abandoned")]
        if restarts := [start["step"] for start in origins if "data" in start["fresh"]]:
            self._schedule = replace(self._schedule, seed=derive(config.seed, "fresh data", *restarts))
            if self._dataset is not None:
                self._source = self._open(self._dataset, self._schedule, self._collate)
        if self._step_limit is not None:
            self._step_limit = max(self._step_limit, done)
        elif (left := self._steps_after(self._position)) is not None:
            self.steps = done + left
        self._prepare_stream()
        self._loop.resume(done, self.steps, loop)
        self._coordinator.join({**config.settings, "steps": config.steps, "micro_batch_size": micro_size}, done, loop)
        self._started = True

    def _accept(self, done: int, loop: dict[str, Any] | None, differences: list[str]) -> bool:
        """Refuse a checkpoint that is not this run's. Returns whether the script's settings take effect."""
        config, where, clip_norm = self._config, self._manager.label, self._train_state.clip_norm
        has_steps_left, fresh = True, self._manager.fresh
        if self._manager.origin:
            where, config.identity.is_chosen = self._manager.origin["name"], True
        if loop:
            config.require_unchanged(where, loop, has_fresh_data="data" in fresh)
            loop = {**loop, "position": {}} if "data" in fresh else loop
            left = self._steps_after(loop["position"]) if self._step_limit is None else self._step_limit - done
            has_steps_left = left is None or left > 0
            if fresh and not has_steps_left:
                raise UsageError(f"{where} has no step left to take. steps= and epochs= include its {done} steps.")
            if loop.get("clip_norm", clip_norm) != clip_norm:
                differences = [*differences, f"clip_norm {loop['clip_norm']} (now {clip_norm})"]
        start = self._checkpointer.start
        given: dict[str, Any] = {"given": [start.record, clip_norm], "weights": start.weights()}
        config.begin(where, done, loop, has_steps_left=has_steps_left, differences=differences, **given)
        return has_steps_left and not config.identity.repeats_stage

    def _loop_state(self) -> dict[str, Any]:
        source, position = self._source, self._position
        position = source.with_current_state(position) if isinstance(source, _STREAM_SOURCES) else position
        coordinator_state = self._coordinator.state_dict(lambda: self._manager.storage.path(self._loop.done))
        own = {"position": position, "clip_norm": self._train_state.clip_norm}
        return {**own, **self._monitor.state(), **coordinator_state}
