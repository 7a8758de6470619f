"""Long polls wait here."""

import asyncio


class Bells:
    def __init__(self) -> None:
        self._waiting: dict[str, set[asyncio.Future[bool]]] = {}

    async def wait(self, name: str, timeout_s: float) -> bool:
        """Whether it rang. A time-out raises nothing, as a thousand tracebacks a minute keep the collector busy."""
        loop = asyncio.get_running_loop()
        self._waiting.setdefault(name, set()).add(answer := loop.create_future())
        timer = loop.call_later(timeout_s, _answer, answer, False)
        try:
            return bool(await answer)
        finally:
            timer.cancel()
            self._waiting[name].remove(answer)
            if not self._waiting[name]:
                del self._waiting[name]

    def ring(self, *names: str) -> None:
        """Nobody wakes before the caller next awaits, so it may ring inside its transaction."""
        for name in names:
            for answer in self._waiting.get(name, ()):
                _answer(answer, True)

    def ring_all(self) -> None:
        self.ring(*self._waiting)


def _answer(answer: "asyncio.Future[bool]", has_rung: bool) -> None:
    if not answer.done():
        answer.set_result(has_rung)
