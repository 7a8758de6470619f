"""The runs and sweeps in a folder, as if the runs were a pool's jobs. It only reads."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

from dtf.checkpoint.storage import fence
from dtf.cluster.programs import whole_exception_in
from dtf.dashboard import sweeps
from dtf.dashboard.curves import RunProgress, is_listed
from dtf.dashboard.downloads import Files, StoredFile
from dtf.dashboard.protocol import TAIL_BYTES, LogPage, RunDetails, Setting, is_private
from dtf.dashboard.settings import command_text, settings_in
from dtf.metrics import jsonl
from dtf.metrics.columns import TOTAL, Table
from dtf.metrics.records import runs_under
from dtf.record import reader
from dtf.record.reader import Ending, RunRecord
from dtf.rpc.http_messages import Message
from dtf.rpc.http_server import ApiError
from dtf.rundir import LOCK, is_locked

State = Literal["running", "done", "failed", "paused", "stopped", "ended"]
_SIGNS = (jsonl.NAME, reader.NAME, "logs/rank-0.log", reader.FAILURE_PATH)
#: The time that restarted ranks may take to come back to their run.
_RESTART_S = 300
_MOST_RESTARTS = 1000
_READ_BYTES = 4 << 20
_table_lock = threading.Lock()


class Named(Message):
    """A run's or a sweep's path within the folder, and the id that follows from it."""

    id: str
    name: str


class RunInfo(Named, RunDetails):
    """A run's state and progress, under the field names of a pool's job."""

    #: A run that has `ended` has said neither how it ended nor how many steps it would take.
    state: State
    error: str | None
    #: Why it has stopped, or what it is waiting for.
    reason: str | None
    command: str | None
    #: The sweep of which it is a trial.
    sweep: Named | None
    submitted: float
    started: float
    ended: float | None
    steps: int | None
    total_steps: int | None
    loss: float | None
    has_diverged: bool
    throughput: float | None
    time_left_s: float | None


class SweepInfo(Named, sweeps.Sweep):
    """A sweep, with the run of each trial that has begun."""

    #: In the order of `trials`. The list of sweeps leaves them out.
    runs: list[RunInfo | None] = []  # noqa: RUF012


class RunsFolder:
    """A folder that holds run directories, at any depth. It need not exist yet."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._known: dict[str, RunDirectory] = {}

    def runs(self) -> list["RunDirectory"]:
        """Search the folder for runs."""
        paths = runs_under(self.root, (*_SIGNS, sweeps.NAME))
        found = [RunDirectory(path, self._named(path)) for path in paths if _is_run(path)]
        for path in paths:
            if sweep := _sweep(path, *_stamp(path / sweeps.NAME)):
                found += filter(None, (self._run_of(path, trial) for trial in sweep.trials))
        self._known = known = {run.named.id: run for run in found}
        return list(known.values())

    def find(self, run_id: str) -> "RunDirectory":
        """The run with that id, or a 404."""
        run = self._known.get(run_id) or next((run for run in self.runs() if run.named.id == run_id), None)
        if run is None or not run.path.is_dir():
            raise ApiError(404, f"There is no such run in {self.root}. It may have been renamed or deleted.")
        return run

    def find_sweeps(self, sweep_id: str | None = None) -> Iterator[SweepInfo]:
        """All sweeps, or the one with that id and its runs."""
        for path in runs_under(self.root, [sweeps.NAME]):
            named = self._named(path)
            if sweep_id in (None, named.id) and (sweep := _sweep(path, *_stamp(path / sweeps.NAME))):
                runs = [self._run_of(path, trial) for trial in sweep.trials] if sweep_id else []
                described = [run and run.describe() for run in runs]
                yield SweepInfo.model_construct(**vars(named), **vars(sweep), runs=described)

    def _run_of(self, directory: Path, trial: sweeps.Trial) -> "RunDirectory | None":
        path = Path(os.path.normpath(directory / trial.directory))
        if not path.is_relative_to(self.root) or not _is_run(path):
            return None
        return RunDirectory(path, self._named(path), self._named(directory), trial.params)

    def _named(self, path: Path) -> Named:
        name = os.fsencode(path.name if path == self.root else path.relative_to(self.root))
        return Named(id=hashlib.sha256(name).hexdigest()[:12], name=name.decode(errors="replace"))


