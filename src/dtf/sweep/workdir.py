"""A trial's own working directory, in which the project's files have their usual relative paths.

While a trial runs, that directory mirrors the project: folders are real, small files are copies, and the rest are
links. So what a script writes, even over a file or into a folder that the project has, stays with its trial.
Afterwards only what the trial has written is left, in `work/` in the trial's folder.
"""

import hashlib
import json
import os
import re
import shutil
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from dtf import rundir
from dtf.log import get_logger
from dtf.record import reader
from dtf.sweep import store

WORK = "work"
#: Where trials run, within the sweep's directory. Each level stands for a folder above the project, for `../data`.
_LEVELS = Path(".work/up/up")
_MANIFEST = ".mirrored"
#: A folder with more entries than the first number is data, and is linked whole. So is all beyond the second.
_MOST_IN_FOLDER, _MOST_IN_ALL = 500, 3000
#: How much is copied, smallest files first. Weights have their own limit: `torch.save` would write through a link.
_COPIED_BYTES, _COPIED_WEIGHTS_BYTES = 64 << 20, 2 << 30
_WEIGHTS = (".pt", ".pth", ".ckpt", ".pkl")
_CODE = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin")
#: What a run keeps in its directory. A trial that found these would take that run for its own.
_RUN_STATE = re.compile(r"checkpoints|logs|run\.jsonl|metrics\.(jsonl|columns)|\.(lock|script|ended|paused|writer)")
_RUN_SIGNS = (rundir.LOCK, rundir.SCRIPT, reader.NAME)
#: No script writes to a directory that dtf has named.
_NAMED_BY_DTF = re.compile(r"\d{8}-\d{6}.*|job-[0-9a-f]{8}")

log = get_logger()


@dataclass
class _Contents:
    """What a mirror holds, by paths from the project."""

    folders: list[Path] = field(default_factory=list)
    copies: list[Path] = field(default_factory=list)
    links: list[Path] = field(default_factory=list)


