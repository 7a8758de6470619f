"""Checkpoints for any loop: `Run` uses this too."""

import os
import time
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn

from dtf import rundir
from dtf.checkpoint import gradients, tensor_file
from dtf.checkpoint.contents import Contents, gather
from dtf.checkpoint.restore import Restore
from dtf.checkpoint.samples import fingerprints_of
from dtf.checkpoint.snapshot import Snapshot
from dtf.checkpoint.staging import Staging
from dtf.checkpoint.transfer import scatter
from dtf.checkpoint.unrestored import Unrestored
from dtf.checkpoint.watch import Watch
from dtf.comm import generators, islands
from dtf.comm.world import island
from dtf.errors import UsageError, require_int
from dtf.keeping.identity import Identity
from dtf.keeping.keeper import LOOP, Keeper
from dtf.keeping.timetable import Place
from dtf.log import get_logger
from dtf.metrics.history import write_drafts
from dtf.store import tree

#: In place of the step at which a plain loop has ended: it goes on after what looks like its end.
_HAS_NO_CLEAR_END = -1
#: In a rank's state, its layers' tensors that are in no `state_dict`.
_TENSORS = f"{LOOP} tensors"

log = get_logger()


class Checkpointer(Keeper):
    """Saves and resumes models, optimizers, schedulers, the generators, and the objects in `state`.

    Create it and call its methods on every rank. Rank 0 alone touches the disk, so machines need no shared
    file system. `directory` may be a URL that fsspec knows. `keep=None` keeps every checkpoint.

    Inside `with checkpointer:`, a signal waits for the next `after_step`, which then saves and ends the script.
    `allow_changes` lets it resume the run of another script or of other data, or a finished one with other settings.
    """

    #: A Run saves between two steps. A plain loop may save before it clears its gradients, or while it evaluates.
    _is_plain_loop = True

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        scheduler: Any = None,
        *,
        directory: str | os.PathLike[str] | None = None,
        every: int | None = None,
        keep: int | None = 3,
        state: Mapping[str, Any] | None = None,
        allow_changes: bool = False,
    ) -> None:
        self._world = island()
        #: Further objects to save, by name: anything with a `state_dict`, or a plain dict.
        self.state: dict[str, Any] = state if isinstance(state, dict) else dict(state or {})
        self._contents = Contents(model, optimizer, scheduler, self.state)
        self._staging, self._copy_staging = Staging(), Staging()
        if rundir.is_url(directory) and islands.current():
            raise UsageError(
                "Across islands, newcomers get checkpoints from the pool's server. Name a folder, not a URL."
            )
        super().__init__(
            "torch", directory, every, keep, self._world.local_rank, is_restartable=self._world.backend != "mpi"
        )
        self._identity = Identity(allow_changes=allow_changes)
        self._start = self._contents.describe()
        #: The record of the start, and the names in `state`, that the checkpoints go by.
        self._record, self._state_names = self._start.record, set(self.state)
        contents = self._contents
        self._watch = Watch(contents.models, contents.optimizers, contents.schedulers, self.state)
        self._watch.notes_gradients = self._is_plain_loop
        self._unrestored = Unrestored(self._identity, self._label)
        self._has_begun = self._has_left_block = False
        #: The schedulers that are saved though the script has not given them.
        self._adopted: list[Any] = []
        #: The step that it has resumed at, and the last that the script has reported.
        self._resumed_at: int | None = None
        self._reached = 0

    def __enter__(self) -> "Checkpointer":
        if self._has_left_block and self._world.rank == 0:
            rundir.note_end(self.directory, _HAS_NO_CLEAR_END)
        return super().__enter__()

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        self._staging.release()
        self._copy_staging.release()
        self._start.remember()
        super().__exit__(kind, *details)
        if kind is None and self._is_plain_loop:
            self._has_left_block = True
            self._require_own_result()
            if self._world.rank == 0 and 0 <= rundir.ended_at(self.directory) < self._reached:
                rundir.note_end(self.directory, self._reached)

    def resume(self) -> int:
        """Load the newest whole checkpoint, and return its step; 0 if there is none."""
        self._describe_script()

        def accept(step: int, loop: dict[str, Any] | None, differences: list[str]) -> bool:
            if loop:
                self._identity.require_same_run(self._label, loop)
            elif self._world.rank == 0:
                rundir.note_end(self.directory, 0)
            weights = self._start.weights()
            seed = self._job.on_first("the start of the run", torch.initial_seed)  # A Run seeds each step by itself.
            weights = weights._replace(checksum=f"{weights.checksum} {seed}")
            self._identity.note_settings(None, self._start.record, weights, differences)
            self._identity.go_on()
            return True

        step, loop = self._resume(accept)
        if loop is not None and "generators" in loop:
            generators.set_state(loop["generators"], self._world.device)
            generators.mark_parted(loop["rank"] == self._world.rank and step > 0)
        if step and self._saved is None and self._timetable.is_for_disk(step, time.monotonic(), 0):
            self._save(step, self._own_loop())  # There may be no step left to take.
        return step

    def save(self, step: int) -> None:
        """Save the state after `step` finished steps. It is copied now and written in the background."""
        self._check_step(require_int("step", step, 0), is_saving=True)
        self._save(step, self._own_loop())

    def after_step(self, step: int) -> None:
        """Call it when `step` steps are finished. It saves every `every` steps, or else every ten minutes."""
        self._check_step(require_int("step", step, 0))
        _, signalled, due = self._agree(step, stop=False)
        if (place := "disk" if signalled else due) and self._saved != step:
            self._save(step, self._own_loop(), place=place)
        if signalled:
            super().wait()
            self._leave(step, signalled)

    def wait(self) -> None:
        """Return once the last checkpoint is safely on disk; raise if it could not be written."""
        super().wait()
        if self._is_plain_loop and not self._watch.has_seen_step:
            if not self._reached and self._saved == 0 and self._world.rank == 0:  # It saves at the top of its loop.
                rundir.note_end(self.directory, _HAS_NO_CLEAR_END)
            if self._reached == self._resumed_at:
                self._require_own_result()

    def _check_step(self, step: int, *, is_saving: bool = False) -> None:
        """Refuse a change that the script has made in that step, or has failed to make, which a resume would miss."""
        self._reached = step
        self._watch.check(step, is_saving=is_saving)
        if step != self._resumed_at:
            self._unrestored.check(self._start, self._watch, has_stepped=True)
            self._unrestored.check_schedulers(step)
        for name in self.state.keys() - self._state_names if self._has_begun else ():
            if not isinstance(self.state[name], MutableMapping) or hasattr(self.state[name], "state_dict"):
                raise UsageError(
                    f"state[{name!r}] was added after the run had resumed, so no resume would restore it. "
                    "Add it before the loop, and before resume()."
                )

    def _check_finished(self) -> None:
        """At the end of a loop that has taken no step."""
        self._unrestored.check(self._start, self._watch, has_stepped=False)

    def _require_own_result(self) -> None:
        """A plain loop has no last step to compare with, so this comes when it turns out to have gone no further.

        The earlier loop may have ended after its last checkpoint.
        """
        if self._resumed_at:
            ended_at = self._job.on_first("the end of the loop", lambda: rundir.ended_at(self.directory))
            if ended_at != _HAS_NO_CLEAR_END and self._reached <= max(ended_at, self._resumed_at):
                self._identity.require_own_result(self._label)

    def _describe_script(self) -> None:
        if not self._identity.state():
            loaders = {name: getattr(value, "_loader", None) for name, value in self.state.items()}
            data = {
                name: fingerprints_of(loader.dataset, loader.collate_fn, in_worker=loader.num_workers > 0)
                for name, loader in loaders.items()
                if isinstance(loader, torch.utils.data.DataLoader)
            }
            self._identity.describe(self.directory, data)

    def _own_loop(self) -> dict[str, Any]:
        self._describe_script()
        loop = {"generators": generators.get_state(self._world.device), "rank": self._world.rank}
        return {**loop, **(self._identity.state() if self._world.rank == 0 else {})}

    @property
    def _keeps(self) -> bool:
        return (across := islands.current()) is None or across.is_keeper

    @property
    def _stopped(self) -> str:
        return f"{across.seat.name} is stopped" if (across := islands.current()) else "Stopped"

    def _resume(
        self, accept: Callable[[int, dict[str, Any] | None, list[str]], bool]
    ) -> tuple[int, dict[str, Any] | None]:
        """Also returns the loop's own state.

        Before anything is loaded, `accept` gets the step, rank 0's loop state and what the script gives differently.
        It may refuse them, and returns whether the script's settings take effect. With no step left they do not.
        """
        self._contents.check_storable()
        if not self._has_begun and not self._reached:  # A later call goes back, in a process that has trained.
            self._adopted = self._watch.adopt_schedulers()
            self._start = self._contents.describe()
            self._record = self._start.record
        self._has_begun, self._state_names = True, set(self.state)
        if not self._is_plain_loop:  # Which may make its scheduler after it has resumed.
            self._watch.find_schedulers()
        if (found := self._find(reader := tensor_file.Reader())) is None:
            accept(0, None, [])
            return 0, None
        step, state, entries = found.step, found.state, tensor_file.entries_in(found.listing)
        wanted = self._contents.wanted(state["values"], state["aliases"], entries)
        arrays = dict(scatter(entries, reader.read, wanted, found.rank))
        arrays |= {name: arrays[first] for name, first in state["aliases"].items()}
        stored = tree.restore(state["values"], arrays)
        ranks = stored["ranks"]
        own = {**ranks[0], **(ranks[self._world.rank] if self._world.rank < len(ranks) else {})}
        loop: dict[str, Any] = own.pop(LOOP)
        tensors = own.pop(_TENSORS, {})
        if "generators" in loop and stored["parallelism"] != self._contents.layouts():
            loop = {**ranks[0][LOOP], "rank": None}  # Ranks that now split one model need the same generators.
        restore = Restore(self._contents, self._start, stored, own, step, self._source(step))
        keeps_settings = not accept(step, ranks[0][LOOP], restore.differences())
        self._unrestored.expect(restore, self._start, step)
        restore.load(keeps_settings=keeps_settings)
        self._contents.load_own_parts(stored)
        for label in tensors.keys() & self._start.layers.keys():
            self._start.layers[label].restore_tensors(tensors[label])
        guessed = [self._start.schedules[label].scheduler for label in restore.guessed_schedulers()]
        self._unrestored.expect_schedulers(guessed, self._adopted, step)
        self._record = stored.get("start", self._record) if keeps_settings else self._start.record
        self._start.note_resumed(self._record, keeps_settings=keeps_settings)
        self._resumed_at = self._reached = step
        self._note_resumed(found)
        if len(ranks) != self._world.size and (
            differing := sorted({name for rank in ranks[1:] for name in rank} - {LOOP, _TENSORS})
        ):
            log.warning("%s differed between ranks. Each rank takes its own, and new ranks that of rank 0.", differing)
        return step, loop

    def _save(self, step: int, loop: dict[str, Any], *, wait: bool = False, place: Place = "disk") -> None:
        """With `wait`, the state is written as it stands, which spares the memory for a copy."""
        step = require_int("step", step, 0)
        if LOOP in self.state:
            raise UsageError(f"state[{LOOP!r}] is dtf's own. Choose another name.")
        if self._world.device.type == "meta" or not self._keeps:  # There is no data, or another island saves it.
            return
        if place == "disk":
            self._contents.require_equal_copies()
        write_drafts("a checkpoint")
        self._join()  # The copy that was being written is about to be overwritten.
        writer, taken_at = self._writer if place == "disk" else self._snapshots, time.monotonic()
        keeps_copies = self._is_elastic and self._contents.is_replicated()
        split, changes = self._contents.is_split(), self._changes(step)
        models = changes["changes"]["models"]
        tensors = {label: layers.small_tensors(models[label]["cached"]) for label, layers in self._start.layers.items()}
        ranks = gather({**self._contents.own(), LOOP: loop, _TENSORS: tensors}, for_all=keeps_copies)
        first_only = {"ranks": ranks, "start": self._record}
        wait |= split and self._world.backend == "mpi"  # Its one thread cannot serve a second sender.

        def begin() -> None:
            state = {**self._contents.shared(), **changes, **(first_only if self._world.rank == 0 else {})}
            staging = None if wait else self._staging
            writer.start(step, Snapshot.take(state, str(self.directory), split=split, staging=staging), taken_at)
            if wait:
                writer.join()

        if self._is_new(step):
            if keeps_copies and self._world.rank and not self._world.local_rank:
                self._keep_copy(step, {**changes, **first_only}, taken_at)
            begin() if split else self._job.on_first("a checkpoint", begin)
        self._note_saved(step, place)

    def _changes(self, step: int) -> dict[str, Any]:
        """On all ranks together: the gradients, and what the script has changed since its start."""
        is_plain, watch = self._is_plain_loop, self._watch
        modes = watch.modes_in_training() if is_plain else {}
        models = {label: layers.changes(modes) for label, layers in self._start.layers.items()}
        with generators.preserved():
            functions = {label: schedule.functions() for label, schedule in self._start.schedules.items()}
        self._unrestored.warn(models, step)
        self._start.remember()
        return {
            "changes": {"models": models, "schedulers": functions, "unlisted": watch.unlisted_positions()},
            **gradients.collect(self._contents.models, watch.spent_gradients() if is_plain else set()),
        }

    def _keep_copy(self, step: int, more: dict[str, Any], taken_at: float) -> None:
        """Of this rank's own replica, so nothing is sent."""
        if self._memory.exists and not self._copies.error:
            state = {**self._contents.shared(alone=True), **more}
            self._copies.start(step, Snapshot.take(state, "", split=False, staging=self._copy_staging), taken_at)


class RunCheckpointer(Checkpointer):
    """That of a `Run`, which saves between two steps and knows its last."""

    _is_plain_loop = False
