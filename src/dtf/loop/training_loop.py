"""Resuming, saving, stopping and recording progress, for the `Run` of any framework."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from signal import SIGUSR1
from typing import Any

from dtf import renames
from dtf.checkpoint.base import BaseCheckpointer
from dtf.checkpoint.identity import is_restart, this_start
from dtf.checkpoint.manager import StepDecision
from dtf.checkpoint.save_policy import Place
from dtf.log import get_logger
from dtf.loop import pause
from dtf.loop.best import BestCheckpoint, KeepBest
from dtf.loop.config import STOPPED_IN, RunConfig
from dtf.metrics.history import MetricsRecorder
from dtf.metrics.records import Records
from dtf.metrics.trackers import Trackers
from dtf.metrics.values import Entry
from dtf.rpc import control

log = get_logger()


class TrainingLoop:
    """Counts a run's steps, records their metrics, and saves and stops when the ranks agree to.

    All ranks call `resume` once. Inside `running` they call `count_step` and `end_step` for each step, then `finish`.
    """

    def __init__(
        self, config: RunConfig, checkpointer: BaseCheckpointer, trackers: Trackers, keep_best: KeepBest = None
    ) -> None:
        self._config, self._checkpointer, self._manager = config, checkpointer, checkpointer.manager
        self.history, self._trackers = Records(config.directory), trackers
        self.best = None if keep_best is None else BestCheckpoint(keep_best, self._manager)
        #: The steps that are finished.
        self.done = 0
        #: Whether this rank's script has called `run.stop()` in this step, and whether a stop has ended the loop.
        self.wants_stop = self.has_stopped = False
        #: Whether an earlier start of this job was stopped. That holds for a restart, but not for a user's new job.
        self._stopped_before = False
        #: The step at which a sweep wants the run to pause, and whether the run has come that far.
        self._pause_at: int | None = None
        self._is_pausing = False

    def resume(self, done: int, steps: int | None, stored: dict[str, Any] | None) -> None:
        """Go on after `done` of `steps` steps. `stored` is the loop's state in the checkpoint, if there is one."""
        self.done = done
        if self.best:
            self.best.resume(stored)
        stopped_in = stored.get(STOPPED_IN) if stored and not self._manager.origin else None
        if stopped_in and is_restart(stopped_in, _job_start()):
            self._stopped_before = True
            log.info("The script had stopped that run, so there is no step left to take.")
        if stored and steps is not None and done >= steps:
            log.info("That run has finished: there is no step left to take.")

    @contextmanager
    def running(self, steps: int | None, framework_state: Callable[[], dict[str, Any]]) -> Iterator[bool]:
        """Around a loop; gives whether it may take steps. Each checkpoint stores `framework_state()` too."""
        self._pause_at = pause.step_to_pause_at(steps)
        self._manager.start_loop()
        pause.note_going_on(self._config.directory)
        with ExitStack() as stack:
            stack.push(partial(self._checkpointer.end_loop, self._manager.wait))
            directory = renames.locate(self._config.directory)
            self.metrics = stack.enter_context(closing(MetricsRecorder(directory, steps, self._trackers)))
            stack.push(self.metrics.note_exit)
            self.history.before_read = self.metrics.catch_up
            self._framework_state = framework_state
            stack.callback(setattr, self, "_framework_state", dict)  # A cycle would keep the models in memory.
            self._due: Place | None = None
            may_step, self._stopped_before, self.has_stopped = not self._stopped_before, False, False
            self._is_pausing = may_step and self._has_reached_pause()
            yield may_step and not self._is_pausing
        self._config.end(self.done)

    def count_step(self, entries: list[Entry]) -> None:
        """Count a finished step, with this rank's metrics. It waits for no other rank."""
        self.metrics.log_step(self.done, entries)
        self.done, self._entries = self.done + 1, entries

    def end_step(self) -> StepDecision:
        """Agree among the ranks on whether to stop or to save. A save stays due until it is made."""
        decision = self._checkpointer.end_step(self.done, stop=self.wants_stop)
        self.wants_stop, self._due = False, decision.place or self._due
        if self.best and self.best.note_step(self.done, self._entries):
            self._due = "disk"
        if self._has_reached_pause() and not decision.stop and not decision.signal:
            # A pause ends the loop in the same way as a signal does.
            self._is_pausing, decision = True, decision._replace(signal=SIGUSR1)
        return decision._replace(place=None if decision.stop or decision.signal else self._due)

    def _has_reached_pause(self) -> bool:
        return self._pause_at is not None and self.done >= self._pause_at

    def save(self, place: Place = "disk", *, wait: bool = False) -> None:
        """Save the steps so far, unless they are on disk already."""
        self._due = None
        if self._manager.saved_step != self.done:
            self.metrics.flush()
            stop = {STOPPED_IN: _job_start()} if self.has_stopped else {}
            state = self._config.state() | stop | self._framework_state() | (self.best.state() if self.best else {})
            self._checkpointer.save(self.done, state, wait=wait, place=place)

    def finish(self, signal: int, *, can_save: bool = True, is_patient: bool = True) -> None:
        """Write the last checkpoint, and exit after a signal or at a pause. `is_patient` waits out a full disk."""
        if can_save:
            self._manager.save_and_wait(partial(self.save, wait=True), is_patient=is_patient and not signal)
        if self._is_pausing:
            self._manager.gather_on_first_host()
            pause.exit_paused(self._config.directory, self.done)
        if signal:
            saved = self.done if can_save else self._manager.saved_step or 0
            self._manager.exit_after_signal(saved, signal, self._checkpointer.stop_notice)
        if self.best:
            self.best.report()


def _job_start() -> Any:
    return control.current().run_on_rank_0("run.stop()", this_start)
