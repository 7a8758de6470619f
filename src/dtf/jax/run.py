"""Run for JAX: the samples, checkpoints and metrics of torch's, around the script's own jitted step."""

import itertools
import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dtf import rundir
from dtf.cluster.variables import is_on
from dtf.errors import UsageError
from dtf.jax import layout, settings, world
from dtf.jax.batches import Batches, Collate
from dtf.jax.checkpointer import Checkpointer
from dtf.keeping import reports
from dtf.keeping.course import Course
from dtf.keeping.stops import Stop
from dtf.keeping.timetable import Place
from dtf.link.channel import PROFILE
from dtf.log import get_logger
from dtf.metrics.history import History
from dtf.metrics.records import Records
from dtf.metrics.trackers import Trackers, choose
from dtf.metrics.values import Entry, capture, resolve
from dtf.sampling.schedule import Position
from dtf.sampling.seeds import derive

_TRACED = range(5, 10)

log = get_logger()


class Step:
    """One update of a run."""

    def __init__(self, run: "Run", number: int, epoch: int, samples: int, batch: Any) -> None:
        #: From 0.
        self.number, self.epoch = number, epoch
        #: The size of the global batch, which is smaller at the end of an epoch.
        self.samples = samples
        #: The global batch, cut over the mesh.
        self.batch = batch
        self._run, self._logged = run, dict[str, Any]()

    @cached_property
    def key(self) -> Any:
        """A random key that depends on the seed and the step alone."""
        words: Any = np.array(divmod(derive(self._run._schedule.seed, "step", self.number), 1 << 32), np.uint32)
        return jax.random.wrap_key_data(words, impl="threefry2x32")

    def log(self, **values: Any) -> None:
        """Arrays are read in the background."""
        self._logged |= values

    def _entries(self) -> list[Entry]:
        in_state = {id(it) for it in jax.tree.leaves(self._run.state) if isinstance(it, jax.Array)}
        own: dict[str, Any] = {"epoch": self.epoch, "samples": self.samples} if self.samples else {}
        # The next step may donate what is in the state.
        return [
            (name, capture(it.copy() if id(it) in in_state else it), 1) for name, it in (own | self._logged).items()
        ]


