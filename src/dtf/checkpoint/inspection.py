"""Looking at checkpoints from outside a job. Nothing here changes them, so it is safe while that job runs."""

import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dtf.checkpoint.format import finite
from dtf.checkpoint.format.manifest import MISSING, NAME, DamagedCheckpoint, Manifest
from dtf.checkpoint.shares.together import in_threads
from dtf.checkpoint.storage.local import LocalStorage
from dtf.checkpoint.storage.object_store import ObjectStore
from dtf.cluster.hosts import list_some
from dtf.errors import DtfError, UsageError
from dtf.rundir import is_url

UNFINISHED = "it is being written, or its job was killed meanwhile"


@dataclass(frozen=True)
class CheckpointStatus:
    """What `dtf checkpoint list` and `verify` report about one checkpoint."""

    path: str
    #: whole (if verified), present (if not), partial, unfinished, damaged, not finite, or unreadable.
    state: str
    problem: str | None = None
    step: int | None = None
    bytes: int | None = None
    ranks: int | None = None
    #: Seconds since 1970.
    saved: float | None = None


def survey(place: str, *, verify: bool) -> list[CheckpointStatus]:
    """The status of each checkpoint in `place`, oldest first.

    `place` is a run's directory, its `checkpoints` or one checkpoint, as a path or a URL.
    """
    with opened(place) as source:
        return [source.examine(folder, verify=verify) for folder in source.folders()]


class Source:
    """A local folder that is a checkpoint or holds checkpoints."""

    def __init__(self, root: Path) -> None:
        self.root, self.label = root, str(root)

    def label_of(self, folder: Path) -> str:
        """The path or URL of one of its folders."""
        return str(folder).replace(str(self.root), self.label, 1)

    def begin(self, folder: Path) -> None:
        """Make a checkpoint's manifest readable. What was fetched before may be dropped."""

    def fetch(self, folder: Path, files: Collection[str]) -> None:
        """Make these files of a checkpoint readable."""

    def folders(self) -> list[Path]:
        """The checkpoints' folders, oldest first."""
        path = self.root
        if not path.is_dir():
            raise UsageError(f"There is no folder {self.label}. Name a run's directory, or one checkpoint in it.")
        if (path / NAME).exists() or re.fullmatch(r"step-\d+", path.name):
            return [path]
        storage = LocalStorage(path / "checkpoints" if (path / "checkpoints").is_dir() else path, None)
        if not (found := [*sorted(storage.directory.glob("*-step-*")), *map(storage.path, storage.folders())]):
            raise DtfError(f"There is no checkpoint in {self.label}. Name a run's directory, such as one under runs/.")
        return found

    def examine(self, folder: Path, *, verify: bool) -> CheckpointStatus:
        path = str(folder)
        try:
            if not (folder / NAME).exists():
                return CheckpointStatus(path, "unfinished", UNFINISHED)
            manifest, saved = Manifest.parse((folder / NAME).read_bytes(), folder), (folder / NAME).stat().st_mtime
            elsewhere = files_on_other_hosts(folder, manifest, manifest.shards, verify=verify)
        except DamagedCheckpoint as error:
            return CheckpointStatus(path, "damaged", str(error))
        except (DtfError, OSError) as error:
            return CheckpointStatus(path, "unreadable", str(error).rstrip("."))
        size, ranks = sum(shard.bytes for shard in manifest.shards.values()), len(manifest.state["values"]["ranks"])
        if elsewhere:
            hosts = list_some(sorted({host for kept_on in elsewhere for host in kept_on}))
            problem: str | None = (
                f"{len(elsewhere)} of its {len(manifest.shards)} files are not here, but were kept on {hosts}"
            )
            return CheckpointStatus(path, "partial", problem, manifest.step, size, ranks, saved)
        problem = find_nan(folder, manifest, manifest.shards) if verify else None
        state = "not finite" if problem else "whole" if verify else "present"
        return CheckpointStatus(path, state, problem, manifest.step, size, ranks, saved)


class _RemoteSource(Source):
    """A local mirror of a folder in object storage. Files that need not be read are sparse, of the right size."""

    def __init__(self, url: str, scratch: Path) -> None:
        self._store = ObjectStore(url)
        self.label = self._store.label
        self.root = scratch / self.label.rpartition("/")[2]
        self._sizes = {name: size for name, size in self._store.sizes().items() if name.count("/") <= 2}
        self._filled: list[Path] = []
        for name, size in self._sizes.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            with (self.root / name).open("wb") as file:
                file.truncate(size)

    def begin(self, folder: Path) -> None:
        while self._filled:  # So that there is never more than one checkpoint on our disk.
            path = self._filled.pop()
            size = path.stat().st_size
            with path.open("wb") as file:
                file.truncate(size)
        self.fetch(folder, [NAME])

    def fetch(self, folder: Path, files: Collection[str]) -> None:
        paths = {name: path for name in self._sizes if (path := self.root / name).parent == folder}
        wanted = {name: path for name, path in paths.items() if path.name in files}
        in_threads([partial(self._store.download, name, path) for name, path in wanted.items()])
        self._filled += [path for path in wanted.values() if path.exists()]

    def examine(self, folder: Path, *, verify: bool) -> CheckpointStatus:
        self.begin(folder)
        if verify:
            self.fetch(folder, {path.name for path in folder.glob("*")} - {NAME})
        manifest = (folder / NAME).relative_to(self.root).as_posix()
        saved = self._store.modified(manifest) if manifest in self._sizes else None
        status = super().examine(folder, verify=verify)
        problem = status.problem and status.problem.replace(str(self.root), self.label)
        return replace(status, path=self.label_of(folder), problem=problem, saved=saved)


@contextmanager
def opened(place: str) -> Iterator[Source]:
    """The checkpoints at a path or a URL."""
    if not is_url(place):
        yield Source(Path(place))
        return
    with tempfile.TemporaryDirectory(prefix="dtf-") as scratch:
        yield _RemoteSource(place, Path(scratch))


def files_on_other_hosts(folder: Path, manifest: Manifest, files: Collection[str], *, verify: bool) -> list[list[str]]:
    """For each of `files` that is not here, the hosts that keep it. Raises DamagedCheckpoint for any other problem."""
    problems: dict[str, str | None] = dict.fromkeys(files)

    def check(file: str) -> None:
        problems[file] = manifest.problem_with(folder, file, verify=verify)

    in_threads([partial(check, file) for file in files])
    elsewhere = []
    for file, problem in problems.items():
        if problem == MISSING and manifest.index and (hosts := manifest.index["files"][file]["hosts"]):
            elsewhere.append(hosts)
        elif problem:
            raise DamagedCheckpoint(f"{file} {problem}")
    return elsewhere


def find_nan(folder: Path, manifest: Manifest, files: Collection[str]) -> str | None:
    """Name a tensor with NaN, in a checkpoint that was not checked when written. An infinity may be a mask's."""
    if finite.EXPECTED in manifest.state["values"]:
        return None
    found = finite.scan(folder / file for file in files if file != "ranks.safetensors")
    return next((f"{name} holds NaN" for name in found if finite.NAN in found[name]), None)
