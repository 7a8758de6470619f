"""Signals that ask a run to save and leave."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# A wrapper such as `uv run` passes on a Ctrl-C that the rank has had already.
_ECHO_S = 0.3
_GRACE_S = 0.5
_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGUSR1: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class PendingSignal:
    """Remembers a signal until the loop can act on it. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        #: The signal that has come and has not been acted on, or 0.
        self.signal = 0
        self._since = 0.0

    def receive(self, number: int, _: object) -> None:
        """The signal handler."""
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_S:
            self.signal = 0
            raise KeyboardInterrupt


@contextmanager
def watching() -> Iterator[PendingSignal]:
    """Hold back SIGTERM, SIGUSR1 and a first Ctrl-C, except those that the script handles itself."""
    pending = PendingSignal()
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _DEFAULTS:
                    if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                        stack.callback(signal.signal, number, signal.signal(number, pending.receive))
            yield pending
    except BaseException as error:
        # Out of a Run's loop, an exception looks like a break. It gets a moment in which to show itself.
        if pending.signal and not isinstance(error, Exception):
            timer = threading.Timer(_GRACE_S, os.kill, (os.getpid(), pending.signal))
            timer.daemon = True
            timer.start()
        raise
    if pending.signal:  # It came too late for the loop, but the script must still not go on.
        signal.raise_signal(pending.signal)


_masks: dict[int, Any] = {}


def _before_fork() -> None:
    # Blocked, since Python forgets a signal that reaches a child before it has finished starting.
    _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop(threading.get_ident()))


def _in_child() -> None:
    """A forked child, such as a pool's worker, must stay stoppable."""
    for number, default in _DEFAULTS.items():
        if isinstance(getattr(signal.getsignal(number), "__self__", None), PendingSignal):
            signal.signal(number, default)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
