"""One rank as a process: starting it, relaying its output, and reporting how it ended."""

import os
import re
import selectors
import signal
import socket
import stat
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from dtf.cluster.cores import children_bound_to
from dtf.errors import UsageError
from dtf.launch.hangs import Sign
from dtf.launch.inbox import Event
from dtf.launch.output import EXITING_HOLD_S, Console, Errors, Lines, Logs
from dtf.launch.plan import Plan
from dtf.launch.restarts import Failure
from dtf.launch.spare import Forked, Spare
from dtf.link import pulse
from dtf.link.rounds import ISLAND_RANK

#: The exit code of a job that hangs, as of timeout(1).
_HUNG = 124

# How dtf, Gloo, NCCL and torch's store say that another rank has gone.
_LOST_PEER = re.compile(
    r"lost contact with rank|Connection (closed|reset) by (remote )?peer|gloo/transport.*(Read|write\w*) error"
    r"|gloo/transport.*Broken pipe|remote process exited|ncclRemoteError|DistNetworkError|Failed to recv"
)


def _mpi_descriptors(env: dict[str, str]) -> list[int]:
    """MPICH's and Slurm's PMI reach a process through an open socket."""
    with suppress(KeyError, ValueError, OSError):
        if stat.S_ISSOCK(os.fstat(int(env["PMI_FD"])).st_mode):
            return [int(env["PMI_FD"])]
    return []


def _start_cold(
    command: Sequence[str], env: dict[str, str], cores: Sequence[int], keyboard: bool
) -> "subprocess.Popen[bytes]":
    try:
        with children_bound_to(cores):
            # A session of its own lets us signal the rank with its loader workers, and nothing else.
            return subprocess.Popen(
                command,
                env=env,
                stdin=None if keyboard else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                pass_fds=_mpi_descriptors(env),
            )
    except OSError as error:
        raise UsageError(
            f"Cannot start {command[0]} on {socket.gethostname()}: {error.strerror}. If it is a script, "
            "check that its first line is a #! line without a Windows line ending."
        ) from None


