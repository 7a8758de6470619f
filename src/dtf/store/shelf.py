"""A directory of checkpoints: which to resume, how a new one takes its place, and which to delete."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dtf.errors import DtfError
from dtf.log import get_logger
from dtf.store.files import sync_directory
from dtf.store.manifest import NAME, DamagedCheckpoint, Manifest

log = get_logger()


class Shelf:
    def __init__(self, directory: Path, keep: int | None) -> None:
        self.directory = directory
        self._keep = keep

    def path(self, step: int) -> Path:
        return self.directory / f"step-{step:08}"

    def steps(self) -> list[int]:
        """The steps that have a manifest, oldest first."""
        return [step for step in self.folders() if (self.path(step) / NAME).exists()]

    def newest(self) -> Manifest | None:
        """The newest whole checkpoint. Damaged ones after it are set aside, never deleted."""
        damaged: dict[Path, str] = {}
        steps = self.steps()
        for step in self.folders():
            if step not in steps:
                log.warning("%s was not finished, and is left out.", self.path(step))
        for step in reversed(steps):
            try:
                manifest = Manifest.read(self.path(step))
            except DamagedCheckpoint as error:
                damaged[self.path(step)] = str(error)
                continue
            for path, reason in damaged.items():
                aside = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
                log.warning("%s is damaged: %s. It is now %s; using step %d.", path, reason, aside.name, step)
            return manifest
        if damaged:
            reasons = "; ".join(f"{path.name}: {reason}" for path, reason in damaged.items())
            raise DtfError(
                f"Every checkpoint in {self.directory} is damaged ({reasons}). "
                "Restore one from a copy, or move them away to start again."
            )
        return None

    @contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        """A folder to fill, manifest last. Older checkpoints go only when that has succeeded."""
        path = self.path(step)
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        try:
            yield path
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
        sync_directory(self.directory)
        kept = self.steps()[-self._keep :] if self._keep else self.steps()
        for old in self.folders():
            if old not in kept:
                (self.path(old) / NAME).unlink(missing_ok=True)  # First, so that no half is taken for a whole.
                shutil.rmtree(self.path(old), ignore_errors=True)

    def folders(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.directory.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)
