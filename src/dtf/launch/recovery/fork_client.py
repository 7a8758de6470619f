"""The supervisor's side of the fork server: a Python with torch imported, from which restarted ranks are forked.

A restart then skips the imports, which take seconds, and far longer on a shared file system.
"""

import ctypes
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

from dtf.log import get_logger
from dtf.rpc.channel import Startup
from dtf.rpc.connection import Connection

if TYPE_CHECKING:
    from dtf.launch.recovery.fork_server import ForkRequest, ServerSetup

#: The fork server starts only after this long, as its imports would slow down a short job for nothing.
_AFTER_S = 10.0
#: Timeouts for its answers. They are short, since the supervisor does nothing else meanwhile.
_READY_S, _FORK_S = 20.0, 5.0
_SET_CHILD_SUBREAPER = 36
#: It binds no name, since a forked rank's script runs in the same `__main__`.
_SERVE = "__import__('dtf.launch.recovery.fork_server', fromlist=['serve']).serve()"

log = get_logger()


class ForkedProcess:
    """A rank from the fork server, with the parts of `subprocess.Popen` that `RankProcess` uses."""

    def __init__(self, pid: int, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        self.pid, self.stdout, self.stderr = pid, stdout, stderr
        self.returncode: int | None = None

    def wait(self) -> None:
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class ForkServer:
    """Starts the fork server and asks it for ranks.

    It starts once every rank has said how it was started, and only if a forked rank would be no different.
    """

    def __init__(self, command: Sequence[str], ranks: int, *, wanted: bool) -> None:
        self._command, self._ranks = list(command), ranks
        is_python = len(command) > 1 and (command[1] == "-m" or not command[1].startswith("-"))
        self._is_possible = wanted and is_python and sys.platform == "linux"
        self._startups: dict[str, Startup] = {}
        self._env: Mapping[str, str] = {}
        self._due_at: float | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._is_ready = False

    def register(self, event: Startup, pid: int, env: Mapping[str, str], *, is_urgent: bool) -> None:
        """Record the startup of the rank with that `pid` and `env`. With `is_urgent`, start without delay."""
        if event["pid"] != pid or event["argv"][1:] != self._command[1:]:
            self.disable("the command is not Python itself")
        if self._is_possible and self._process is None:
            self._startups[env["LOCAL_RANK"]], self._env = event, env
            if len(self._startups) == self._ranks:
                self._due_at = time.monotonic() + (0 if is_urgent else _AFTER_S)

    @property
    def pids(self) -> list[int]:
        return [self._process.pid] if self._process and self._process.returncode is None else []

    def tick(self) -> bool:
        """Start the server if that is due, and return whether it has just been started."""
        is_due = self._due_at is not None and time.monotonic() >= self._due_at
        if is_due and self._is_possible and self._process is None:
            first, *others = self._startups.values()
            try:
                if any(other["settings"] != first["settings"] for other in others):
                    raise OSError("the ranks set up torch differently")
                self._start(first)
                return True
            except OSError as error:
                self.disable(str(error))
        return False

    def _start(self, startup: Startup) -> None:
        near, far = socket.socketpair()
        with far:
            self._connection = Connection(near)
            self._process = subprocess.Popen(
                [self._command[0], "-c", _SERVE, str(far.fileno())],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # As a rank's is, so that Python sets its streams up alike.
                stderr=subprocess.STDOUT,
                start_new_session=True,
                pass_fds=[far.fileno()],
            )
        threading.Thread(target=_discard, args=(self._process.stdout,), daemon=True).start()
        setup: ServerSetup = {"command": self._command, "settings": startup["settings"], "modules": startup["modules"]}
        self._connection.send(setup)

    def fork(self, env: Mapping[str, str], cores: Sequence[int], *, keyboard: bool) -> ForkedProcess | None:
        """Fork a rank. None if there is no usable server, and the rank has to start as a new process."""
        if self._connection is None or not self._is_possible:
            return None
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        try:
            if not self._is_ready and (problem := self._connection.receive(_READY_S)[0]):
                raise OSError(problem)
            self._is_ready = True
            stdin = [0] if keyboard else []
            request: ForkRequest = {"env": dict(env), "cores": list(cores)}
            with _as_subreaper():
                socket.send_fds(self._connection.socket, [b"!"], [their_out, their_err, *stdin])
                self._connection.send(request)
                pid = self._connection.receive(_FORK_S)[0]
            return ForkedProcess(pid, os.fdopen(out, "rb"), os.fdopen(err, "rb"))
        except OSError as error:
            os.close(out)
            os.close(err)
            self.disable(str(error) or "it does not answer")
            return None
        finally:
            os.close(their_out)
            os.close(their_err)

    def close(self) -> None:
        """Kill the server for good. Ranks that came from it go on."""
        self._is_possible = False
        if self._connection is not None:
            self._connection.close()
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def disable(self, why: str) -> None:
        """Stop using the server, and log the reason."""
        if self._is_possible:
            log.debug("There is no fork server, as %s.", why)
        self.close()


def _discard(output: IO[bytes]) -> None:
    with output:
        while os.read(output.fileno(), 1 << 16):
            pass


@contextmanager
def _as_subreaper() -> Iterator[None]:
    """Inside the block, orphans among our descendants become our children."""
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "this process cannot adopt others")
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
