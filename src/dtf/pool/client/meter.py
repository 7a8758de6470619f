"""A transfer's progress: a line that changes on a terminal, and one every few seconds anywhere else."""

import sys
import time

from dtf.log import get_logger, terminal_columns
from dtf.units import format_size


class Meter:
    def __init__(self, doing: str) -> None:
        self._doing, self._on_terminal = doing, terminal_columns() is not None
        self._began = self._shown_at = time.monotonic()
        #: The bytes that had to travel.
        self.total = 0

    def __call__(self, done: int, total: int) -> None:
        self.total, now = max(self.total, total), time.monotonic()
        if now - self._shown_at > (0.2 if self._on_terminal else 10):
            self._shown_at, rate = now, format_size(done / (now - self._began))
            text = f"{self._doing}: {format_size(done)} of {format_size(total)}, {rate}/s"
            if self._on_terminal:
                print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
            else:
                get_logger().info("%s", text)

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal and self._shown_at > self._began:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
