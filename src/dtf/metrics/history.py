"""History: each step's metrics, averaged over ranks, on disk and on the terminal."""

import atexit
import itertools
import logging
import math
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from functools import cached_property
from typing import Any

from dtf import rundir
from dtf.cluster.ending import is_failing
from dtf.errors import UsageError, require_int
from dtf.link import control
from dtf.link.channel import ELASTIC
from dtf.link.rounds import ISLAND_RANK
from dtf.log import get_logger, launcher_rank
from dtf.metrics import gauges, jsonl, traffic
from dtf.metrics.columns import EVENT, SPREAD, TOTAL, number_in
from dtf.metrics.progress import Progress
from dtf.metrics.records import Records, find
from dtf.metrics.stragglers import Stragglers
from dtf.metrics.trackers import Mirrors, Trackers, choose
from dtf.metrics.values import Entry, average, capture, is_plain, ready, resolve, rounded, spread

# Ranks train in lockstep, so one that is this many steps behind with its values is not logging at all.
_MOST_OPEN_STEPS = 256
_FAREWELL_S = 2.0
#: Quicker steps are merged several at a time, which is cheaper, as that code is then in the CPU's cache.
_MERGE_EVERY_S = 0.05

log = get_logger()
_numbers = itertools.count()
_unclosed: list["History"] = []


def write_drafts(occasion: str) -> None:
    """On every rank, before a checkpoint: a run that resumes from it will not log the steps before it again."""
    job = control.current()
    histories = [history for history in _unclosed if history._job is job]

    def write(sent: list[dict[str, Any]]) -> None:
        for history in histories:
            history._write_drafts({rank: it[history._topic] for rank, it in enumerate(sent) if history._topic in it})

    job.meet(occasion, {history._topic: history._draft() for history in histories}, write)


