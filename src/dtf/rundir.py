"""Run directories: naming them, finding the last one, and keeping two jobs out of the same one."""

import errno
import fcntl
import hashlib
import itertools
import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, TypeGuard

from dtf.errors import DtfError, UsageError
from dtf.link import control
from dtf.link.channel import ELASTIC, tell_supervisor
from dtf.log import copy_messages_to, get_logger, launcher_rank

RUNS = Path("runs")
#: Among a run's logs: why its last failed launch failed.
FAILURE_LOG = "failure"
#: Locked by rank 0 for as long as it lives.
LOCK = ".lock"
#: Names the script whose run it is, for `last`.
SCRIPT = ".script"
#: The step at which the run's loop came to its end.
_ENDED = ".ended"
#: A variable of the ranks, set if the user has asked for this run with --resume.
RESUME = "DTF_RESUME_ASKED"

_uses: Counter[str] = Counter()
#: The launch's own directory and its siblings, as far as this process has used them.
_claimed: list[Path] = []
_locks: dict[Path, IO[bytes]] = {}
#: The local directory of each run in object storage.
_homes: dict[str, Path] = {}
#: After a partition, the rank that held the lock may take this long to be found dead, as NFS does.
_LOCK_WAIT_S = 600


@dataclass(frozen=True)
class Script:
    """The main file of a run, described in enough ways to recognise it after the project has moved."""

    #: From the working directory. The module `a.b` is `a/b.py`.
    name: str
    path: str
    #: Its path from the run's directory.
    from_run: str
    digest: str

    @staticmethod
    def running(directory: Path) -> "Script | None":
        """This process's. A notebook, `python -c` and a function that was sent to the ranks have none."""
        main = sys.modules["__main__"]
        path, spec = Path(getattr(main, "__file__", None) or "").resolve(), getattr(main, "__spec__", None)
        if "ipykernel" in sys.modules or not path.is_file():
            return None
        name = _module_as_file(spec.name) if spec else os.path.relpath(sys.argv[0] or path)
        digest = short_digest(path.read_bytes())
        return Script(name, str(path), os.path.relpath(path, directory.resolve()), digest)


def short_digest(data: bytes) -> str:
    """Eight characters that tell one text from another."""
    return hashlib.sha256(data).hexdigest()[:8]


def note_end(directory: Path, step: int) -> None:
    """Record the step at which the loop has ended. One below 1 says that it has not."""
    with suppress(OSError):
        (directory / _ENDED).write_text(str(step)) if step else (directory / _ENDED).unlink()


def ended_at(directory: Path) -> int:
    """What `note_end` has recorded, or 0."""
    with suppress(OSError, ValueError):
        return int((directory / _ENDED).read_text())
    return 0


def has_unfinished_successor(directory: Path) -> bool:
    """Whether a later run of the same launch, in a numbered sibling, has yet to end."""
    if directory not in _claimed:
        return False
    first = _claimed[0]
    siblings = [path for path in first.parent.iterdir() if re.fullmatch(rf"{re.escape(first.name)}\.\d+", path.name)]
    return any(path not in _claimed and (path / "checkpoints").is_dir() and ended_at(path) < 1 for path in siblings)


def note_script(directory: Path) -> None:
    """Mark the directory as this script's."""
    with suppress(OSError):
        if script := Script.running(directory):
            (directory / SCRIPT).write_text(json.dumps({"name": script.name, "path": script.path}))


def _module_as_file(module: str) -> str:
    return module.removesuffix(".__main__").replace(".", "/") + ".py"


def _script_in(words: Sequence[str]) -> str | None:
    """A command's first script or module, as a file."""
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(".py") or before == "-m":
            return os.path.relpath(word if word.endswith(".py") else _module_as_file(word))
    return None


def _is_of_namesake(directory: Path, script: str) -> bool:
    """Whether another script with the same file name has made that run. Its own run may be a wrapped script's."""
    try:
        noted = json.loads((directory / SCRIPT).read_text())
    except (OSError, ValueError):
        return False
    is_same = noted["name"] == script or noted["path"] == os.path.realpath(script)
    return not is_same and program_name(noted["name"]) == program_name(script)


def program_name(text: str) -> str:
    """A script's path or a module's name, as it ends the name of a run's directory."""
    return re.sub(r"[^\w-]+", "_", Path(text).name.removesuffix(".py").rpartition(".")[2]).strip("-_")[:40] or "run"


def program_in(words: Sequence[str]) -> str:
    """The same for a command: of its first script or module, if it has one."""
    return program_name(_script_in(words) or words[0])


def is_url(named: object) -> TypeGuard[str]:
    return isinstance(named, str) and re.match(r"[\w:+.-]{2,}://", named) is not None


def was_url(path: os.PathLike[str]) -> bool:
    """A Path keeps only one of a URL's two slashes."""
    return re.match(r"\w{2,}:/", os.fspath(path)) is not None


def without_password(url: str) -> str:
    return re.sub(r"(?<=://)([^/:]*):[^/]*@", r"\1@", url).rstrip("/")


