"""Checkpoints for any loop: `Run` uses this too."""

import math
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from dtf import rundir
from dtf.checkpoint import preemption, reports, tensor_file
from dtf.checkpoint.contents import Contents, gather
from dtf.checkpoint.search import search
from dtf.checkpoint.timetable import DISK_EVERY_S, Place, Timetable
from dtf.checkpoint.transfer import scatter
from dtf.checkpoint.writer import Snapshot, Writer
from dtf.cluster.placement import whole_number
from dtf.comm import generators, islands
from dtf.comm.world import island
from dtf.errors import UsageError, require_int
from dtf.link import control
from dtf.link.channel import CHECKPOINT_EVERY_S, ELASTIC, make_known
from dtf.log import get_logger
from dtf.store import tree
from dtf.store.bucket import RemoteShelf
from dtf.store.shelf import Shelf
from dtf.store.snapshots import MemoryShelf

_LOOP = "dtf"

#: The directories that this process has resumed from.
_resumed: set[Path] = set()

log = get_logger()


class Checkpointer:
    """Saves and resumes models, optimizers, schedulers, the generators, and the objects in `state`.

    Create it and call its methods on every rank. Rank 0 alone touches the disk, so machines need no shared
    file system. `directory` may be a URL that fsspec knows. `keep=None` keeps every checkpoint.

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
        self._world = island()
        self._job = control.current()
        keep = None if keep is None else require_int("keep", keep)
        every = None if every is None else require_int("every", every)
        #: Further objects to save, by name: anything with a `state_dict`, or a plain dict.
        self.state: dict[str, Any] = state if isinstance(state, dict) else dict(state or {})
        self._contents = Contents(model, optimizer, scheduler, self.state)
        #: On this machine, even if the checkpoints go to object storage.
        self.directory: Path = rundir.claim(directory, "checkpoints")
        self._shelf, self._label = Shelf(self.directory / "checkpoints", keep), str(self.directory)
        if rundir.is_url(directory) and islands.current():
            raise UsageError(
                "Across islands, newcomers get checkpoints from the pool's server. Name a folder, not a URL."
            )
        if rundir.is_url(directory):
            self._label = rundir.without_password(directory)
            self._shelf = RemoteShelf(directory, self.directory, keep) if self._world.rank == 0 else self._shelf
        self._memory = MemoryShelf(self.directory, os.environ)
        self._name = os.path.relpath(self.directory)  # Each machine may have its own home.
        self._writer, self._snapshots = Writer(self._shelf, self._name), Writer(self._memory, self._name)
        #: In an elastic job, the first rank on each other machine keeps snapshots too.
        self._is_elastic, self._mirror = ELASTIC in os.environ, Writer(self._memory, self._name)
        self._saved: int | None = None
        now = time.monotonic()
        every_s = whole_number(os.environ, CHECKPOINT_EVERY_S) or DISK_EVERY_S
        self._timetable = Timetable(every, now, -math.inf if self._is_elastic else now, every_s)
        self._has_stepped = False
        self._notice = preemption.Notice()
        self._surroundings = ExitStack()

    def __enter__(self) -> "Checkpointer":
        self._job.on_first("the start of the loop", self._shelf.claim)
        self._notice = self._surroundings.enter_context(preemption.watching())
        self._has_stepped = False
        self._surroundings.enter_context(reports.watching())
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is None:
            with self._surroundings:
                self.wait()
                if self._world.rank == 0 and self._memory.exists and self._memory.last_step() <= (self._saved or 0):
                    self._memory.clear()  # A script may go on to many more runs.
        else:  # It may be on this rank alone, so nobody is met.
            self._join()
            self._surroundings.__exit__(kind, *details)

    def resume(self) -> int:
        """Load the newest whole checkpoint, and return its step; 0 if there is none."""
        step, loop = self._resume(lambda _: None)
        if loop is not None and "generators" in loop:
            generators.set_state(loop["generators"], self._world.device)
            generators.mark_parted(loop["rank"] == self._world.rank and step > 0)
        if step and self._saved is None and self._timetable.is_for_disk(step, time.monotonic(), 0):
            self.save(step)  # There may be no step left to take.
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
        for writer in (self._writer, self._snapshots, self._mirror):
            writer.join()

    def _own_loop(self) -> dict[str, Any]:
        return {"generators": generators.get_state(self._world.device), "rank": self._world.rank}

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
            return any(stop for stop, _ in sent), max(number for _, number in sent), due if _keeps() else None

        reports.pulse.note_step(step)
        stop, signalled, due = self._job.meet(f"the end of step {step - 1}", [stop, self._notice.signal], decide)
        return stop, signalled, due

    def _leave(self, step: int, signalled: int) -> NoReturn:
        """So that code after the loop never takes a half-trained model for a finished one."""
        self._notice.signal = 0
        make_known("preempted", rank=self._world.rank, signal=signalled)
        what = f"{across.seat.name} is stopped" if (across := islands.current()) else "Stopped"
        if _keeps():
            log.warning("%s by %s after saving step %d in %s.", what, signal.Signals(signalled).name, step, self._label)
        raise SystemExit(128 + signalled)

    def _resume(self, check: Callable[[dict[str, Any]], None]) -> tuple[int, dict[str, Any] | None]:
        """Also returns the loop's own state, which `check` may refuse before anything is loaded."""
        self._contents.check_storable()
        self._join()
        if self.directory in _resumed:  # The script may have emptied the directory since.
            self._memory.clear()
        _resumed.add(self.directory)
        self._job.on_first("the search for a checkpoint", self._shelf.prepare)
        reader, offers = tensor_file.Reader(), os.environ.get(ELASTIC) == "sought" and self._world.local_rank == 0
        if (found := search(self._writer, self._snapshots, reader, offers=offers)) is None:
            log.info("Starting a new run in %s.", self._label)
            reports.resumed(self._name, 0, is_durable=True)
            return 0, None
        step, state, entries = found.step, found.state, tensor_file.entries_in(found.listing)
        wanted = self._contents.wanted(state["values"], state["aliases"], entries)
        arrays = dict(scatter(entries, reader.read, wanted, found.rank))
        arrays |= {name: arrays[first] for name, first in state["aliases"].items()}
        stored = tree.restore(state["values"], arrays)
        ranks, source = stored["ranks"], f"{self._label}/checkpoints/{self._shelf.path(step).name}"
        own = {**ranks[0], **(ranks[self._world.rank] if self._world.rank < len(ranks) else {})}
        loop: dict[str, Any] = own.pop(_LOOP)
        if "generators" in loop and stored["parallelism"] != self._contents.layouts():
            loop = {**ranks[0][_LOOP], "rank": None}  # Ranks that now split one model need the same generators.
        check(loop)
        for load in self._contents.loaders(stored, own, source):
            load()
        resized = len(ranks) != self._world.size
        origin = f", saved by {len(ranks)} rank(s)" * resized + f", from {found.host}" * bool(found.rank)
        log.info("Resuming %s at step %d%s.", self._label, step, origin)
        if resized and (differing := sorted({name for rank in ranks[1:] for name in rank} - {_LOOP})):
            log.warning("%s differed between ranks. Each rank takes its own, and new ranks that of rank 0.", differing)
        self._saved = step if found.is_durable and not found.rank else None
        if self._saved is None:  # Else frequent restarts would put the disk off for ever.
            self._timetable.on_disk_at = -math.inf
        reports.resumed(self._name, step, is_durable=found.is_durable)
        return step, loop

    def _save(self, step: int, loop: dict[str, Any], *, wait: bool = False, place: Place = "disk") -> None:
        """With `wait`, the state is written as it stands, which spares the memory for a copy."""
        step = require_int("step", step, 0)
        if _LOOP in self.state:
            raise UsageError(f"state[{_LOOP!r}] is dtf's own. Choose another name.")
        if self._world.device.type == "meta" or not _keeps():  # There is no data, or another island saves it.
            return
        self._join()
        writer, taken_at = self._writer if place == "disk" else self._snapshots, time.monotonic()
        is_mirrored = self._is_elastic and self._contents.is_replicated()
        ranks = gather({**self._contents.own(), _LOOP: loop}, for_all=is_mirrored)
        split = self._contents.is_split()
        wait |= split and self._world.backend == "mpi"  # Its one thread cannot serve a second sender.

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

        def begin() -> None:
            state = {**self._contents.shared(), **({"ranks": ranks} if self._world.rank == 0 else {})}
            writer.start(step, Snapshot.take(state, str(self.directory), split=split, copy=not wait), taken_at)
            if wait:
                writer.join()

        if self._job.on_first("a checkpoint", is_due):
            if is_mirrored and self._world.rank and not self._world.local_rank:
                self._keep_copy(step, ranks, taken_at)
            begin() if split else self._job.on_first("a checkpoint", begin)
        self._timetable.in_memory_at = time.monotonic()
        if place == "disk":
            self._saved, self._timetable.on_disk_at = step, time.monotonic()
        reports.pulse.step = step

    def _keep_copy(self, step: int, ranks: list[dict[str, Any]], taken_at: float) -> None:
        """Of this rank's own replica, so nothing is sent."""
        if self._memory.exists and not self._mirror.error:
            state = {**self._contents.shared(alone=True), "ranks": ranks}
            self._mirror.start(step, Snapshot.take(state, "", split=False, copy=True), taken_at)


def _keeps() -> bool:
    return (across := islands.current()) is None or across.is_keeper
