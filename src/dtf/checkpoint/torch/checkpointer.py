"""`dtf.Checkpointer`: saves and resumes torch's objects, in a plain loop or for `Run`."""

import os
import time
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf import rundir
from dtf.checkpoint.base import BaseCheckpointer
from dtf.checkpoint.format.finite import EXPECTED, NonFinite, infinities
from dtf.checkpoint.identity import RunIdentity
from dtf.checkpoint.manager import LOOP, CheckpointManager
from dtf.checkpoint.origin import ChosenCheckpoint
from dtf.checkpoint.save_policy import Place
from dtf.checkpoint.torch import finite, gradients, snapshot
from dtf.checkpoint.torch.contents import CheckpointContents, as_list, gather
from dtf.checkpoint.torch.resume.checker import ResumeChecker
from dtf.checkpoint.torch.resume.initial import InitialSettings
from dtf.checkpoint.torch.resume.monitor import OptimizerMonitor
from dtf.checkpoint.torch.resume.restore import RestorePlan
from dtf.checkpoint.torch.staging import StagingBuffers
from dtf.comm import generators
from dtf.comm.world import coordinator, island
from dtf.data.sources import fingerprints_of
from dtf.errors import UsageError, require_int
from dtf.log import get_logger
from dtf.metrics.history import write_drafts
from dtf.record import settings
from dtf.record.writer import writer_of
from dtf.rpc import control, serialization

#: Recorded as the last step of a plain loop that may go on after what looks like its end.
_HAS_NO_CLEAR_END = -1
#: The key, within a rank's state, of the layers' tensors that are in no `state_dict`.
_TENSORS = f"{LOOP} tensors"

Accept = Callable[[int, dict[str, Any] | None, list[str]], bool]

log = get_logger()


