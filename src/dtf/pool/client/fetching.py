"""Downloads a job's files to the submitter's machine. A lender chose their names, so the names are not trusted."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from dtf.cluster.hosts import list_some
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.pool import transfer
from dtf.pool.connection import Connection
from dtf.pool.trees import Bundle, merge_trees
from dtf.units import format_size

_PARTIAL = ".dtf-partial"

log = get_logger()


def fetch(connection: Connection, outputs: Sequence[str | None], folder: Path, only: str | None) -> list[Path]:
    """Download the files of `outputs` that match `only` into `folder`. A fetch that broke off resumes."""
    wanted: list[tuple[Bundle, dict[str, Path]]] = []
    root, withheld = folder.resolve(), list[str]()
    trees = (transfer.get_tree(connection, tree) if tree else None for tree in outputs)
    pattern = only or "*"
    for bundle, names in merge_trees(trees, _PARTIAL):
        if kept := {path: _inside(root, name) for path, name in names.items() if fnmatchcase(name, pattern)}:
            wanted.append((bundle, kept))
        withheld += [path for path, _, _ in bundle.files if path not in names and fnmatchcase(path, pattern)]
    if withheld:
        log.warning("Not fetched, as programs here would obey them: %s.", list_some(map(repr, withheld)))
    if not wanted:
        return []
    partial = _inside(root, f"{_PARTIAL}/files").parent
    try:
        partial.mkdir(parents=True, exist_ok=True)
        total = sum(bundle.size for bundle, _ in wanted)
        if total > (free := shutil.disk_usage(root).free) + sum(path.stat().st_size for path in partial.iterdir()):
            raise UsageError(f"The files take {format_size(total)}, and {folder} has {format_size(free)} free.")
        with transfer.ProgressBar("Fetching") as progress_bar:
            advance = transfer.accumulating(progress_bar, total)
            for bundle, places in wanted:
                _download(connection, bundle, places, partial, advance)
    except OSError as error:
        where = error.filename2 or error.filename or folder
        raise DtfError(f"Cannot write {where}: {error.strerror}. Name another folder.") from None
    finally:
        with suppress(OSError):
            partial.rmdir()
    return [folder / path.relative_to(root) for _, places in wanted for path in places.values()]


def _download(
    connection: Connection, bundle: Bundle, places: dict[str, Path], partial: Path, advance: Callable[[int], None]
) -> None:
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