class RunDirectory:
    """One run's directory. A trial has its `sweep`, and its `params` there."""

    def __init__(
        self, path: Path, named: Named, sweep: Named | None = None, params: dict[str, Setting] | None = None
    ) -> None:
        self.path, self.named, self._sweep, self._params = path, named, sweep, params or {}

    def describe(self) -> RunInfo:
        """The run's state and progress, judged from its record, its lock, its metrics and the launcher's logs."""
        stamp = _stamp(self.path / jsonl.NAME)
        record, settings, command = _record(self.path, *_stamp(self.path / reader.NAME))
        progress, took_s = _progress(self.path / jsonl.NAME, *stamp)
        active_at = max(stamp[0], record.last_started or 0)
        # Ranks write their last metrics after their own ending, but before the launcher's.
        failure = reader.launcher_failure(self.path, record.last_started or stamp[0])
        ending, active_at = failure or record.ending, active_at or _stamp(self.path / "logs/rank-0.log")[0]
        state, reason = self._state(record, ending, progress, active_at)
        ended = max(active_at, ending.time if ending else 0)
        started = min(filter(None, [_stamp(self.path / LOCK)[0], record.first_started, ended]), default=0)
        if state == "running":
            took_s = (took_s or 0) + max(0, time.time() - active_at)
        elif took_s is None and record.last_started:
            took_s = ended - record.last_started
        return RunInfo.model_validate(
            {
                **vars(self.named),
                "state": state,
                "error": _error_text(ending) if ending and state == "failed" else None,
                "reason": reason,
                "command": command,
                "sweep": self._sweep,
                "settings": {**self._params, **settings, **self._params},
                "restarts": record.restarts[-_MOST_RESTARTS:],
                "submitted": started,
                "started": started,
                "ended": None if state == "running" else ended,
                "took_s": took_s,
                **progress.describe(is_running=state == "running", started=record.last_started),
            }
        )

    def _state(
        self, record: RunRecord, ending: Ending | None, progress: RunProgress, active_at: float
    ) -> tuple[State, str | None]:
        steps_left = (progress.total_steps or 1 << 53) - (progress.steps or 0)
        if not record.ending and is_locked(self.path):
            return "running", None
        if ending is None:
            if steps_left <= 0:
                return "done", None
            if time.time() - active_at < progress.patience_s:  # Some file systems hide the locks of other machines.
                return "running", None
            if record.last_started:
                return "stopped", reader.KILLED
            return "stopped" if progress.total_steps else "ended", None
        may_restart = ending is record.ending and ending.how in ("failed", "stopped")
        if (
            may_restart
            and time.time() - ending.time < _RESTART_S
            and (note := reader.launcher_restart(self.path, ending.time))
        ):
            return "running", note
        if ending.how == "failed" or ending.how == "paused":
            return ending.how, None
        # A plain loop may not log its last few steps.
        if ending.how == "finished" or steps_left < (progress.stride if ending.how == "exited" else 1):
            return "done", None
        return "stopped" if ending.text or progress.total_steps else "ended", ending.text or None

    def table(self) -> Table:
        """The run's metrics, by column."""
        with _table_lock:
            return _table(self.path / jsonl.NAME, *_stamp(self.path / jsonl.NAME))

    def log(self, source: str, after: int, *, tail: bool) -> LogPage:
        """A page of one log, such as `rank-0`. Each rank has its own file, so there is no log of all ranks."""
        found = (path.stem for path in (self.path / "logs").glob("*.log") if path.name.isprintable())
        sources = sorted(found, key=lambda name: (not name.startswith("rank-"), len(name), name))
        source, data = source if source in sources else next(iter(sources), ""), b""
        with suppress(OSError), (self.path / "logs" / f"{source}.log").open("rb") as file:
            start = file.seek(max(after, file.seek(0, os.SEEK_END) - TAIL_BYTES) if tail else after)
            data = file.read(TAIL_BYTES)
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1] or data
            data, after = re.sub(rb"^.*\n", b"", data) if start > after else data, start + len(data)
        text = data.decode(errors="replace")
        return LogPage(text=text, cursor=after, more=False, ended=False, source=source, sources=sources)

    def files(self) -> Files:
        """The run's files that may be downloaded."""
        found = {}
        for folder, folders, names in os.walk(self.path):
            folders[:] = [name for name in folders if not is_private(name)]
            for path in (
                Path(folder, entry) for entry in names if not is_private(entry) and entry not in (LOCK, fence.NAME)
            ):
                with suppress(OSError):
                    if path.is_file() and not path.is_symlink():
                        name = os.fsencode(path.relative_to(self.path)).decode(errors="replace")
                        found[name] = StoredFile(path.stat().st_size, partial(_read, path))
        return found


def _stamp(path: Path) -> tuple[float, int]:
    with suppress(OSError):
        return (stat := path.stat()).st_mtime, stat.st_size
    return 0, 0


def _error_text(failure: Ending) -> str:
    """The exception comes first, as a traceback may be longer than the screen."""
    summary, _, trace = failure.text.partition("\n")
    exception = whole_exception_in(trace)
    return (f"{summary.rstrip('.')}: {exception}\n\n{trace}" if exception else failure.text)[:TAIL_BYTES]


def _is_run(path: Path) -> bool:
    return any(_stamp(path / name)[0] for name in _SIGNS)


@lru_cache(10_000)
def _record(directory: Path, *stamp: float) -> tuple[RunRecord, dict[str, Setting], str | None]:
    record = reader.read(directory)
    return record, settings_in(record.setup), command_text(record.setup.get("command"))


@lru_cache(1000)
def _sweep(directory: Path, *stamp: float) -> sweeps.Sweep | None:
    return sweeps.read_sweep(directory)


@lru_cache(10_000)
def _progress(path: Path, written_at: float, size: int) -> tuple[RunProgress, float | None]:
    """The progress of a run, and the time that its steps have taken in all."""
    with suppress(OSError), _table_lock:
        table, latest = _table(path, written_at, size), {}
        for name in [TOTAL, *filter(is_listed, table.names)]:
            values = table.curve(name, last_blocks=2)[1]
            if len(values := values if len(values) else table.curve(name)[1]):
                latest[name] = float(values[-1])
        progress = RunProgress(heard=written_at).advance((record["step"], record) for record in jsonl.tail(path))
        progress.note_latest(latest)
        seconds = table.curve("seconds")[1]
        return progress, float(seconds[abs(seconds) < 1e100].sum()) if len(seconds) else None
    return RunProgress(), None


@lru_cache(16)
def _table(path: Path, *stamp: float) -> Table:
    return jsonl.table(path, is_complete=False)


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _READ_BYTES), b"")