class Rank:
    def __init__(
        self,
        plan: Plan,
        env: dict[str, str],
        cores: Sequence[int],
        console: Console,
        logs: Logs,
        keyboard: bool,
        spare: Spare,
    ) -> None:
        self.number, self.env = int(env.get(ISLAND_RANK) or env["RANK"]), env
        self.has_resumed = False
        #: The process in its group that saves on a signal, for as long as there is one.
        self._watcher: int | None = None
        #: Its last pulse, and when that came.
        self._pulse = Sign(self.number, "working"), 0.0
        self.errors = Errors()
        #: The step that it was in, once it has said that it is leaving.
        self._step: int | None = None
        self._console, self._logs = console, logs
        self._shown = {name for name in ("stdout", "stderr") if int(env["LOCAL_RANK"]) not in plan.hidden.get(name, ())}
        self._prefix = f"[{self.number}] ".encode() if plan.prefix else b""
        self._on_terminal = "DTF_TERMINAL" in env
        self._expected_signals: set[int] = set()
        self._ended_at: float | None = None
        keyboard = keyboard and self.number == 0
        self._process = spare.fork(env, cores, keyboard=keyboard) or _start_cold(plan.command, env, cores, keyboard)
        self.is_warm = isinstance(self._process, Forked)
        self.pid = self._process.pid

    def watch(self, on_end: Callable[["Rank"], None]) -> None:
        """Call `on_end`, from another thread, once the rank has ended and all its output is relayed."""
        relay = threading.Thread(target=self._relay, daemon=True)

        def wait() -> None:
            self._process.wait()
            self._kill_group(signal.SIGKILL)
            self._ended_at = time.monotonic()
            relay.join()
            on_end(self)

        relay.start()
        threading.Thread(target=wait, daemon=True).start()

    @property
    def has_succeeded(self) -> bool:
        """A script may answer our signal by saving, and leave with 0."""
        return self._process.returncode == 0 and not self._expected_signals

    def hear(self, event: Event) -> None:
        match event["kind"]:
            case "leaving":
                self._step, self.errors.hold_s = event["step"], EXITING_HOLD_S
            case "preempted":
                self._expected_signals.add(event["signal"])
            case "watching":
                self._watcher, self._pulse = event["pid"], (Sign(self.number, "working"), time.monotonic())
            case "pulse":
                self._pulse = Sign(self.number, event["activity"], event["step"], event["step_s"]), time.monotonic()

    def sign(self) -> Sign:
        sign = self._pulse[0]
        with suppress(psutil.Error):
            if psutil.Process(self._own_watcher() or self.pid).status() == psutil.STATUS_STOPPED:
                return sign._replace(activity="stopped")
        if self._watcher is None:
            return Sign(self.number, "working")
        # With no pulse, C code holds the interpreter.
        return sign if self.has_pulse else sign._replace(activity="spinning")

    @property
    def has_pulse(self) -> bool:
        return self._watcher is not None and time.monotonic() - self._pulse[1] <= 3 * pulse.EVERY_S

    def condemn(self, what: str, step: int | None, collectives: str) -> Failure:
        """Kill a rank that hangs. `collectives` says which ones this machine's ranks are stuck in."""
        watcher = self._own_watcher()
        stack = pulse.stack_of(watcher, self.env["DTF_CHANNEL"], self.number) if watcher else ""
        self.signal(signal.SIGKILL)
        summary = f"Rank {self.number} on {socket.gethostname()} {what}{'' if step is None else f' in step {step}'}"
        return Failure(
            summary, _HUNG, f"{collectives} {stack}".lstrip(), age_s=1.0, rank=self.number, step=step, hung=True
        )

    def _own_watcher(self) -> int | None:
        """In a container, the number that it has told us may be another process's."""
        with suppress(OSError, OverflowError):
            if self._watcher and os.getpgid(self._watcher) == self.pid:
                return self._watcher
        return None

    def signal(self, number: int) -> None:
        if self._process.returncode is not None or not number:
            return
        self._expected_signals.add(number)
        with suppress(OSError):
            # Its loader workers would die of the signal, and take the step that is to be saved with them.
            if number != signal.SIGKILL and (watcher := self._own_watcher()):
                os.kill(watcher, number)
                return
        self._kill_group(number)

    def failure(self) -> Failure | None:
        """What went wrong with a rank that has ended; None if nothing did, or if it only obeyed our signal."""
        code = self._process.returncode
        assert code is not None
        obeyed = any(code in (-number, 128 + number) for number in self._expected_signals)
        if code == 0 or (obeyed and (not self.errors.held or signal.SIGINT in self._expected_signals)):
            return None
        began_at = self.errors.held_since or self._ended_at or 0
        if obeyed:  # It may have been on its way out with that traceback, so it counts if nothing else does.
            how, code, began_at = "failed", 1, time.monotonic()
        elif code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            how = f"was killed by {name}" + (" (is the machine out of memory?)" if name == "SIGKILL" else "")
            code = 128 - code
        else:
            how = f"failed with exit code {code}"
        error = self.errors.last_words()
        return Failure(
            summary=f"Rank {self.number} on {socket.gethostname()} {how}",
            code=code,
            error=error,
            secondary=_LOST_PEER.search(error) is not None,
            age_s=time.monotonic() - began_at,
            rank=self.number,
            step=self._step,
        )

    def show(self, stream: str, lines: bytes) -> None:
        if not lines or stream not in self._shown:
            return
        if self._on_terminal and stream == "stderr":  # Other programs' progress bars share our status line.
            end = lines.rfind(b"\n") + 1
            lines, bars = lines[:end], lines[end:].rstrip(b"\r").rpartition(b"\r")[2]
            if bars or b"\r" in lines:
                self._console.show_status(bars)
        elif lines.endswith(b"\r"):
            lines = lines[:-1] + b"\n" if lines.strip(b"\r") else b""
        if self._prefix:
            lines = b"".join(self._prefix + line for line in lines.splitlines(keepends=True))
        if lines:
            self._console.write(stream, lines, self.number)

    def _kill_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
            os.killpg(self.pid, number)

    def _relay(self) -> None:
        assert self._process.stdout is not None and self._process.stderr is not None
        cutters = {"stdout": Lines(), "stderr": Lines()}
        # A daemon that the rank left behind can keep the pipes open, so the rank's end counts as theirs.
        reads_left = 64
        with selectors.DefaultSelector() as selector, self._process.stdout, self._process.stderr:
            selector.register(self._process.stdout, selectors.EVENT_READ, "stdout")
            selector.register(self._process.stderr, selectors.EVENT_READ, "stderr")
            while selector.get_map() and reads_left:
                ended = self._ended_at is not None
                reads_left -= ended
                ready = selector.select(0.2)
                if ended and not ready:
                    break
                for key, _ in ready:
                    if chunk := os.read(key.fd, 1 << 16):
                        self._take(key.data, cutters[key.data].feed(chunk))
                    else:
                        selector.unregister(key.fileobj)
                self._take("stderr", b"")
        for stream, cutter in cutters.items():
            self._take(stream, cutter.finish())

    def _take(self, stream: str, lines: bytes) -> None:
        if lines:
            self._logs.write(f"rank-{self.number}", lines)
        self.show(stream, self.errors.feed(lines, time.monotonic()) if stream == "stderr" else lines)
