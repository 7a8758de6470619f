"""A profile of a few steps of a run: a trace for each rank, and where the time goes."""

import gc
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean

import torch
from torch.profiler import ProfilerActivity

from dtf.comm import compat, islands
from dtf.comm.world import island
from dtf.keeping.timetable import Place, Timetable
from dtf.link import control
from dtf.log import get_logger
from dtf.metrics import breakdown, spans
from dtf.train.trainees import Trainees

#: The first steps compile, and fill caches.
_PASSED_OVER, _RECORDED = 5, 5

log = get_logger()


class _Profiler(torch.profiler.profile):
    """Of a type that is not the script's."""


class Profile:
    """All ranks call it at the same places."""

    def __init__(self, directory: Path, trainees: Trainees, workers: int, done: int, steps: int | None) -> None:
        world, model = island(), trainees.models[0]
        left = _PASSED_OVER + _RECORDED if steps is None else steps - done
        self._first = done + min(_PASSED_OVER, left // 2)
        self.end = min(self._first + _RECORDED, done + left)
        self._path, self._world = directory / "profile" / f"rank-{world.rank}.json", world
        self._settings = breakdown.Settings(
            on_gpu=world.device.type in ("cuda", "xpu"),
            workers=workers,
            codec=type(model.gradient_compression).__name__ if model.gradient_compression else None,
            is_split=trainees.parts.is_split,
            has_stages=trainees.parts.stages is not None,
            has_rounds=islands.current() is not None,
            is_mixed=model._autocast is not None or trainees.parts.dtype == torch.bfloat16,
            is_compiled=model._is_compiled,
        )
        self._recording = ExitStack()
        self._profiler: _Profiler | None = None
        self._is_due = self._first < self.end
        self._saves_s: list[float] = []

    def __enter__(self) -> "Profile":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._recording.close()
        if self._is_due and kind is None:
            log.warning("There is no profile, as the run has ended within its first %d steps.", self.end)

    def before_step(self, number: int) -> None:
        if number != self._first or not self._is_due:
            return
        self._drain()
        # Two at once crash the process, and one that waits on a schedule shows in no flag.
        has_other = spans.recorder is not None or any(type(it) is torch.profiler.profile for it in gc.get_objects())
        if any(control.current().meet("the start of the profile", has_other or compat.is_profiling())):
            self._is_due = False
            log.warning("There is no profile, as the script has another profiler, and torch takes one at a time.")
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or each rank prints that it starts and stops.
        on_device = {"cuda": [ProfilerActivity.CUDA], "xpu": [ProfilerActivity.XPU]}.get(self._world.device.type, [])
        self._profiler = _Profiler(activities=[ProfilerActivity.CPU, *on_device], acc_events=True)
        self._profiler.start()
        self._recording.callback(self._stop, self._profiler)
        control.current().meet("the profile's first step")
        spans.recorder = torch.profiler.record_function
        self._recording.enter_context(spans.span(spans.STEP))

    @contextmanager
    def saving(self, place: Place) -> Iterator[None]:
        began = time.monotonic()
        with spans.span(spans.SAVING):
            yield
        if place == "disk" and self._is_due:
            self._saves_s.append(time.monotonic() - began)

    def after_step(self, done: int, save: Callable[[], None] | None, timetable: Timetable) -> None:
        if done != self.end or not self._is_due:
            return
        self._drain()
        self._recording.close()
        if save and not self._saves_s:
            with self.saving("disk"):
                save()
        self._is_due = False
        if not (known := [it for it in control.current().meet("the profile", self._divide()) if it]):
            return
        step_s = {part: fmean(it[part] for it in known) / (self.end - self._first) for part in breakdown.PARTS}
        # Not as the saves fell into these few steps, but shared over the steps between two.
        steps_between = timetable.every or max(1, timetable.every_s / (sum(step_s.values()) - step_s["saving"]))
        step_s["saving"] = fmean(self._saves_s or [0]) / steps_between
        log.info(
            "Steps %d to %d, as a mean over %d rank(s):\n%s\nOpen the traces in %s at ui.perfetto.dev.",
            *(self._first, self.end - 1, len(known), breakdown.report(step_s, self._settings), self._path.parent),
        )

    def _stop(self, profiler: _Profiler) -> None:
        spans.recorder = None
        if compat.is_profiling():
            profiler.stop()
        else:
            self._profiler = None
            log.warning("There is no profile, as the script has stopped torch's profiler.")

    def _divide(self) -> dict[str, float] | None:
        if (profiler := self._profiler) is None:
            return None
        self._profiler = None
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(self._path))
            return breakdown.divide(json.loads(self._path.read_text(errors="replace"), strict=False)["traceEvents"])
        except (OSError, ValueError, RuntimeError) as error:
            log.error("Cannot write the profile %s: %s. Training goes on.", self._path, error)
            return None

    def _drain(self) -> None:
        if self._settings.on_gpu:
            torch.accelerator.synchronize()
