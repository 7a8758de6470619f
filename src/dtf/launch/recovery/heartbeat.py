"""A rank's sign of life: each second it tells its supervisor its step and, if that is overdue, what it is doing."""

import ctypes
import faulthandler
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from types import FrameType

import psutil

from dtf.launch.recovery import flight_records
from dtf.rpc.channel import Activity, send_to_supervisor_and_wait

EVERY_S = 1.0
#: Makes a rank write its stacks, even while C code holds the interpreter.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGURG)
_BUSY_SHARE = 0.05
_BUSY_BYTES_S = 100_000
#: Modules in which a rank counts as working. A disk, a round, XLA's compiler or a person may take any time.
_SLOW_MODULES = (
    "dtf.checkpoint.format.",
    "dtf.checkpoint.storage.",
    "dtf.files",
    "dtf.rpc.serialization",
    "jax._src.compiler",
    "dtf.wan.transport",
    "torch.serialization",
    "bdb",
)
#: Modules in which a rank counts as waiting for other ranks.
_COLLECTIVE_MODULES = (
    "dtf.rpc.",
    "dtf.wan.",
    "dtf.comm.",
    "dtf.compress.",
    "dtf.parallel.",
    "dtf.jax.",
    "torch.distributed.",
)
#: On a GPU, the main thread waits in the first function while a thread of autograd's runs the backward pass and its
#: hooks. That thread is told from Python's own by its outermost call, which is not the second function.
_RUNS_BACKWARD, _STARTS_THREADS = "_engine_run_backward", "_bootstrap"


@dataclass(frozen=True)
class _Sample:
    """This process's stacks and its use of CPU, disk and network, at one moment."""

    at: float
    cpu_s: float
    children_cpu_s: float
    moved_bytes: int
    network_bytes: int
    #: By thread, innermost first: each call's module, its function, and the line of the call that it is making.
    stacks: dict[int, list[tuple[str, str, int]]]

    @staticmethod
    def take() -> "_Sample":
        stacks = {thread: _calls(frame) for thread, frame in sys._current_frames().items()}
        del stacks[threading.get_ident()]
        children_cpu_s, moved_bytes, own = 0.0, 0, psutil.Process()
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.Error, AttributeError):  # macOS counts no bytes.
                times = process.cpu_times()
                children_cpu_s += times.children_user + times.children_system
                if process is not own:
                    children_cpu_s += times.user + times.system
                counts = process.io_counters()
                # Our own reading of /proc is in read_chars.
                moved_bytes += counts.write_chars + (counts.read_bytes if process is own else counts.read_chars)
        cpu_s = time.process_time() - time.thread_time()
        cards = [card for name, card in psutil.net_io_counters(pernic=True).items() if name not in ("lo", "lo0")]
        network_bytes = sum(card.bytes_sent + card.bytes_recv for card in cards)
        return _Sample(time.monotonic(), cpu_s, children_cpu_s, moved_bytes, network_bytes, stacks)

    def activity_since(self, before: "_Sample") -> Activity:
        """Classify what the process has done between two samples."""
        span_s = self.at - before.at
        is_busy = self.cpu_s - before.cpu_s > _BUSY_SHARE * span_s
        if (
            (is_busy and self.stacks != before.stacks)
            or self.children_cpu_s - before.children_cpu_s > _BUSY_SHARE * span_s
            or self.moved_bytes - before.moved_bytes > _BUSY_BYTES_S * span_s
            or any(module.startswith(_SLOW_MODULES) for stack in self.stacks.values() for module, _, _ in stack)
        ):
            return "working"
        if self._innermost_module().startswith(_COLLECTIVE_MODULES):
            return "exchanging" if self.network_bytes - before.network_bytes > _BUSY_BYTES_S * span_s else "waiting"
        return "spinning" if is_busy else "idle"

    def _innermost_module(self) -> str:
        """Where the training is: in the main thread, or in the backward pass that the main thread waits for."""
        main = self.stacks[threading.main_thread().ident or 0]
        if main[0][1] == _RUNS_BACKWARD:
            for stack in self.stacks.values():
                if stack is not main and stack[-1][1] != _STARTS_THREADS:
                    return stack[0][0]
        return main[0][0]