class Project:
    """The folder from which a sweep is started."""

    def __init__(self, root: Path, shared: Sequence[str]) -> None:
        """All trials get the paths `shared` as they are, as links."""
        self.root, self._has_linked_above = root, False
        self._shared = {Path(os.path.relpath(Path(path).expanduser(), root)) for path in shared}

    def code_digest(self) -> str:
        """Changes whenever the project's code or configuration files do."""
        digest = hashlib.sha256()
        for path in sorted(self._contents(()).copies):
            if path.suffix in _CODE:
                digest.update(os.fsencode(path) + (self.root / path).read_bytes())
        return digest.hexdigest()[:16]

    def is_of_other_run(self, path: Path, command: Sequence[str]) -> bool:
        """Whether a path in the project is part of an earlier run's state, which the `command` does not name."""
        named = [Path(os.path.normpath(word.rpartition("=")[2])) for word in command]
        return any(
            _RUN_STATE.fullmatch(part.name)
            and any(os.path.exists(self.root / part.parent / sign) for sign in _RUN_SIGNS)  # noqa: PTH110
            and not any(wanted.is_relative_to(part) for wanted in (*named, *self._shared))
            for part in (path, *path.parents)
        )

    def mirror(self, folder: Path, command: Sequence[str]) -> Path:
        """Set up the working directory of the trial that has that `folder` and `command`, and return it."""
        self.collect(folder)
        place = folder.parent / _LEVELS / folder.name
        # From within the project git finds the repository itself, in which the mirror's links are no changes.
        hidden = {".git"} if folder.parent.resolve().is_relative_to(self.root) else set[str]()
        self._link_folders_above(place, hidden)
        (folder / WORK).mkdir(parents=True, exist_ok=True)
        (folder / WORK).rename(place)
        made: dict[str, list[int] | None] = {}
        try:
            self._fill(place, self._contents(command), hidden, folder / ".copy", made)
        finally:  # After Ctrl-C or a full disk too, or those copies would pass for the trial's own files.
            (folder / _MANIFEST).write_text(json.dumps(made))
        return place

    def collect(self, folder: Path) -> None:
        """Once a trial has ended: keep what it has written in its `folder`, and remove the rest of the mirror."""
        place, made = folder.parent / _LEVELS / folder.name, {}
        if not place.is_dir():
            return
        with suppress(OSError, ValueError):
            made = json.loads((folder / _MANIFEST).read_text())
        for name, stamp in reversed(made.items()):
            path = place / name
            # The trial may have put a link in place of a folder, and that can lead to the user's own files.
            if not Path(os.path.realpath(path.parent)).is_relative_to(place.resolve()):
                continue
            if path.is_symlink() and str(path.readlink()).endswith(f"/{name}"):  # The project may have moved.
                if _stamp(path) != stamp and path.is_file() and name[0] != ".":
                    log.warning(
                        "%s has changed while %s ran. It is too large to copy, so all trials share it. "
                        "If the script writes it, move it out of the project, and each trial writes its own.",
                        *(name, folder.name),
                    )
                path.unlink()
            elif path.is_dir():
                with suppress(OSError):  # Only an empty one.
                    path.rmdir()
            elif _stamp(path) == stamp:
                path.unlink(missing_ok=True)
        (folder / _MANIFEST).unlink(missing_ok=True)
        folder.mkdir(exist_ok=True)
        place.rename(folder / WORK)
        with suppress(OSError):
            (folder / WORK).rmdir()

    def _fill(
        self, place: Path, contents: _Contents, hidden: set[str], draft: Path, made: dict[str, list[int] | None]
    ) -> None:
        """Make the mirror's folders, links and copies, and note each in `made`."""
        for path in contents.folders:
            with suppress(FileExistsError, NotADirectoryError):
                (place / path).mkdir()
                made[str(path)] = None
        for path, is_copied in (dict.fromkeys(contents.links, False) | dict.fromkeys(contents.copies, True)).items():
            if os.path.lexists(target := place / path) or str(path) in hidden:  # The trial may have written it.
                continue
            with suppress(FileNotFoundError, NotADirectoryError):  # It has just gone.
                if is_copied:
                    shutil.copy2(self.root / path, draft)
                    draft.rename(target)
                else:
                    target.symlink_to(self.root / path)
                made[str(path)] = _stamp(target)

    def _link_folders_above(self, place: Path, hidden: set[str]) -> None:
        if self._has_linked_above:
            return
        self._has_linked_above = True
        place.parent.mkdir(parents=True, exist_ok=True)
        for mirrored, real in zip(place.parents[: len(_LEVELS.parts)], self.root.parents, strict=False):
            with suppress(OSError), os.scandir(real) as entries:
                for entry in islice(entries, _MOST_IN_ALL):
                    is_wanted = entry.name not in hidden and not re.fullmatch(r"trial-\d+", entry.name)
                    if is_wanted and not os.path.lexists(mirrored / entry.name):
                        (mirrored / entry.name).symlink_to(entry.path)

    def _contents(self, command: Sequence[str]) -> _Contents:
        """Walks the project from the top down, so that what lies beyond the limits is deep inside it."""
        contents, sizes, seen = _Contents(), dict[Path, int](), {self.root.resolve()}
        listed = deque(Path(path.name) for path in sorted(self.root.iterdir()))
        count = len(listed)
        while listed:
            real = self.root / (path := listed.popleft())
            if path.name == "__pycache__" or self.is_of_other_run(path, command):
                continue
            is_shared = path in self._shared or path.name[0] == "." or not os.access(real, os.R_OK)
            if not is_shared and real.is_file():
                sizes[path] = real.stat().st_size
            elif not is_shared and path == rundir.RUNS and real.is_dir():  # It has no limit, as scripts write there.
                contents.folders.append(path)
                listed.extend(path / run.name for run in sorted(real.iterdir()))
            elif is_shared or (names := _to_mirror(real, seen)) is None or count + len(names) > _MOST_IN_ALL:
                contents.links.append(path)
            else:
                contents.folders.append(path)
                listed.extend(path / name for name in names)
                count += len(names)
        room = {False: _COPIED_BYTES, True: _COPIED_WEIGHTS_BYTES}
        for path in sorted(sizes, key=lambda path: (path.suffix not in _CODE, sizes[path])):
            is_weights = path.suffix in _WEIGHTS
            if sizes[path] <= room[is_weights]:
                room[is_weights] -= sizes[path]
                contents.copies.append(path)
            else:
                contents.links.append(path)
        return contents


def remove_mirrors(directory: Path) -> None:
    """Once a sweep is over: delete the links that have stood for the folders above the project."""
    for level in (_LEVELS, *_LEVELS.parents[:-1]):
        with suppress(OSError):
            for link in filter(Path.is_symlink, list((directory / level).iterdir())):
                link.unlink()
            (directory / level).rmdir()  # Unless a script has written above its working directory.


def _to_mirror(folder: Path, seen: set[Path]) -> list[str] | None:
    """The names in a folder that a script may write to. None for whatever is to be linked whole."""
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in islice(entries, _MOST_IN_FOLDER + 1))
    except OSError:
        return None
    is_foreign = _NAMED_BY_DTF.fullmatch(folder.name) or {"pyvenv.cfg", "conda-meta", store.NAME} & {*names}
    if len(names) > _MOST_IN_FOLDER or is_foreign or folder.resolve() in seen:
        return None
    seen.add(folder.resolve())
    return names


def _stamp(path: Path) -> list[int] | None:
    with suppress(OSError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns]
    return None
