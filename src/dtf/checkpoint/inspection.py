"""Looking at checkpoints from outside a job. Nothing here changes them, so it is safe while that job runs."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.rundir import is_url, was_url
from dtf.store import tensors
from dtf.store.bucket import Bucket
from dtf.store.files import cannot_write
from dtf.store.manifest import NAME, DamagedCheckpoint, Manifest
from dtf.store.shelf import Shelf


@dataclass(frozen=True)
class Finding:
    path: str
    #: whole (if verified), present (if not), unfinished, damaged, or unreadable.
    state: str
    problem: str | None = None
    step: int | None = None
    bytes: int | None = None
    ranks: int | None = None
    #: Seconds since 1970.
    saved: float | None = None


def survey(place: str, *, verify: bool) -> list[Finding]:
    """`place` is a run's directory, its `checkpoints` or one of them, as a path or a URL. The oldest comes first."""
    with _opened(place) as source:
        return [source.examine(folder, verify=verify) for folder in source.folders()]


class _Source:
    def __init__(self, root: Path) -> None:
        self.root, self.label = root, str(root)

    def folders(self) -> list[Path]:
        path = self.root
        if not path.is_dir():
            raise UsageError(f"There is no folder {self.label}. Name a run's directory, or one checkpoint in it.")
        if (path / NAME).exists() or re.fullmatch(r"step-\d+", path.name):
            return [path]
        shelf = Shelf(path / "checkpoints" if (path / "checkpoints").is_dir() else path, None)
        if not (found := [*sorted(shelf.directory.glob("damaged-*")), *map(shelf.path, shelf.folders())]):
            raise DtfError(f"There is no checkpoint in {self.label}. Name a run's directory, such as one under runs/.")
        return found

    def examine(self, folder: Path, *, verify: bool) -> Finding:
        return _examine(folder, verify=verify)


class _Remote(_Source):
    """A local likeness of what is in a bucket. Files that need not be read are there in their size alone."""

    def __init__(self, url: str, scratch: Path) -> None:
        self._bucket = Bucket(url)
        self.label = self._bucket.label
        self.root = scratch / self.label.rpartition("/")[2]
        self._sizes = {name: size for name, size in self._bucket.sizes().items() if name.count("/") <= 2}
        self._filled: list[Path] = []
        for name, size in self._sizes.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            with (self.root / name).open("wb") as file:
                file.truncate(size)

    def examine(self, folder: Path, *, verify: bool) -> Finding:
        while self._filled:  # So that there is never more than one checkpoint on our disk.
            self._filled.pop().unlink()
        saved = None
        for name in self._sizes:
            if (path := self.root / name).parent == folder and (verify or path.name == NAME):
                self._bucket.download(name, path)
                self._filled.append(path)
                saved = self._bucket.modified(name) if path.name == NAME else saved
        finding = _examine(folder, verify=verify)
        problem = finding.problem and finding.problem.replace(str(self.root), self.label)
        return replace(finding, path=finding.path.replace(str(self.root), self.label), problem=problem, saved=saved)


@contextmanager
def _opened(place: str) -> Iterator[_Source]:
    if not is_url(place):
        yield _Source(Path(place))
        return
    with tempfile.TemporaryDirectory(prefix="dtf-") as scratch:
        yield _Remote(place, Path(scratch))


def _examine(folder: Path, *, verify: bool) -> Finding:
    try:
        if not (folder / NAME).exists():
            return Finding(str(folder), "unfinished", "it is being written, or its job was killed meanwhile")
        manifest, saved = Manifest.read(folder, verify=verify), (folder / NAME).stat().st_mtime
    except DamagedCheckpoint as error:
        return Finding(str(folder), "damaged", str(error))
    except (DtfError, OSError) as error:
        return Finding(str(folder), "unreadable", str(error).rstrip("."))
    size, ranks = sum(shard.bytes for shard in manifest.shards.values()), len(manifest.state["values"]["ranks"])
    return Finding(str(folder), "whole" if verify else "present", None, manifest.step, size, ranks, saved)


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
        stored = {name: it for file in manifest.shards for name, it in tensors.listing(folder / file).items()}
        chosen = {}
        for name, node in models[model].items():
            if not isinstance(node, dict) or node.get("$") != "tensor":
                raise DtfError(f"{name} is not a tensor, so safetensors cannot hold it. Resume with a Checkpointer.")
            chosen[name] = stored[aliases.get(node["name"], node["name"])]
        order = tensors.in_file_order({name: it.description for name, it in chosen.items()})
        data = (piece for name in order for piece in chosen[name].pieces())
        target.parent.mkdir(parents=True, exist_ok=True)
        tensors.write(target, order, data, tensors.weights_metadata())
    except OSError as error:
        raise cannot_write(target, error) from None
    return manifest.step


def _newest(source: _Source) -> tuple[Path, Manifest]:
    for folder in reversed(source.folders()):
        finding = source.examine(folder, verify=True)
        if finding.state == "whole":
            return folder, Manifest.read(folder, verify=False)
        if finding.state == "unreadable":  # It may well be whole, and an older one would pass for it.
            raise DtfError(f"{finding.problem}.")
        get_logger().warning("%s is %s: %s.", finding.path, finding.state, finding.problem)
    raise DtfError(f"No checkpoint in {source.label} is whole. Restore one from a copy.")
