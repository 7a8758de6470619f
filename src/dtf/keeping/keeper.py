"""A run's checkpoints, less what they hold."""

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from dtf import rundir
from dtf.cluster.placement import whole_number
from dtf.errors import DiskFull, UsageError, require_int
from dtf.keeping import preemption, reports
from dtf.keeping.search import Found, Reader, search
from dtf.keeping.timetable import DISK_EVERY_S, Place, Timetable
from dtf.keeping.writer import Writer
from dtf.link import control
from dtf.link.channel import CHECKPOINT_EVERY_S, ELASTIC, make_known
from dtf.log import get_logger
from dtf.store.remote import RemoteShelf
from dtf.store.shelf import Shelf
from dtf.store.snapshots import MemoryShelf

#: In a rank's state, the loop's own.
LOOP = "dtf"

#: The directories that this process has resumed from.
_resumed: set[Path] = set()

Kind = TypeVar("Kind", bound="Keeper")
log = get_logger()


class Keeper:
    """All ranks make one and call it alike. Inside `with`, signals are held back and the rank is watched for hangs."""

    def __init__(
        self,
        framework: str,
        directory: str | os.PathLike[str] | None,
        every: int | None,
        keep: int | None,
        local_rank: int,
        *,
        is_restartable: bool = True,
    ) -> None:
        self._job, self._framework = control.current(), framework
        self._local_rank, self._is_restartable = local_rank, is_restartable
        keep = None if keep is None else require_int("keep", keep)
        every = None if every is None else require_int("every", every)
        #: On this machine, even if the checkpoints go to object storage.
        self.directory: Path = rundir.claim(directory, "checkpoints")
        self._shelf, self._label = Shelf(self.directory / "checkpoints", keep), str(self.directory)
        if rundir.is_url(directory):
            self._label = rundir.without_password(directory)
            self._shelf = RemoteShelf(directory, self.directory, keep) if self._job.rank == 0 else self._shelf
        self._memory = MemoryShelf(self.directory, os.environ)
        self._name = os.path.relpath(self.directory)  # Each machine may have its own home.
        self._writer, self._snapshots = Writer(self._shelf, self._name), Writer(self._memory, self._name)
        #: In an elastic job, the first rank on each other machine keeps snapshots too.
        self._is_elastic, self._copies = ELASTIC in os.environ, Writer(self._memory, self._name)
        self._saved: int | None = None
        now = time.monotonic()
        every_s = whole_number(os.environ, CHECKPOINT_EVERY_S) or DISK_EVERY_S
        self._timetable = Timetable(every, now, -math.inf if self._is_elastic else now, every_s)
        self._has_stepped = False
        self._notice = preemption.Notice()
        self._surroundings = ExitStack()

    def __enter__(self: Kind) -> Kind:
        self._job.on_first("the start of the loop", self._shelf.claim)
        self._notice = self._surroundings.enter_context(preemption.watching())
        self._has_stepped = False
        self._surroundings.enter_context(reports.watching())
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is None:
            with self._surroundings:
                self.wait()
                if self._job.rank == 0 and self._memory.exists and self._memory.last_step() <= (self._saved or 0):
                    self._memory.clear()  # A script may go on to many more runs.
        else:  # It may be on this rank alone, so nobody is met.
            self._join()
            self._surroundings.__exit__(kind, *details)

    def wait(self) -> None:
        """Return once the last checkpoint is safely on disk; raise if it could not be written."""
        self._join()
        self._job.on_first("the wait for a checkpoint", self._writer.raise_error)

    def _save_last(self, save: Callable[[], None], *, is_patient: bool) -> None:
        """Call `save` and wait. With `is_patient` a full disk is waited out, as the trained model is nowhere else."""
        patience_s = control.patience_s() * is_patient
        deadline, pause_s = time.monotonic() + patience_s, 1
        while True:
            try:
                save()
                return self.wait()
            except DiskFull:
                if self._job.meet("the wait for room", bool(self._notice.signal) or time.monotonic() > deadline, any):
                    raise
            if pause_s == 1:
                log.warning("Free some space within %d minutes, and nothing is lost.", math.ceil(patience_s / 60))
            for _ in range(pause_s):
                reports.pulse.note_progress()
                time.sleep(0 if self._notice.signal else 1)
            self._saved, pause_s = None, min(2 * pause_s, 60)

    def _join(self) -> None:
        for writer in (self._writer, self._snapshots, self._copies):
            writer.join()

    def _agree(self, step: int, *, stop: bool) -> tuple[bool, int, Place | None]:
        """After `step` steps: whether any rank wants to stop, the signal that any has had, and where to save."""

        def decide(sent: list[Any]) -> tuple[bool, int, Place | None]:
            if self._writer.superseded:
                raise self._writer.superseded
            if not self._has_stepped:
                self._has_stepped = True
                make_known("stepped")
            is_busy = self._writer.is_busy or self._snapshots.is_busy
            cost_s = None if is_busy or self._snapshots.error or not self._memory.exists else self._snapshots.cost_s
            due = self._timetable.due(step, time.monotonic(), self._writer.cost_s, cost_s)
            return any(stop for stop, _ in sent), max(number for _, number in sent), due if self._keeps else None

        reports.pulse.note_step(step)
        stop, signalled, due = self._job.meet(f"the end of step {step - 1}", [stop, self._notice.signal], decide)
        return stop, signalled, due

    @property
    def _keeps(self) -> bool:
        """False where another island saves."""
        return True

    @property
    def _stopped(self) -> str:
        return "Stopped"

    def _leave(self, step: int, signalled: int) -> NoReturn:
        """So that code after the loop never takes a half-trained model for a finished one."""
        self._notice.signal = 0
        make_known("preempted", rank=self._job.rank, signal=signalled)
        if self._keeps:
            name = signal.Signals(signalled).name
            log.warning("%s by %s after saving step %d in %s.", self._stopped, name, step, self._label)
        raise SystemExit(128 + signalled)

    def _find(self, reader: Reader) -> Found | None:
        """What to resume from. Once that is loaded, call `_note_resumed`."""
        self._join()
        if self.directory in _resumed:  # The script may have emptied the directory since.
            self._memory.clear()
        _resumed.add(self.directory)
        self._job.on_first("the search for a checkpoint", self._shelf.prepare)
        offers = os.environ.get(ELASTIC) == "sought" and self._local_rank == 0
        if (found := search(self._writer, self._snapshots, reader, offers=offers)) is None:
            log.info("Starting a new run in %s.", self._label)
            reports.resumed(self._name, 0, is_durable=True, is_restartable=self._is_restartable)
        elif (theirs := found.state["values"].get("framework", "torch")) != self._framework:
            raise UsageError(f"{self._label} holds a run of {theirs}, not of {self._framework}. Use another directory.")
        return found

    def _source(self, step: int) -> str:
        return f"{self._label}/checkpoints/{self._shelf.path(step).name}"

    def _note_resumed(self, found: Found) -> None:
        ranks = len(found.state["values"]["ranks"])
        origin = f", saved by {ranks} rank(s)" * (ranks != self._job.size) + f", from {found.host}" * bool(found.rank)
        log.info("Resuming %s at step %d%s.", self._label, found.step, origin)
        self._saved = found.step if found.is_durable and not found.rank else None
        if self._saved is None:  # Else frequent restarts would put the disk off for ever.
            self._timetable.on_disk_at = -math.inf
        reports.resumed(self._name, found.step, is_durable=found.is_durable, is_restartable=self._is_restartable)

    def _is_new(self, step: int) -> bool:
        """Whether that step is still to be saved."""

        def is_due() -> bool:
            newest = self._shelf.last_step()
            if newest == step == self._saved:
                log.info("Step %d is saved already; that checkpoint stays as it is.", step)
            elif newest >= step:
                raise UsageError(
                    f"{self._shelf.label} has a checkpoint of step {newest}, so one of step {step} would never "
                    "be used. Call resume() and count on from its result, or use another directory."
                )
            return newest < step

        return bool(self._job.on_first("a checkpoint", is_due))

    def _note_saved(self, step: int, place: Place) -> None:
        self._timetable.in_memory_at = time.monotonic()
        if place == "disk":
            self._saved, self._timetable.on_disk_at = step, time.monotonic()
        reports.pulse.step = step
