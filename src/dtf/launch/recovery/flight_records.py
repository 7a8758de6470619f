"""When a job hangs, each supervisor asks its ranks for torch's record of their last collectives.

Request and answer are files beside the supervisor's socket. A rank looks for the request at each heartbeat.
"""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

#: In the folder of the logs.
FOLDER = "flight-recorder"

#: Set by `dtf.init()`. Returns the record, and a description of the oldest collective that has not ended, or "".
read: Callable[[], tuple[bytes, str]] | None = None


def answer(channel: str, rank: int) -> None:
    """In a rank: write its record, if that has been asked for."""
    request = _file(channel, "request", rank)
    if not request.exists():
        return
    with suppress(OSError):
        if read is not None:
            record, unfinished = read()
            _file(channel, "record", rank).write_bytes(record)
            _file(channel, "unfinished", rank).write_text(unfinished)
        request.unlink()


def collect(channel: str, ranks: Sequence[int], logs: Path | None, timeout_s: float) -> dict[int, str]:
    """In a supervisor: save its ranks' records with the `logs`. Returns the stuck collective of each, if it has one."""
    requests = [_file(channel, "request", rank) for rank in ranks]
    deadline = time.monotonic() + timeout_s
    with suppress(OSError):
        for request in requests:
            request.touch()
    while any(request.exists() for request in requests) and time.monotonic() < deadline:
        time.sleep(0.05)
    stuck = {}
    for rank in ranks:
        with suppress(OSError):
            stuck[rank] = _file(channel, "unfinished", rank).read_text()
            if logs is not None:
                (logs / FOLDER).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(_file(channel, "record", rank), logs / FOLDER / f"rank_{rank}")
        for kind in ("request", "record", "unfinished"):
            _file(channel, kind, rank).unlink(missing_ok=True)
    return stuck


def _file(channel: str, kind: str, rank: int) -> Path:
    return Path(channel).with_name(f"flight-{kind}-{rank}")
