"""`resume_from`: starting from a chosen checkpoint, as a rollback in its own directory or a branch in another.

Each later checkpoint lists the *origins* that its run has gone on from. A restart finds its origin in that list, and so
resumes as usual. The chosen checkpoint need not exist any more by then.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from dtf import rundir
from dtf.checkpoint.format.manifest import NAME
from dtf.checkpoint.storage.object_store import ObjectStore
from dtf.errors import UsageError
from dtf.rpc.channel import RESUME_FROM

#: What a run can leave behind when it starts from a chosen checkpoint.
FRESH = ("optimizer", "scheduler", "data")


class Origin(TypedDict):
    """A checkpoint that a run has started from, as later manifests store it."""

    #: Its path or URL as the user gave it, and the hash of its manifest. Either one identifies it.
    name: str
    sha256: str
    step: int
    fresh: list[str]
    #: Whether a later rollback has left the steps that followed. It is then listed only so that it is not used again.
    is_abandoned: bool


def with_abandoned(origins: list[Origin], earlier: Iterable[Origin]) -> list[Origin]:
    """A rollback's `origins`, preceded by those of the directory's `earlier` ones that they lack."""
    for origin in earlier:
        abandoned: Origin = {**origin, "is_abandoned": True}
        if origin not in origins and abandoned not in origins:
            origins = [abandoned, *origins]
    return origins


@dataclass(frozen=True)
class ChosenCheckpoint:
    """The path or URL of the checkpoint that the user has chosen, and the parts of it that are not to be loaded."""

    place: str
    fresh: tuple[str, ...] = ()
    #: The launcher's `--run-dir`, if it was given together with `--resume-from`.
    run_dir: str | None = None

    @property
    def label(self) -> str:
        """The path or URL, as messages show it."""
        return rundir.without_password(self.place) if rundir.is_url(self.place) else os.path.normpath(self.place)

    def is_among(self, origins: Sequence[Origin]) -> bool:
        """Whether a run with these origins has gone on from this checkpoint, with the same parts fresh."""
        alike = [origin for origin in origins if tuple(origin["fresh"]) == self.fresh]
        if any(origin["name"] == self.label for origin in alike):
            return True
        return any(origin["sha256"] == hashlib.sha256(self._manifest_text()).hexdigest() for origin in alike)

    def is_at(self, label: str) -> bool:
        """Whether that path or URL is this checkpoint's."""
        return self.label == label or (not rundir.is_url(label) and Path(self.place).resolve() == Path(label).resolve())

    def read(self) -> bytes:
        """The bytes of its manifest."""
        if not (text := self._manifest_text()):
            raise UsageError(
                f"There is no checkpoint at {self.label} to resume from. Name one checkpoint, such as "
                "RUN/checkpoints/step-00001000. `dtf checkpoint list RUN` shows them."
            )
        return text

    def origin(self, manifest: bytes, step: int) -> Origin:
        """How later checkpoints list this one, given the bytes of its manifest."""
        sha256 = hashlib.sha256(manifest).hexdigest()
        return Origin(name=self.label, sha256=sha256, step=step, fresh=list(self.fresh), is_abandoned=False)

    def _manifest_text(self) -> bytes:
        """Empty if there is no manifest."""
        if rundir.is_url(self.place):
            return ObjectStore(self.place).read(NAME)
        with suppress(FileNotFoundError, NotADirectoryError):
            return Path(self.place, NAME).read_bytes()
        return b""


def choose(resume_from: str | os.PathLike[str] | None, fresh: str | Iterable[str]) -> ChosenCheckpoint | None:
    """The checkpoint that `dtf launch --resume-from` names for a script's first run, or else `resume_from`."""
    run_dir = None
    if launched := os.environ.pop(RESUME_FROM, None):
        resume_from, fresh, run_dir = json.loads(launched)
    parts = {fresh} if isinstance(fresh, str) else set(fresh)
    if unknown := parts.difference(FRESH):
        raise UsageError(f"fresh takes any of {FRESH}, not {unknown.pop()!r}.")
    if resume_from is None:
        if parts:
            raise UsageError("fresh= applies to the checkpoint that resume_from= names. Give that too.")
        return None
    if isinstance(resume_from, os.PathLike) and rundir.was_url(resume_from):
        raise UsageError(f"A Path cannot hold the URL {os.fspath(resume_from)}. Give resume_from= a string.")
    place = os.path.expanduser(resume_from)  # noqa: PTH111  It may be a URL.
    return ChosenCheckpoint(place, tuple(sorted(parts)), run_dir)
