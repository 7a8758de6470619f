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
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, TypeGuard

from dtf import renames
from dtf.errors import DtfError, UsageError
from dtf.log import copy_messages_to, get_logger, launcher_rank
from dtf.record.reader import FAILURE_PATH
from dtf.record.writer import writer_of
from dtf.rpc import control
from dtf.rpc.channel import ELASTIC, send_to_supervisor, send_to_supervisor_and_wait

RUNS = Path("runs")
#: Among a run's logs: why its last failed launch failed.
FAILURE_LOG = Path(FAILURE_PATH).stem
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
_local_directories: dict[str, Path] = {}
#: After a partition, the rank that held the lock may take this long to be found dead, as NFS does.
_LOCK_WAIT_S = 600
#: A manifest names its format within these.
_MANIFEST_HEAD_BYTES = 100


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
        """The script of this process. A notebook, `python -c` and a function that was sent to the ranks have none."""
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
    path = renames.pinned(directory / _ENDED)
    with suppress(OSError):
        path.write_text(str(step)) if step else path.unlink()
    if step > 0:
        writer_of(directory).end("finished")
    elif step < 0:
        writer_of(directory).start()


def ended_at(directory: Path) -> int:
    """What `note_end` has recorded, or 0."""
    with suppress(OSError, ValueError):
        return int(renames.pinned(directory / _ENDED).read_text())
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
            renames.pinned(directory / SCRIPT).write_text(json.dumps({"name": script.name, "path": script.path}))


def _module_as_file(module: str) -> str:
    return module.removesuffix(".__main__").replace(".", "/") + ".py"


def _script_in(words: Sequence[str]) -> str | None:
    """A command's first script or module, as a file."""
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(".py") or before == "-m":
            return os.path.relpath(word if word.endswith(".py") else _module_as_file(word))
    return None


def _is_of_other_script(directory: Path, script: str) -> bool:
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
    """The `program_name` of a command's first script or module, or else of its first word."""
    return program_name(_script_in(words) or words[0])


def is_url(named: object) -> TypeGuard[str]:
    """Whether a directory is given as a URL, such as s3://bucket/run."""
    return isinstance(named, str) and re.match(r"[\w:+.-]{2,}://", named) is not None


def was_url(path: os.PathLike[str]) -> bool:
    """Whether a Path was made from a URL, of whose two slashes it keeps only one."""
    return re.match(r"\w{2,}:/", os.fspath(path)) is not None


def without_password(url: str) -> str:
    """A URL that is safe to show."""
    return re.sub(r"(?<=://)([^/:]*):[^/]*@", r"\1@", url).rstrip("/")


def new_name(program: str, suffix: str = "") -> Path:
    """A path under `runs/` for a run that starts now. Such names sort by age."""
    return RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}{suffix}-{program}"