class Checkpointer:
    """Saves and resumes models, optimizers, schedulers, the generators, and the objects in `state`.

    Create it and call its methods on every rank. Each rank writes its own share, and machines need no shared
    file system. `directory` may be a URL that fsspec knows. `keep=None` keeps every checkpoint.

    Inside `with checkpointer:`, a signal waits for the next `after_step`, which then saves and ends the script.
    `allow_changes` lets it resume the run of another script or of other data, or a finished one with other settings.
    """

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
        self._world, self._job = island(), control.current()
        state = state if isinstance(state, dict) else dict(state or {})
        self._core = TorchCheckpointer(
            model, optimizer, scheduler, state, directory, every, keep, allow_changes, is_plain_loop=True
        )
        self._manager, self._identity, self._has_left_block = self._core.manager, self._core.identity, False
        writer_of(self.directory).describe(settings.of_torch(as_list(model), as_list(optimizer)))

    @property
    def state(self) -> dict[str, Any]:
        """Further objects to save, by name: anything with a `state_dict`, or a plain dict."""
        return self._core.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._core.require_same_state(state)

    @property
    def directory(self) -> Path:
        """The run's directory on this machine, even if the checkpoints go to object storage."""
        return self._manager.directory

    def __enter__(self) -> "Checkpointer":
        if self._has_left_block:
            self._note_end(_HAS_NO_CLEAR_END)
        self._manager.start_loop()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        self._core.end_loop(self.wait, kind, *details)
        if kind is None:
            self._has_left_block = True
            self._require_own_result()
            if self._world.rank == 0 and 0 <= self._ended_at() < self._core.reached:
                self._note_end(self._core.reached)

    def resume(self) -> int:
        """Load the newest whole checkpoint, and return its step; 0 if there is none."""
        self._describe_script()

        def accept(step: int, loop: dict[str, Any] | None, differences: list[str]) -> bool:
            origin = self._manager.origin
            self._identity.is_chosen = origin is not None
            if loop:
                self._identity.require_same_run(origin["name"] if origin else self._manager.label, loop)
            if origin or not loop:
                self._note_end(0)
            weights = self._core.start.weights()
            # The seed counts in a plain loop only: a Run seeds each step by itself.
            seed = self._job.run_on_rank_0("the start of the run", torch.initial_seed)
            weights = weights._replace(checksum=f"{weights.checksum} {seed}")
            self._identity.note_settings(None, self._core.start.record, weights, differences)
            self._identity.go_on()
            return True

        step, loop = self._core.resume(accept)
        if loop is not None and "generators" in loop:
            generators.set_state(loop["generators"], self._world.device)
            generators.mark_seeded_per_rank(loop["rank"] == self._world.rank and step > 0)
        manager = self._manager
        if step and manager.saved_step is None and manager.save_policy.is_for_disk(step, time.monotonic(), 0):
            self._core.save(step, self._loop_state())  # There may be no step left to take.
        return step

    def save(self, step: int) -> None:
        """Save the state after `step` finished steps. It is copied now and written in the background."""
        step = require_int("step", step, 0)
        self._core.check_step(step, is_saving=True)
        self._core.save(step, self._loop_state())

    def after_step(self, step: int) -> None:
        """Call it when `step` steps are finished. It saves every `every` steps, or else every ten minutes."""
        step = require_int("step", step, 0)
        self._core.check_step(step)
        decision = self._core.end_step(step, stop=False)
        if (place := "disk" if decision.signal else decision.place) and self._manager.saved_step != step:
            self._core.save(step, self._loop_state(), place=place)
        if decision.signal:
            self._manager.wait()
            self._manager.exit_after_signal(step, decision.signal, self._core.stop_notice)

    def wait(self) -> None:
        """Return once the last checkpoint is safely on disk; raise if it could not be written."""
        self._manager.wait()
        self._core.require_finite(self._core.reached)  # The loop's last steps may come after its last checkpoint.
        if not self._core.monitor.has_seen_step:
            if not self._core.reached and self._manager.saved_step == 0:  # The script saves at the top of its loop.
                self._note_end(_HAS_NO_CLEAR_END)
            if self._core.reached == self._core.resumed_at:
                self._require_own_result()

    def _note_end(self, step: int) -> None:
        if self._world.rank == 0:
            rundir.note_end(self._manager.initial_directory, step)

    def _ended_at(self) -> int:
        return rundir.ended_at(self._manager.initial_directory)

    def _require_own_result(self) -> None:
        """Refuse to present a checkpoint of other settings as the result of a plain loop that went no further.

        A plain loop does not announce its last step, so this can only be checked once the loop has ended.
        The earlier loop may have ended after its last checkpoint.
        """
        if self._core.resumed_at:
            ended_at = self._job.run_on_rank_0("the end of the loop", self._ended_at)
            if ended_at != _HAS_NO_CLEAR_END and self._core.reached <= max(ended_at, self._core.resumed_at):
                self._identity.require_own_result(self._manager.label)

    def _describe_script(self) -> None:
        if not self._identity.state():
            loaders = {name: getattr(value, "_loader", None) for name, value in self.state.items()}
            data = {
                name: fingerprints_of(loader.dataset, loader.collate_fn, in_worker=loader.num_workers > 0)
                for name, loader in loaders.items()
                if isinstance(loader, torch.utils.data.DataLoader)
            }
            self._identity.describe(self._manager.initial_directory, data)

    def _loop_state(self) -> dict[str, Any]:
        self._describe_script()
        loop = {"generators": generators.get_state(self._world.device), "rank": self._world.rank}
        return {**loop, **(self._identity.state() if self._world.rank == 0 else {})}


