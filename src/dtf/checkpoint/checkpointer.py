"""Checkpoints for any loop: `Run` uses this too."""

import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from dtf import rundir
from dtf.checkpoint import preemption, reports, tensor_file
from dtf.checkpoint.contents import Contents, gather
from dtf.checkpoint.timetable import Place, Timetable
from dtf.checkpoint.transfer import scatter
from dtf.checkpoint.writer import Snapshot, Writer
from dtf.comm import generators
from dtf.comm.world import init
from dtf.errors import DtfError, UsageError, require_int
from dtf.link import control
from dtf.link.channel import make_known
from dtf.log import get_logger
from dtf.store import tree
from dtf.store.manifest import Manifest
from dtf.store.shelf import Shelf
from dtf.store.snapshots import MemoryShelf

_LOOP = "dtf"

#: The directories that this process has resumed from.
_resumed: set[Path] = set()

log = get_logger()


class Checkpointer:
    """Saves and resumes models, optimizers, schedulers, the generators, and the objects in `state`.

    Create it and call its methods on every rank. Rank 0 alone touches the disk, so machines need no shared
    file system. `keep=None` keeps every checkpoint.

    Inside `with checkpointer:`, a signal waits for the next `after_step`, which then saves and ends the script.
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
    ) -> None:
        self._world = init()
        self._job = control.current()
        keep = None if keep is None else require_int("keep", keep)
        every = None if every is None else require_int("every", every)
        #: Further objects to save, by name: anything with a `state_dict`, or a plain dict.
        self.state: dict[str, Any] = state if isinstance(state, dict) else dict(state or {})
        self._contents = Contents(model, optimizer, scheduler, self.state)
        self.directory: Path = rundir.claim(directory, "checkpoints")
        self._shelf = Shelf(self.directory / "checkpoints", keep)
        self._writer = Writer(self._shelf)
        self._saved: int | None = None
        self._memory = MemoryShelf(self.directory, os.environ)
        self._snapshots = Writer(self._memory)
        self._timetable = Timetable(every, time.monotonic(), time.monotonic())
        self._has_stepped = False
        self._notice = preemption.Notice()
        self._surroundings = ExitStack()

    def __enter__(self) -> "Checkpointer":
        self._timetable.on_disk_at = time.monotonic()
        self._notice = self._surroundings.enter_context(preemption.watching())
        self._has_stepped = False
        self._surroundings.enter_context(reports.watching())
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is None:
            with self._surroundings:
                self.wait()
        else:  # It may be on this rank alone, so nobody is met.
            self._join()
            self._surroundings.__exit__(kind, *details)

    def resume(self) -> int:
        """Load the newest whole checkpoint, and return its step; 0 if there is none."""
        step, loop = self._resume(lambda _: None)
        if loop is not None and "generators" in loop:
            generators.set_state(loop["generators"], self._world.device)
            generators.mark_parted(loop["rank"] == self._world.rank and step > 0)
        return step

    def save(self, step: int) -> None:
        """Save the state after `step` finished steps. It is copied now and written in the background."""
        self._save(step, self._own_loop())

    def after_step(self, step: int) -> None:
        """Call it when `step` steps are finished. It saves every `every` steps, or else every ten minutes."""
        _, signalled, due = self._agree(require_int("step", step, 0), stop=False)
        if (place := "disk" if signalled else due) and self._saved != step:
            self._save(step, self._own_loop(), place=place)
        if signalled:
            self.wait()
            self._leave(step, signalled)

    def wait(self) -> None:
        """Return once the last checkpoint is safely on disk; raise if it could not be written."""
        self._join()
        self._job.on_first("the wait for a checkpoint", self._writer.raise_error)

    def _join(self) -> None:
        self._writer.join()
        self._snapshots.join()

    def _own_loop(self) -> dict[str, Any]:
        return {"generators": generators.get_state(self._world.device), "rank": self._world.rank}

    def _agree(self, step: int, *, stop: bool) -> tuple[bool, int, Place | None]:
        """After `step` steps: whether any rank wants to stop, the signal that any has had, and where to save."""

        def decide(sent: list[Any]) -> tuple[bool, int, Place | None]:
            if not self._has_stepped:
                self._has_stepped = True
                make_known("stepped")
            is_busy = self._writer.is_busy or self._snapshots.is_busy
            cost_s = None if is_busy or self._snapshots.error or not self._memory.exists else self._snapshots.cost_s
            due = self._timetable.due(step, time.monotonic(), self._writer.cost_s, cost_s)
            return any(stop for stop, _ in sent), max(number for _, number in sent), due

        reports.reached(step)
        stop, signalled, due = self._job.meet(f"the end of step {step - 1}", [stop, self._notice.signal], decide)
        return stop, signalled, due

    def _leave(self, step: int, signalled: int) -> NoReturn:
        """So that code after the loop never takes a half-trained model for a finished one."""
        self._notice.signal = 0
        make_known("preempted", rank=self._world.rank, signal=signalled)
        log.warning("Stopped by %s after saving step %d in %s.", signal.Signals(signalled).name, step, self.directory)
        raise SystemExit(128 + signalled)

    def _resume(self, check: Callable[[dict[str, Any]], None]) -> tuple[int, dict[str, Any] | None]:
        """Also returns the loop's own state, which `check` may refuse before anything is loaded."""
        self._contents.check_storable()
        self._join()
        reader = tensor_file.Reader()

        def find() -> Any:
            self._shelf.directory.mkdir(exist_ok=True)
            manifest = self._open_snapshot(reader)
            is_durable, manifest = manifest is None, manifest or self._writer.open_newest(reader)
            return manifest and [manifest.step, manifest.state, reader.listing(), is_durable]

        if not (found := self._job.on_first("the search for a checkpoint", find)):
            log.info("Starting a new run in %s.", self.directory)
            reports.resumed(0)
            return 0, None
        step, state, listing, is_durable = found
        entries = tensor_file.entries_in(listing)
        wanted = self._contents.wanted(state["values"], state["aliases"], entries)
        arrays = dict(scatter(entries, reader.read, wanted))
        arrays |= {name: arrays[first] for name, first in state["aliases"].items()}
        stored = tree.restore(state["values"], arrays)
        ranks, source = stored["ranks"], str(self._shelf.path(step))
        own = {**ranks[0], **(ranks[self._world.rank] if self._world.rank < len(ranks) else {})}
        loop: dict[str, Any] = own.pop(_LOOP)
        if "generators" in loop and stored["parallelism"] != self._contents.layouts():
            loop = {**ranks[0][_LOOP], "rank": None}  # Ranks that now split one model need the same generators.
        check(loop)
        for load in self._contents.loaders(stored, own, source):
            load()
        resized = len(ranks) != self._world.size
        log.info("Resuming %s at step %d%s.", self.directory, step, f", saved by {len(ranks)} rank(s)" * resized)
        if resized and (differing := sorted({name for rank in ranks[1:] for name in rank} - {_LOOP})):
            log.warning("%s differed between ranks. Each rank takes its own, and new ranks that of rank 0.", differing)
        self._saved = step if is_durable else None
        reports.resumed(step)
        return step, loop

    def _open_snapshot(self, reader: tensor_file.Reader) -> Manifest | None:
        """One that an earlier attempt has left, if it is ahead of the disk."""
        if self.directory in _resumed:  # The script may have emptied the directory since.
            self._memory.clear()
        _resumed.add(self.directory)
        if self._memory.exists and max(self._memory.steps(), default=-1) > max(self._shelf.steps(), default=-1):
            with suppress(DtfError):
                return self._snapshots.open_newest(reader)
        return None

    def _save(self, step: int, loop: dict[str, Any], *, wait: bool = False, place: Place = "disk") -> None:
        """With `wait`, the state is written as it stands, which spares the memory for a copy."""
        step = require_int("step", step, 0)
        if _LOOP in self.state:
            raise UsageError(f"state[{_LOOP!r}] is dtf's own. Choose another name.")
        if self._world.device.type == "meta":  # There is no data.
            return
        self._join()
        writer, taken_at = self._writer if place == "disk" else self._snapshots, time.monotonic()
        ranks = gather({**self._contents.own(), _LOOP: loop})
        split = self._contents.is_split()
        wait |= split and self._world.backend == "mpi"  # Its one thread cannot serve a second sender.

        def is_due() -> bool:
            newest = max(self._shelf.steps(), default=-1)
            if newest == step == self._saved:
                log.info("Step %d is saved already; that checkpoint stays as it is.", step)
            elif newest >= step:
                raise UsageError(
                    f"{self._shelf.directory} has a checkpoint of step {newest}, so one of step {step} would never "
                    "be used. Call resume() and count on from its result, or use another directory."
                )
            return newest < step

        def begin() -> None:
            state = {**self._contents.shared(), **({"ranks": ranks} if self._world.rank == 0 else {})}
            writer.start(step, Snapshot.take(state, str(self.directory), split=split, copy=not wait), taken_at)
            if wait:
                writer.join()

        if self._job.on_first("a checkpoint", is_due):
            begin() if split else self._job.on_first("a checkpoint", begin)
        self._timetable.in_memory_at = time.monotonic()
        if place == "disk":
            self._saved, self._timetable.on_disk_at = step, time.monotonic()
        reports.reached(step)
