"""Checkpoints for any loop: `Run` uses this too."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dtf import rundir
from dtf.checkpoint import tensor_file
from dtf.checkpoint.contents import Contents, gather
from dtf.checkpoint.snapshot import Snapshot
from dtf.checkpoint.staging import Staging
from dtf.checkpoint.transfer import scatter
from dtf.comm import generators, islands
from dtf.comm.world import island
from dtf.errors import UsageError, require_int
from dtf.keeping.keeper import LOOP, Keeper
from dtf.keeping.timetable import Place
from dtf.log import get_logger
from dtf.metrics.history import write_drafts
from dtf.store import tree

log = get_logger()


class Checkpointer(Keeper):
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

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        self._staging.release()
        self._copy_staging.release()
        super().__exit__(kind, *details)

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

    def _own_loop(self) -> dict[str, Any]:
        return {"generators": generators.get_state(self._world.device), "rank": self._world.rank}

    @property
    def _keeps(self) -> bool:
        return (across := islands.current()) is None or across.is_keeper

    @property
    def _stopped(self) -> str:
        return f"{across.seat.name} is stopped" if (across := islands.current()) else "Stopped"

    def _resume(self, check: Callable[[dict[str, Any]], None]) -> tuple[int, dict[str, Any] | None]:
        """Also returns the loop's own state, which `check` may refuse before anything is loaded."""
        self._contents.check_storable()
        if (found := self._find(reader := tensor_file.Reader())) is None:
            return 0, None
        step, state, entries = found.step, found.state, tensor_file.entries_in(found.listing)
        wanted = self._contents.wanted(state["values"], state["aliases"], entries)
        arrays = dict(scatter(entries, reader.read, wanted, found.rank))
        arrays |= {name: arrays[first] for name, first in state["aliases"].items()}
        stored = tree.restore(state["values"], arrays)
        ranks = stored["ranks"]
        own = {**ranks[0], **(ranks[self._world.rank] if self._world.rank < len(ranks) else {})}
        loop: dict[str, Any] = own.pop(LOOP)
        if "generators" in loop and stored["parallelism"] != self._contents.layouts():
            loop = {**ranks[0][LOOP], "rank": None}  # Ranks that now split one model need the same generators.
        check(loop)
        for load in self._contents.loaders(stored, own, self._source(step)):
            load()
        self._note_resumed(found)
        if len(ranks) != self._world.size and (
            differing := sorted({name for rank in ranks[1:] for name in rank} - {LOOP})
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
        write_drafts("a checkpoint")
        self._join()  # The copy that was being written is about to be overwritten.
        writer, taken_at = self._writer if place == "disk" else self._snapshots, time.monotonic()
        keeps_copies = self._is_elastic and self._contents.is_replicated()
        ranks = gather({**self._contents.own(), LOOP: loop}, for_all=keeps_copies)
        split = self._contents.is_split()
        wait |= split and self._world.backend == "mpi"  # Its one thread cannot serve a second sender.

        def begin() -> None:
            state = {**self._contents.shared(), **({"ranks": ranks} if self._world.rank == 0 else {})}
            staging = None if wait else self._staging
            writer.start(step, Snapshot.take(state, str(self.directory), split=split, staging=staging), taken_at)
            if wait:
                writer.join()

        if self._is_new(step):
            if keeps_copies and self._world.rank and not self._world.local_rank:
                self._keep_copy(step, ranks, taken_at)
            begin() if split else self._job.on_first("a checkpoint", begin)
        self._note_saved(step, place)

    def _keep_copy(self, step: int, ranks: list[dict[str, Any]], taken_at: float) -> None:
        """Of this rank's own replica, so nothing is sent."""
        if self._memory.exists and not self._copies.error:
            state = {**self._contents.shared(alone=True), "ranks": ranks}
            self._copies.start(step, Snapshot.take(state, "", split=False, staging=self._copy_staging), taken_at)
