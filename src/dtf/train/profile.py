"""A profile of a few steps of a run: a trace for each rank, and where the time goes."""

import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import torch
from torch.profiler import ProfilerActivity

from dtf.checkpoint.timetable import Timetable
from dtf.comm import islands
from dtf.comm.world import island
from dtf.link import control
from dtf.log import get_logger
from dtf.metrics import breakdown, spans
from dtf.train.trainees import Trainees

#: The first steps compile, and fill caches.
_PASSED_OVER, _RECORDED = 5, 5

log = get_logger()


class Profile:
    """All ranks call it at the same places."""

    def __init__(self, directory: Path, trainees: Trainees, workers: int, done: int, steps: int | None) -> None:
        world, model = island(), trainees.models[0]
        left = _PASSED_OVER + _RECORDED if steps is None else steps - done
        self._first = done + min(_PASSED_OVER, left // 2)
        self._end = min(self._first + _RECORDED, done + left)
        self._path, self._world = directory / "profile" / f"rank-{world.rank}.json", world
        self._settings = breakdown.Settings(
            on_gpu=world.device.type in ("cuda", "xpu"),
            workers=workers,
            codec=type(model.gradient_compression).__name__ if model.gradient_compression else None,
            is_split=trainees.parts.is_split,
            has_rounds=islands.current() is not None,
            is_mixed=model._autocast is not None or trainees.parts.dtype == torch.bfloat16,
            is_compiled=model._is_compiled,
        )
        self._recording = ExitStack()
        self._profiler: torch.profiler.profile | None = None

    def before_step(self, number: int) -> None:
        if number != self._first or self._first == self._end:
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or each rank prints that it starts and stops.
        on_device = {"cuda": [ProfilerActivity.CUDA], "xpu": [ProfilerActivity.XPU]}.get(self._world.device.type, [])
        self._profiler = self._recording.enter_context(
            torch.profiler.profile(activities=[ProfilerActivity.CPU, *on_device], acc_events=True)
        )
        self._drain()
        control.current().meet("the start of the profile")
        spans.recorder = torch.profiler.record_function
        self._recording.callback(setattr, spans, "recorder", None)
        self._recording.enter_context(spans.span(spans.STEP))

    def after_step(self, done: int, save: Callable[[], None] | None, timetable: Timetable) -> None:
        """Unless saves are frequent, one is timed apart and shared out over the steps between two."""
        if done != self._end or (profiler := self._profiler) is None:
            return
        self._drain()
        self.close()
        began = time.monotonic()
        if save and (timetable.every is None or timetable.every > _RECORDED):
            save()
        saving_s, steps = time.monotonic() - began, self._end - self._first
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(self._path))
            seconds = breakdown.divide(json.loads(self._path.read_text(errors="replace"), strict=False)["traceEvents"])
        except (OSError, ValueError, RuntimeError) as error:
            log.error("Cannot write the profile %s: %s. Training goes on.", self._path, error)
            seconds = None
        if not (known := [it for it in control.current().meet("the profile", seconds) if it]):
            return
        step_s = {part: fmean(it[part] for it in known) / steps for part in breakdown.PARTS}
        step_s["saving"] += saving_s / (timetable.every or max(1, timetable.every_s / sum(step_s.values())))
        log.info(
            "Steps %d to %d, as a mean over %d rank(s):\n%s\nOpen the traces in %s at ui.perfetto.dev.",
            *(self._first, self._end - 1, len(known), breakdown.report(step_s, self._settings), self._path.parent),
        )

    def close(self) -> None:
        self._recording.close()
        self._profiler = None

    def _drain(self) -> None:
        if self._settings.on_gpu:
            torch.accelerator.synchronize()
