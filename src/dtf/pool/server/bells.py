"""Long polls wait here."""

import asyncio
from contextlib import suppress
from weakref import WeakValueDictionary


class Bells:
    def __init__(self) -> None:
        self._events: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    async def wait(self, name: str, timeout_s: float) -> None:
        event = self._events.setdefault(name, asyncio.Event())
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(event.wait(), timeout_s)

    def ring(self, *names: str) -> None:
        """Nobody wakes before the caller next awaits, so it may ring inside its transaction."""
        for name in names:
            if event := self._events.pop(name, None):
                event.set()

    def ring_all(self) -> None:
        self.ring(*self._events)