class TorchCheckpointer(BaseCheckpointer):
    """Copies torch's objects to and from checkpoints, for a `Run` or a `Checkpointer`.

    A Run saves between two steps. A plain loop may save before it clears its gradients, or while it evaluates.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        scheduler: Any,
        state: dict[str, Any],
        directory: str | os.PathLike[str] | None,
        every: int | None,
        keep: int | None,
        allow_changes: bool,
        is_plain_loop: bool = False,
        chosen: ChosenCheckpoint | None = None,
    ) -> None:
        self._world, self.state, self._is_plain_loop = island(), state, is_plain_loop
        self._contents = CheckpointContents(model, optimizer, scheduler, self.state)
        self._staging = StagingBuffers()
        coordinator().check_checkpoint_directory(directory)
        can_restart = self._world.backend != "mpi"
        super().__init__(CheckpointManager("torch", directory, every, keep, is_restartable=can_restart, chosen=chosen))
        if self.manager.chosen and coordinator().has_rounds:
            raise UsageError("resume_from does not work across islands. Take its first steps within one island.")
        self.identity = RunIdentity(allow_changes=allow_changes)
        #: The models, optimizers and schedulers as the script has set them up, before any step or resume.
        self.start = InitialSettings(self._contents)
        #: The record of the start, and the names in `state`, that the checkpoints go by.
        self._record, self._state_names = self.start.record, set(self.state)
        self.monitor = OptimizerMonitor(self._contents, notes_gradients=is_plain_loop)
        self._resume_checker = ResumeChecker(self.identity, self.manager.label)
        self._has_begun = False
        #: The schedulers that are saved though the script has not given them.
        self._adopted: list[Any] = []
        #: The step that it has resumed at, and the last that the script has reported.
        self.resumed_at: int | None = None
        self.reached = 0
        if self._is_plain_loop:  # It need not call resume(), and then may add to the checkpoints of a healthy run.
            self._expected = infinities(self._scan_all_ranks())

    def end_loop(self, wait: Callable[[], None], *exception: Any) -> None:
        self._staging.release()
        self.start.remember()
        super().end_loop(wait, *exception)

    def check_step(self, step: int, *, is_saving: bool = False) -> None:
        """Refuse a change that the script has made in that step, or has failed to make, which a resume would miss."""
        self.reached = step
        self.monitor.check(step, is_saving=is_saving)
        if step != self.resumed_at:
            self._resume_checker.check(self.start, self.monitor, has_stepped=True)
            self._resume_checker.check_schedulers(step)
        for name in self.state.keys() - self._state_names if self._has_begun else ():
            if not isinstance(self.state[name], MutableMapping) or hasattr(self.state[name], "state_dict"):
                raise UsageError(
                    f"state[{name!r}] was added after the run had resumed, so no resume would restore it. "
                    "Add it before the loop, and before resume()."
                )

    def require_same_state(self, state: Any) -> None:
        """Refuse to replace `state`, which is saved and restored in place. `|=` assigns the same dict again."""
        if state is not self.state:
            raise UsageError(
                "state cannot be replaced, since dtf saves and restores the dict that it has. "
                'Add to that dict instead, with state["name"] = value or state.update(...).'
            )

    def check_finished(self) -> None:
        """Run the checks of a resume at the end of a loop that has taken no step."""
        self._resume_checker.check(self.start, self.monitor, has_stepped=False)

    def _scan(self) -> NonFinite:
        return finite.scan(self._contents.modules(), list(self._contents.all_optimizers().values()))

    def require_finite(self, step: int) -> None:
        if self._world.device.type != "meta":  # There, no loss has a value.
            super().require_finite(step)

    @property
    def writes_checkpoints(self) -> bool:
        return coordinator().writes_checkpoints

    @property
    def stop_notice(self) -> str | None:
        return coordinator().stop_notice if self.writes_checkpoints else None

    def resume(self, accept: Accept) -> tuple[int, dict[str, Any] | None]:
        """Load the newest checkpoint, and return its step and the loop's own state.

        Before anything is loaded, `accept` gets the step, rank 0's loop state and what the script gives differently. It
        may refuse them, and returns whether the script's settings take effect. With no step left they do not.
        """
        self._contents.check_storable()
        if not self._has_begun and not self.reached:  # A later call goes back, in a process that has trained.
            self._adopted = self.monitor.adopt_schedulers()
            self.start = InitialSettings(self._contents)
            self._record, self._expected = self.start.record, self._scan_all_ranks()
        self._has_begun, self._state_names = True, set(self.state)
        if not self._is_plain_loop:  # Which may make its scheduler after it has resumed.
            self.monitor.find_schedulers()
        if (found := self.manager.find_newest()) is None:
            accept(0, None, [])
            return 0, None
        step, state = found.step, found.state
        wanted = self._contents.wanted(state["values"], state["aliases"], found.files.index.headers)
        arrays = snapshot.load(found.files, wanted)
        arrays |= {name: arrays[first] for name, first in state["aliases"].items()}
        stored = serialization.restore(state["values"], arrays)
        ranks = stored["ranks"]
        own = {**ranks[0], **(ranks[self._world.rank] if self._world.rank < len(ranks) else {})}
        loop: dict[str, Any] = own.pop(LOOP)
        tensors = own.pop(_TENSORS, {})
        if "generators" in loop and stored["parallelism"] != self._contents.layouts():
            loop = {**ranks[0][LOOP], "rank": None}  # Ranks that now split one model need the same generators.
        source = found.origin["name"] if found.origin else self.manager.label_of(step)
        restore = RestorePlan(self._contents, self.start, stored, own, step, source, self.manager.fresh)
        keeps_settings = not accept(step, ranks[0][LOOP], restore.differences())
        self._resume_checker.expect(restore, self.start, step)
        restore.load(keeps_settings=keeps_settings)
        self._contents.load_own_parts(stored)
        self._expect_as_stored(found)
        for label in tensors.keys() & self.start.layers.keys():
            self.start.layers[label].restore_tensors(tensors[label])
        self._resume_checker.expect_schedulers(restore.guessed_schedulers(), self._adopted, step)
        self._record = stored.get("start", self._record) if keeps_settings else self.start.record
        self.start.note_resumed(self._record, keeps_settings=keeps_settings)
        self.resumed_at = self.reached = step
        self.manager.note_resumed(found)
        differing = sorted({name for rank in ranks[1:] for name in rank} - {LOOP, _TENSORS})
        if differing and len(ranks) != self._world.size:
            log.warning("%s differed between ranks. Each rank takes its own, and new ranks that of rank 0.", differing)
        return step, loop

    def save(self, step: int, loop: dict[str, Any], *, wait: bool = False, place: Place = "disk") -> None:
        """Save the state. With `wait` it is written as it stands, which spares the memory for a copy."""
        if LOOP in self.state:
            raise UsageError(f"state[{LOOP!r}] is dtf's own. Choose another name.")
        if self._world.device.type == "meta" or not self.writes_checkpoints:
            return  # There is no data, or another island saves it.
        write_drafts("a checkpoint")
        self.require_finite(step)
        if place == "disk":
            self._contents.require_equal_copies()
        self.manager.join()  # The copy that was being written is about to be overwritten.
        taken_at = time.monotonic()
        changes = self._changes(step)
        models = changes["changes"]["models"]
        tensors = {label: layers.small_tensors(models[label]["cached"]) for label, layers in self.start.layers.items()}
        ranks = gather({**self._contents.own(), LOOP: loop, _TENSORS: tensors})
        first_only = {"ranks": ranks, "start": self._record, EXPECTED: self._expected}
        if self.manager.needs_saving(step):
            state = {**self._contents.shared(), **changes, **(first_only if self._world.rank == 0 else {})}
            taken = snapshot.take(
                state,
                *self.manager.placement(place, is_last=wait),
                is_split=self._contents.is_split(),
                replicas=self._contents.replicas(),
                staging=None if wait else self._staging,
            )
            self.manager.write(step, taken, place, taken_at, wait=wait)
        self.manager.note_saved(step, place)

    def _changes(self, step: int) -> dict[str, Any]:
        """On all ranks together: the gradients, and what the script has changed since its start."""
        is_plain, monitor = self._is_plain_loop, self.monitor
        modes = monitor.modes_in_training() if is_plain else {}
        models = {label: layers.changes(modes) for label, layers in self.start.layers.items()}
        with generators.preserved():
            functions = {label: schedule.functions() for label, schedule in self.start.schedules.items()}
        self._resume_checker.warn(models, step)
        self.start.remember()
        return {
            "changes": {"models": models, "schedulers": functions, "unlisted": monitor.unlisted_positions()},
            **gradients.collect(self._contents.models, monitor.spent_gradients() if is_plain else set()),
        }
