"""Run for JAX: the samples, checkpoints and metrics of torch's, around the script's own jitted step."""

import itertools
import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dtf.checkpoint.manager import CheckpointManager
from dtf.cluster.variables import is_on
from dtf.data.fingerprint import take_fingerprint
from dtf.errors import UsageError
from dtf.jax import layout, world
from dtf.jax.batches import Batches, Collate
from dtf.jax.checkpointer import JaxCheckpointer, apply_settings, describe_settings
from dtf.launch.recovery import reports
from dtf.log import get_logger
from dtf.loop.config import RunConfig
from dtf.loop.training_loop import TrainingLoop
from dtf.metrics.trackers import Trackers, choose
from dtf.metrics.values import Entry, capture, resolve
from dtf.record import settings
from dtf.record.writer import writer_of
from dtf.rpc.channel import PROFILE
from dtf.seeds import derive

_TRACED = range(5, 10)

log = get_logger()


class Step:
    """One update of a run."""

    def __init__(self, number: int, epoch: int, samples: int, batch: Any, seed: int, logged: dict[str, Any]) -> None:
        #: Counts from 0.
        self.number, self.epoch = number, epoch
        #: The size of the global batch, which is smaller at the end of an epoch.
        self.samples = samples
        #: The global batch, cut over the mesh.
        self.batch = batch
        self._seed, self._logged = seed, logged

    @cached_property
    def key(self) -> Any:
        """A random key that depends on the seed and the step alone."""
        words: Any = np.array(divmod(derive(self._seed, "step", self.number), 1 << 32), np.uint32)
        return jax.random.wrap_key_data(words, impl="threefry2x32")

    def log(self, **values: Any) -> None:
        """Add values to this step's record. Arrays are read in the background."""
        self._logged |= values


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
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self._world, config = world.init(), settings.of_config(config)
        self._config = run_config = RunConfig(
            steps, epochs, batch_size, seed, shuffle, checkpoint_every, allow_changes, has_data=dataset is not None
        )
        self._schedule = schedule = run_config.schedule(run_config.batch_size or 1, self._world.rank, self._world.size)
        found = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(state))
        laid_out = [sharding if isinstance(sharding, NamedSharding) else None for sharding in found]
        meshes = (sharding.mesh for sharding in laid_out if sharding and isinstance(sharding.mesh, Mesh))
        #: The mesh that was given, or else the state's, or else all devices along `data`.
        self.mesh: Mesh = mesh or next(meshes, None) or layout.mesh()
        self._batches = None if dataset is None else Batches(dataset, schedule, self.mesh, collate_fn)
        if self._batches and schedule.batch_size % (parts := layout.batch_parts(self.mesh)):
            log.warning("batch_size=%d is not a multiple of %d, so each device takes all of it.", batch_size, parts)
        run_config.data_length = length = self._batches.length if self._batches else None
        run_config.require_alike(steps=run_config.steps, epochs=run_config.epochs)
        whole = NamedSharding(self.mesh, PartitionSpec())
        state = layout.lay_out(state, [sharding or whole for sharding in laid_out])
        self._collate, trackers, self._traces = collate_fn, choose(trackers), profile or is_on(PROFILE)
        place = run_config.claim_directory(directory)
        self._manager = CheckpointManager("jax", place, run_config.checkpoint_every, keep)
        self._checkpointer = JaxCheckpointer(self._manager)
        self._loop = TrainingLoop(run_config, self._checkpointer, trackers)
        run_config.describe(take_fingerprint(self._batches.dataset) if self._batches else [])
        self._given = describe_settings(state)
        given = {"steps": steps, "epochs": epochs, "batch_size": batch_size, "seed": seed}
        given |= settings.of_jax(self.mesh.shape, {name: value for name, (_, value) in self._given.items()})
        writer_of(run_config.directory).describe(given, config)
        self._structure: Any = jax.tree.structure(state)
        done, stored, loop = self._checkpointer.resume(state, self._require_unchanged)
        self._position = loop["position"] if loop else {"epoch": 0, "offset": 0}
        left = schedule.count_steps(length, **self._position) if length else None
        #: How many steps the run has in all.
        self.steps = max(run_config.steps or 0, done) if left is None else done + left
        has_left = done < self.steps
        state, changes = apply_settings(loop.get("given", {}), state, stored) if loop else (state, [])
        where = self._manager.label
        run_config.begin(where, done, loop, has_steps_left=has_left, given=self._given, differences=changes)
        self._checkpointer.note_accepted()
        self._checkpointer.state = state if has_left else stored
        #: The shardings of `state`, for `jax.jit(..., out_shardings=)`.
        self.shardings = jax.tree.map(lambda leaf: getattr(leaf, "sharding", None), self.state)
        #: Its metrics so far, to summarise, plot or export.
        self.history = self._loop.history
        self._loop.resume(done, self.steps, loop)
        self._is_moving, self._has_new_structure = False, bool(loop and "structure" in loop)
        #: Whether the running step has assigned the state, and the steps that the state is known to hold.
        self._is_assigned, self._held = False, done

    @property
    def directory(self) -> Path:
        """Holds metrics.jsonl, logs/, and checkpoints/ unless those go to object storage. It follows a rename."""
        return self._manager.directory

    @property
    def state(self) -> Any:
        """The pytree that is saved and resumed. Assign it in each step."""
        return self._checkpointer.state

    @state.setter
    def state(self, state: Any) -> None:
        self._checkpointer.state, self._is_assigned = state, True

    def stop(self) -> None:
        """On any process: make the running step the last for all, and save it."""
        self._loop.wants_stop = True

    def evaluate(self, dataset: Any, fn: Callable[[Any], Any]) -> Any:
        """The mean over `dataset` of `fn(batch)`, which is a batch's mean or a pytree of them."""
        schedule = replace(self._schedule, shuffle=False, epochs=1, sets_epoch=False)
        batches, total = Batches(dataset, schedule, self.mesh, self._collate), None
        for epoch, positions in schedule.steps(batches.length):
            fraction = len(positions) / batches.length
            part = jax.tree.map(lambda mean, by=fraction: by * float(mean), fn(batches.load(epoch, positions)))
            total = part if total is None else jax.tree.map(float.__add__, total, part)
            reports.heartbeat.note_progress()
        return total

    def __iter__(self) -> Iterator[Step]:
        first, loop = self._manager.saved_step or 0, self._loop
        with loop.running(self.steps, self._loop_state) as may_step:
            with ExitStack() as tracing:
                signal = (yield from self._take_steps(tracing)) if may_step else 0
            # The last steps may have had nothing to update, but a state that no step has changed holds none.
            loop.finish(signal, can_save=self._held == loop.done or (self._held > first and not signal))

    def _take_steps(self, tracing: ExitStack) -> Generator[Step, None, int]:
        """Returns the signal that ended the steps, or 0."""
        batches, loop, entries = self._batches, self._loop, list[Entry]()
        places = self._schedule.steps(batches.length, **self._position) if batches else itertools.repeat((0, range(0)))
        for taken, (epoch, positions) in enumerate(itertools.islice(places, self.steps - loop.done)):
            if self._traces and taken in (_TRACED.start, _TRACED.stop):
                self._trace(tracing, begins=taken == _TRACED.start)
            logged: dict[str, Any] = {"epoch": epoch, "samples": len(positions)} if positions else {}
            batch = batches and batches.load(epoch, positions)
            was, self._is_assigned = self._identities(), False
            world.is_in_step = True
            try:
                yield Step(loop.done, epoch, len(positions), batch, self._schedule.seed, logged)
            except GeneratorExit:  # A break, or an exception. A later loop must not take a finished step again.
                if self._has_updated(was):
                    self._count(epoch, positions, self._capture(logged))
                    self._held = loop.done
                raise
            world.is_in_step = False
            if taken == 0:
                self._check_first(was)
            earlier, entries = entries, self._capture(logged)
            resolve(earlier)  # The host stays one step ahead of the devices, and so times them.
            if self._has_updated(was) or not was:
                self._held = loop.done + 1
            self._count(epoch, positions, entries)
            decision = loop.end_step()
            if decision.stop or decision.signal:
                loop.has_stopped = decision.stop
                return decision.signal
            if decision.place and self._held == loop.done:  # Else the result is in a variable of the script's own.
                loop.save(decision.place)
        return 0

    def _capture(self, logged: dict[str, Any]) -> list[Entry]:
        """Arrays of the state are copied, as the next step may donate them."""
        in_state = {id(leaf) for leaf in jax.tree.leaves(self.state) if isinstance(leaf, jax.Array)}
        return [(name, capture(value.copy() if id(value) in in_state else value), 1) for name, value in logged.items()]

    def _identities(self) -> list[int]:
        return [*map(id, jax.tree.leaves(self.state))]

    def _has_updated(self, was: list[int]) -> bool:
        return self._is_assigned or self._identities() != was

    def _require_unchanged(self, loop: dict[str, Any]) -> None:
        origin = self._manager.origin
        self._config.identity.is_chosen = origin is not None
        self._config.require_unchanged(origin["name"] if origin else self._manager.label, loop)
        if loop.get("structure", given := _in_words(self._structure)) != given:
            raise UsageError(
                f"The run in {self._manager.label} changed the structure of run.state to {loop['structure']:.500}. "
                "Give Run a state of that structure, or use another directory."
            )

    def _count(self, epoch: int, positions: range, entries: list[Entry]) -> None:
        if self._is_moving:
            self.state = jax.device_put(self.state, self.shardings)
        self._loop.count_step(entries)
        self._position = {"epoch": epoch, "offset": positions.stop}

    def _check_first(self, was: list[int]) -> None:
        if self._structure != jax.tree.structure(self.state):
            raise UsageError("The step has changed the structure of run.state, so a resume could not load it.")
        if was and not self._has_updated(was):
            log.warning("No checkpoint is written until a step assigns run.state: run.state, loss = update(...).")
        pairs = zip(jax.tree.leaves(self.state), self._structure.flatten_up_to(self.shardings), strict=True)
        arrays = ((leaf, wanted) for leaf, wanted in pairs if wanted and isinstance(leaf, jax.Array))
        if not all(array.sharding.is_equivalent_to(wanted, array.ndim) for array, wanted in arrays):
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

    def _loop_state(self) -> dict[str, Any]:
        loop, structure = {"position": self._position, "given": self._given}, jax.tree.structure(self.state)
        if self._structure != structure and not self._has_new_structure:
            self._has_new_structure = True
            log.warning("The structure of run.state has changed. To resume, Run must be given the new one.")
        # The leaves' names do not show a static field, or a container's type.
        return {**loop, "structure": _in_words(structure)} if self._has_new_structure else loop


def _in_words(structure: Any) -> str:
    """Without the addresses of functions, which differ in each process."""
    return re.sub(r" at 0x[0-9a-f]+", "", str(structure))