def new_name(program: str, suffix: str = "") -> Path:
    """Names sort by age."""
    return RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}{suffix}-{program}"


def create(program: str) -> Path:
    """A new directory under `runs/`."""
    RUNS.mkdir(exist_ok=True)
    for suffix in itertools.chain([""], (f".{number:02}" for number in itertools.count(2))):
        path = new_name(program, suffix)
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
    return path


def last(program: str, command: Sequence[str]) -> Path:
    """The newest directory under `runs/` in which `program` began to train, with the script that `command` runs."""
    pattern = re.compile(rf"\d{{8}}-\d{{6}}(\.\d+)?-{re.escape(program)}")
    places = (*RUNS.glob("*/checkpoints"), *RUNS.glob("job-*/runs/*/checkpoints"))  # The second are a pool's, fetched.
    found = [path.parent for path in places if pattern.fullmatch(path.parent.name)]
    script = _script_in(command)
    found = [path for path in found if not (script and _is_of_namesake(path, script))]
    if not found:
        raise UsageError(
            f"There is no run of {script or program} in {RUNS.absolute()} to resume. "
            "Leave out --resume to start one, or name its directory with --run-dir."
        )
    steps = {
        path: max((it.parent.name for it in path.glob("checkpoints/step-*/manifest.json")), default="")
        for path in found
    }
    found.sort(key=lambda path: (path.name, steps[path]))
    if not steps[found[-1]] and (saved := [path for path in found if steps[path]]):
        get_logger().warning(
            "The last run, %s, ended before its first checkpoint. To go on with the one before: --run-dir %s",
            found[-1],
            saved[-1],
        )
    return found[-1]


def claim(named: str | os.PathLike[str] | None, *uses: str) -> Path:
    """The directory that all ranks use for `uses` ("metrics", "checkpoints"), created and locked.

    With none named, or a URL, it is the launch's own; a later claim for the same use gets a numbered sibling.
    """
    if is_url(named):
        if named not in _homes:
            _homes[named] = claim(None, *uses)
        return _homes[named]
    if isinstance(named, os.PathLike) and was_url(named):
        raise UsageError(f"A Path cannot hold the URL {os.fspath(named)}. Give directory= a string.")
    job = control.current()

    def choose() -> str:
        chosen = _choose(named, uses)  # Relative where it can be, as each machine may have its own home.
        return str(chosen.relative_to(Path.cwd()) if chosen.is_relative_to(Path.cwd()) else chosen)

    directory = Path(job.on_first("the choice of the run's directory", choose)).absolute()
    if not tell_supervisor("directory", path=str(directory)) and job.rank == 0:
        (directory / "logs").mkdir(exist_ok=True)
        copy_messages_to(directory / "logs" / "rank-0.log")
    return directory


def _choose(named: str | os.PathLike[str] | None, uses: tuple[str, ...]) -> Path:
    try:
        if named is not None:
            directory = Path(named).expanduser().absolute()
        else:
            number = 1 + max(_uses[use] for use in uses)
            for use in uses:
                _uses[use] = number
            directory = _launch_directory()
            if number > 1:
                directory = directory.with_name(f"{directory.name}.{number}")
            _claimed.append(directory)
        directory.mkdir(parents=True, exist_ok=True)
        if launcher_rank() == 0:
            _lock(directory.resolve())
            if not (directory / SCRIPT).exists():
                note_script(directory)
    except OSError as error:
        raise DtfError(
            f"The run's directory cannot be written: {error}. Name another with directory=... or --run-dir."
        ) from None
    return directory


@cache
def _launch_directory() -> Path:
    if given := os.environ.get("DTF_RUN_DIR"):
        return Path(given).absolute()
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return create(program_name(sys.argv[0])).absolute()
    # torchrun's restarts share a directory. Its run id is often "none", so its process id tells jobs apart.
    job = f"{os.environ['TORCHELASTIC_RUN_ID']} {os.getppid()}"
    for marker in sorted(RUNS.glob("*/.torchrun"), reverse=True):
        if marker.read_text() == job and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            return marker.parent.absolute()
    directory = create(program_name(sys.argv[0]))
    (directory / ".torchrun").write_text(job)
    return directory.absolute()


def _lock(directory: Path) -> None:
    if directory in _locks:
        return
    file = (directory / LOCK).open("ab")
    has_regrouped = ELASTIC in os.environ and os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0"
    for waited_s in itertools.count():
        try:
            # Unlike flock, this lock is not inherited by loader workers, which can outlive a killed rank.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):  # Some cluster file systems have no locks.
                break
            if not has_regrouped or waited_s == _LOCK_WAIT_S:
                file.close()
                raise DtfError(
                    f"Another job is writing to {directory}. Stop it, or give this run its own directory."
                ) from None
        if waited_s == 5:
            get_logger().warning("Waiting for the machine that was lost to let go of %s.", directory)
        time.sleep(1)
    _locks[directory] = file
