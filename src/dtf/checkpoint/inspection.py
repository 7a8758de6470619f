"""Looking at checkpoints from outside a job. Nothing here changes them, so it is safe while that job runs."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from dtf.checkpoint.format import finite, slices, tensors
from dtf.checkpoint.format.index import Index
from dtf.checkpoint.format.manifest import MISSING, NAME, DamagedCheckpoint, Manifest
from dtf.checkpoint.format.replacing import replacing
from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.storage.local import LocalStorage
from dtf.checkpoint.storage.object_store import ObjectStore
from dtf.cluster.hosts import list_some
from dtf.errors import DtfError, UsageError
from dtf.files import cannot_write
from dtf.log import get_logger
from dtf.rundir import is_url, was_url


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
    with _opened(place) as source:
        return [source.examine(folder, verify=verify) for folder in source.folders()]


class _Source:
    """A local folder that is a checkpoint or holds checkpoints."""

    def __init__(self, root: Path) -> None:
        self.root, self.label = root, str(root)

    def folders(self) -> list[Path]:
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
                return CheckpointStatus(path, "unfinished", "it is being written, or its job was killed meanwhile")
            manifest, saved = Manifest.parse((folder / NAME).read_bytes(), folder), (folder / NAME).stat().st_mtime
            elsewhere = _files_on_other_hosts(folder, manifest, verify=verify)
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
        problem = _find_nan(folder, manifest) if verify else None
        state = "not finite" if problem else "whole" if verify else "present"
        return CheckpointStatus(path, state, problem, manifest.step, size, ranks, saved)


class _RemoteSource(_Source):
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

    def examine(self, folder: Path, *, verify: bool) -> CheckpointStatus:
        while self._filled:  # So that there is never more than one checkpoint on our disk.
            self._filled.pop().unlink()
        saved = None
        for name in self._sizes:
            if (path := self.root / name).parent == folder and (verify or path.name == NAME):
                self._store.download(name, path)
                self._filled.append(path)
                saved = self._store.modified(name) if path.name == NAME else saved
        status = super().examine(folder, verify=verify)
        problem = status.problem and status.problem.replace(str(self.root), self.label)
        return replace(status, path=status.path.replace(str(self.root), self.label), problem=problem, saved=saved)


@contextmanager
def _opened(place: str) -> Iterator[_Source]:
    if not is_url(place):
        yield _Source(Path(place))
        return
    with tempfile.TemporaryDirectory(prefix="dtf-") as scratch:
        yield _RemoteSource(place, Path(scratch))


def _files_on_other_hosts(folder: Path, manifest: Manifest, *, verify: bool) -> list[list[str]]:
    """For each file that is not here, the hosts that keep it. Raises DamagedCheckpoint for any other problem."""
    elsewhere = []
    for file in manifest.shards:
        problem = manifest.problem_with(folder, file, verify=verify)
        if problem == MISSING and manifest.index and (hosts := manifest.index["files"][file]["hosts"]):
            elsewhere.append(hosts)
        elif problem:
            raise DamagedCheckpoint(f"{file} {problem}")
    return elsewhere


def _find_nan(folder: Path, manifest: Manifest) -> str | None:
    """Name a tensor with NaN, in a checkpoint that was not checked when written. An infinity may be a mask's."""
    if finite.EXPECTED in manifest.state["values"]:
        return None
    found = finite.scan(folder / file for file in manifest.shards if file != "ranks.safetensors")
    return next((f"{name} holds NaN" for name in found if finite.NAN in found[name]), None)


def export(place: str, target: Path, model: str) -> int:
    """Write one model of the newest whole checkpoint as `dtf.save` would, and return that checkpoint's step."""
    if was_url(target):
        raise UsageError("The weights can only be exported to a local file. Give -o a path, not a URL.")
    with _opened(place) as source:
        return _export(*_newest(source), target, model)


def _export(folder: Path, manifest: Manifest, target: Path, model: str) -> int:
    if (target.resolve().parent / NAME).exists():
        raise UsageError(f"{target} is inside a checkpoint, which it could damage. Name a file outside.")
    values, aliases = manifest.state["values"], manifest.state["aliases"]
    models = {str(number): nodes for number, nodes in enumerate(values["model"])} | values["modules"]
    if model not in models:
        raise UsageError(f"{folder.name} has no model {model!r}. --model takes {', '.join(models)}.")
    try:
        index, stored_as = _index_of(folder, manifest), {}
        for name, node in models[model].items():
            if not isinstance(node, dict) or node.get("$") != "tensor":
                raise DtfError(f"{name} is not a tensor, so safetensors cannot hold it. Resume with a Checkpointer.")
            stored_as[name] = aliases.get(node["name"], node["name"])
        order = tensors.in_file_order({name: index.headers[stored] for name, stored in stored_as.items()})
        data = (_read_whole(folder, manifest, index, stored_as[name]).reshape(-1).data for name in order)
        with replacing(target) as new:
            tensors.write(new, order, data, tensors.weights_metadata())
    except OSError as error:
        raise cannot_write(target, error) from None
    return manifest.step


def _index_of(folder: Path, manifest: Manifest) -> Index:
    if manifest.index:
        return Index.from_json(manifest.index)
    return Index.of_whole_tensors({file: tensors.headers_in(folder / file) for file in manifest.shards})


def _read_whole(folder: Path, manifest: Manifest, index: Index, name: str) -> slices.Bytes:
    header = index.headers[name]
    array = np.empty((*header.shape, header.item_bytes), np.uint8)
    for block, box in index.slices(name, ShardSpec.whole(header.shape), manifest.shards):
        with (folder / block.file).open("rb") as file:
            slices.fill(array, box, partial(slices.read, file, block))
    return array


def _newest(source: _Source) -> tuple[Path, Manifest]:
    not_finite = []
    for folder in reversed(source.folders()):
        status = source.examine(folder, verify=True)
        if status.state == "not finite":
            not_finite.append(folder)
        if status.state == "whole":
            return folder, Manifest.read(folder, verify=False)
        if status.state == "partial":
            raise DtfError(f"{status.path} is not whole: {status.problem}. Copy them into this folder first.")
        if status.state == "unreadable":  # It may well be whole, and an older one would pass for it.
            raise DtfError(f"{status.problem}.")
        get_logger().warning("%s is %s: %s.", status.path, status.state, status.problem)
    if not_finite:  # The model may have been built with NaN in a buffer.
        source.examine(not_finite[0], verify=True)  # This fetches it again.
        return not_finite[0], Manifest.read(not_finite[0], verify=False)
    raise DtfError(f"No checkpoint in {source.label} is whole. Restore one from a copy.")
