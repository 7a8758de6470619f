"""`on_bad_step`: what a run remembers about its losses and gradient norms, and what it tells the user about them."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from dtf.data.schedule import Schedule
from dtf.data.sources import RankBatch
from dtf.errors import Diverged, UsageError, require_int
from dtf.log import get_logger
from dtf.loop.spikes import MOST_SPIKES_IN_A_ROW, SpikeDetector, Values
from dtf.metrics.history import MOST_BAD_STEPS, bad_steps
from dtf.rpc import control
from dtf.rpc.channel import HAS_SPARES
from dtf.train.step_samples import StepSamples, StepSpan

OnBadStep = Literal["warn", "replay", "skip"]

#: In the loop's state in a checkpoint.
_KEY = "bad steps"
_WATCHED = re.compile(r"(loss|grad_norm)(_\d+)?")
#: Of bad steps that are not replayed, in one process.
_MOST_WARNINGS = 10
#: Without spares, a restart would only come back to the same host. So it waits for that host to have this many faults.
_MOST_FAULTS = 2
_ROLL_BACK = "give Run resume_from= with a checkpoint from before step {0}, and skip_steps=range(its step, {1})"

log = get_logger()


class Fault(NamedTuple):
    """The arguments of `report_faulty_hardware`."""

    rank: int
    reason: str


class BadStepMonitor:
    """Follows a run's losses and gradient norms.

    Under "warn" rank 0 alone does so, from the metrics, which arrive some steps late and cost nothing. Otherwise a
    `CheckedLoop` gives all ranks the values of each inner loop before the optimizer's step.
    """

    def __init__(
        self, mode: OnBadStep, spike_factor: float, skip_steps: Iterable[int], *, has_loss_scale: bool
    ) -> None:
        if mode not in get_args(OnBadStep):
            raise UsageError(f'on_bad_step must be "warn", "replay" or "skip", not {mode!r}.')
        if not isinstance(spike_factor, int | float) or not spike_factor >= 1:
            raise UsageError(f"spike_factor must be 1 or more, or math.inf to allow any spike, not {spike_factor!r}.")
        if not isinstance(skip_steps, Iterable):
            raise UsageError(f"skip_steps takes step numbers, as in [7] or range(900, 1000), not {skip_steps!r}.")
        self.mode, self._detector = mode, SpikeDetector(spike_factor)
        self.skip_steps = frozenset(require_int("Each of skip_steps", number, 0) for number in skip_steps)
        #: What all ranks must have been given alike, if the run leaves out or repeats inner loops.
        self.settings: dict[str, Any] = {}
        if mode != "warn" or self.skip_steps:
            self.settings = {"on_bad_step": mode, "spike_factor": spike_factor, "skip_steps": sorted(self.skip_steps)}
        #: Set once the run should go on without a host, after saving the running step.
        self.fault: Fault | None = None
        self._has_loss_scale = has_loss_scale
        self._faults = Counter[str]()
        self._span: StepSpan | None = None
        self._begins_data = True
        #: On rank 0 under "warn": the steps whose records have yet to come.
        self._unrecorded: dict[int, StepSamples] = {}
        self._warnings, self._was_bad = 0, False

    def resume(self, loop: Mapping[str, Any] | None) -> None:
        """Go on from a checkpoint's `loop` state. With None, the data begins anew."""
        self._begins_data = loop is None
        if stored := (loop or {}).get(_KEY):
            self._detector.load_state_dict(stored["history"])
            self._span = StepSpan(*stored["span"]) if stored["span"] else None

    def state(self) -> dict[str, Any]:
        """On all ranks together, once the metrics are written: the entry for the loop's state in a checkpoint."""
        # Rank 0's for all, since a checkpoint stores a rank's state only where it differs.
        history = control.current().run_on_rank_0("a checkpoint", self._detector.state_dict)
        return {_KEY: {"history": history, "span": list(self._span) if self._span else None}}

    def begin_step(
        self, number: int, batch: RankBatch, schedule: Schedule, length: int | None, *, has_data: bool
    ) -> StepSamples:
        """Note where the step's samples are. `length` is that of a map-style data set."""
        first = None
        if length is not None:
            first = batch.position["offset"] - batch.samples
        elif has_data and self._span is not None:
            first = self._span.first_of(number, batch.epoch)
        elif has_data and self._begins_data:
            first = 0
        self._span = StepSpan(number, batch.epoch, first, batch.samples)
        samples = StepSamples(self._span, schedule, length)
        if self.mode == "warn" and control.current().rank == 0:
            self._unrecorded[number] = samples
        return samples

    def detector_for(self, samples: StepSamples) -> SpikeDetector:
        """A short step's values vary far more than the others', so it is judged without a history, and joins none."""
        return SpikeDetector(math.inf) if samples.is_short else self._detector

    def without_overflows(self, values: Values) -> Values:
        """Leave out gradient norms that are not finite under fp16, where the loss scale makes them so on purpose."""
        if not self._has_loss_scale:
            return values
        return {name: value for name, value in values.items() if _is_loss(name) or math.isfinite(value)}

    def note_record(self, directory: Callable[[], Path], record: Mapping[str, Any]) -> None:
        """On rank 0: warn if the metrics of a step that was not checked are bad."""
        number = record["step"]
        if (samples := self._unrecorded.pop(number, None)) is None:
            return
        found = {}
        for name in filter(_WATCHED.fullmatch, record):
            if isinstance(record[name], float):
                found[name] = record[name]
            # A record has None for NaN and infinity, but also for the loss of a step that has no weight.
            elif record[name] is None and (not _is_loss(name) or bad_steps()[-1:] == [number]):
                found[name] = math.nan
        values, detector = self.without_overflows(found), self.detector_for(samples)
        is_bad = bool(detector.bad_names(values))
        if is_bad and not self._was_bad and self._warnings < _MOST_WARNINGS:
            self._warnings += 1
            log.warning(
                'Step %d had %s. Its samples are %s. Run(on_bad_step="replay") tells faulty hardware from bad data.',
                number,
                detector.describe(values),
                samples.describe_all(directory()),
            )
        self._was_bad = is_bad
        detector.add(values)

    def note_checked(self, samples: StepSamples, values: Values) -> None:
        """On all ranks: add the values with which an inner loop has ended. Raise if skipping does not help."""
        number, detector = samples.span.number, self.detector_for(samples)
        bad = detector.bad_names(values)
        detector.add(values)
        for name in bad:
            series = detector.series[name]
            roll_back = _ROLL_BACK.format(number + 1 - series.spikes - series.not_finite, number + 1)
            if self.mode == "skip" and series.not_finite >= MOST_BAD_STEPS:
                raise Diverged(
                    f"The {name} has not been finite for {MOST_BAD_STEPS} steps, up to step {number}, though they were "
                    f"skipped. So the run stops and saves no more. Look for bad data, or roll back: {roll_back}."
                )
            if series.spikes == MOST_SPIKES_IN_A_ROW and math.isfinite(values[name]):
                log.warning(
                    "The %s has stayed high for %d steps, so the run takes that as its new level and trains on. "
                    "To roll back instead, %s.",
                    name,
                    MOST_SPIKES_IN_A_ROW,
                    roll_back,
                )

    def note_fault(self, host: str, fault: Fault) -> None:
        """On all ranks: count a fault that a replay has mended. A device that makes one may make others unseen."""
        self._faults[host] += 1
        has_spares = control.current().run_on_rank_0("the report of a fault", lambda: HAS_SPARES in os.environ)
        if has_spares or self._faults[host] >= _MOST_FAULTS:
            self.fault = fault


def _is_loss(name: str) -> bool:
    return name.startswith("loss")
