"""From a command or a function to the files and the order that make a job."""

import getpass
import os
import posixpath
import re
import secrets
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtf import rundir
from dtf.errors import UsageError
from dtf.launch.command import refuse_launcher
from dtf.log import get_logger
from dtf.pool import transfer
from dtf.pool.client import functions, sources
from dtf.pool.client.meter import Meter
from dtf.pool.client.sources import Files
from dtf.pool.connection import Connection
from dtf.pool.protocol.base import checked
from dtf.pool.protocol.jobs import Data, JobInfo, Launch, Needs, NewJob, Work
from dtf.pool.trees import Packer, check_path
from dtf.units import format_size, parse_capacity

log = get_logger()


Place = str | os.PathLike[str]


class Draft:
    """Making one checks all that can be checked here, and sends nothing. See `Pool.submit` for its arguments."""

    def __init__(
        self,
        program: str | Sequence[Place] | Callable[..., Any],
        args: tuple[Any, ...] = (),
        *,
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
        self._data = [sources.data_files(it, root) for it in ([data] if isinstance(data, str | os.PathLike) else data)]
        if callable(program):
            words, title = functions.COMMAND, rundir.program_name(getattr(program, "__name__", "function"))
        else:
            words, title = command_words(program, root)
        if (directory := os.path.relpath(run_dir or rundir.new_name(title))).split("/")[0] in (".", ".."):
            raise UsageError(
                f"In a pool, the run's directory must be inside the working directory, and {run_dir} is not."
            )
        self._launch = checked(Launch, command=words, run_dir=directory, env=env or {}, **launch)
        self._name, paths = name or title, [path for path, _, _ in self._data]
        self._files = {} if self._call else _command_files(words, root, paths)
        self._folders = (
            [] if self._call or sources.is_too_wide(root) else sources.bare_folders(root, self._files, paths)
        )
        if (earlier := Path(directory)).is_dir():
            self._take_along(earlier)
        for name in self.listing():
            try:
                check_path(name)
            except ValueError as error:
                raise UsageError(f"A file cannot be sent: {error}. Rename it.") from None
        for index, path in enumerate(paths):
            if any(
                f"{other}/".startswith(f"{path}/")
                for other in (*paths[:index], *paths[index + 1 :], *self._files, directory)
            ):
                raise UsageError(
                    f"The data at {path} in the job's directory would hide something else there. Rename it."
                )

    def _take_along(self, run: Path) -> None:
        """A run that was fetched is at its first place again, so that its path does not grow with each job."""
        if not (run / "checkpoints").exists() and (inner := next(run.glob("runs/*/checkpoints"), None)):
            raise UsageError(f"{run} holds a job's files. Its run's directory is {inner.parent}; or use --resume.")
        self._launch.run_dir = re.sub(r"^runs/job-\w+/(?=runs/)", "", run.as_posix())
        kept = sources.all_files(run, f"{self._launch.run_dir}/")
        self._files |= {name: path for name, path in kept.items() if path.name not in (".lock", ".writer")}

    def listing(self) -> list[str]:
        """Of a command: its files, by their paths in the job's directory."""
        data = (posixpath.join(posixpath.dirname(path), name) for path, _, files in self._data for name in files)
        return sorted([*self._files, *data])

    def submit(self, connection: Connection) -> JobInfo:
        with tempfile.TemporaryDirectory() as scratch:
            files = self._files | (functions.call_files(*self._call, Path(scratch)) if self._call else {})
            code = _send(connection, "the function" if self._call else "this folder", files)
        data = [
            checked(Data, tree=_send(connection, path, its), path=path, aliases=aliases)
            for path, aliases, its in self._data
        ]
        work = checked(Work, launch=self._launch, code=code, folders=self._folders, data=data)
        new = checked(
            NewJob, key=secrets.token_hex(16), name=self._name, user=_user_name(), needs=self.needs, work=work
        )
        return connection.ask(JobInfo, "POST", "/jobs", new)


def _user_name() -> str:
    with suppress(OSError, KeyError):
        return os.environ.get("DTF_USER") or getpass.getuser()
    return "someone"


def command_words(command: str | Sequence[str | os.PathLike[str]], root: Path) -> tuple[list[str], str]:
    """As the job will see them, and the program's name."""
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
    """After checking that what the command names is among them, now and not when the job's turn comes."""
    if sources.is_too_wide(root):
        log.warning("%s holds your home, so nothing of it is sent. Submit from the project's own folder.", root)
        files = {}
    else:
        files = sources.project_files(root, without=data)
    sent = {
        ".",
        *files,
        *data,
        *(str(it) for name in {*map(posixpath.dirname, files), *data} for it in (name, *Path(name).parents)),
    }
    for index, word in enumerate(words):
        name = os.path.normpath(word.partition("=")[2] if word.startswith("-") else word)
        if name in sent or any(name.startswith(f"{it}/") for it in data):
            continue
        is_script = name.endswith(".py") and index == (words[0] in ("python", "python3"))
        exists = os.path.exists(name)  # noqa: PTH110
        if is_script:
            why = "is outside this folder, or git ignores it" if exists else f"is not in {root}"
            raise UsageError(f"{word} {why}, so the job would not find it. Submit from the folder that has it.")
        if index and exists and not name.startswith(("/", "..")):
            log.warning(
                "%s is not sent, as git ignores it or it is private. If the job reads it: --data %s", name, name
            )
    return files


def _send(connection: Connection, what: str, files: Files) -> str:
    try:
        size = sum(path.stat().st_size for path in files.values())
        with Meter(f"Sending {what}") as meter:
            tree = transfer.upload(connection, Packer(), files, meter)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Mend that, or leave it out.") from None
    fresh = f"{format_size(meter.total)} of it new" if meter.total else "which the server had"
    log.info("Sent %s: %d file(s), %s, %s.", what, len(files), format_size(size), fresh)
    return tree
