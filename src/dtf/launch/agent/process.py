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
from dtf.launch.agent.output import EXITING_HOLD_S, Console, LineBuffer, LogFiles, StderrBuffer
from dtf.launch.messages import Event, RankStatus
from dtf.launch.plan import LaunchPlan
from dtf.launch.recovery import heartbeat
from dtf.launch.recovery.fork_client import ForkedProcess, ForkServer
from dtf.launch.recovery.restarts import Failure
from dtf.rpc.channel import ISLAND_RANK

#: The exit code of a job that hangs, as of timeout(1).
_HUNG = 124

# How dtf, Gloo, NCCL and torch's store say that another rank has gone. The last three raise in any script, with or
# without dtf, and from C++ too, so stderr is the only place where a supervisor can learn of it.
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


def _start_cold(plan: LaunchPlan, env: dict[str, str], cores: Sequence[int], keyboard: bool) -> subprocess.Popen[bytes]:
    try:
        with children_bound_to(cores):
            # A session of its own lets us signal the rank with its loader workers, and nothing else.
            return subprocess.Popen(
                plan.command,
                env=env,
                stdin=None if keyboard else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                pass_fds=_mpi_descriptors(env),
            )
    except OSError as error:
        raise UsageError(
            f"Cannot start {plan.command[0]} on {socket.gethostname()}: {error.strerror}. If it is a script, "
            "check that its first line is a #! line without a Windows line ending."
        ) from None


