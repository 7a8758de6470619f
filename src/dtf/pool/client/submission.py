"""Turns a command or a function into the files and the request that make a job."""

import getpass
import os
import posixpath
import re
import secrets
import shlex
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dtf import rundir
from dtf.dashboard.protocol import Identity
from dtf.errors import UsageError
from dtf.launch.command import refuse_launcher
from dtf.log import get_logger
from dtf.pool import transfer
from dtf.pool.client import functions, sources
from dtf.pool.client.sources import Files
from dtf.pool.connection import Connection
from dtf.pool.protocol.base import LONGEST_NAME, MESSAGE_BYTES, MOST_DATA, checked
from dtf.pool.protocol.jobs import Data, JobInfo, Launch, Needs, NewJob, Work
from dtf.pool.trees import Packer, check_path, folders_of
from dtf.units import format_size, parse_capacity

log = get_logger()

Place = str | os.PathLike[str]
#: By a tree's path in the job's directory. Each remembers its files' hashes from one job to the next.
Packers = defaultdict[str, Packer]
#: Stands for a tree's hash while a job is checked.
_NO_TREE = "0" * 64
_REQUIREMENTS = "requirements.txt"


@contextmanager
def _explain_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Mend that, or leave it out.") from None


class Submission:
    """A job that is ready to send, from the arguments of `Pool.submit`. Making one checks them, and sends nothing."""

    @_explain_read_errors()
    def __init__(
        self,
        program: str | Sequence[Place] | Callable[..., Any],
        args: tuple[Any, ...],
        n: int | tuple[int, int] | None,
        memory: int | str,
        device: str | None,
        one_island: bool,
        data: Place | Sequence[Place],
        name: str | None,
        env: Mapping[str, str] | None,
        run_dir: Place | None,
        **launch: Any,
    ) -> None:
        root, self._call = Path.cwd(), (program, args) if callable(program) else None
        if unknown := launch.keys() - (Launch.model_fields.keys() - {"command"}):
            raise UsageError(f"submit has no argument {unknown.pop()}. A function's own arguments go by position.")
        if args and not self._call:
            raise UsageError('A command is one string or one list: submit(["python", "train.py"]).')
        memory, python = parse_capacity(memory) if isinstance(memory, str) else memory, self._call and functions.PYTHON
        fewest, most = n if isinstance(n, tuple) and len(n) == 2 else (None, n)
        self.needs = checked(
            Needs, ranks=most, fewest=fewest, memory=memory, device=device, python=python, one_island=one_island
        )
        if one_island and fewest:
            raise UsageError("A job grows by islands, so one on one island takes one number of ranks.")
        if self.needs.fewest and self.needs.fewest > (self.needs.ranks or 0):
            raise UsageError(f"The fewest ranks come first, and then the most, not {fewest} and then {most}.")
        named = [data] if isinstance(data, str | os.PathLike) else list(data)
        if len(named) > MOST_DATA:
            raise UsageError(
                f"A job takes at most {MOST_DATA} --data paths, not {len(named)}. Name a folder that holds several."
            )
        self._data = sources.all_data(named, root)
        if callable(program):
            words, title = functions.COMMAND, rundir.program_name(getattr(program, "__name__", "function"))
        else:
            words, title = command_words(program, root)
        if (directory := os.path.relpath(run_dir or rundir.new_name(title))).split("/")[0] in (".", ".."):
            raise UsageError(
                f"In a pool, the run's directory must be inside the working directory, and {run_dir} is not."
            )
        self._launch = checked(Launch, command=words, run_dir=directory, env=env or {}, **launch)
        self._name = _check_name(name or title[:LONGEST_NAME], "The job's name", "-J")
        self._user = _check_name(user_name(), "Your user name", "DTF_USER")
        paths = [path for path, _, _ in self._data]
        self._files = {} if self._call else _command_files(words, root, paths)
        if _REQUIREMENTS in paths:  # Workers install the one that comes with the code.
            self._files |= self._data.pop(paths.index(_REQUIREMENTS))[2]
            paths.remove(_REQUIREMENTS)
        is_project = not self._call and not sources.is_too_wide(root)
        self._folders = sources.bare_folders(root, self._files, paths) if is_project else []
        if (earlier := Path(directory)).is_dir():
            self._include_run(earlier)
        _check_files(self._listing(self._files))
        for index, path in enumerate(paths):
            others = (*paths[:index], *paths[index + 1 :], *self._files, directory)
            if any(f"{other}/".startswith(f"{path}/") for other in others):
                raise UsageError(
                    f"The data at {path} in the job's directory would hide something else there. Rename it."
                )
        if (size := len(self._new_job(_NO_TREE, [_NO_TREE] * len(paths)).model_dump_json().encode())) > MESSAGE_BYTES:
            raise UsageError(
                f"The command and its variables take {format_size(size)}, and a job's may take 1 MiB. "
                "Put the long ones in a file."
            )

    def _include_run(self, run: Path) -> None:
        """Add an existing run directory to the job's files, so that the job resumes from it.

        A fetched run goes back to its original path, so that the path does not grow with each job.
        """
        if not (run / "checkpoints").exists() and (inner := next(run.glob("runs/*/checkpoints"), None)):
            raise UsageError(f"{run} holds a job's files. Its run's directory is {inner.parent}; or use --resume.")
        self._launch.run_dir = re.sub(r"^runs/job-\w+/(?=runs/)", "", run.as_posix())
        kept = sources.all_files(run, f"{self._launch.run_dir}/")
        kept = {name: path for name, path in kept.items() if path.name not in (".lock", ".writer")}
        # A checkpoint that lacked a file would be passed over, and the run would start again.
        checkpoints = {name: path for name, path in kept.items() if path.is_relative_to(run / "checkpoints")}
        others = {name: path for name, path in kept.items() if name not in checkpoints}
        self._files |= checkpoints | sources.without_credentials(others)

    def change_files(self, *, without: Callable[[str], bool], more: Files) -> None:
        """Leave out the project's files whose names `without` picks, and add or replace those in `more`."""
        _check_files(more)
        self._files = {name: path for name, path in self._files.items() if not without(name)} | more

    def listing(self) -> list[str]:
        """The paths, in the job's directory, of all files that a command's job would be sent."""
        return sorted(self._listing(self._files))

    def _listing(self, code: Files) -> Files:
        return code | {
            posixpath.join(posixpath.dirname(path), name): file
            for path, _, files in self._data
            for name, file in files.items()
        }

    def submit(self, connection: Connection, packers: Packers, key: str | None = None) -> JobInfo:
        """Upload the files, and queue the job. If the token has made a job with that `key`, that job is returned."""
        with tempfile.TemporaryDirectory() as scratch:
            files = dict(self._files)
            if self._call:
                files |= functions.call_files(*self._call, Path(scratch), [path for path, _, _ in self._data])
                _check_files(files)
            with _explain_read_errors():
                _check_limits(connection, self._listing(files).values())
            code = _send(connection, "the function" if self._call else "this folder", files, packers["."])
        trees = [_send(connection, path, files, packers[path]) for path, _, files in self._data]
        return connection.ask(JobInfo, "POST", "/jobs", self._new_job(code, trees, key))

    def _new_job(self, code: str, trees: Sequence[str], key: str | None = None) -> NewJob:
        data = [
            checked(Data, tree=tree, path=path, aliases=aliases)
            for tree, (path, aliases, _) in zip(trees, self._data, strict=True)
        ]
        work = checked(Work, launch=self._launch, code=code, folders=self._folders, data=data)
        key = key or secrets.token_hex(16)
        return checked(NewJob, key=key, name=self._name, user=self._user, needs=self.needs, work=work)


