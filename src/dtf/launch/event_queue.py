"""One queue for everything that a supervisor or a driver reacts to: signals, and messages from ranks and peers."""

import signal
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from dtf.launch.messages import FROM_RANKS, Event, is_one_of
from dtf.log import get_logger
from dtf.rpc.connection import Connection

#: By this signal a scheduler says that the time limit is near.
WARNING = signal.SIGUSR2
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)


class Interrupted(BaseException):
    """A signal arrived inside `EventQueue.interrupting`."""

    def __init__(self, number: int) -> None:
        self.signal = number


class EventQueue:
    """A queue of events that threads and signal handlers fill, and the main thread reads."""

    def __init__(self) -> None:
        # A Queue cannot be filled by a signal handler, and a SimpleQueue's short time-out can turn into none at all.
        self._events: deque[Event] = deque()
        self._wakeup = threading.Lock()
        self._raises_on_signal = False

    def put(self, event: Event) -> None:
        """Add an event. This is safe in any thread, and in a signal handler."""
        self._events.append(event)
        with suppress(RuntimeError):  # It has been released already.
            self._wakeup.release()

    def get(self, timeout_s: float) -> Event | None:
        """The oldest event, or None if there is none. None may come before the timeout."""
        if not self._events:
            self._wakeup.acquire(timeout=timeout_s)
        return self._events.popleft() if self._events else None

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """While there are no ranks: drop earlier events, and raise Interrupted on a signal."""
        self._raises_on_signal = True
        try:
            for event in [self._events.popleft() for _ in range(len(self._events))]:
                if event["kind"] == "signal":
                    raise Interrupted(event["signal"])
                if event["kind"] == "warned":
                    self.put(event)
            yield
        finally:
            self._raises_on_signal = False

    def _on_signal(self, number: int, _: object) -> None:
        if self._raises_on_signal:
            self._raises_on_signal = False
            raise Interrupted(number)
        self.put({"kind": "signal", "signal": number})

    def _read_rank(self, connection: Connection) -> None:
        with suppress(OSError):
            while True:
                if is_one_of(FROM_RANKS, message := connection.receive()[0]):
                    self.put(message)
                else:  # The rank may run another version of dtf, in a container of its own.
                    get_logger().debug("Passing over a rank's message: %.200r", message)
        connection.close()

    @contextmanager
    def signals(self) -> Iterator[None]:
        """Turn this process's signals into events for the duration of the block."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # For nohup.
                        before = signal.signal(number, self._on_signal)
                        stack.callback(signal.signal, number, before or signal.SIG_DFL)
                before = signal.signal(WARNING, lambda *_: self.put({"kind": "warned"}))
                stack.callback(signal.signal, WARNING, before or signal.SIG_DFL)
            yield

    @contextmanager
    def channel(self) -> Iterator[str]:
        """Queue the messages that ranks send to a Unix socket. Yields its path, which is private to this user."""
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
                        threading.Thread(target=self._read_rank, args=(connection,), daemon=True).start()

            threading.Thread(target=accept, daemon=True).start()
            yield f"{folder}/channel"
