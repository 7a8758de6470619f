"""Which of the submitter's files a job is sent."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from dtf import rundir
from dtf.cluster.hosts import list_some
from dtf.cluster.programs import ask, last_line
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.pool.protocol.base import JOB_DIRECTORY, MOST_FOLDERS
from dtf.pool.trees import is_private

Files = dict[str, Path]

log = get_logger()


def is_too_wide(root: Path) -> bool:
    """A home holds keys and all else."""
    return Path.home().resolve().is_relative_to(root)


def project_files(root: Path, *, without: Collection[str] = ()) -> Files:
    """What git would take of `root`, less secrets, virtual environments, runs/, and the paths `without`."""
    files, links, environments = {}, [], dict[Path, bool]()
    for name in _unignored(root):
        path, parents = root / name, [*Path(name).parents][:-1]
        if any(map(is_private, name.split("/"))) or any(str(it) in (*without, str(rundir.RUNS)) for it in parents):
            continue
        for folder in parents:
            if folder not in environments:
                environments[folder] = _is_environment(root / folder)
        if name in without or any(environments[folder] for folder in parents):
            continue
        if path.is_symlink() and not (path.is_file() and _is_inside(path, root)):
            links.append(name)
        elif path.is_file():
            files[name] = path
    if links:
        log.warning(
            "Links to folders or to outside are not sent: %s. Name those you need with --data.", list_some(links)
        )
    return files


def bare_folders(root: Path, files: Collection[str], without: Collection[str]) -> list[str]:
    """Beside those of `files`: empty ones, and those whose files git ignores, as with `checkpoints/`."""
    filled = {
        Path(),
        *(folder for name in {*map(os.path.dirname, files)} for folder in (Path(name), *Path(name).parents)),
    }
    found = (
        it.relative_to(root)
        for folder in sorted(filled)
        if (root / folder).is_dir()
        for it in (root / folder).iterdir()
    )
    names = [str(it) for it in found if it not in filled and (root / it).is_dir() and not (root / it).is_symlink()]
    plain = [it for it in names if it.isprintable() and "/." not in f"/{it}" and not is_private(Path(it).name)]
    return [it for it in plain if it not in without and not _is_environment(root / it)][:MOST_FOLDERS]


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / it) for it in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110


def _is_inside(link: Path, root: Path) -> bool:
    return (real := link.resolve()).is_relative_to(root) and not any(map(is_private, real.relative_to(root).parts))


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
        listed = subprocess.run(
            [*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard"], capture_output=True
        )
    if listed.returncode:
        raise UsageError(f"git cannot list the files of {root}: {last_line(os.fsdecode(listed.stderr))}")
    for name in dict.fromkeys(os.fsdecode(listed.stdout).split("\0")[:-1]):
        if (root / name).is_dir() and not (root / name).is_symlink():  # A submodule, or another repository.
            yield from (f"{name.rstrip('/')}/{inner}" for inner in _unignored(root / name))
        else:
            yield name


def all_files(path: Path, prefix: str = "") -> Files:
    """Of a folder that the user has named, so links are followed."""

    def refuse(error: OSError) -> None:
        raise error

    files, above = {}, {str(path): {path.resolve()}}
    for folder, folders, names in os.walk(path, onerror=refuse, followlinks=True):
        seen = above.pop(folder)
        folders[:] = [it for it in folders if not is_private(it) and Path(folder, it).resolve() not in seen]
        above |= {os.path.join(folder, it): seen | {Path(folder, it).resolve()} for it in folders}  # noqa: PTH118
        for file in (Path(folder, name) for name in names if not is_private(name)):
            if file.is_file():
                files[prefix + file.relative_to(path).as_posix()] = file
    return files


def data_files(named: str | os.PathLike[str], root: Path) -> tuple[str, list[str], Files]:
    """Its path in the job's directory, its `aliases` in a sandbox, and its files under its own name."""
    path = Path(os.path.abspath(Path(named).expanduser()))  # noqa: PTH100
    if not path.exists():
        raise UsageError(f"There is no file or folder {named} to send as data.")
    if root.is_relative_to(path.resolve()) or is_too_wide(path.resolve()) or is_private(path.name):
        raise UsageError(f"{named} cannot be sent as data. Name the file or folder that holds the data alone.")
    files = all_files(path, f"{path.name}/") if path.is_dir() else {path.name: path}
    if not files:
        raise UsageError(f"{named} has no file in it to send as data.")
    is_inside = path.is_relative_to(root)
    aliases = [str(path), *[os.path.normpath(f"{JOB_DIRECTORY}/{os.path.relpath(path, root)}")] * (not is_inside)]
    aliases += [f"/tmp/{path.relative_to(Path.home())}"] if path.is_relative_to(Path.home()) else []
    return path.relative_to(root).as_posix() if is_inside else path.name, [it[1:] for it in aliases], files
