"""History: each step's metrics, averaged over ranks, on disk and on the terminal."""

import atexit
import itertools
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtf import rundir
from dtf.errors import UsageError, require_int
from dtf.link import control
from dtf.link.channel import ELASTIC
from dtf.link.rounds import ISLAND_RANK
from dtf.log import get_logger, launcher_rank, terminal_columns
from dtf.metrics import jsonl, traffic
from dtf.metrics.plot import plot
from dtf.metrics.progress import Progress
from dtf.metrics.stragglers import Stragglers
from dtf.metrics.values import Entry, average, capture, ready, resolve

# Ranks train in lockstep, so one that is this many steps behind with its values is not logging at all.
_MOST_OPEN_STEPS = 256
_FAREWELL_S = 2.0

log = get_logger()
_numbers = itertools.count()


class History:
    """Writes `metrics.jsonl`, shows progress towards `steps`, and plots the loss when it is closed.

    Create it on every rank, after `dtf.init()`. `Run` has one of its own.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None, *, steps: int | None = None) -> None:
        self.directory: Path = rundir.claim(directory, "metrics")
        self._job = control.current()
        self._topic = f"history {next(_numbers)}"
        self._writes = self._job.rank == 0 and (launcher_rank() == 0 or ISLAND_RANK in os.environ)
        self._step: int | None = None
        self._entries: list[Entry] = []
        self._in_flight: deque[tuple[int, list[Entry]]] = deque()
        self._meter = traffic.Meter()
        self._measured: list[Entry] = []
        self._closed, self._plots = False, True
        # What follows is used by rank 0 alone.
        self._open: dict[int, list[Entry]] = {}
        self._waits_s: dict[int, dict[int, float]] = {}
        self._stragglers: Stragglers | None = Stragglers()
        self._reached = [-1] * self._job.size
        self._written = -1
        self._writer = jsonl.Writer(self.directory / jsonl.NAME)
        self._progress = Progress(steps)
        self._clock = time.monotonic()
        atexit.register(self.close)

    def log(self, step: int, /, **values: Any) -> None:
        """Add values to a step's record, which is written once a later step is logged. It never waits."""
        require_int("step", step, 0)
        if self._closed:
            raise UsageError("This History is closed. Create another to log more steps.")
        if self._step is not None and step < self._step:
            raise UsageError(f"Step {step} was logged after step {self._step}. Log steps in order.")
        if step != self._step:
            self._seal()
            self._merge(look=True)
            self._measure()
        self._step = int(step)
        self._entries += [(name, capture(value), 1) for name, value in values.items()]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The records in `metrics.jsonl`, those of earlier launches included."""
        return jsonl.read(self.directory / jsonl.NAME)

    def close(self) -> None:
        """Write what is left and plot the loss."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._seal(wait=True)
        self._job.post(self._topic, [sys.maxsize, []])
        # Not a meeting, as this also runs when one rank alone leaves with an exception.
        deadline = time.monotonic() + _FAREWELL_S
        while self._writes and self._merge(look=True) < sys.maxsize and time.monotonic() < deadline:
            time.sleep(0.001)
        self._reached = [sys.maxsize]
        self._merge()
        self._writer.close()
        self._progress.close()
        if self._plots and self._written >= 0 and launcher_rank() == 0 and log.isEnabledFor(logging.INFO):
            self._plot()

    def __enter__(self) -> "History":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A plot would only stand between a failure and its cause, and an elastic job leaves for each change of size.
        self._plots = kind is None or (kind is SystemExit and not os.environ.keys() & {ELASTIC, ISLAND_RANK})
        self.close()

    def _add(self, step: int, entries: list[Entry]) -> None:
        """Log a whole step at once, from captured values with their weights."""
        self._step, self._entries = step, entries or [("step", step, 1)]  # Rank 0 waits to hear from each.
        self._measure()
        self._seal()
        self._merge()

    def _measure(self) -> None:
        """The time and the traffic since the step before."""
        now = time.monotonic()
        self._measured = self._meter.take() + [("seconds", round(now - self._clock, 6), 1)] * self._writes
        self._clock = now

    def _flush(self) -> None:
        """On every rank: return once all steps so far are in the file."""
        self._seal(wait=True)
        self._job.meet("the writing of metrics", None, lambda _: self._merge())

    def _seal(self, wait: bool = False) -> None:
        if self._step is not None and self._entries:
            logged = {name for name, _, _ in self._entries}
            self._entries += [entry for entry in self._measured if entry[0] not in logged]
            self._in_flight.append((self._step, self._entries))
            self._entries, self._measured = [], []
        while self._in_flight and (wait or ready(self._in_flight[0][1])):
            step, entries = self._in_flight.popleft()
            self._job.post(self._topic, [step, resolve(entries)])

    def _merge(self, look: bool = False) -> int:
        """Write the steps that every rank has reported, and return the last such step."""
        for rank, (step, entries) in self._job.collect(self._topic, look=look and self._job.rank == 0):
            self._reached[rank] = step
            if entries and step > self._written:
                self._open.setdefault(step, []).extend(entries)
                waits = [value for name, value, _ in entries if name == "wait_seconds" and type(value) is float]
                self._waits_s.setdefault(step, {}).update((rank, wait_s) for wait_s in waits)
        complete = min(self._reached)
        while self._open and ((step := min(self._open)) <= complete or len(self._open) > _MOST_OPEN_STEPS):
            record = {"step": step, **average(self._open.pop(step))}
            record["step"] = step
            waits_s, step_s = self._waits_s.pop(step), record.get("seconds")
            if self._stragglers and isinstance(step_s, float) and (warning := self._stragglers.note(waits_s, step_s)):
                log.warning("%s", warning)
            if self._writes:
                self._written = step
                self._writer.write(record)
                self._progress.update(record)
        return complete

    def _plot(self) -> None:
        points = [(record["step"], record["loss"]) for record in self if isinstance(record.get("loss"), int | float)]
        if len(points) > 1:
            steps, losses = zip(*points, strict=True)
            # Training must not fail for its picture: a cluster's own Python may lack plotext, or UTF-8.
            with suppress(ImportError, UnicodeError):
                print(plot("loss", steps, losses, min(terminal_columns() or 80, 100)), file=sys.stderr)
