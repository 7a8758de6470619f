"""Writes run.jsonl. A failure to write never stops training."""

import atexit
import json
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtf import renames
from dtf.cluster.ending import is_failing, watch_exit
from dtf.log import launcher_rank
from dtf.record import reader, settings
from dtf.record.masking import mask_text
from dtf.record.reader import How
from dtf.rpc import control
from dtf.rpc.channel import ISLAND_RANK

_LONGEST_ERROR = 16_000

#: By each directory's device and inode, which outlast a rename. The one that was last at work comes last.
_writers: dict[tuple[int, int], "RecordWriter"] = {}
os.register_at_fork(after_in_child=_writers.clear)


class RecordWriter:
    """This process's part of one run's record. Rank 0 writes it, and other ranks add only a failure."""

    def __init__(self, directory: Path) -> None:
        self._directory, job = directory, control.current()
        self._is_writer = job.rank == 0 and (launcher_rank() == 0 or ISLAND_RANK in os.environ)
        #: What the run was given.
        self._setup: dict[str, Any] = {"config": {}, "settings": {"ranks": job.size}}
        #: Why the launcher has restarted the ranks, until `note_first_step` has passed that on.
        self._restart: dict[str, str] | None = None
        #: How the present start has ended. None while it goes on.
        self.how: How | None = "exited"
        #: Whether the run has checkpoints. A signal then ends the script by an exit that looks like any other.
        self.has_checkpoints = False
        self._has_started = False
        self._written_setup = ""

    def start(self) -> None:
        """Record that this process works on the run from now on, unless it does already."""
        if self.how is None:
            return
        self.how = None
        if self._is_writer:
            cause = None if self._has_started else self._cause()
            self._append("start", host=socket.gethostname(), cause=cause, version=reader.VERSION)
            with suppress(OSError):
                self._setup = {**settings.of_process(self._directory), **self._setup}
            self.describe({})
        self._has_started = True

    def describe(self, given: Mapping[str, Any], config: Mapping[str, Any] | None = None) -> None:
        """Add settings, and a `config` from `settings.of_config`.

        Where there are metrics already, they are written at the first step: until then, the resume may be refused.
        """
        if self._is_writer:
            self._setup["settings"] |= settings.plain({key: value for key, value in given.items() if value is not None})
            self._setup["config"] |= config or {}
            if not self._has("metrics.jsonl"):
                self._write_setup(None)

    def note_first_step(self, step: int) -> dict[str, Any]:
        """Record that this start has taken a step, so its settings are the run's. Returns them for a pool's server."""
        self._write_setup(step or None)
        restart, self._restart = self._restart, None
        return {"setup": self._setup, "restart": restart}

    def end(self, how: How, text: str = "") -> None:
        """Record how the start has ended. A failure is final."""
        if self.how in (how, "failed"):
            return
        self.how = how
        if self._is_writer or (how == "failed" and self._is_first_failure()):
            self._append("end", how=how, text=text)

    def end_by(self, error: BaseException | None) -> None:
        """Record the end of a loop by the exception that has left it, if any."""
        code = error.code if isinstance(error, SystemExit) else None
        if isinstance(error, SystemExit) and self._has(reader.PAUSED):
            self.end("paused")
        elif error is None or (isinstance(error, SystemExit) and not code):
            self.end("finished")
        elif isinstance(error, GeneratorExit):
            self.end("stopped", "The script left its loop early.")
        elif isinstance(error, KeyboardInterrupt):
            self.end("stopped", "It was stopped by SIGINT.")
        elif isinstance(code, int) and code - 128 in [*signal.Signals]:
            self.end("stopped", f"It was stopped by {signal.Signals(code - 128).name}.")
        else:
            trace = mask_text("".join(traceback.format_exception(error)), sys.argv)
            if len(trace) > _LONGEST_ERROR:
                trace = f"{trace[: _LONGEST_ERROR // 2]}\n  ...\n  {trace[-_LONGEST_ERROR // 2 :]}"
            self.end("failed", f"Rank {launcher_rank()} on {socket.gethostname()} failed.\n{trace}")

    def end_at_exit(self) -> None:
        """Record the end of the process, with the exception or the exit code that causes it."""
        if not is_failing():
            if self.how is None:
                self.end("exited" if self.has_checkpoints else "finished")
        elif (error := getattr(sys, "last_value", None)) is not None:
            self.end_by(error)
        else:
            self.end("failed", f"Rank {launcher_rank()} on {socket.gethostname()} called sys.exit with an error.")

    def _cause(self) -> str | None:
        """Why an earlier start did not finish the run. None if there was none, or it did."""
        place = renames.pinned(self._directory)
        record = reader.read(place)
        ending = reader.launcher_failure(place, record.last_started or 0) or record.ending
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and record.last_started:
            noted = reader.launcher_restart(place, record.last_started)
            cause = mask_text(noted or (ending and ending.in_short) or reader.KILLED, sys.argv)
            self._restart = {"cause": cause}
            return cause
        if ending is None:
            return reader.KILLED if record.last_started else None
        return mask_text(ending.in_short, sys.argv) or None

    def _has(self, name: str) -> bool:
        return os.path.exists(renames.pinned(self._directory / name))  # noqa: PTH110  Path's may raise.

    def _is_first_failure(self) -> bool:
        record = reader.read(renames.pinned(self._directory))
        return record.last_started is not None and not record.has_failed

    def _write_setup(self, step: int | None) -> None:
        if self._written_setup != (text := json.dumps([self._setup, step])):
            self._written_setup = text
            self._append("setup", step=step, setup=self._setup)

    def _append(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event, "time": time.time(), **fields}).encode() + b"\n"
        with suppress(OSError), renames.pinned(self._directory / reader.NAME).open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            is_cut_short = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if is_cut_short else line)


def writer_of(directory: Path) -> RecordWriter:
    """The one writer for a run's directory, which a `Run`, a `History` and a `Checkpointer` share."""
    try:
        status = renames.pinned(directory).stat()
    except OSError:  # It is on rank 0's machine only.
        return RecordWriter(directory)
    if not _writers:
        watch_exit()
        atexit.unregister(_end_all)
        atexit.register(_end_all)
    key = status.st_dev, status.st_ino
    _writers[key] = writer = _writers.pop(key, None) or RecordWriter(directory)
    return writer


def _end_all() -> None:
    """An error after a loop, as in saving the model, counts against the run that was last at work."""
    writers = [*_writers.values()]
    for writer in writers:
        if writer.how is None or writer is writers[-1]:
            writer.end_at_exit()
