"""How other threads end a task: its waits are cut short, and its sandbox is asked to leave, and then killed."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from dtf.pool.protocol.workers import Ending
from dtf.pool.worker.sandboxed import SandboxProcess


class Stopped(Exception):
    """The task has been told to end."""


class Leash:
    def __init__(self) -> None:
        #: The first reason that was given.
        self.cause: Ending | None = None
        #: The one that the task is following now.
        self.sandboxed: SandboxProcess | None = None
        self._kill_at = math.inf

    def pull(self, cause: Ending, patience_s: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + patience_s)
        self.cause = self.cause or cause

    def check(self) -> None:
        if self.cause:
            raise Stopped

    def wait_for(self, condition: Callable[[], bool]) -> None:
        self.check()
        while not condition():
            time.sleep(0.01)
            self.check()

    def follow(self, sandboxed: SandboxProcess) -> Ending:
        """To its end."""
        self.sandboxed, has_asked = sandboxed, False
        try:
            while not sandboxed.ends_within(0.05) and time.monotonic() < self._kill_at:
                if self.cause and not has_asked:
                    has_asked = True
                    sandboxed.ask_to_leave()
        finally:
            self.sandboxed, answer = None, sandboxed.close()
        ending = Ending(how="broken", text=f"the sandbox ended with code {sandboxed.process.returncode}")
        with suppress(ValueError):
            if answer and answer.get("how") in ("finished", "failed", "broken"):
                ending = Ending(**answer)
        return ending if ending.how == "finished" else self.cause or ending
