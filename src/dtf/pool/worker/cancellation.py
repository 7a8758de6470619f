"""How other threads end a task: its waits are cut short, and its sandbox is asked to leave, and then killed."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from dtf.pool.protocol.workers import Ending
from dtf.pool.worker.sandbox_process import SandboxProcess


class Stopped(Exception):
    """The task has been told to end."""


class CancellationToken:
    """Lets other threads cancel a task, and lets the task notice that wherever it waits."""

    def __init__(self) -> None:
        #: The first reason that was given.
        self.cause: Ending | None = None
        #: The sandbox that the task is waiting for now.
        self.sandbox_process: SandboxProcess | None = None
        self._kill_at = math.inf

    def cancel(self, cause: Ending, patience_s: float) -> None:
        """Cancel the task. Its sandbox is asked to stop at once, and is killed after `patience_s`."""
        self._kill_at = min(self._kill_at, time.monotonic() + patience_s)
        self.cause = self.cause or cause

    def check(self) -> None:
        """Raise `Stopped` if the task has been cancelled."""
        if self.cause:
            raise Stopped

    def wait_for(self, condition: Callable[[], bool]) -> None:
        """Poll until `condition` holds, or raise `Stopped`."""
        self.check()
        while not condition():
            time.sleep(0.01)
            self.check()

    def follow(self, sandbox_process: SandboxProcess) -> Ending:
        """Wait for a sandbox to end, stopping it if the task is cancelled. Returns how it ended."""
        self.sandbox_process, has_asked = sandbox_process, False
        try:
            while not sandbox_process.ends_within(0.05) and time.monotonic() < self._kill_at:
                if self.cause and not has_asked:
                    has_asked = True
                    sandbox_process.request_stop()
        finally:
            self.sandbox_process, answer = None, sandbox_process.close()
        code = sandbox_process.process.returncode  # A sandbox that cannot start ends by itself, and not by a signal.
        ending = Ending(how="broken", text=f"the sandbox ended with code {code}", is_transient=0 < code < 128)
        with suppress(ValueError):
            if answer and answer.get("how") in ("finished", "failed", "broken"):
                ending = Ending(**answer)
        return ending if ending.how == "finished" else self.cause or ending