def _calls(innermost: FrameType) -> list[tuple[str, str, int]]:
    return [
        (str(frame.f_globals.get("__name__")), frame.f_code.co_name, 0 if frame is innermost else line)
        for frame, line in traceback.walk_stack(innermost)
    ]


class Heartbeat:
    """Reports a rank's progress to its supervisor, from a background thread."""

    def __init__(self) -> None:
        self.step = 0
        self._progressed_at = self._stepped_at = time.monotonic()
        self._durations: deque[float] = deque(maxlen=5)

    def note_step(self, step: int) -> None:
        """Record that the loop has reached `step`."""
        now = time.monotonic()
        self._durations.append(now - self._stepped_at)
        self.step, self._progressed_at, self._stepped_at = step, now, now

    def note_progress(self) -> None:
        """Record progress other than a step, such as a batch of an evaluation."""
        self._progressed_at = time.monotonic()

    @contextmanager
    def beating(self, rank: int) -> Iterator[None]:
        """Send heartbeats inside the block, if this rank has a supervisor."""
        if (channel := os.environ.get("DTF_CHANNEL")) is None:
            yield
            return
        self._durations.clear()
        self._progressed_at = self._stepped_at = time.monotonic()
        with ExitStack() as stack:
            with suppress(OSError):
                file = stack.enter_context(_stack_file(channel, rank).open("wb"))
                faulthandler.register(STACK_SIGNAL, file)
                stack.callback(faulthandler.unregister, STACK_SIGNAL)
            stopped = threading.Event()
            stack.callback(stopped.set)
            threading.Thread(
                target=self._beat, args=(channel, rank, stopped), name="dtf-heartbeat", daemon=True
            ).start()
            yield

    def _beat(self, channel: str, rank: int, stopped: threading.Event) -> None:
        before: _Sample | None = None
        while not stopped.wait(EVERY_S):
            step_s = median_low(self._durations.copy() or [0.0])
            sample = _Sample.take() if time.monotonic() - self._progressed_at > max(EVERY_S, 2 * step_s) else None
            activity = sample.activity_since(before) if sample and before else "working"
            before = sample
            send_to_supervisor_and_wait(
                {"kind": "heartbeat", "rank": rank, "step": self.step, "step_s": step_s, "activity": activity}
            )
            flight_records.answer(channel, rank)


def stack_of(pid: int, channel: str, rank: int) -> str:
    """In the supervisor: the Python stack of a rank that is inside `beating`. A stopped rank is continued."""
    path, dump = _stack_file(channel, rank), ""
    with suppress(OSError, psutil.Error):
        to_thread = getattr(ctypes.CDLL(None), "tgkill", None)
        if to_thread and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            to_thread(pid, pid, int(STACK_SIGNAL))  # While another thread wrote, the main one would move on.
        else:
            os.kill(pid, STACK_SIGNAL)
        os.kill(pid, signal.SIGCONT)
        for _ in range(40):
            before = dump
            time.sleep(0.05)
            if (dump := path.read_text(errors="replace")) and dump == before:
                break
    threads = [re.findall(r'File "(.*)", line (\d+) in (.*)', text)[::-1] for text in dump.split("call first):")]
    calls = threads.pop()  # The main thread's come last.
    if calls and calls[-1][2] == _RUNS_BACKWARD:
        calls += next((other for other in threads if other and other[0][2] != _STARTS_THREADS), [])
    lines = traceback.format_list([(file, int(line), name, None) for file, line, name in calls])
    return f"Its stack (most recent call last):\n{''.join(lines)}" if lines else ""


def _stack_file(channel: str, rank: int) -> Path:
    return Path(channel).with_name(f"stack-{rank}")
