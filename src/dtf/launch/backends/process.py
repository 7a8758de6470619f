"""A running srun, mpiexec or ssh."""

import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dtf.errors import UsageError
from dtf.launch.agent.output import Console

# Where Slurm tracks processes by parent, a job's SIGTERM reaches srun too, which answers by killing its tasks before
# they have saved. As an orphan it misses the signal, and still ends with its step.
_ORPHAN = ("/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh")


class StartProcess:
    """One of a job's start commands as a child process.

    Its own messages go to our stderr. With a `pipe`, that socket is its stdin and stdout.
    """

    def __init__(
        self, words: Sequence[str], env: Mapping[str, str], pipe: socket.socket | None, console: Console
    ) -> None:
        self.name, self.last_line = Path(words[0]).name, ""
        if not shutil.which(words[0], path=env.get("PATH")):
            raise UsageError(
                f"Cannot start {words[0]}: it is not on the PATH. Install it or load its module, or choose "
                "another with --launcher. `--launcher local` uses this machine alone."
            )
        self._orphan = self.name == "srun"
        descriptor = pipe.fileno() if pipe else None
        # In a session of its own it misses our Ctrl-C, on which it would kill the ranks too.
        self._process = subprocess.Popen(
            [*_ORPHAN, *words] if self._orphan else words,
            env=env,
            stdin=descriptor,
            stdout=descriptor or subprocess.PIPE,
            stderr=subprocess.PIPE if pipe else subprocess.STDOUT,
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._show, args=(console,), daemon=True)
        self._relay.start()

    @property
    def code(self) -> int | None:
        """Its exit code, where that is known."""
        return None if self._orphan else self._process.poll()

    def ends_within(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s`, and return whether the command has ended."""
        try:
            self._process.wait(max(timeout_s, 0))
        except subprocess.TimeoutExpired:
            return False
        self._relay.join(max(timeout_s, 0) if self._orphan else 0.5)
        return not (self._orphan and self._relay.is_alive())

    def signal(self, number: int) -> None:
        """Send a signal to the command's process group, unless it has ended."""
        if not self.ends_within(0):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _show(self, console: Console) -> None:
        stream = self._process.stderr or self._process.stdout
        assert stream is not None
        with stream:
            for line in stream:
                if b"lacks support for cpu binding" in line:  # srun's answer to our asking for none.
                    continue
                console.write("stderr", line)
                if line.strip(b"-= \r\n"):
                    self.last_line = line.decode(errors="replace").strip()
