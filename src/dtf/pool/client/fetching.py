"""A job's files onto the submitter's machine. Their names come from a lender, who is not trusted with them."""

import fnmatch
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dtf.errors import DtfError, UsageError
from dtf.pool import transfer
from dtf.pool.client.meter import Meter
from dtf.pool.connection import Connection
from dtf.pool.trees import Bundle, gather
from dtf.units import format_size

_PARTIAL = ".dtf-partial"


def fetch(connection: Connection, outputs: Sequence[str | None], folder: Path, only: str | None) -> list[Path]:
    """A fetch that broke off goes on where it was."""
    wanted: list[tuple[Bundle, dict[str, Path]]] = []
    root = folder.resolve()
    for bundle, names in gather((transfer.get_tree(connection, it) if it else None for it in outputs), _PARTIAL):
        if kept := {path: _inside(root, it) for path, it in names.items() if not only or fnmatch.fnmatchcase(it, only)}:
            wanted.append((bundle, kept))
    if not wanted:
        return []
    partial = _inside(root, f"{_PARTIAL}/files").parent
    try:
        partial.mkdir(parents=True, exist_ok=True)
        total = sum(bundle.size for bundle, _ in wanted)
        if total > (free := shutil.disk_usage(root).free) + sum(it.stat().st_size for it in partial.iterdir()):
            raise UsageError(f"The files take {format_size(total)}, and {folder} has {format_size(free)} free.")
        with Meter("Fetching") as meter:
            _download(connection, wanted, partial, meter, total)
    except OSError as error:
        raise DtfError(
            f"Cannot write {error.filename2 or error.filename or folder}: {error.strerror}. Name another folder."
        ) from None
    finally:
        with suppress(OSError):
            partial.rmdir()
    return [folder / path.relative_to(root) for _, places in wanted for path in places.values()]


def _download(
    connection: Connection, wanted: Sequence[tuple[Bundle, dict[str, Path]]], partial: Path, meter: Meter, total: int
) -> None:
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        meter(done := done + size, total)

    for bundle, places in wanted:
        transfer.download(connection, bundle, source := partial / bundle.key, advance)
        # Each is renamed into place, which replaces a link there instead of following it. None is executable.
        plain = Bundle(tuple((path, size, False) for path, size, _ in bundle.files), bundle.chunks)
        staged = {path: partial / f"file-{index}" for index, path in enumerate(places)}
        for left in staged.values():
            left.unlink(missing_ok=True)
        transfer.unpack(plain, source, staged.get, link=True)
        for path, target in places.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            staged[path].replace(target)
        source.unlink()


def _inside(root: Path, name: str) -> Path:
    if not (root / name).parent.resolve().is_relative_to(root):
        raise UsageError(f"{name!r} would land outside {root}, through a link in there. Fetch into another folder.")
    return root / name
