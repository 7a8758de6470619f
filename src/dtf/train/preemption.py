"""Signals that ask a run to save and leave."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# A wrapper such as `uv run` passes on a Ctrl-C that the rank has had already.
_ECHO_S = 0.3


class Notice:
    def __init__(self) -> None:
        #: The signal that has come and has not been acted on, or 0.
        self.signal = 0
        self._since = 0.0

    def _receive(self, number: int, _: object) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_S:
            self.signal = 0
            raise KeyboardInterrupt


@contextmanager
def watching() -> Iterator[Notice]:
    """Hold back SIGTERM, SIGUSR1 and a first Ctrl-C, except those that the script handles itself."""
    notice = Notice()
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                    if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                        stack.callback(signal.signal, number, signal.signal(number, notice._receive))
            yield notice
    finally:
        if notice.signal:  # It came too late for the loop, but the script must still not go on.
            signal.raise_signal(notice.signal)
