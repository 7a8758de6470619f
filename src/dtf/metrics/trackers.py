"""Mirrors a run's metrics to Weights & Biases and TensorBoard.

Each mirror is a process that follows metrics.jsonl (see mirror.py). So a step pays nothing for it, and training goes on
if it fails.
"""

import atexit
import importlib.util
import netrc
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from dtf.cluster.ending import is_failing
from dtf.errors import UsageError
from dtf.log import get_logger

VARIABLE = "DTF_TRACKERS"
KINDS = ("wandb", "tensorboard")
#: How long to wait for the last records to be sent. After a short run on a busy machine, the tracker is still starting.
_CLOSE_TIMEOUT_S = 60.0

Trackers = str | Sequence[str] | None

log = get_logger()


def choose(asked: Trackers) -> list[str]:
    """The trackers to use. `auto` means W&B if it is set up. DTF_TRACKERS overrides `auto` and None."""
    if asked is None or asked == "auto":
        asked = os.environ.get(VARIABLE) or asked or "none"
    names = [str(name).strip().lower() for name in (asked.split(",") if isinstance(asked, str) else asked)]
    if unknown := [name for name in names if name not in (*KINDS, "auto", "none", "")]:
        raise UsageError(f"trackers= and {VARIABLE} take wandb, tensorboard, auto or none, not {unknown[0]!r}.")
    return [kind for kind in KINDS if kind in names or (kind == "wandb" and "auto" in names and _has_wandb())]


def _has_wandb() -> bool:
    mode = os.environ.get("WANDB_MODE")
    if mode == "disabled" or importlib.util.find_spec("wandb") is None:
        return False
    return mode == "offline" or wandb_login(os.environ)[1]


def wandb_login(env: Mapping[str, str]) -> tuple[str, bool]:
    """The URL of W&B's server, and whether there is a key for it."""
    url, has_key = env.get("WANDB_BASE_URL") or "https://api.wandb.ai", bool(env.get("WANDB_API_KEY"))
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        has_key = has_key or urlsplit(url).netloc in netrc.netrc(env.get("NETRC")).hosts
    return url, has_key


class Mirrors:
    """A run's mirror processes, one for each tracker. Create it once the record of `first_step` is written."""

    def __init__(self, kinds: Sequence[str], directory: Path, first_step: int) -> None:
        self._running: list[tuple[str, subprocess.Popen[bytes], threading.Thread]] = []
        self._directory, self._is_late = directory, threading.Event()
        if left := _left_open.get(directory):
            left.close(has_failed=False)
        for kind in kinds:
            try:
                process = _start(kind, directory, first_step)
            except OSError as error:
                _warn(kind, str(error))
                continue
            watcher = threading.Thread(target=_watch, args=(kind, process, self._is_late), daemon=True)
            watcher.start()
            self._running.append((kind, process, watcher))

    def close(self, *, has_failed: bool | None) -> None:
        """Tells the mirrors how the run has ended, and waits for them.

        None means that this is not known yet, as a loop cannot tell a `break` from an exception. The mirrors are then
        closed when the program ends.
        """
        if has_failed is None:
            _left_open[self._directory] = self
            return
        _left_open.pop(self._directory, None)
        for _, process, _ in self._running:
            assert process.stdin is not None
            # A byte and not just EOF, as loader workers may hold the pipe open too.
            with suppress(OSError), process.stdin:
                process.stdin.write(b"1" if has_failed else b"0")
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        for kind, process, watcher in self._running:
            watcher.join(max(0, deadline - time.monotonic()))
            if watcher.is_alive():
                self._is_late.set()
                process.kill()
                _warn(kind, f"it has not finished within {_CLOSE_TIMEOUT_S:.0f} s")


_left_open: dict[Path, Mirrors] = {}
os.register_at_fork(after_in_child=_left_open.clear)


@atexit.register
def _close_left_open() -> None:
    for mirrors in [*_left_open.values()]:
        mirrors.close(has_failed=is_failing())


_PROGRAM = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; from dtf.metrics.mirror import main; main()"
)


def _start(kind: str, directory: Path, first_step: int) -> "subprocess.Popen[bytes]":
    descriptor = os.open(directory, os.O_RDONLY)  # The directory may be renamed while the process starts.
    arguments = map(str, (Path(__file__).parents[2], kind, directory, descriptor, first_step))
    # Not `-m`, which would put the script's folder, with its own wandb/, on the path.
    command = [sys.executable, "-c", _PROGRAM, *arguments]
    try:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, pass_fds=[descriptor]
        )
    finally:
        os.close(descriptor)


def _watch(kind: str, process: "subprocess.Popen[bytes]", is_late: threading.Event) -> None:
    assert process.stdout is not None
    with process.stdout:
        reason = process.stdout.read().decode(errors="replace").strip()
    if process.wait() and not is_late.is_set():
        _warn(kind, reason or f"it ended with code {process.returncode}")


def _warn(kind: str, why: str) -> None:
    log.warning("The mirror in %s has stopped: %s. All metrics are still in metrics.jsonl.", kind, why.rstrip("."))