class Run:
    """Iterate over it for the steps that are left, and put each step's result in `run.state`.

    `state` is any pytree, with all that must be saved. Arrays that `dtf.jax.shard` has not laid out are replicated.
    The other arguments are those of `dtf.Run`.
    """

    def __init__(
        self,
        dataset: Any,
        state: Any,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        mesh: Mesh | None = None,
        seed: int = 0,
        directory: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        keep: int | None = 3,
        shuffle: bool = True,
        collate_fn: Collate | None = None,
        allow_changes: bool = False,
        trackers: Trackers = None,
        profile: bool = False,
    ) -> None:
        self._world = world.init()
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
        self._schedule = schedule = course.schedule(course.batch_size or 1, self._world.rank, self._world.size)
        laid_out = [
            it if isinstance(it := getattr(leaf, "sharding", None), NamedSharding) else None
            for leaf in jax.tree.leaves(state)
        ]
        #: The one that was given, or else the state's, or else all devices along `data`.
        self.mesh: Mesh = (
            mesh or next((it.mesh for it in laid_out if it and isinstance(it.mesh, Mesh)), None) or layout.mesh()
        )
        self._batches = None if dataset is None else Batches(dataset, schedule, self.mesh, collate_fn)
        if self._batches and schedule.batch_size % (parts := layout.batch_size_of(self.mesh)):
            log.warning("batch_size=%d is not a multiple of %d, so each device takes all of it.", batch_size, parts)
        course.data_length = length = self._batches.length if self._batches else None
        course.require_alike(steps=course.steps, epochs=course.epochs)
        whole = NamedSharding(self.mesh, PartitionSpec())
        state = layout.lay_out(state, [it or whole for it in laid_out])
        self._collate, self._trackers, self._traces = collate_fn, choose(trackers), profile or is_on(PROFILE)
        #: Holds metrics.jsonl, logs/, and checkpoints/ unless those go to object storage.
        self.directory: Path = rundir.claim(directory, "metrics", "checkpoints")
        place = directory if rundir.is_url(directory) else self.directory
        self._keeper = Checkpointer("jax", place, course.checkpoint_every, keep, self._world.local_rank)
        course.describe(self.directory, self._batches.fingerprint() if self._batches else [])
        self._given = settings.describe(state)
        self._structure: Any = jax.tree.structure(state)
        self._done, stored, loop = self._keeper.resume(state, self._require_unchanged)
        self._position = Position(**loop["position"]) if loop else Position()
        left = schedule.count_steps(length, self._position) if length else None
        #: How many steps the run has in all.
        self.steps = max(course.steps or 0, self._done) if left is None else self._done + left
        has_steps_left = self._done < self.steps
        state, changes = settings.settle(loop.get("given", {}), state, stored) if loop else (state, [])
        where = self._keeper._label
        course.begin(where, self._done, loop, has_steps_left=has_steps_left, given=self._given, differences=changes)
        self._state = state if has_steps_left else stored
        #: Those of `state`, for `jax.jit(..., out_shardings=)`.
        self.shardings = jax.tree.map(lambda leaf: getattr(leaf, "sharding", None), self._state)
        #: Its metrics so far, to summarise, plot or export.
        self.history = Records(self.directory)
        if loop and not has_steps_left:
            log.info("That run has finished: there is no step left to take.")
        self._is_moving, self._stop = False, Stop()
        self._stop.resume(loop)
        self._has_new_structure = bool(loop and "structure" in loop)
        #: Whether the running step has assigned the state, and the steps that the state is known to hold.
        self._is_assigned, self._held = False, self._done

    @property
    def state(self) -> Any:
        """As resumed. Assign it in each step."""
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._state, self._is_assigned = state, True

    def stop(self) -> None:
        """On any process: make the running step the last for all, and save it."""
        self._stop.is_asked = True

    def evaluate(self, dataset: Any, fn: Callable[[Any], Any]) -> Any:
        """The mean over `dataset` of `fn(batch)`, which is a batch's mean or a pytree of them."""
        schedule = replace(self._schedule, shuffle=False, epochs=1, sets_epoch=False)
        batches, total = Batches(dataset, schedule, self.mesh, self._collate), None
        for epoch, positions in schedule.steps(batches.length, Position()):
            share = len(positions) / batches.length
            part = jax.tree.map(lambda mean, share=share: share * float(mean), fn(batches.load(epoch, positions)))
            total = part if total is None else jax.tree.map(float.__add__, total, part)
            reports.pulse.note_progress()
        return total

    def __iter__(self) -> Iterator[Step]:
        first = self._keeper._saved or 0
        with self._keeper, History(self.directory, steps=self.steps, trackers=self._trackers) as history:
            history._write_ahead_of(self.history)
            with ExitStack() as tracing:
                signalled = yield from self._take_steps(history, tracing)
            # The last steps may have had nothing to update, but a state that no step has changed holds none.
            if self._held == self._done or (self._held > first and not signalled):
                self._keeper._save_last(partial(self._save, history, "disk"), is_patient=not signalled)
            if signalled:
                self._keeper._leave(self._keeper._saved or 0, signalled)
        self._course.end(self._done)

    def _take_steps(self, history: History, tracing: ExitStack) -> Generator[Step, None, int]:
        """Returns the signal that ended the steps, or 0."""
        if self._stop.skips_loop():
            return 0
        batches, before = self._batches, list[Entry]()
        due: Place | None = None
        places = self._schedule.steps(batches.length, self._position) if batches else itertools.repeat((0, range(0)))
        for taken, (epoch, positions) in enumerate(itertools.islice(places, self.steps - self._done)):
            if self._traces and taken in (_TRACED.start, _TRACED.stop):
                self._trace(tracing, begins=taken == _TRACED.start)
            step = Step(self, self._done, epoch, len(positions), batches and batches.load(epoch, positions))
            was, self._is_assigned = self._identities(), False
            world.set_in_step(True)
            try:
                yield step
            except GeneratorExit:  # A break, or an exception. A later loop must not take a finished step again.
                if self._has_updated(was):
                    self._count(step, positions, step._entries(), history)
                    self._held = self._done
                raise
            world.set_in_step(False)
            if taken == 0:
                self._check_first(was)
            earlier, before = before, step._entries()
            resolve(earlier)  # The host stays one step ahead of the devices, and so times them.
            if self._has_updated(was) or not was:
                self._held = self._done + 1
            self._count(step, positions, before, history)
            stop, signalled, place = self._keeper._agree(self._done, stop=self._stop.is_asked)
            self._stop.is_asked, self._stop.has_come = False, stop
            if stop or signalled:
                return signalled
            due = place or due
            if due and self._held == self._done:  # Else the script has the step's result in a variable of its own.
                self._save(history, due)
                due = None
        return 0

    def _identities(self) -> list[int]:
        return [*map(id, jax.tree.leaves(self.state))]

    def _has_updated(self, was: list[int]) -> bool:
        return self._is_assigned or self._identities() != was

    def _require_unchanged(self, loop: dict[str, Any]) -> None:
        self._course.require_unchanged(self._keeper._label, loop)
        if loop.get("structure", given := _in_words(self._structure)) != given:
            raise UsageError(
                f"The run in {self._keeper._label} changed the structure of run.state to {loop['structure']:.500}. "
                "Give Run a state of that structure, or use another directory."
            )

    def _count(self, step: Step, positions: range, entries: list[Entry], history: History) -> None:
        if self._is_moving:
            self.state = jax.device_put(self.state, self.shardings)
        history._add(self._done, entries)
        self._done, self._position = self._done + 1, Position(step.epoch, positions.stop)

    def _check_first(self, was: list[int]) -> None:
        if self._structure != jax.tree.structure(self.state):
            raise UsageError("The step has changed the structure of run.state, so a resume could not load it.")
        if was and not self._has_updated(was):
            log.warning("No checkpoint is written until a step assigns run.state: run.state, loss = update(...).")
        pairs = zip(jax.tree.leaves(self.state), self._structure.flatten_up_to(self.shardings), strict=True)
        if any(
            want and isinstance(it, jax.Array) and not it.sharding.is_equivalent_to(want, it.ndim) for it, want in pairs
        ):
            self._is_moving = True
            log.warning("The step lays the state out anew, so it is moved back each time. Give jit run.shardings.")

    def _trace(self, tracing: ExitStack, *, begins: bool) -> None:
        jax.block_until_ready(self.state)
        if begins:
            folder = self.directory / "profile" / f"rank-{self._world.rank}"
            tracing.callback(log.info, "Open perfetto_trace.json.gz, under %s, at ui.perfetto.dev.", folder.parent)
            tracing.enter_context(jax.profiler.trace(folder, create_perfetto_trace=True))
        else:
            tracing.close()

    def _save(self, history: History, place: Place) -> None:
        if self._keeper._saved != self._done:
            history._flush()
            loop = {**self._course.state(), "position": vars(self._position), **self._stop.state()}
            loop["given"], structure = self._given, jax.tree.structure(self.state)
            if self._structure != structure and not self._has_new_structure:
                self._has_new_structure = True
                log.warning("The structure of run.state has changed. To resume, Run must be given the new one.")
            if self._has_new_structure:  # The leaves' names do not show a static field, or a container's type.
                loop["structure"] = _in_words(structure)
            self._keeper.save(self._done, self.state, loop, place)


def _in_words(structure: Any) -> str:
    """Without the addresses of functions, which differ in each process."""
    return re.sub(r" at 0x[0-9a-f]+", "", str(structure))
