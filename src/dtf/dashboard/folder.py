"""The runs in a folder, as if they were a pool's jobs. It only reads."""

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

from dtf.dashboard.curves import RunProgress
from dtf.dashboard.downloads import Files, StoredFile
from dtf.dashboard.protocol import TAIL_BYTES, LogPage, is_private
from dtf.metrics import jsonl
from dtf.metrics.columns import Table
from dtf.metrics.records import runs_under
from dtf.rpc.http_messages import Message
from dtf.rpc.http_server import ApiError
from dtf.rundir import FAILURE_LOG, LOCK, is_locked

#: Where a lock is not seen from this machine, a run counts as running for this long after its last step.
_QUIET_S = 30
_FAILURE = f"logs/{FAILURE_LOG}.log"
_READ_BYTES = 4 << 20
_table_lock = threading.Lock()


class RunInfo(Message):
    """A run's state and progress, under the field names of a pool's job."""

    id: str
    name: str
    #: A run that has `ended` never said how many steps it would take.
    state: Literal["running", "done", "failed", "stopped", "ended"]
    error: str | None
    submitted: float
    started: float
    ended: float | None
    steps: int | None
    total_steps: int | None
    loss: float | None
    has_diverged: bool
    throughput: float | None
    time_left_s: float | None


class RunsFolder:
    """A folder that holds run directories, at any depth."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._known: dict[str, RunDirectory] = {}

    def runs(self) -> list["RunDirectory"]:
        """Search the folder for runs."""
        paths = runs_under(self.root, (jsonl.NAME, "logs/rank-0.log", _FAILURE))
        self._known = known = {run.id: run for run in (RunDirectory(self.root, path) for path in paths)}
        return list(known.values())

    def find(self, run_id: str) -> "RunDirectory":
        """The run with that id, or a 404."""
        run = self._known.get(run_id) or next((candidate for candidate in self.runs() if candidate.id == run_id), None)
        if run is None or not run.path.is_dir():
            raise ApiError(404, f"There is no such run in {self.root}. It may have been moved.")
        return run


class RunDirectory:
    """One run's directory."""

    def __init__(self, root: Path, path: Path) -> None:
        self.path, name = path, os.fsencode(path.name if path == root else path.relative_to(root))
        self.id, self.name = hashlib.sha256(name).hexdigest()[:12], name.decode(errors="replace")

    def describe(self) -> RunInfo:
        """The run's state and progress, judged from its lock, its metrics and its failure log."""
        (written_at, size), failed_at = _stamp(self.path / jsonl.NAME), _stamp(self.path / _FAILURE)[0]
        progress = _progress(self.path / jsonl.NAME, written_at, size)
        last = max(written_at, failed_at) or _stamp(self.path / "logs/rank-0.log")[0]
        has_failed = failed_at and failed_at >= written_at
        is_done = (progress.steps or 0) >= (progress.total_steps or 1e99)
        is_recent = time.time() - last < _QUIET_S + 3 * progress.seconds / (progress.strides or 1)
        is_running = is_locked(self.path) or (is_recent and not has_failed and not is_done)
        states = {"running": is_running, "failed": has_failed, "done": is_done, "stopped": progress.total_steps}
        state = next((state for state, holds in states.items() if holds), "ended")
        started = min(_stamp(self.path / LOCK)[0] or last, last)
        return RunInfo.model_validate(
            {
                "id": self.id,
                "name": self.name,
                "state": state,
                "error": self.log(FAILURE_LOG, 0, tail=True).text if state == "failed" else None,
                "submitted": started,
                "started": started,
                "ended": None if is_running else last,
                **progress.describe(is_running=is_running),
            }
        )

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
            for path in (Path(folder, entry) for entry in names if not is_private(entry) and entry != LOCK):
                with suppress(OSError):
                    if path.is_file() and not path.is_symlink():
                        name = os.fsencode(path.relative_to(self.path)).decode(errors="replace")
                        found[name] = StoredFile(path.stat().st_size, partial(_read, path))
        return found


def _stamp(path: Path) -> tuple[float, int]:
    with suppress(OSError):
        return (stat := path.stat()).st_mtime, stat.st_size
    return 0, 0


@lru_cache(10_000)
def _progress(path: Path, *stamp: float) -> RunProgress:
    with suppress(OSError):
        total, records = jsonl.glance(path)
        progress = RunProgress(total_steps=int(total) if total else None)
        return progress.advance((record["step"], record) for record in records)
    return RunProgress()


@lru_cache(16)
def _table(path: Path, *stamp: float) -> Table:
    return jsonl.table(path, is_complete=False)


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _READ_BYTES), b"")
