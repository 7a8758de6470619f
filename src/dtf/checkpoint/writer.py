"""Has a rank's share of each checkpoint written in a background thread, and keeps the outcome."""

import threading
import time
from pathlib import Path
from typing import ClassVar

from dtf.checkpoint.destination import Destination
from dtf.checkpoint.format.manifest import FileChecksum
from dtf.checkpoint.origin import Origin
from dtf.checkpoint.save import Save, Snapshot
from dtf.checkpoint.shares.located import Located
from dtf.checkpoint.shares.plan import FROZEN
from dtf.checkpoint.shares.together import RankFailed
from dtf.checkpoint.storage.fence import Superseded
from dtf.errors import DtfError
from dtf.log import get_logger
from dtf.rpc import control
from dtf.rpc.channel import send_to_supervisor_and_wait
from dtf.rpc.control import Control

_PATIENCE_S = 30

log = get_logger()


class AsyncWriter:
    """Writes one snapshot at a time to one destination, in the background."""

    #: The last write that uses the background control plane, of which a process has one.
    _latest: ClassVar[threading.Thread | None] = None

    def __init__(self, destination: Destination, run: str, run_id: str | None) -> None:
        self.destination, self._run = destination, run
        #: Tells this run's checkpoints from those of an earlier one with the same directory. Format 1 has none.
        self.run_id = run_id
        #: From the beginning of the last snapshot to the end of its writing.
        self.cost_s = 0.0
        self._thread: threading.Thread | None = None
        #: The files of frozen weights in the last checkpoint, which the next one can link to.
        self._frozen: dict[FileChecksum, Path] = {}
        #: Why the last write failed, if it did, and why no later one can succeed.
        self.error: DtfError | None = None
        self.fatal: DtfError | None = None
        self._logged_error = ""
        #: The chosen checkpoints that the run has gone on from, which each manifest lists.
        self.origins: list[Origin] = []

    def start(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        """On all ranks together: begin to write a snapshot. The previous write must have been joined."""
        job, earlier = control.current(), None
        if snapshot.plan.ranks | self.destination.volumes.members.keys() != {0}:
            job, earlier = job.for_background(), AsyncWriter._latest
        elif job.rank == 0:
            job = Control(0, 1, {}, 0)
        else:
            return
        self.error = DtfError(f"The checkpoint of step {step} was not finished, as a rank was lost.")
        if job.rank == 0 and self.destination.storage.is_durable:
            send_to_supervisor_and_wait({"kind": "saving"})
        state = snapshot.state | {"run": self.run_id} | ({"origins": self.origins} if self.origins else {})
        save = Save(job, self.destination, step, snapshot, state, self._frozen)
        # Not a daemon: a script that ends, even with an exception, finishes its checkpoint first.
        self._thread = threading.Thread(target=self._write, args=(save, earlier, taken_at), name="dtf-checkpoint")
        if job.size > 1:
            AsyncWriter._latest = self._thread
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def join(self) -> None:
        """Wait for the write in progress, if there is one."""
        if self._thread is not None:
            self._thread.join(_PATIENCE_S)
            if self._thread.is_alive():
                log.warning("Still waiting for a checkpoint to be written to %s.", self.destination.storage.label)
            self._thread.join()

    def note_resumed(self, files: Located) -> None:
        """Let later writes reuse the unchanged files of the checkpoint that the run has resumed from."""
        own = files.volumes.of_rank[self.destination.rank]
        verified = {file: shard for file, shard in files.manifest.shards.items() if own in files.verified[file]}
        self._frozen = _frozen_among(verified, files.folder)
        if self.destination.remote:
            self.destination.remote.note_whole(files.manifest)

    def raise_error(self) -> None:
        """Raise if the last write failed, or the run's directory has been deleted."""
        if self.error is not None:
            raise self.fatal or self.error
        self.destination.storage.require_directory()

    def _write(self, save: Save, earlier: threading.Thread | None, taken_at: float) -> None:
        if earlier:
            earlier.join()
        try:
            manifest = save.run()
        except RankFailed as failure:
            self._note_failure(save, failure)
            return
        except DtfError as error:  # A rank has ended, or has not answered in time.
            self.fatal = error
            return
        self._frozen = _frozen_among(manifest.shards, save.folder)
        self.error, self.cost_s = None, time.monotonic() - taken_at
        if self.destination.rank == 0:
            is_durable = self.destination.storage.is_durable
            send_to_supervisor_and_wait(
                {"kind": "saved", "run": self._run, "step": save.step, "age_s": self.cost_s, "is_durable": is_durable}
            )

    def _note_failure(self, save: Save, failure: RankFailed) -> None:
        storage, reason = self.destination.storage, failure.reason.rstrip(".")
        if failure.kind is Superseded:
            self.fatal = Superseded(failure.reason)
            return
        if save.is_committed and not self.destination.volumes.members.keys() - {0}:
            reason += f". Until the next save, `dtf checkpoint` can read it in {storage.path(save.step)}"
        fix = "" if failure.is_explained else " If the disk is full, free some space or lower keep=."
        self.error = failure.kind(
            f"The checkpoint of step {save.step} could not be written to {storage.label}, on {failure.host}: {reason}. "
            f"Earlier ones are kept.{fix}"
        )
        if not storage.is_durable:
            log.info("No more snapshots go to memory (%s), so a restart goes back to the last checkpoint.", reason)
        elif self.destination.rank == 0 and self._logged_error != str(self.error):  # The last one is tried again.
            self._logged_error = str(self.error)
            log.error("%s", self.error)


def _frozen_among(shards: dict[str, FileChecksum], folder: Path) -> dict[FileChecksum, Path]:
    return {shard: folder / file for file, shard in shards.items() if file.startswith(FROZEN)}