def create(program: str) -> Path:
    """Create a new directory under `runs/`, and return it."""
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
    found = [path for path in found if not (script and _is_of_other_script(path, script))]
    if not found:
        raise UsageError(
            f"There is no run of {script or program} in {RUNS.absolute()} to resume. "
            "Leave out --resume to start one, or name its directory with --run-dir."
        )
    steps = {
        path: max((manifest.parent.name for manifest in path.glob("checkpoints/step-*/manifest.json")), default="")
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
        if named not in _local_directories:
            _local_directories[named] = claim(None, *uses)
        return _local_directories[named]
    if isinstance(named, os.PathLike) and was_url(named):
        raise UsageError(f"A Path cannot hold the URL {os.fspath(named)}. Give directory= a string.")
    job = control.current()

    def choose() -> list[str]:
        # Relative where they can be, as each machine may have its own home.
        here = Path.cwd()
        return [str(path.relative_to(here) if path.is_relative_to(here) else path) for path in _choose(named, uses)]

    try:
        directory, place = (
            Path(path).absolute() for path in job.run_on_rank_0("the choice of the run's directory", choose)
        )
    except DtfError:
        send_to_supervisor_and_wait({"kind": "refused"})
        raise
    _use(directory, place)
    record = writer_of(directory)
    record.has_checkpoints |= "checkpoints" in uses
    record.start()
    return directory


def replace_deleted(directory: Path) -> None:
    """Let a new directory, as near to it as can be, stand in for one that has been deleted in mid-run."""
    parent = next(folder for folder in directory.parents if folder.is_dir())
    place = parent / f"{directory.name}-rescued-{time.strftime('%Y%m%d-%H%M%S')}"
    place.mkdir()
    _lock(place.resolve())
    _use(directory, place)
    note_script(directory)


def is_locked(directory: Path) -> bool:
    """Whether another process is writing a run there."""
    if directory.resolve() in _locks:  # Closing any descriptor of the file would give up our own lock.
        return False
    try:
        with (directory / LOCK).open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def require_run_directory(directory: Path) -> None:
    """Refuse a checkpoint, or a run's `checkpoints`, in place of the run's directory."""

    def read(name: str) -> bytes:
        with suppress(OSError), (directory / name).open("rb") as file:
            return file.read(_MANIFEST_HEAD_BYTES)
        return b""

    if not any(directory.glob("checkpoints/step-*")):
        refuse_checkpoints(os.path.abspath(directory), (path.name for path in directory.glob("step-*")), read)  # noqa: PTH100


def refuse_checkpoints(place: str, folders: Iterable[str], read: Callable[[str], bytes]) -> None:
    """Raise if `place`, a path or a URL, or one of its `folders` is a checkpoint. `read` gives a file in `place`."""

    def is_checkpoint(prefix: str) -> bool:
        return b'"dtf-checkpoint"' in read(f"{prefix}manifest.json")[:_MANIFEST_HEAD_BYTES]

    if is_checkpoint("") or re.search(r"/checkpoints/step-\d{8,}/?$", place):  # That one may have been deleted since.
        what, start = "a checkpoint", "this checkpoint"
    elif any(is_checkpoint(f"{folder}/") for folder in folders):
        what, start = "a folder of checkpoints", "one of its step- folders"
    else:
        return
    run = re.fullmatch(r"(.+)/checkpoints(/[^/]+)?", place)
    resume = f"To resume that run from its newest checkpoint, name {run[1]}. " if run else ""
    raise UsageError(
        f"{place} is {what}, not a run's directory. {resume}"
        f"To start from {start}, give it as resume_from= or --resume-from."
    )


def _use(directory: Path, place: Path) -> None:
    """Follow the directory, which is at `place`, and send the logs there."""
    renames.follow(directory, place)
    if (
        not send_to_supervisor({"kind": "directory", "path": str(directory), "place": str(place)})
        and control.current().rank == 0
    ):
        (logs := renames.pinned(directory / "logs")).mkdir(exist_ok=True)
        copy_messages_to(logs / "rank-0.log")


def _choose(named: str | os.PathLike[str] | None, uses: tuple[str, ...]) -> tuple[Path, Path]:
    """The path by which the job knows the directory, and the one that it has now."""
    try:
        if named is not None:
            directory = Path(named).expanduser().absolute()
            place = renames.after_restart(directory)
        else:
            number = 1 + max(_uses[use] for use in uses)
            for use in uses:
                _uses[use] = number
            directory = _launch_directory()
            if number > 1:
                directory = directory.with_name(f"{directory.name}.{number}")
            place = renames.locate(directory) if directory in _claimed else renames.after_restart(directory)
            _claimed.append(directory)
        require_run_directory(place)
        place.mkdir(parents=True, exist_ok=True)
        if launcher_rank() == 0:
            _lock(place.resolve())
            renames.follow(directory, place)
            if not (place / SCRIPT).exists():
                note_script(directory)
    except OSError as error:
        raise DtfError(
            f"The run's directory cannot be written: {error}. Name another with directory=... or --run-dir."
        ) from None
    return directory, place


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
    with suppress(KeyError, OSError):  # The script may have put a new directory in place of one that it has locked.
        if os.path.samestat(os.fstat(_locks[directory].fileno()), (directory / LOCK).stat()):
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
    if directory in _locks:
        _locks[directory].close()
    _locks[directory] = file
