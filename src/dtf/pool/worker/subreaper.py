"""Runs a command, and ends every process that it leaves behind: a PID namespace's work, where a job has no sandbox.

Linux makes a subreaper the parent of its descendants' orphans, whatever session they have moved to.
SIGTERM ends them all.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

import psutil

_SET_CHILD_SUBREAPER = 36
#: Between SIGTERM and SIGKILL. The launcher's own reaper needs a second to clear its folder in /dev/shm.
_GRACE_S = 2


def _run(command: list[str]) -> int:
    """Run `command` until it ends or SIGTERM comes. Returns its exit code as a shell gives it."""
    awaited = {signal.SIGCHLD, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.posix_spawn(command[0], command, os.environ, setsigmask=())
    while signal.sigwait(awaited) == signal.SIGCHLD:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
    os.kill(child, signal.SIGKILL)
    return 128 + signal.SIGKILL


def _signal_all(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)


def _end_descendants() -> None:
    _signal_all(signal.SIGTERM)
    began = time.monotonic()
    with suppress(ChildProcessError):  # None is left.
        while (waited_s := time.monotonic() - began) < 5 * _GRACE_S:  # One that ran sudo cannot be killed.
            if not os.waitpid(-1, os.WNOHANG)[0]:
                if waited_s > _GRACE_S:
                    _signal_all(signal.SIGKILL)
                time.sleep(0.02)


def main() -> None:
    """Run the command in the arguments, and exit with its code."""
    if ctypes.CDLL(None, use_errno=True).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit(f"A job's orphans cannot be adopted here: {os.strerror(ctypes.get_errno())}")
    code = _run(sys.argv[1:])
    _end_descendants()
    sys.exit(code)


if __name__ == "__main__":
    main()
