"""The supervisor's side of the fork server: a Python with torch imported, from which restarted ranks are forked.

A restart then skips the imports, which take seconds, and far longer on a shared file system.
"""

import ctypes
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING

from dtf.log import get_logger
from dtf.rpc.channel import Startup
from dtf.rpc.connection import Connection

if TYPE_CHECKING:
    from dtf.launch.recovery.fork_server import ForkRequest, ServerSetup

#: A server that started with the ranks ends after this long if they have not resumed, as they may never do.
_EARLY_S = 300.0
#: After more, something kills every server, such as a lack of memory.
_MOST_LOSSES = 3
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
    """Starts the fork server, replaces it if it dies, and asks it for ranks.

    It is used once every rank has said how it was started, and only if a forked rank would be no different.
    """

    def __init__(self, command: Sequence[str], ranks: int, *, wanted: bool) -> None:
        self._command, self._ranks = list(command), ranks
        is_python = len(command) > 1 and (command[1] == "-m" or not command[1].startswith("-"))
        self._is_possible = wanted and is_python and sys.platform == "linux"
        self._startups: dict[str, Startup] = {}
        self._env: Mapping[str, str] = {}
        #: Until when to run a server although the ranks have not resumed.
        self._early_until = -math.inf
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        #: Whether the server has been told what to import, and whether it has answered.
        self._is_set_up = self._is_ready = False
        #: The servers that have been lost since a rank was last forked.
        self._losses = 0

    def start_early(self, env: Mapping[str, str]) -> None:
        """Have the server import torch while the first ranks do, one of which has that `env`."""
        if not self._env:
            self._env, self._early_until = env, time.monotonic() + _EARLY_S

    def register(self, event: Startup, pid: int, env: Mapping[str, str]) -> None:
        """Record the startup of the rank with that `pid` and `env`."""
        if event["pid"] != pid or event["argv"][1:] != self._command[1:]:
            self.disable("the command is not Python itself")
        if not self._has_all_startups:
            self._startups[env["LOCAL_RANK"]], self._env = event, env

    @property
    def _has_all_startups(self) -> bool:
        return len(self._startups) == self._ranks

    @property
    def pids(self) -> list[int]:
        return [self._process.pid] if self._process else []

    def tick(self) -> bool:
        """Start, set up, replace or end the server, as is due. Returns whether `pids` has changed."""
        before = self.pids
        if self._process and self._process.poll() is not None:
            self._lose("it has ended")
        if not self._is_possible or not (self._has_all_startups or time.monotonic() < self._early_until):
            self._stop()
            return self.pids != before
        try:
            connection = self._connection or self._start()
            if self._has_all_startups and not self._is_set_up:
                self._set_up(connection)
        except OSError as error:
            self._lose(str(error))
        return self.pids != before

    def _start(self) -> Connection:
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
        self._connection.send(self._command)
        return self._connection

    def _set_up(self, connection: Connection) -> None:
        first, *others = self._startups.values()
        if any(other["settings"] != first["settings"] for other in others):
            self.disable("the ranks set up torch differently")
            return
        setup: ServerSetup = {"settings": first["settings"], "modules": first["modules"]}
        self._is_set_up = True

        def send() -> None:
            with suppress(OSError):
                connection.send(setup)

        # The list may not fit the socket's buffer, and the server reads it only once it has imported torch.
        threading.Thread(target=send, daemon=True).start()

    def fork(self, env: Mapping[str, str], cores: Sequence[int], *, keyboard: bool) -> ForkedProcess | None:
        """Fork a rank. None if there is no usable server, and the rank has to start as a new process.

        A server that is still importing is waited for, as a new process would have to do the same from the start.
        """
        if (connection := self._connection) is None or not self._is_set_up:
            return None
        try:
            if not self._is_ready and (problem := connection.receive(_READY_S)[0]):
                self.disable(problem)
                return None
            self._is_ready = True
            rank = _ask_for_rank(connection, {"env": dict(env), "cores": list(cores)}, keyboard=keyboard)
        except OSError as error:
            self._lose(str(error) or "it does not answer")
            return None
        self._losses = 0
        return rank

    def close(self) -> None:
        """Kill the server for good. Ranks that came from it go on."""
        self._is_possible = False
        self._stop()

    def disable(self, why: str) -> None:
        """Stop using the server, and log the reason."""
        if self._is_possible:
            log.debug("There is no fork server, as %s.", why)
        self.close()

    def _lose(self, why: str) -> None:
        """Give up this server, so that `tick` starts another."""
        self._losses += 1
        self._stop()
        if self._losses > _MOST_LOSSES:
            self.disable(f"{self._losses} in a row were lost: {why}")
        else:
            log.debug("Replacing the fork server: %s.", why)

    def _stop(self) -> None:
        if self._connection is not None:
            self._connection.close()
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        self._process = self._connection = None
        self._is_set_up = self._is_ready = False


def _ask_for_rank(connection: Connection, request: "ForkRequest", *, keyboard: bool) -> ForkedProcess:
    (out, their_out), (err, their_err) = os.pipe(), os.pipe()
    try:
        stdin = [0] if keyboard else []
        with _as_subreaper():
            socket.send_fds(connection.socket, [b"!"], [their_out, their_err, *stdin])
            connection.send(request)
            pid = connection.receive(_FORK_S)[0]
        return ForkedProcess(pid, os.fdopen(out, "rb"), os.fdopen(err, "rb"))
    except OSError:
        os.close(out)
        os.close(err)
        raise
    finally:
        os.close(their_out)
        os.close(their_err)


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
