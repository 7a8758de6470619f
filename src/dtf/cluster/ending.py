"""How this process is ending, for exit handlers, which Python does not tell."""

import functools
import sys
from typing import Any, NoReturn

_codes: list[Any] = []


@functools.cache
def watch_exit() -> None:
    """From now on, `is_failing` also knows of `sys.exit`."""
    leave = sys.exit

    def note_exit(code: Any = None) -> NoReturn:
        _codes[:] = [code]
        leave(code)

    sys.exit = note_exit


def is_failing() -> bool:
    """Whether it is by an exception, or with an exit code other than 0."""
    return (hasattr(sys, "last_value") and not hasattr(sys, "ps1")) or any(_codes)
