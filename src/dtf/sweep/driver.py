"""Runs a sweep: it carries out the state machine's decisions, and tells it how each trial has ended."""

import hashlib
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from dtf.cluster.hosts import list_some
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.loop.pause import PAUSE_AT
from dtf.record.masking import mask_text
from dtf.record.reader import PAUSED
from dtf.sweep import results, workdir
from dtf.sweep.halving import Result, Trial
from dtf.sweep.runners.base import Ending, Order, Runner
from dtf.sweep.samplers import Sampler
from dtf.sweep.space import fill
from dtf.sweep.store import Sweep

#: If this many trials log other metrics, and none has logged the sweep's, its name is taken to be wrong.
_MOST_WITHOUT_METRIC = 3

log = get_logger()


class Driver:
    """Starts and watches trials until the sweep is over. Each change is saved before anything follows from it."""

    def __init__(self, sweep: Sweep, sampler: Sampler, runner: Runner) -> None:
        self._sweep, self._search, self._sampler, self._runner = sweep, sweep.search, sampler, runner
        self._without_metric = 0
        self._has_warned_of_plain_loop = False

    def run(self) -> None:
        """Run what is left of the sweep. After an interrupt or an error it can be run again."""
        self._sampler.open(self._sweep.directory, self._sweep.settings.mode, self._search.trials)
        with _interrupted_by_signals():
            try:
                self._collect(was_stopped=True)
                while not self._search.is_over:
                    self._decide()
                    self._start()
                    time.sleep(self._runner.pause_s)
                    self._collect(was_stopped=False)
            except BaseException as error:
                if (running := self._running()) and self._runner.leave(running):
                    with suppress(DtfError, OSError):
                        self._collect(was_stopped=True)
                if isinstance(error, OSError):
                    raise DtfError(f"The sweep cannot go on: {error}. Mend that, and repeat the command.") from None
                if isinstance(error, KeyboardInterrupt):
                    log.info("To go on with the sweep, repeat the command.")
                raise
        workdir.remove_mirrors(self._sweep.directory)

    def _decide(self) -> None:
        """Choose new trials, and promote paused ones."""
        search = self._search
        lacking = search.lacking(self._runner.slots if self._sampler.is_adaptive else search.total)
        for _ in range(lacking):
            search.add(self._sampler.choose(search.trials))
        if promoted := search.promote():
            goal = search.pause_at(promoted[0]) or "the end"
            log.info("Going on to %s: %s.", goal, list_some([trial.name for trial in promoted], 20))
        if lacking or promoted:
            self._sweep.save()

    def _start(self) -> None:
        if not (orders := [self._order(trial) for trial in self._search.to_start(self._runner.slots)]):
            return
        for order in orders:
            for stale in (
                *(run / PAUSED for run in results.runs_of(order.folder)),
                *results.failure_logs(order.folder),
            ):
                stale.unlink(missing_ok=True)
        for jobs in self._runner.start(orders):
            for number, job in jobs.items():
                self._search.note_start(self._search.trials[number], job)
            self._sweep.save()

    def _order(self, trial: Trial) -> Order:
        command, pause_at = fill(self._sweep.settings.command, trial.params), self._search.pause_at(trial)
        key = hashlib.sha256(f"{self._sweep.id} {trial.number} {trial.starts}".encode()).hexdigest()[:32]
        return Order(trial, self._sweep.folder(trial), command, {PAUSE_AT: pause_at or ""}, key)

    def _running(self) -> list[Order]:
        return [self._order(trial) for trial in self._search.in_state("running")]

    def _collect(self, *, was_stopped: bool) -> None:
        """Take in the trials that have ended. `was_stopped` if whatever has broken off did so with the sweep."""
        running = self._running()
        for number, ending in (self._runner.poll(running) if running else {}).items():
            trial = self._search.trials[number]
            reading = results.read(self._sweep.folder(trial), self._sweep.settings.metric)
            trial.directory = os.path.relpath(reading.directory, self._sweep.directory)
            result = self._judge(trial, ending, reading, was_stopped=was_stopped)
            self._search.note_result(trial, result)
            self._sweep.save()
            self._report(trial, result)
            if (ending.code == 0 or reading.is_paused) and reading.names and reading.value is None and not was_stopped:
                self._note_missing_metric(result)

    def _judge(self, trial: Trial, ending: Ending, reading: results.Reading, *, was_stopped: bool) -> Result:
        folder, metric = self._sweep.folder(trial), self._sweep.settings.metric
        if ending.how != "exited" and was_stopped:
            return Result("stopped", step=reading.step)
        if ending.how == "lost":
            return Result("lost", step=reading.step, reason=ending.reason)
        if ending.code != 0 and not reading.is_paused:  # A wrapper may turn a pause into any exit code.
            reason = mask_text(results.exception_of(folder) or ending.reason, self._order(trial).command)
            return Result("failed", step=reading.step, reason=reason)
        for path in results.failure_logs(folder):  # A launcher within the command takes a pause for a failure.
            path.unlink()
        if reading.value is not None:
            return Result("paused" if reading.is_paused else "done", reading.value, reading.step)
        if not reading.names:
            reason = "it left no metrics in its folder. Use a Run or a History, with no directory= or a relative one"
        elif reading.is_paused:
            reason = f"it logged no {metric} before its rung, only {list_some(reading.names, 20)}"
        else:
            reason = f"it logged no {metric}, only {list_some(reading.names, 20)}"
        return Result("failed", step=reading.step, reason=reason)

    def _note_missing_metric(self, result: Result) -> None:
        self._without_metric += 1
        has_no_value = not any(trial.values for trial in self._search.trials)
        if self._without_metric >= _MOST_WITHOUT_METRIC and has_no_value and not self._search.is_over:
            fix = "Name another --metric, or later --rungs." if self._search.rungs else "Name another --metric."
            raise UsageError(f"No trial can be ranked. Of the last one: {result.reason}. {fix}")

    def _report(self, trial: Trial, result: Result) -> None:
        label = f"{trial.name} ({' '.join(f'{name}={value}' for name, value in trial.params.items())})"
        if trial.state == "failed":
            log.warning("%s failed: %s.", label, trial.reason.rstrip("."))
        elif result.how == "lost":
            log.warning("%s broke off, and starts again: %s.", label, result.reason)
        elif result.how != "stopped":
            metric = self._sweep.settings.metric
            log.info("%s is %s after %s steps, with %s %.6g.", label, trial.state, trial.step, metric, trial.value)
        is_past_rung = trial.state == "done" and (self._search.pause_at(trial) or "").endswith("%")
        if is_past_rung and not self._has_warned_of_plain_loop:
            self._has_warned_of_plain_loop = True
            log.warning("%s has ended without pausing at its rung. Only a dtf.Run can stop early.", trial.name)


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Let SIGTERM and a closed terminal end the sweep as Ctrl-C does."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