def _check_name(name: str, what: str, setting: str) -> str:
    if not name.strip():
        raise UsageError(f"{what} is blank. Give another with {setting}.")
    if len(name) > LONGEST_NAME or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name):
        raise UsageError(
            f"{what} may have at most {LONGEST_NAME} characters, in UTF-8 and with no control character, "
            f"and {name[:30]!a} has {len(name)}. Give another with {setting}."
        )
    return name


def _check_files(files: Files) -> None:
    for name, path in files.items():
        try:
            check_path(name)
        except ValueError as error:
            raise UsageError(f"A file cannot be sent: {error}. Rename it.") from None
        if not os.access(path, os.R_OK):
            raise UsageError(f"Cannot read {path}: Permission denied. Mend that, or leave it out.")


def _check_limits(connection: Connection, files: Iterable[Path]) -> None:
    """Check the server's limits on jobs and on storage, before anything is uploaded."""
    identity = connection.ask(Identity, "GET", "/me")
    if identity.jobs_left is not None and identity.jobs_left < 1:
        raise UsageError("This token has as many jobs that have not ended as it may. Wait, or cancel some.")
    size = sum(path.stat().st_size for path in files)
    if identity.quota_bytes is not None and size > identity.quota_bytes:
        raise UsageError(
            f"The job's files take {format_size(size)}, more than the room's {format_size(identity.quota_bytes)}. "
            "Send less, or ask the pool's host to raise --room-quota."
        )


