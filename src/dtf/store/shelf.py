"""A directory of checkpoints: which to resume, how a new one takes its place, and which to delete."""

import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dtf.errors import DtfError
from dtf.log import get_logger
from dtf.store import fence
from dtf.store.files import sync_directory, write_whole
from dtf.store.manifest import NAME, DamagedCheckpoint, Manifest

log = get_logger()


class Shelf:
    def __init__(self, directory: Path, keep: int | None) -> None:
        self.directory = directory
        #: What the user knows it as.
        self.label = str(directory)
        self._keep = keep
        self._is_claimed = False

    def path(self, step: int) -> Path:
        return self.directory / f"step-{step:08}"

    def label_of(self, step: int) -> str:
        return f"{self.label}/{self.path(step).name}"

    def folders(self) -> list[int]:
        return steps_among(path.name for path in self.directory.glob("step-*"))

    def steps(self) -> list[int]:
        """The steps that have a manifest, oldest first."""
        return [step for step in self.folders() if (self.path(step) / NAME).exists()]

    def last_step(self) -> int:
        """-1 if there is none."""
        return max(self.steps(), default=-1)

    def prepare(self) -> None:
        """Before a run resumes."""
        self.directory.mkdir(exist_ok=True)

    def newest(self) -> Manifest | None:
        """The newest whole checkpoint, which is then at its `path`. Damaged ones after it are set aside."""
        damaged: dict[int, str] = {}
        steps = self.steps()
        for step in self.folders():
            if step not in steps:
                log.warning("%s was not finished, and is left out.", self.label_of(step))
        for step in reversed(steps):
            try:
                manifest = self._open(step)
            except DamagedCheckpoint as error:
                damaged[step] = str(error)
                continue
            for later, reason in damaged.items():
                self._rename(later, aside := f"damaged-{self.path(later).name}-{time.time_ns()}")
                log.warning(
                    "%s is damaged: %s. It is now %s; using step %d.", self.label_of(later), reason, aside, step
                )
            return manifest
        if damaged:
            reasons = "; ".join(f"{self.path(step).name}: {reason}" for step, reason in damaged.items())
            raise DtfError(
                f"Every checkpoint in {self.label} is damaged ({reasons}). "
                "Restore one from a copy, or move them away to start again."
            )
        return None

    def claim(self) -> None:
        """Become the one job that may add checkpoints, or check that this one still is."""
        if self._is_claimed:
            fence.check(self._read_note(), self.label)
            return
        with suppress(OSError):  # As on a full disk, of which the first checkpoint will tell.
            self._write_note(fence.signature(self._read_note(), self.label))
            self._is_claimed = True

    def guard(self) -> None:
        """Before a change to a folder that a later job may be using too."""
        self.claim()

    @contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        """A folder to fill, manifest last. Older checkpoints go only when that has succeeded."""
        self.guard()
        path = self.path(step)
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        try:
            yield path
        except BaseException:
            self.guard()
            shutil.rmtree(path, ignore_errors=True)
            raise
        self._publish(step)
        self.claim()
        kept = self.steps()[-self._keep :] if self._keep else self.steps()
        for old in self.folders():
            if old not in kept:
                self._remove(old)

    def _open(self, step: int) -> Manifest:
        return Manifest.read(self.path(step))

    def _publish(self, step: int) -> None:
        sync_directory(self.directory)

    def _rename(self, step: int, name: str) -> None:
        self.path(step).rename(self.directory / name)

    def _remove(self, step: int) -> None:
        (self.path(step) / NAME).unlink(missing_ok=True)  # First, so that no half is taken for a whole.
        shutil.rmtree(self.path(step), ignore_errors=True)

    def _read_note(self) -> bytes:
        with suppress(OSError):
            return self.directory.with_name(fence.NAME).read_bytes()
        return b""

    def _write_note(self, note: bytes) -> None:
        write_whole(self.directory.with_name(fence.NAME), lambda path: path.write_bytes(note))


def steps_among(names: Iterable[str]) -> list[int]:
    matches = (re.fullmatch(r"step-(\d{8,})", name) for name in names)
    return sorted({int(match[1]) for match in matches if match})
