"""Wakes long polls."""

import asyncio
from weakref import WeakValueDictionary


class Notifier:
    """Lets requests wait until a topic, such as a job's id, is notified."""

    def __init__(self) -> None:
        #: All who wait on a topic share one future, which lasts only as long as they wait.
        self._futures = WeakValueDictionary[str, asyncio.Future[None]]()

    async def wait(self, topic: str, timeout_s: float) -> bool:
        """Returns whether a notification came in time."""
        notified = self._futures.setdefault(topic, asyncio.Future())
        await asyncio.wait([notified], timeout=timeout_s)
        return notified.done()

    def notify(self, *topics: str) -> None:
        """Wake all who wait on these topics. None runs before the caller awaits, so this is safe in a transaction."""
        for topic in topics:
            if notified := self._futures.pop(topic, None):
                notified.set_result(None)

    def notify_all(self) -> None:
        """Wake every waiter."""
        self.notify(*self._futures)
