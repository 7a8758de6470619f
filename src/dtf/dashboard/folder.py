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

from dtf.metrics import jsonl
from dtf.metrics.columns import Table
from dtf.metrics.records import runs_under
from dtf.pool.dashboard.downloads import Files, Stored
from dtf.pool.dashboard.pace import Pace
from dtf.pool.protocol.base import TAIL_BYTES, Message
from dtf.pool.protocol.jobs import LogPage
from dtf.pool.refusal import Refusal
from dtf.pool.trees import CHUNK_BYTES, is_private
from dtf.rundir import FAILURE_LOG, LOCK

#: Where a lock is not seen from this machine, a run counts as running for this long after its last step.
_QUIET_S = 30
_FAILURE = f"logs/{FAILURE_LOG}.log"
_one_table = threading.Lock()


class RunInfo(Message):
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


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._known: dict[str, Run] = {}

    def runs(self) -> list["Run"]:
        paths = runs_under(self.root, (jsonl.NAME, "logs/rank-0.log", _FAILURE))
        self._known = known = {run.id: run for run in (Run(self.root, path) for path in paths)}
        return list(known.values())

    def find(self, run_id: str) -> "Run":
        run = self._known.get(run_id) or next((it for it in self.runs() if it.id == run_id), None)
        if run is None or not run.path.is_dir():
            raise Refusal(404, f"There is no such run in {self.root}. It may have been moved.")
        return run


class Run:
    def __init__(self, root: Path, path: Path) -> None:
        self.path, name = path, os.fsencode(path.name if path == root else path.relative_to(root))
        self.id, self.name = hashlib.sha256(name).hexdigest()[:12], name.decode(errors="replace")

    def describe(self) -> RunInfo:
        (written_at, size), failed_at = _stamp(self.path / jsonl.NAME), _stamp(self.path / _FAILURE)[0]
        pace = _pace(self.path / jsonl.NAME, written_at, size)
        last = max(written_at, failed_at) or _stamp(self.path / "logs/rank-0.log")[0]
        has_failed, is_done = failed_at and failed_at >= written_at, (pace.steps or 0) >= (pace.total_steps or 1e99)
        is_recent = time.time() - last < _QUIET_S + 3 * pace.seconds / (pace.strides or 1)
        is_running = _is_locked(self.path / LOCK) or (is_recent and not has_failed and not is_done)
        states = {"running": is_running, "failed": has_failed, "done": is_done, "stopped": pace.total_steps}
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
                **pace.describe(is_running=is_running),
            }
        )

    def table(self) -> Table:
        with _one_table:
            return _table(self.path / jsonl.NAME, *_stamp(self.path / jsonl.NAME))

    def log(self, source: str, after: int, *, tail: bool) -> LogPage:
        """Each rank has its own file, so there is none of all."""
        found = (it.stem for it in (self.path / "logs").glob("*.log") if it.name.isprintable())
        sources = sorted(found, key=lambda it: (not it.startswith("rank-"), len(it), it))
        source, data = source if source in sources else next(iter(sources), ""), b""
        with suppress(OSError), (self.path / "logs" / f"{source}.log").open("rb") as file:
            start = file.seek(max(after, file.seek(0, os.SEEK_END) - TAIL_BYTES) if tail else after)
            data = file.read(TAIL_BYTES)
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1] or data
            data, after = re.sub(rb"^.*\n", b"", data) if start > after else data, start + len(data)
        text = data.decode(errors="replace")
        return LogPage(text=text, cursor=after, more=False, ended=False, source=source, sources=sources)

    def files(self) -> Files:
        found = {}
        for folder, folders, names in os.walk(self.path):
            folders[:] = [it for it in folders if not is_private(it)]
            for path in (Path(folder, it) for it in names if not is_private(it) and it != LOCK):
                with suppress(OSError):
                    if path.is_file() and not path.is_symlink():
                        name = os.fsencode(path.relative_to(self.path)).decode(errors="replace")
                        found[name] = Stored(path.stat().st_size, partial(_read, path))
        return found


def _stamp(path: Path) -> tuple[float, int]:
    with suppress(OSError):
        return (stat := path.stat()).st_mtime, stat.st_size
    return 0, 0


def _is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False


@lru_cache(10_000)
def _pace(path: Path, *stamp: float) -> Pace:
    with suppress(OSError):
        total, records = jsonl.glance(path)
        return Pace(total_steps=int(total) if total else None).advance((it["step"], it) for it in records)
    return Pace()


@lru_cache(16)
def _table(path: Path, *stamp: float) -> Table:
    return jsonl.table(path, is_complete=False)


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")
