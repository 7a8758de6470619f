"""History: each step's metrics, averaged over ranks, on disk and on the terminal.

A step's values pass through three stages, so that logging waits for neither a device nor another rank. A rank holds
them until its device has computed them, and then sends them to rank 0; the control plane's relays merge them on the
way. Rank 0 holds them until every rank has reached that step, and then writes one averaged record.
"""

import atexit
import itertools
import logging
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from dtf import renames, rundir
from dtf.cluster.ending import is_failing
from dtf.errors import UsageError, require_int
from dtf.log import get_logger, launcher_rank
from dtf.metrics import gauges, jsonl, merging, traffic
from dtf.metrics.columns import EVENT, SPREAD, TOTAL, number_in
from dtf.metrics.merging import StepValues
from dtf.metrics.progress import Progress
from dtf.metrics.records import Records, find
from dtf.metrics.stragglers import Stragglers
from dtf.metrics.trackers import Mirrors, Trackers, choose
from dtf.metrics.values import Entry, average, capture, ready, resolve, rounded
from dtf.record.settings import of_config
from dtf.record.writer import writer_of
from dtf.rpc import control, tree
from dtf.rpc.channel import ELASTIC, ISLAND_RANK

# Ranks train in lockstep, so one that is this many steps behind with its values is not logging at all.
_MOST_UNMERGED_STEPS = 256
#: How long rank 0 waits for the other ranks' last values, as does a relay that is failing.
_CLOSE_TIMEOUT_S = 2.0
#: Any other relay waits longer: rank 0 may close much later, and gets the values of the ranks below only through it.
_RELAY_CLOSE_TIMEOUT_S = 30.0
#: Quicker steps are merged several at a time, which is cheaper, as that code is then in the CPU's cache.
_MERGE_EVERY_S = 0.05
#: A run has diverged when this many losses in a row are not finite, even if it skips those steps.
MOST_BAD_STEPS = 20

log = get_logger()
_history_ids = itertools.count()
_unclosed: list["MetricsRecorder"] = []
_bad_steps: list[int] = []


def bad_steps() -> list[int]:
    """On rank 0, the latest steps in a row whose loss was not finite. It never waits for a device."""
    return _bad_steps


def write_drafts(occasion: str) -> None:
    """Writes the steps that are still being logged, since a run that resumes here will not log them again.

    Call it on every rank, before a checkpoint.
    """
    job = control.current()
    recorders = {recorder.topic: recorder for recorder in _unclosed if recorder.job is job}

    def write(sent: list[dict[str, Any]]) -> None:
        for topic, recorder in recorders.items():
            recorder.write_drafts({rank: drafts[topic] for rank, drafts in enumerate(sent) if topic in drafts})

    job.gather_and_broadcast(occasion, {topic: recorder.draft() for topic, recorder in recorders.items()}, write)


class History(Records):
    """Writes `metrics.jsonl`, shows progress towards `steps`, and plots the loss when it is closed.

    Create it on every rank, after `dtf.init()` if there are several. `Run` has one of its own. `trackers` names where
    it is mirrored: "wandb", "tensorboard", or "auto" for W&B if that is set up. `config` is a dict of settings to
    record with the run.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        steps: int | None = None,
        trackers: Trackers = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        config = of_config(config)
        self._recorder = MetricsRecorder(directory, steps, trackers)
        self._recorder.run_record.describe({"steps": steps}, config)
        super().__init__(self._recorder.initial_directory, self._recorder.unwritten)

    @property
    def last_step(self) -> int | None:
        """The latest step that this rank has logged to this History, if any."""
        return self._recorder.step

    @property
    def closed(self) -> bool:
        """Whether it is too late to log."""
        return self._recorder.is_closed

    @staticmethod
    def open(directory: str | os.PathLike[str]) -> Records:
        """Opens any run's metrics for reading, even while the run goes on."""
        return find(directory)

    def log(self, step: int, /, **values: Any) -> None:
        """Add values to a step's record, which is written once a later step is logged. It never waits."""
        self._recorder.log(step, values)

    def close(self) -> None:
        """Write what is left and plot the loss."""
        if not self.closed:
            self._recorder.run_record.end_by(sys.exc_info()[1])  # This may be a `finally` block.
        self._recorder.close()

    def __enter__(self) -> "History":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._recorder.note_exit(kind, error)
        self._recorder.close()


