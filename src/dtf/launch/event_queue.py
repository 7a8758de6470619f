"""Everything that can happen to a supervisor, as one queue: signals, ranks' messages and peers'."""

import signal
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from dtf.launch.messages import FROM_RANKS, is_one_of
from dtf.link.wire import Connection
from dtf.log import get_logger

Event = dict[str, Any]
#: Says that the time limit is near.
WARNING = signal.SIGUSR2
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = number


class Inbox:
    def __init__(self) -> None:
        # A Queue cannot be filled by a signal handler, and a SimpleQueue's short time-out can turn into none at all.
        self._events: deque[Event] = deque()
        self._bell = threading.Lock()
        self._interrupts = False

    def put(self, event: Event) -> None:
        self._events.append(event)
        with suppress(RuntimeError):  # It is ringing already.
            self._bell.release()

    def get(self, timeout_s: float) -> Event | None:
        """None may come early."""
        if not self._events:
            self._bell.acquire(timeout=timeout_s)
        return self._events.popleft() if self._events else None

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """For a time without ranks. Earlier events are dropped, and a signal raises Interrupted."""
        self._interrupts = True
        try:
            for event in [self._events.popleft() for _ in range(len(self._events))]:
                if event["kind"] == "signal":
                    raise Interrupted(event["signal"])
                if event["kind"] == "warned":
                    self.put(event)
            yield
        finally:
            self._interrupts = False

    def _take_signal(self, number: int, _: object) -> None:
        if self._interrupts:
            self._interrupts = False
            raise Interrupted(number)
        self.put({"kind": "signal", "signal": number})

    def _follow(self, connection: Connection) -> None:
        with suppress(OSError):
            while True:
                if is_one_of(FROM_RANKS, message := connection.receive()[0]):
                    self.put(message)
                else:  # The rank may run another version of dtf, in a container of its own.
                    get_logger().debug("Passing over a rank's message: %.200r", message)
        connection.close()

    @contextmanager
    def signals(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # For nohup.
                        before = signal.signal(number, self._take_signal)
                        stack.callback(signal.signal, number, before or signal.SIG_DFL)
                before = signal.signal(WARNING, lambda *_: self.put({"kind": "warned", "signal": WARNING}))
                stack.callback(signal.signal, WARNING, before or signal.SIG_DFL)
            yield

    @contextmanager
    def channel(self) -> Iterator[str]:
        """The path of a socket, private to this user, on which ranks report."""
        # A socket's path holds about 100 bytes, which a cluster's TMPDIR can exceed.
        parent = None if len(tempfile.gettempdir()) < 70 else "/tmp"
        with (
            tempfile.TemporaryDirectory(prefix="dtf-", dir=parent) as folder,
            socket.socket(socket.AF_UNIX) as server,
        ):
            server.bind(f"{folder}/channel")
            server.listen(128)
            server.settimeout(0.5)  # Closing a socket does not wake a thread that waits on it.

            def accept() -> None:
                while server.fileno() >= 0:
                    with suppress(OSError):
                        connection = Connection(server.accept()[0])
                        threading.Thread(target=self._follow, args=(connection,), daemon=True).start()

            threading.Thread(target=accept, daemon=True).start()
            yield f"{folder}/channel"
