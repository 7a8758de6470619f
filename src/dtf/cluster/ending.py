"""Tells exit handlers whether this process is failing. Python does not, so `watch_exit` wraps `sys.exit`."""

import functools
import sys
from typing import Any, NoReturn

_codes: list[Any] = []


@functools.cache
def watch_exit() -> None:
    """From now on, `is_failing` also knows of `sys.exit`."""
    real_exit = sys.exit

    def note_exit(code: Any = None) -> NoReturn:
        _codes[:] = [code]
        real_exit(code)

    sys.exit = note_exit


def is_failing() -> bool:
    """Whether the process is ending by an exception, or with an exit code other than 0."""
    return (hasattr(sys, "last_value") and not hasattr(sys, "ps1")) or any(_codes)