def user_name() -> str:
    """The name by which a pool tells this user from others who have the same token."""
    with suppress(OSError, KeyError):
        return os.environ.get("DTF_USER") or getpass.getuser()
    return "someone"


def command_words(command: str | Sequence[str | os.PathLike[str]], root: Path) -> tuple[list[str], str]:
    """The command's words as the job will see them, and the program's name."""
    words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    if not words:
        raise UsageError("The command is empty. Write it as in a shell: python train.py.")
    refuse_launcher(words)
    if Path(words[0]).absolute() == Path(sys.executable):
        words[0] = "python"
    for index in range(2 if words[0] in ("python", "python3") else 1)[: len(words)]:
        if Path(words[index]).is_absolute() and Path(words[index]).is_relative_to(root):
            words[index] = f"./{Path(words[index]).relative_to(root)}"
    return words, rundir.program_in(words)


def _command_files(words: Sequence[str], root: Path, data: Sequence[str]) -> Files:
    """The project's files. Checks now that they include what the command names, and not when the job starts."""
    if sources.is_too_wide(root):
        log.warning("%s holds your home, so nothing of it is sent. Submit from the project's own folder.", root)
        files = {}
    else:
        files = sources.project_files(root, without=data)
    sent = {".", *files, *data}
    sent |= {folder for name in sent for folder in folders_of(name)}
    for index, word in enumerate(words):
        name = os.path.normpath(word.partition("=")[2] if word.startswith("-") else word)
        if name in sent or any(name.startswith(f"{path}/") for path in data):
            continue
        is_script = name.endswith(".py") and index == (1 if words[0] in ("python", "python3") else 0)
        exists = os.path.exists(name)  # noqa: PTH110
        if is_script:
            why = "is outside this folder, holds a key, or git ignores it" if exists else f"is not in {root}"
            raise UsageError(f"{word} {why}, so the job would not find it. Submit from the folder that has it.")
        if index and exists and not name.startswith(("/", "..")):
            log.warning(
                "%s is not sent, as git ignores it or it is private. If the job reads it: --data %s", name, name
            )
    return files


def _send(connection: Connection, what: str, files: Files, packer: Packer) -> str:
    with _explain_read_errors(), transfer.ProgressBar(f"Sending {what}") as progress_bar:
        size = sum(path.stat().st_size for path in files.values())
        tree = transfer.upload(connection, packer, files, progress_bar)
    fresh = f"{format_size(progress_bar.total)} of it new" if progress_bar.total else "which the server had"
    log.info("Sent %s: %d file(s), %s, %s.", what, len(files), format_size(size), fresh)
    return tree