class History(Records):
    """Writes `metrics.jsonl`, shows progress towards `steps`, and plots the loss when it is closed.

    Create it on every rank, after `dtf.init()` if there are several. `Run` has one of its own. `trackers` names where
    it is mirrored: "wandb", "tensorboard", or "auto" for W&B if that is set up.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, *, steps: int | None = None, trackers: Trackers = None
    ) -> None:
        self._trackers = choose(trackers)
        # Islands may have unlike devices, of which each knows only its own.
        self._peak_flops = None if ISLAND_RANK in os.environ else gauges.peak_flops()
        super().__init__(rundir.claim(directory, "metrics"))
        self._job = control.current()
        self._topic = f"history {next(_numbers)}"
        self._writes = self._job.rank == 0 and (launcher_rank() == 0 or ISLAND_RANK in os.environ)
        self._step: int | None = None
        self._entries: list[Entry] = []
        self._in_flight: deque[tuple[int, list[Entry]]] = deque()
        self._meter, self._gauges = traffic.Meter(), gauges.Gauges()
        self._measured: list[Entry] = []
        self._closed, self._plots = False, True
        self._has_failed: bool | None = False
        # What follows is used by rank 0 alone.
        self._open: dict[int, dict[int, list[Entry]]] = {}
        self._stragglers: Stragglers | None = Stragglers()
        self._reached = [-1] * self._job.size
        self._written, self._total, self._has_diverged = -1, steps, False
        self._writer = jsonl.Writer(self.directory / jsonl.NAME)
        self._mirrors: Mirrors | None = None
        self._progress = Progress(steps)
        self._clock, self._merged_at = time.monotonic(), -math.inf
        atexit.register(self.close)
        _unclosed.append(self)

    @staticmethod
    def open(directory: str | os.PathLike[str]) -> Records:
        """Any run's metrics, only to read: it may be running still."""
        return find(directory)

    def log(self, step: int, /, **values: Any) -> None:
        """Add values to a step's record, which is written once a later step is logged. It never waits."""
        if type(step) is not int or step < 0:
            step = require_int("step", step, 0)
        if self._closed:
            raise UsageError("This History is closed. Create another to log more steps.")
        if self._step is not None and step < self._step:
            raise UsageError(f"Step {step} was logged after step {self._step}. Log steps in order.")
        if step != self._step:
            self._seal()
            self._merge(look=True)
            self._measure()
        self._step = step
        self._entries += [(name, capture(value), 1) for name, value in values.items()]

    def close(self) -> None:
        """Write what is left and plot the loss."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        _unclosed.remove(self)
        self._seal(wait=True)
        self._job.post(self._topic, [sys.maxsize, []])
        # Not a meeting, as this also runs when one rank alone leaves with an exception.
        deadline = time.monotonic() + _FAREWELL_S
        while self._writes and self._merge(look=True) < sys.maxsize and time.monotonic() < deadline:
            time.sleep(0.001)
        self._reached = [sys.maxsize] * self._job.size
        self._merge()
        self._writer.close()
        self._progress.close()
        if self._mirrors:
            self._mirrors.close(has_failed=is_failing() or self._has_failed)
        if self._plots and self._written >= 0 and launcher_rank() == 0 and log.isEnabledFor(logging.INFO):
            self._plot()

    def __enter__(self) -> "History":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A plot would only stand between a failure and its cause, and an elastic job leaves for each change of size.
        self._plots = kind is None or (kind is SystemExit and not os.environ.keys() & {ELASTIC, ISLAND_RANK})
        self._has_failed = None if kind is GeneratorExit else kind not in (None, SystemExit)
        self.close()

    def _write_ahead_of(self, reader: Records) -> None:
        """Before the loop's own thread reads, so that it never finds less for steps being quick."""
        thread = threading.current_thread()
        reader._catch_up = lambda: self._closed or threading.current_thread() is not thread or self._merge()

    def _add(self, step: int, entries: list[Entry]) -> None:
        """Log a whole step at once, from captured values with their weights."""
        self._step, self._entries = step, entries or [("step", step, 1)]  # Rank 0 waits to hear from each.
        self._measure()
        self._seal(hold=True)  # The meeting at the end of the step follows.
        if self._clock - self._merged_at >= _MERGE_EVERY_S:
            self._merged_at = self._clock
            self._merge()

    def _measure(self) -> None:
        """The time and the traffic since the step before, and the state of the device."""
        now = time.monotonic()
        self._measured = self._meter.take() + self._gauges.read(now)
        if self._writes:
            self._measured.append(("seconds", round(now - self._clock, 6), 1))
        self._clock = now

    def _leave_out_pause(self) -> None:
        self._clock = time.monotonic()

    def _flush(self) -> None:
        """On every rank: return once all steps so far are in the file."""
        self._seal(wait=True)
        self._job.meet("the writing of metrics", None, lambda _: self._merge())

    def _draft(self) -> tuple[int | None, list[Entry]]:
        """The current step so far. It stays open, as the script may log more of it."""
        self._post(wait=True, hold=True)
        return self._step, resolve(self._with_measured()) if self._entries else []

    def _write_drafts(self, drafts: dict[int, tuple[int, list[Entry]]]) -> None:
        self._merge()
        steps = {step: dict(by_rank) for step, by_rank in self._open.items()}
        for rank, (step, entries) in drafts.items():
            if entries and step > self._written:
                steps.setdefault(step, {})[rank] = entries
        if not (self._writes and steps):
            return
        *earlier, newest = (self._record(step, steps[step]) for step in sorted(steps))
        for record in earlier:  # They were waiting for ranks that, as they have come this far, do not log them.
            self._open.pop(record["step"], None)
            self._write(record)
        if self._written < 0:
            self._mark_as_first(newest)
        self._writer.write_draft(newest)

    def _seal(self, wait: bool = False, hold: bool = False) -> None:
        if self._step is not None and self._entries:
            self._in_flight.append((self._step, self._with_measured()))
            self._entries, self._measured = [], []
        self._post(wait, hold)

    def _post(self, wait: bool, hold: bool) -> None:
        while self._in_flight:
            step, entries = self._in_flight[0]
            if not is_plain(entries):
                if not (wait or ready(entries)):
                    break
                entries = resolve(entries)
            self._in_flight.popleft()
            self._job.post(self._topic, [step, entries], hold=hold)

    def _with_measured(self) -> list[Entry]:
        logged = {name for name, _, _ in self._entries}
        return self._entries + [entry for entry in self._measured if entry[0] not in logged]

    def _merge(self, look: bool = False) -> int:
        """Write the steps that every rank has reported, and return the last such step."""
        for rank, (step, entries) in self._job.collect(self._topic, look=look and self._job.rank == 0):
            self._reached[rank] = step
            if entries and step > self._written:
                self._open.setdefault(step, {}).setdefault(rank, []).extend(entries)
        complete = min(self._reached)
        while self._open and ((step := min(self._open)) <= complete or len(self._open) > _MOST_OPEN_STEPS):
            by_rank = self._open.pop(step)
            record = self._record(step, by_rank)
            if self._stragglers and len(by_rank) > 1 and isinstance(step_s := record.get("seconds"), float):
                waits = ((rank, entry) for rank, entries in by_rank.items() for entry in entries)
                waits_s = {rank: it for rank, (name, it, _) in waits if name == "wait_seconds" and type(it) is float}
                if warning := self._stragglers.note(waits_s, step_s):
                    log.warning("%s", warning)
            if self._writes:
                self._write(record)
        return complete

    def _record(self, step: int, by_rank: dict[int, list[Entry]]) -> dict[str, Any]:
        record = {"step": step, **average([entry for rank in sorted(by_rank) for entry in by_rank[rank]])}
        record["step"] = step
        if (seconds := number_in(record, "seconds") or 0) > 1e-9:
            for name, rate in (("samples", "samples_per_second"), ("tokens", "tokens_per_second")):
                if (count := number_in(record, name)) is not None:
                    record.setdefault(rate, rounded(count / seconds))
            if self._peak_flops and (flops := number_in(record, "flops")) is not None:
                record.setdefault("mfu", rounded(flops / seconds / self._peak_flops / self._job.size))
        if len(by_rank) > 1 and (differing := spread(by_rank.values())):
            record[SPREAD] = differing
        return record

    def _write(self, record: dict[str, Any]) -> None:
        is_first, self._written = self._written < 0, record["step"]
        if is_first:
            self._mark_as_first(record)
        if record.get("loss", 0) is None and not self._has_diverged:
            self._has_diverged = True
            log.warning("The loss of step %d is not a finite number.", record["step"])
        self._writer.write(record)
        self._progress.update(record)
        if is_first and self._trackers and launcher_rank() == 0:
            self._mirrors = Mirrors(self._trackers, self.directory, record["step"])

    def _mark_as_first(self, record: dict[str, Any]) -> None:
        if self._total is not None:
            record[TOTAL] = self._total
        if self._has_forerunner:
            record.setdefault(EVENT, f"{'Resumed' if record['step'] else 'Restarted'} on {self._job.size} rank(s)")

    @cached_property
    def _has_forerunner(self) -> bool:
        """Asked once, since this History's own drafts make the file too."""
        return (self.directory / jsonl.NAME).exists()

    def _unwritten(self) -> list[dict[str, Any]]:
        """With other ranks, a step's record is not known before it is written."""
        if self._job.size > 1:
            return []
        steps = [*self._in_flight, *[(self._step or 0, self._with_measured())] * bool(self._entries)]
        return [self._record(step, {0: resolve(entries)}) for step, entries in steps]

    def _plot(self) -> None:
        # Training must not fail for its picture: a cluster's own Python may lack plotext, or UTF-8.
        with suppress(ImportError, UnicodeError):
            from dtf.metrics.plot import to_text

            try:
                if len((table := jsonl.table(self.directory / jsonl.NAME, is_complete=False)).curve("loss")[0]) > 1:
                    print(to_text({"": table}, ["loss"]), file=sys.stderr)
            except UsageError as error:
                log.warning("%s", error)
