"""The interface to a place that keeps checkpoints, with the rules for adding, finding and deleting them.

A folder holds `.unfinished`, which lists dtf's files in it, while those are being written or deleted. No other file
is ever deleted: a folder that is in the way is renamed.

A save calls `begin`, has the files written, and calls `commit` or `abort`. Once every host has committed, it calls
`retire_old`. Only one rank of each volume calls any method that changes something.

For a new kind of storage, implement the abstract methods, and choose the class in `CheckpointManager.__init__`.
"""

import json
import re
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dtf import renames, rundir
from dtf.checkpoint.format.manifest import NAME, Manifest
from dtf.checkpoint.origin import Origin
from dtf.checkpoint.storage import fence
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.metrics import jsonl
from dtf.rpc import control

UNFINISHED = ".unfinished"
#: Beside the checkpoints: the run's origins at its last rollback, which no manifest lists until the next save.
ROLLBACK = "rollback.json"

#: The steps of each directory, oldest first, so that a save lists nothing. Two storages may share a directory.
_known: dict[str, deque[int]] = {}

log = get_logger()


class CheckpointStorage(ABC):
    """Keeps a run's newest `keep` checkpoints. `directory` is the local folder in which they are written and read."""

    #: Whether the checkpoints outlive the launch.
    is_durable = True

    def __init__(self, directory: Path, keep: int | None) -> None:
        self._directory, self._keep = directory, keep
        self._is_claimed = self._has_no_unfinished = self._has_lost_directory = False
        #: Set once a checkpoint has gone elsewhere because the run's directory was deleted.
        self._reason_to_stop: UsageError | None = None
        #: Kept besides the newest: all up to the step of a rollback, and the last of `best_steps` that was written.
        self.kept_through, self.best_steps = -1, list[int]()

    @property
    def directory(self) -> Path:
        return renames.locate(self._directory)

    def path(self, step: int) -> Path:
        """The local folder of a step's checkpoint."""
        return self.directory / name_of(step)

    def folder(self, step: int) -> Path:
        """Like `path`, but it stays right while the run's directory is being renamed."""
        return renames.pinned(self._directory) / name_of(step)

    def label_of(self, step: int) -> str:
        """The path or URL of a step's checkpoint, as messages show it."""
        return f"{self.label}/{name_of(step)}"

    def last_step(self) -> int:
        """The newest checkpoint's step; -1 if there is none."""
        return steps[-1] if (steps := self._known_steps()) else -1

    def resumable_steps(self) -> list[int]:
        """The steps that have a manifest. If the newest folder has been renamed, it first gets its name back."""
        steps, folders = self._list_steps(), self.folders()
        for step in reversed(steps):
            try:
                held = Manifest.parse(self.read_manifest(step), self.label_of(step)).step
            except DtfError:
                continue
            if held == step:
                break
            if held not in folders:
                self._rename(step, name := name_of(held))
                log.warning("%s holds step %d, so it is renamed to %s.", self.label_of(step), held, name)
                return self.resumable_steps()
        for step in sorted(set(folders) - set(steps)):
            log.warning("%s was not finished, and is left out.", self.label_of(step))
        return list(steps)

    def read_manifest(self, step: int) -> bytes:
        """The bytes of a step's manifest; empty if there is none."""
        return self._read(step, NAME)

    def set_aside(self, step: int, prefix: str) -> str:
        """Rename a step's folder, and return its new name, which begins with `prefix`."""
        self._rename(step, aside := f"{prefix}-{name_of(step)}-{time.time_ns()}")
        with suppress(ValueError):
            _known.get(self.label, deque()).remove(step)
        return aside

    def claim(self) -> None:
        """Become the one job that may add checkpoints, or check that this one still is."""
        if control.current().rank != 0:  # Its volume changes only with rank 0's, whose lease stands for the job.
            return
        if self._is_claimed:
            fence.check(self._read_rival_lease(), self.label)
            return
        with suppress(OSError):  # As on a full disk, of which the first checkpoint will tell.
            self._write_lease()
            self._is_claimed = True
            self._list_steps()  # The job before may have added one until now.

    def require_room(self, size: int) -> None:  # noqa: B027
        """Raise OSError if a checkpoint of `size` bytes should not be attempted. By default the write finds out."""

    def replace_deleted_directory(self) -> None:
        """On rank 0, before a save: if the run's directory has been deleted, have a new one stand in for it."""
        if renames.is_gone(run := self._directory.parent):
            rundir.replace_deleted(run)
            self._has_lost_directory = True

    def begin(self, step: int, files: Iterable[str]) -> None:
        """Mark an empty folder as dtf's own. The first save, and one after a failure, clear all unfinished ones."""
        self.claim()
        unfinished = set() if self._has_no_unfinished else set(self.folders()) - set(self._list_steps())
        self._has_no_unfinished = False
        for other in sorted({*unfinished, step}):
            self._clear(other)
        self._create_folder(step, json.dumps({"shards": list(files)}).encode())

    def commit(self, step: int, manifest: bytes) -> None:
        """Finish a checkpoint whose files have all been written."""
        self.claim()
        self._write_manifest(step, manifest)
        self.claim()
        self._delete(step, UNFINISHED)
        self._has_no_unfinished = True
        steps = self._known_steps()
        if not steps or steps[-1] != step:
            steps.append(step)
        if self._has_lost_directory:
            self._reason_to_stop = UsageError(
                f"The run's directory, {self._directory.parent}, was deleted or moved to another file system. Step "
                f"{step} is saved in {self.label_of(step)}. To go on, start the run again with "
                f"{self.label.rpartition('/')[0]} as its directory."
            )

    def abort(self, step: int) -> None:
        """Delete a checkpoint that this job has begun or has just committed, since a part of its save has failed."""
        self.claim()
        with suppress(OSError):
            if NAME in (names := self._files_in(step)):
                self._mark_unfinished(step)
            self._discard(step, [name for name in names if name != NAME])
            self._list_steps()

    def retire_old(self) -> None:
        """Delete the checkpoints for which `keep` leaves no room."""
        steps = self._known_steps()
        for expired in self._expired(steps):
            steps.remove(expired)
            self._retire(expired)

    def _expired(self, steps: deque[int]) -> list[int]:
        """Those of `steps` for which `keep` leaves no room."""
        if not self._keep:
            return []
        best = max(set(self.best_steps).intersection(steps), default=None)
        return [step for step in list(steps)[: -self._keep] if step > self.kept_through and step != best]

    def last_rollback(self) -> list[Origin]:
        """The origins that `roll_back` was last given; empty if there was no rollback."""
        try:
            return list(json.loads(self._read_rollback() or b"[]"))
        except ValueError:
            raise UsageError(f"{self.label}/{ROLLBACK} is damaged. Restore it, or delete it.") from None

    def roll_back(self, origins: list[Origin]) -> list[str]:
        """Record `origins`, and set aside the checkpoints and metrics after the last one. Returns their new names."""
        self.claim()
        self._write_rollback(json.dumps(origins).encode())
        step = origins[-1]["step"]
        names = [self.set_aside(later, "rolled-back") for later in reversed(self.steps()) if later > step]
        if copy := jsonl.roll_back(renames.pinned(self._directory.parent / jsonl.NAME), step):
            self._store_metrics(copy)
            names.append(copy.name)
        return names

    def _store_metrics(self, copy: Path) -> None:  # noqa: B027
        """After a rollback: store the old metrics' `copy` and the shortened file, if the run is kept elsewhere."""

    def require_directory(self) -> None:
        """Raise if the run's directory has been deleted, once the run is safe elsewhere."""
        if self._reason_to_stop:
            raise self._reason_to_stop

    def _clear(self, step: int) -> None:
        """Free the name of a step's folder."""
        if not (names := self._files_in(step)):
            self._remove_if_empty(step)
            return
        self.claim()  # After the listing, so that nothing in that is a later job's.
        if UNFINISHED in names and NAME not in names:
            self._discard(step, names)
        else:
            self._keep_aside(step, "extra" if NAME in names else "unfinished", "was not written by this job")

    def _retire(self, step: int) -> None:
        """Delete a checkpoint for which `keep` leaves no room."""
        try:
            names, text = self._files_in(step), self._read(step, NAME)
            if NAME in names and is_manifest_of(step, text):
                self._mark_unfinished(step)  # First, so that no half is taken for a whole.
                self._discard(step, [name for name in names if name != NAME])
            elif names:
                self._keep_aside(step, "extra", "is not as dtf wrote it")
        except OSError as error:
            log.warning("%s cannot be deleted: %s.", self.label_of(step), error.strerror)

    def _discard(self, step: int, names: list[str]) -> None:
        """Delete dtf's own among the files of a folder that is marked as unfinished."""
        own = {NAME}
        with suppress(ValueError, KeyError, TypeError):  # A kill can leave the mark empty.
            own.update(json.loads(self._read(step, UNFINISHED))["shards"])
        own.update(name for name in names if re.fullmatch(r"\.[^/]+\.partial", name))
        for name in [*sorted(own.intersection(names), key=lambda name: name != NAME), UNFINISHED]:
            self._delete(step, name)
        if set(names) - own - {UNFINISHED}:
            self._keep_aside(step, "extra", "is deleted, but for files that dtf did not write")
        else:
            self._remove_if_empty(step)

    def _keep_aside(self, step: int, prefix: str, reason: str) -> None:
        log.warning("%s %s. It is now %s.", self.label_of(step), reason, self.set_aside(step, prefix))

    def _known_steps(self) -> deque[int]:
        steps = _known.get(self.label)
        return steps if steps is not None and not self._is_outdated(steps) else self._list_steps()

    def _list_steps(self) -> deque[int]:
        _known[self.label] = steps = deque(self.steps())
        return steps

    def _is_outdated(self, steps: deque[int]) -> bool:
        """Whether the cached `steps` must be listed again. Never by default, as training would wait for the listing."""
        return False

    # What each kind of storage implements.

    @property
    @abstractmethod
    def label(self) -> str:
        """The path or URL that messages show."""

    @abstractmethod
    def prepare(self) -> None:
        """Get ready for a run that is about to start or resume."""

    @abstractmethod
    def folders(self) -> list[int]:
        """The steps that have a folder, finished or not, oldest first."""

    @abstractmethod
    def steps(self) -> list[int]:
        """The steps that have a manifest, oldest first."""

    @abstractmethod
    def _write_manifest(self, step: int, text: bytes) -> None:
        """Create a step's manifest, durably and in one step."""

    @abstractmethod
    def _files_in(self, step: int) -> list[str]:
        """The names of the files in a step's folder."""

    @abstractmethod
    def _read(self, step: int, file: str) -> bytes:
        """A small file's bytes; empty if there is no such file."""

    @abstractmethod
    def _delete(self, step: int, file: str) -> None:
        """Delete a file, if it exists."""

    @abstractmethod
    def _create_folder(self, step: int, marker: bytes) -> None:
        """Create a step's folder, with `marker` as its UNFINISHED file."""

    @abstractmethod
    def _mark_unfinished(self, step: int) -> None:
        """Rename a step's manifest to UNFINISHED."""

    @abstractmethod
    def _remove_if_empty(self, step: int) -> None:
        """Remove a step's folder, unless it holds files."""

    @abstractmethod
    def _rename(self, step: int, name: str) -> None:
        """Give a step's folder another name."""

    @abstractmethod
    def _read_rollback(self) -> bytes:
        """The file ROLLBACK; empty if there is none."""

    @abstractmethod
    def _write_rollback(self, text: bytes) -> None:
        """Replace the file ROLLBACK, durably and in one step."""

    @abstractmethod
    def _write_lease(self) -> None:
        """Record this job as the only writer, with `fence.new_lease`."""

    @abstractmethod
    def _read_rival_lease(self) -> bytes:
        """The lease of a job that may have taken over; empty if there is none."""


def name_of(step: int) -> str:
    """The name of a step's folder."""
    return f"step-{step:08}"


def steps_among(names: Iterable[str]) -> list[int]:
    """The steps whose folders are among `names`, in order."""
    matches = (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name) for name in names)
    return sorted({int(match[1]) for match in matches if match})


def is_manifest_of(step: int, text: bytes) -> bool:
    """Whether `text` is an intact manifest of that step."""
    with suppress(DtfError):
        return Manifest.parse(text, name_of(step)).step == step
    return False
