"""The warm spare, from the supervisor's side: a Python with torch imported, from which restarted ranks are forked."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from dtf.link.wire import Connection
from dtf.log import get_logger

#: Its imports would slow down a short job for nothing.
_AFTER_S = 10.0
#: Nothing else is attended to meanwhile, so these are short.
_READY_S, _FORK_S = 20.0, 5.0
_SET_CHILD_SUBREAPER = 36

log = get_logger()


class Forked:
    """What `Rank` needs of a Popen."""

    def __init__(self, pid: int, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        self.pid, self.stdout, self.stderr = pid, stdout, stderr
        self.returncode: int | None = None

    def wait(self) -> None:
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class Spare:
    """It starts once every rank has said how it was started, and only if a fork could not be told from that."""

    def __init__(self, command: Sequence[str], ranks: int, *, wanted: bool) -> None:
        self._command, self._ranks = list(command), ranks
        is_python = len(command) > 1 and (command[1] == "-m" or not command[1].startswith("-"))
        self._is_possible = wanted and is_python and sys.platform == "linux"
        self._origins: dict[str, dict[str, Any]] = {}
        self._env: Mapping[str, str] = {}
        self._due_at: float | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._line: Connection | None = None
        self._is_ready = False

    def hear(self, event: dict[str, Any], pid: int, env: Mapping[str, str], *, is_urgent: bool) -> None:
        """`event` is from the rank that was started as `pid`, with `env`."""
        if event["pid"] != pid or event["argv"][1:] != self._command[1:]:
            self._give_up("the command is not Python itself")
        if self._is_possible and self._process is None:
            self._origins[env["LOCAL_RANK"]], self._env = event["origin"], env
            if len(self._origins) == self._ranks:
                self._due_at = time.monotonic() + (0 if is_urgent else _AFTER_S)

    @property
    def pids(self) -> list[int]:
        return [self._process.pid] if self._process and self._process.returncode is None else []

    def tick(self) -> bool:
        """Whether it has just been started."""
        is_due = self._due_at is not None and time.monotonic() >= self._due_at
        if is_due and self._is_possible and self._process is None:
            first, *others = self._origins.values()
            try:
                if any(other["settings"] != first["settings"] for other in others):
                    raise OSError("the ranks set up torch differently")
                self._start(first)
                return True
            except OSError as error:
                self._give_up(str(error))
        return False

    def _start(self, origin: dict[str, Any]) -> None:
        near, far = socket.socketpair()
        with far:
            self._line = Connection(near)
            self._process = subprocess.Popen(
                [self._command[0], "-c", "__import__('dtf.link.warm').link.warm.serve()", str(far.fileno())],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # As a rank's is, so that Python sets its streams up alike.
                stderr=subprocess.STDOUT,
                start_new_session=True,
                pass_fds=[far.fileno()],
            )
        threading.Thread(target=_discard, args=(self._process.stdout,), daemon=True).start()
        self._line.send({**origin, "command": self._command})

    def fork(self, env: Mapping[str, str], cores: Sequence[int], *, keyboard: bool) -> Forked | None:
        """None if the rank has to start cold."""
        if self._line is None or not self._is_possible:
            return None
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        try:
            if not self._is_ready and (objection := self._line.receive(_READY_S)[0]):
                raise OSError(objection)
            self._is_ready = True
            with _adopting():
                socket.send_fds(self._line.socket, [b"!"], [their_out, their_err, *[0] * keyboard])
                self._line.send({"env": dict(env), "cores": list(cores)})
                pid = self._line.receive(_FORK_S)[0]
            return Forked(pid, os.fdopen(out, "rb"), os.fdopen(err, "rb"))
        except OSError as error:
            os.close(out)
            os.close(err)
            self._give_up(str(error) or "it does not answer")
            return None
        finally:
            os.close(their_out)
            os.close(their_err)

    def distrust(self) -> None:
        self._give_up("a rank that came from it failed before it had resumed")

    def close(self) -> None:
        self._is_possible = False
        if self._line is not None:
            self._line.close()
        if self._process is not None and self._process.returncode is None:
            self._process.send_signal(signal.SIGKILL)
            self._process.wait()

    def _give_up(self, why: str) -> None:
        if self._is_possible:
            log.debug("There is no warm spare, as %s.", why)
        self.close()


def _discard(output: IO[bytes]) -> None:
    with output:
        while os.read(output.fileno(), 1 << 16):
            pass


@contextmanager
def _adopting() -> Iterator[None]:
    """Meanwhile, orphans among our descendants become our children."""
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "this process cannot adopt others")
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
