"""Following a directory that is renamed while a job writes to it. An open descriptor stays with the directory."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

#: A variable of restarted ranks: the new path of each directory that has been renamed, by its first, as JSON.
VARIABLE = "DTF_RENAMED"

#: By each directory's first path. They are never closed, since a `pinned` path may still be in use.
_descriptors: dict[Path, int] = {}


def follow(directory: Path, place: Path | None = None) -> None:
    """From now on, let `directory` stand for the folder that is at `place` (by default the same path), wherever it
    moves.
    """
    with suppress(OSError):  # It may be on another machine only.
        if directory not in _descriptors or not _is_at(_descriptors[directory], place or directory):
            _descriptors[directory] = os.open(place or directory, os.O_RDONLY | os.O_DIRECTORY)


def locate(path: Path) -> Path:
    """Where a followed directory, or something in it, is at this moment. Any other path is returned as it is."""
    if (directory := _followed(path)) and (place := _find(directory)):
        return place / path.relative_to(directory)
    return path


def pinned(path: Path) -> Path:
    """Like `locate`, but on Linux it stays right during a rename. It is valid in this process only."""
    if (directory := _followed(path)) and (link := _link(directory)).is_symlink():
        return link / path.relative_to(directory)
    return locate(path)


def is_gone(directory: Path) -> bool:
    """Whether a followed directory has been deleted, which a move to another file system does too."""
    return directory in _descriptors and _find(directory) is None


def for_restart(directories: Iterable[Path]) -> dict[str, str]:
    """The variables with which new ranks find these followed directories."""
    renamed = {str(directory): str(place) for directory in directories if (place := locate(directory)) != directory}
    return {VARIABLE: json.dumps(renamed)} if renamed else {}


def after_restart(directory: Path) -> Path:
    """Where the launcher has said that `directory` is."""
    return Path(json.loads(os.environ.get(VARIABLE, "{}")).get(str(directory), directory))


def _followed(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if folder in _descriptors), None)


def _link(directory: Path) -> Path:
    return Path(f"/proc/self/fd/{_descriptors[directory]}")


def _find(directory: Path) -> Path | None:
    def candidates() -> Iterator[Path]:
        yield directory
        with suppress(OSError):
            yield _link(directory).readlink()
        with suppress(OSError):  # macOS has no /proc, and NFS does not tell of a rename on another machine.
            yield from directory.parent.iterdir()

    return next((place for place in candidates() if _is_at(_descriptors[directory], place)), None)


def _is_at(descriptor: int, place: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), place.stat())
    return False
