"""Which of the submitter's files a job is sent."""

import os
import posixpath
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path

from dtf import rundir
from dtf.cluster.hosts import list_some
from dtf.cluster.programs import ask, last_line
from dtf.dashboard.protocol import is_private
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.pool.client.credentials import holds_credentials
from dtf.pool.protocol.base import JOB_DIRECTORY, MOST_FOLDERS
from dtf.pool.trees import folders_of

Files = dict[str, Path]
_TOOL_FOLDERS = {".git", "__pycache__", ".ipynb_checkpoints"}

log = get_logger()


def is_too_wide(root: Path) -> bool:
    """Whether `root` holds the user's home directory, with its keys, and so must not be sent."""
    return Path.home().resolve().is_relative_to(root)


def without_credentials(files: Files, shown_under: str = "") -> Files:
    """Leave out private keys and logins, and tell the user which. Raises OSError for a file that cannot be read."""
    found = {name for name, path in files.items() if holds_credentials(path) or any(map(is_private, name.split("/")))}
    if found:
        log.warning(
            "Not sent, as lenders could read the keys or logins in them: %s. To send one, name the file with --data.",
            list_some((posixpath.join(shown_under, name) for name in sorted(found)), 100),
        )
    return {name: path for name, path in files.items() if name not in found}


def project_files(root: Path, *, without: Collection[str] = (), only: Callable[[str], bool] | None = None) -> Files:
    """What git would take of `root`, less credentials, virtual environments, runs/, and the paths `without`."""

    @cache
    def is_left_out(folder: str) -> bool:
        return folder in (*without, str(rundir.RUNS)) or _is_environment(root / folder)

    files, links = {}, []
    for name in filter(only, _unignored(root)):
        if name in without or _TOOL_FOLDERS.intersection(name.split("/")) or any(map(is_left_out, folders_of(name))):
            continue
        path = root / name
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root)):
            links.append(name)
        elif path.is_file():
            files[name] = path
    if links:
        listed = list_some(links)
        log.warning("Links to folders or to outside are not sent: %s. Name those you need with --data.", listed)
    return without_credentials(files)


def bare_folders(root: Path, files: Collection[str], without: Collection[str]) -> list[str]:
    """The folders beside `files` from which no file is sent: empty ones, and ignored ones such as `checkpoints/`."""
    filled = {".", *(folder for name in files for folder in folders_of(name))}
    bare = []
    for folder in sorted(root / name for name in filled):
        for path in folder.iterdir() if folder.is_dir() else ():
            name = str(path.relative_to(root))
            if name in filled or name in without or not path.is_dir() or path.is_symlink() or _is_environment(path):
                continue
            if name.isprintable() and "/." not in f"/{name}" and not is_private(path.name):
                bare.append(name)
    return bare[:MOST_FOLDERS]


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / marker) for marker in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110


def _unignored(root: Path) -> Iterator[str]:
    if not shutil.which("git"):
        names = list(all_files(root))
        if any(Path(name).name == ".gitignore" for name in names):
            raise UsageError("Only git can tell what .gitignore leaves out, and it is not on the PATH. Install git.")
        yield from names
        return
    git = ["git", "-C", str(root)]
    with tempfile.TemporaryDirectory() as empty:
        # Outside a repository, or in one that ignores all of this folder, its own .gitignore files still count.
        is_tracked = (root / ".git").exists() or ask([*git, "check-ignore", "--quiet", "."]).returncode == 1
        if not is_tracked:
            ask(["git", "init", "--quiet", "--bare", empty])
            git += [f"--git-dir={empty}", "--work-tree=."]
        git += ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        listed = subprocess.run(git, capture_output=True)
    if listed.returncode:
        raise UsageError(f"git cannot list the files of {root}: {last_line(os.fsdecode(listed.stderr))}")
    for name in dict.fromkeys(os.fsdecode(listed.stdout).split("\0")[:-1]):
        if (root / name).is_dir() and not (root / name).is_symlink():  # A submodule, or another repository.
            yield from (f"{name.rstrip('/')}/{inner}" for inner in _unignored(root / name))
        else:
            yield name


def all_files(path: Path, prefix: str = "") -> Files:
    """Every file under `path`, by `prefix` and its relative path. The user named the folder, so links are followed."""

    def refuse(error: OSError) -> None:
        raise error

    files, above = {}, {str(path): {path.resolve()}}
    for folder, folders, names in os.walk(path, onerror=refuse, followlinks=True):
        seen = above.pop(folder)
        real = {name: Path(folder, name).resolve() for name in folders if name not in _TOOL_FOLDERS}
        folders[:] = [name for name in real if real[name] not in seen]
        above |= {os.path.join(folder, name): seen | {real[name]} for name in folders}  # noqa: PTH118
        for file in (Path(folder, name) for name in names if name not in _TOOL_FOLDERS):
            if file.is_file():
                files[prefix + file.relative_to(path).as_posix()] = file
    return files


def all_data(named: Sequence[str | os.PathLike[str]], root: Path) -> list[tuple[str, list[str], Files]]:
    """`data_files` of each named path, except that a file inside a named folder is sent as part of that folder."""
    paths = {_absolute(name): name for name in named}
    inner = [path for path in paths if path.is_file() and paths.keys() & path.parents]
    return [data_files(name, root, inner) for path, name in paths.items() if path not in inner]


def _absolute(named: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(Path(named).expanduser()))  # noqa: PTH100


def data_files(named: str | os.PathLike[str], root: Path, wanted: Sequence[Path] = ()) -> tuple[str, list[str], Files]:
    """For one `--data` path: its path in the job's directory, its aliases in a sandbox, and its files.

    The files are listed under the path's own name. Files that are `wanted` are taken even if they hold credentials.
    """
    path = _absolute(named)
    if not path.exists():
        raise UsageError(f"There is no file or folder {named} to send as data.")
    if root.is_relative_to(path.resolve()) or is_too_wide(path.resolve()) or path.name in _TOOL_FOLDERS:
        raise UsageError(f"{named} cannot be sent as data. Name the file or folder that holds the data alone.")
    files = {path.name: path} if path.is_file() else {}
    if path.is_dir():
        files = {file.relative_to(path.parent).as_posix(): file for file in wanted if file.is_relative_to(path)}
        others = {name: file for name, file in all_files(path, f"{path.name}/").items() if name not in files}
        files |= without_credentials(others, os.path.dirname(os.path.normpath(named)))  # noqa: PTH120
    if not files:
        raise UsageError(f"{named} has no file in it to send as data.")
    is_inside = path.is_relative_to(root)
    aliases = [str(path)]
    if not is_inside:
        aliases.append(os.path.normpath(f"{JOB_DIRECTORY}/{os.path.relpath(path, root)}"))
    if path.is_relative_to(Path.home()):
        aliases.append(f"/tmp/{path.relative_to(Path.home())}")
    return path.relative_to(root).as_posix() if is_inside else path.name, [alias[1:] for alias in aliases], files