class RankProcess:
    """A running rank, started as a new process or forked from the fork server."""

    def __init__(
        self,
        plan: LaunchPlan,
        env: dict[str, str],
        cores: Sequence[int],
        console: Console,
        logs: LogFiles,
        fork_server: ForkServer,
    ) -> None:
        self.number, self.env = int(env.get(ISLAND_RANK) or env["RANK"]), env
        self.has_resumed = False
        #: The process in its group that saves on a signal, for as long as there is one.
        self._trainer_pid: int | None = None
        #: Its last heartbeat, and when that came.
        self._status, self._heard_at = RankStatus(self.number, "working"), 0.0
        self.errors = StderrBuffer()
        #: The step that it was in, once it has said that it is leaving.
        self._step: int | None = None
        self._console, self._logs = console, logs
        self._shown = {name for name in ("stdout", "stderr") if int(env["LOCAL_RANK"]) not in plan.hidden.get(name, ())}
        self._prefix = f"[{self.number}] ".encode() if plan.prefix else b""
        self._on_terminal = "DTF_TERMINAL" in env
        self._expected_signals: set[int] = set()
        #: Whether the script has paused for a sweep. A shell that wraps it may then exit with any code.
        self._has_paused = False
        self._ended_at: float | None = None
        keyboard = plan.keyboard and self.number == 0
        self._process = fork_server.fork(env, cores, keyboard=keyboard) or _start_cold(plan, env, cores, keyboard)
        self.is_warm = isinstance(self._process, ForkedProcess)
        self.pid = self._process.pid

    def watch(self, on_end: Callable[["RankProcess"], None]) -> None:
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
        """Whether it paused, or exited with 0, by itself. A script may also answer our signal by exiting with 0."""
        return (self._process.returncode == 0 or self._has_paused) and not self._expected_signals

    def handle(self, event: Event) -> None:
        """Record what the rank says about itself."""
        match event["kind"]:
            case "leaving":
                self._step, self.errors.hold_s = event["step"], EXITING_HOLD_S
            case "preempted":
                self._expected_signals.add(event["signal"])
            case "paused":
                # A launcher within another's command passes the code on, so that the rest of that command is skipped.
                self._has_paused = "DTF_CHANNEL" not in os.environ
            case "watching":
                self._trainer_pid = event["pid"]
                self._status, self._heard_at = RankStatus(self.number, "working"), time.monotonic()
            case "heartbeat":
                self._status = RankStatus(self.number, event["activity"], event["step"], event["step_s"])
                self._heard_at = time.monotonic()

    def status(self) -> RankStatus:
        """What the rank is doing, for the hang detector."""
        with suppress(psutil.Error):
            if psutil.Process(self._own_trainer_pid() or self.pid).status() == psutil.STATUS_STOPPED:
                return self._status._replace(activity="stopped")
        if self._trainer_pid is None:
            return RankStatus(self.number, "working")
        # With no heartbeat, C code holds the interpreter.
        return self._status if self.has_heartbeat else self._status._replace(activity="spinning")

    @property
    def has_heartbeat(self) -> bool:
        return self._trainer_pid is not None and time.monotonic() - self._heard_at <= 3 * heartbeat.EVERY_S

    def kill_as_hung(self, what: str, step: int | None, collectives: str) -> Failure:
        """Kill a rank that hangs, and return its stack as a Failure. `collectives` says where ranks are stuck."""
        trainer_pid = self._own_trainer_pid()
        stack = heartbeat.stack_of(trainer_pid, self.env["DTF_CHANNEL"], self.number) if trainer_pid else ""
        self.signal(signal.SIGKILL)
        summary = f"Rank {self.number} on {socket.gethostname()} {what}{'' if step is None else f' in step {step}'}"
        error = f"{collectives} {stack}".lstrip()
        return Failure(summary, _HUNG, error, age_s=1.0, rank=self.number, step=step, hung=True)

    def _own_trainer_pid(self) -> int | None:
        """The pid that the rank has reported, if it is in the rank's group. In a container it may not be."""
        with suppress(OSError, OverflowError):
            if self._trainer_pid and os.getpgid(self._trainer_pid) == self.pid:
                return self._trainer_pid
        return None

    def signal(self, number: int) -> None:
        """Send a signal to the process that trains, if that is known, and else to the whole group."""
        if self._process.returncode is not None or not number:
            return
        self._expected_signals.add(number)
        with suppress(OSError):
            # Its loader workers would die of the signal, and take the step that is to be saved with them.
            if number != signal.SIGKILL and (trainer_pid := self._own_trainer_pid()):
                os.kill(trainer_pid, number)
                return
        self._kill_group(number)

    def failure(self) -> Failure | None:
        """What went wrong with a rank that has ended; None if nothing did, or if it only obeyed our signal."""
        code = self._process.returncode
        assert code is not None
        obeyed = any(code in (-number, 128 + number) for number in self._expected_signals)
        if code == 0 or self._has_paused:
            return None
        if obeyed and (not self.errors.held or signal.SIGINT in self._expected_signals):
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
        error = self.errors.tail()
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
        """Write the rank's lines to the console, unless that stream is hidden."""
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
        buffers = {"stdout": LineBuffer(), "stderr": LineBuffer()}
        # A daemon that the rank left behind can keep the pipes open, so the rank's end counts as theirs.
        reads_left = 64
        with selectors.DefaultSelector() as selector, self._process.stdout, self._process.stderr:
            selector.register(self._process.stdout, selectors.EVENT_READ, "stdout")
            selector.register(self._process.stderr, selectors.EVENT_READ, "stderr")
            while selector.get_map() and reads_left:
                ended = self._ended_at is not None
                if ended:
                    reads_left -= 1
                ready = selector.select(0.2)
                if ended and not ready:
                    break
                for key, _ in ready:
                    if chunk := os.read(key.fd, 1 << 16):
                        self._on_output(key.data, buffers[key.data].feed(chunk))
                    else:
                        selector.unregister(key.fileobj)
                self._on_output("stderr", b"")
        for stream, buffer in buffers.items():
            self._on_output(stream, buffer.finish())

    def _on_output(self, stream: str, lines: bytes) -> None:
        if lines:
            self._logs.write(f"rank-{self.number}", lines)
        self.show(stream, self.errors.feed(lines, time.monotonic()) if stream == "stderr" else lines)