class MetricsRecorder:
    """Takes each rank's values through the three stages, for a `History` or a training loop."""

    def __init__(self, directory: str | os.PathLike[str] | None, steps: int | None, trackers: Trackers) -> None:
        self._trackers = choose(trackers)
        # Islands may have unlike devices, of which each knows only its own.
        self._peak_flops = None if ISLAND_RANK in os.environ else gauges.peak_flops()
        self.initial_directory = rundir.claim(directory, "metrics")
        self.run_record = writer_of(self.initial_directory)
        self.job, self.topic = control.current(), f"history {next(_history_ids)}"
        self.job.open_topic(self.topic, merging.merge_by_step)
        self._is_writer = self.job.rank == 0 and (launcher_rank() == 0 or ISLAND_RANK in os.environ)
        self._thread = threading.current_thread()
        self.step: int | None = None
        self._entries: list[Entry] = []
        self._in_flight: deque[tuple[int, list[Entry]]] = deque()
        self._meter, self._gauges = traffic.Meter(), gauges.Gauges()
        self._measured: list[Entry] = []
        self.is_closed, self._plots = False, True
        self._has_failed: bool | None = False
        self._was_interrupted = False
        # What follows is used by rank 0 alone.
        self._unmerged: dict[int, list[StepValues]] = {}
        self.stragglers: Stragglers | None = Stragglers()
        #: Called with each record, once it has been written.
        self.on_record: Callable[[dict[str, Any]], None] | None = None
        self._last_step_by_rank = [-1] * self.job.size
        self._last_written, self._total, self._has_warned = -1, steps, False
        _bad_steps.clear()
        self._writer = jsonl.Writer(self.initial_directory / jsonl.NAME)
        self._mirrors: Mirrors | None = None
        self._progress = Progress(steps)
        self._measured_at, self._merged_at = time.monotonic(), -math.inf
        atexit.register(self.close)
        _unclosed.append(self)

    def log(self, step: int, values: dict[str, Any]) -> None:
        """See `History.log`."""
        if type(step) is not int or step < 0:
            step = require_int("step", step, 0)
        if self.is_closed:
            raise UsageError("This History is closed. Create another to log more steps.")
        if self.step is not None and step < self.step:
            raise UsageError(f"Step {step} was logged after step {self.step}. Log steps in order.")
        if step != self.step:
            self.run_record.start()  # A Checkpointer's block may have ended before the last step.
            self._end_step()
            self._merge(look=True)
            self._measure()
        self.step = step
        self._entries += [(name, capture(value), 1) for name, value in values.items()]

    def close(self) -> None:
        """Write what is left and plot the loss."""
        if self.is_closed:
            return
        self.is_closed = True
        atexit.unregister(self.close)
        _unclosed.remove(self)
        self._end_step(wait=True)
        self.job.post(self.topic, StepValues(tree.only(self.job.rank), sys.maxsize, []), hold=True)
        # Not a collective, as this also runs when one rank alone leaves with an exception.
        self.job.close_topic(self.topic, self._close_timeout_s())
        self._merge()
        self._last_step_by_rank = [sys.maxsize] * self.job.size
        self._merge()
        _bad_steps.clear()
        self._writer.close()
        self._progress.close()
        if self._mirrors:
            self._mirrors.close(has_failed=is_failing() or self._has_failed)
        if self._plots and self._last_written >= 0 and launcher_rank() == 0 and log.isEnabledFor(logging.INFO):
            self._plot()

    def _close_timeout_s(self) -> float:
        if self.job.rank == 0:
            return _CLOSE_TIMEOUT_S if self._is_writer else 0
        return _CLOSE_TIMEOUT_S if self._was_interrupted or is_failing() else _RELAY_CLOSE_TIMEOUT_S

    def note_exit(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        """Before `close`: note the exception that has ended the loop, if any."""
        # A plot would only stand between a failure and its cause, and an elastic job leaves for each change of size.
        self._plots = kind is None or (kind is SystemExit and not os.environ.keys() & {ELASTIC, ISLAND_RANK})
        self._has_failed = None if kind is GeneratorExit else kind not in (None, SystemExit)
        self._was_interrupted = kind is not None
        self.run_record.end_by(error)

    def catch_up(self) -> list[dict[str, Any]]:
        """A loop's `Records.before_read`: in the loop's own thread, write the steps whose merge was put off."""
        if not self.is_closed and threading.current_thread() is self._thread:
            self._merge()
        return []

    def log_step(self, step: int, entries: list[Entry]) -> None:
        """Log a whole step at once, from captured values with their weights."""
        self.step, self._entries = step, entries or [("step", step, 1)]  # Rank 0 waits to hear from each.
        self._measure()
        self._end_step(hold=True)  # It is sent with the control message that ends the step.
        if self._measured_at - self._merged_at >= _MERGE_EVERY_S:
            self._merged_at = self._measured_at
            self._merge()

    def _measure(self) -> None:
        """Notes the time and the traffic since the step before, and the state of the device."""
        now = time.monotonic()
        self._measured = self._meter.take() + self._gauges.read(now)
        if self._is_writer:
            self._measured.append(("seconds", round(now - self._measured_at, 6), 1))
        self._measured_at = now

    def leave_out_pause(self) -> None:
        """Keeps the time since the last step out of the next step's `seconds`."""
        self._measured_at = time.monotonic()

    def flush(self) -> None:
        """On every rank: return once all steps so far are in the file."""
        self._end_step(wait=True)
        self.job.gather_and_broadcast("the writing of metrics", None, lambda _: self._merge())

    def draft(self) -> tuple[int | None, list[Entry]]:
        """The current step so far. It stays open, as the script may log more of it."""
        self._send_ready(wait=True, hold=True)
        return self.step, resolve(self._with_measured()) if self._entries else []

    def write_drafts(self, drafts: dict[int, tuple[int, list[Entry]]]) -> None:
        """On rank 0: writes every step that has values, and the newest as a draft that may yet be replaced."""
        self._merge()
        steps = {step: list(parts) for step, parts in self._unmerged.items()}
        for rank, (step, entries) in drafts.items():
            if entries and step > self._last_written:
                steps.setdefault(step, []).append(StepValues(tree.only(rank), step, entries))
        if not (self._is_writer and steps):
            return
        *earlier, newest = (self._record(step, steps[step]) for step in sorted(steps))
        for record in earlier:  # They were waiting for ranks that, as they have come this far, do not log them.
            self._unmerged.pop(record["step"], None)
            self._write(record, steps[record["step"]])
        if self._last_written < 0:
            self._mark_as_first(newest)
        self._writer.write_draft(newest)

    def _end_step(self, wait: bool = False, hold: bool = False) -> None:
        if self.step is not None and self._entries:
            self._in_flight.append((self.step, self._with_measured()))
            self._entries, self._measured = [], []
        self._send_ready(wait, hold)

    def _send_ready(self, wait: bool, hold: bool) -> None:
        """Sends rank 0 the steps whose values have left the device, or with `wait` all. `hold` defers the sending."""
        while self._in_flight:
            step, entries = self._in_flight[0]
            if not (wait or ready(entries)):
                break
            entries = resolve(entries)
            self._in_flight.popleft()
            self.job.post(self.topic, StepValues(tree.only(self.job.rank), step, entries), hold=hold)

    def _with_measured(self) -> list[Entry]:
        """The step's logged values, and dtf's own measurements under the names that the script has not used."""
        logged = {name for name, _, _ in self._entries}
        return self._entries + [entry for entry in self._measured if entry[0] not in logged]

    def _merge(self, look: bool = False) -> None:
        """Write the steps that every rank has reported."""
        for part in map(StepValues._make, self.job.collect(self.topic, look=look)):
            for start, stop in part.ranks:
                self._last_step_by_rank[start:stop] = [part.step] * (stop - start)
            if part.entries and part.step > self._last_written:
                self._unmerged.setdefault(part.step, []).append(part)
        complete = min(self._last_step_by_rank)
        while self._unmerged and (
            (step := min(self._unmerged)) <= complete or len(self._unmerged) > _MOST_UNMERGED_STEPS
        ):
            parts = self._unmerged.pop(step)
            record = self._record(step, parts)
            is_timed = len(parts) > 1 and isinstance(record.get("seconds"), float)
            if (
                self.stragglers
                and is_timed
                and (warning := self.stragglers.note(merging.waits_s(parts), record["seconds"]))
            ):
                log.warning("%s", warning)
            if self._is_writer:
                self._write(record, parts)

    def _record(self, step: int, parts: list[StepValues]) -> dict[str, Any]:
        """One step's record: the means over ranks, the rates that follow from them, and the spread across ranks."""
        record = {"step": step, **average(merging.entries_in(parts))}
        record["step"] = step
        if (seconds := number_in(record, "seconds") or 0) > 1e-9:
            for name, rate in (("samples", "samples_per_second"), ("tokens", "tokens_per_second")):
                if (count := number_in(record, name)) is not None:
                    record.setdefault(rate, rounded(count / seconds))
            if self._peak_flops and (flops := number_in(record, "flops")) is not None:
                record.setdefault("mfu", rounded(flops / seconds / self._peak_flops / self.job.size))
        if self.job.size > 1 and (differing := merging.spread(parts)):
            record[SPREAD] = differing
        return record

    def _write(self, record: dict[str, Any], parts: list[StepValues]) -> None:
        is_first, self._last_written = self._last_written < 0, record["step"]
        if is_first:
            self._mark_as_first(record)
        # A step of no weight has no loss, which is no sign of divergence.
        if any(name == "loss" and weight for part in parts for name, _, weight in part.entries):
            self._note_loss(record["step"], is_finite=record["loss"] is not None)
        self._writer.write(record)
        self._progress.update(record)
        if self.on_record:
            self.on_record(record)
        if is_first and self._trackers and launcher_rank() == 0:
            self._mirrors = Mirrors(self._trackers, renames.locate(self.initial_directory), record["step"])

    def _note_loss(self, step: int, *, is_finite: bool) -> None:
        if not is_finite:
            _bad_steps.append(step)
            if not self._has_warned:
                self._has_warned = True
                log.warning("The loss of step %d is not a finite number.", step)
        elif len(_bad_steps) < MOST_BAD_STEPS:  # Else the run ends, however late it asks.
            _bad_steps.clear()

    def _mark_as_first(self, record: dict[str, Any]) -> None:
        self._writer.for_server = self.run_record.note_first_step(record["step"])
        if self._total is not None:
            record[TOTAL] = self._total
        if self._is_continuation:
            record.setdefault(EVENT, f"{'Resumed' if record['step'] else 'Restarted'} on {self.job.size} rank(s)")

    @cached_property
    def _is_continuation(self) -> bool:
        """Whether an earlier launch wrote metrics here. Cached, since this History's own drafts make the file too."""
        return (renames.locate(self.initial_directory) / jsonl.NAME).exists()

    def unwritten(self) -> list[dict[str, Any]]:
        """The records that are not in the file yet. With several ranks, none is known before it is written."""
        if self.job.size > 1:
            return []
        steps = list(self._in_flight)
        if self._entries:
            steps.append((self.step or 0, self._with_measured()))
        return [self._record(step, [StepValues(tree.only(0), step, resolve(entries))]) for step, entries in steps]

    def _plot(self) -> None:
        # Training must not fail for its picture: a cluster's own Python may lack plotext, or UTF-8.
        with suppress(ImportError, UnicodeError):
            from dtf.metrics.plot import to_text

            try:
                table = jsonl.table(renames.locate(self.initial_directory) / jsonl.NAME, is_complete=False)
                steps, _ = table.curve("loss")
                if len(steps) > 1:
                    print(to_text({"": table}, ["loss"]), file=sys.stderr)
            except UsageError as error:
                log.warning("%s", error)
