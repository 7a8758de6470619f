"""Names for stretches of a step, in a profile's trace. They cost nothing while none is being taken."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

STEP, DATA, WAITING, SAVING = "dtf: step", "dtf: data", "dtf: waiting for other ranks", "dtf: saving"

#: The profiler's own way to name a stretch, while it records.
recorder: Callable[[str], AbstractContextManager[Any]] | None = None
_NOTHING = nullcontext()


def span(name: str) -> AbstractContextManager[Any]:
    return recorder(name) if recorder else _NOTHING
