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

from dtf import renames
from dtf.checkpoint.save_policy import Place, SavePolicy
from dtf.comm import compat
from dtf.comm.world import coordinator, island
from dtf.log import get_logger
from dtf.metrics import spans
from dtf.rpc import control
from dtf.train.train_state import TrainState

#: The first steps compile, and fill caches.
_WARMUP, _RECORDED = 5, 5
#: A part must take this share of a step for the advice to be about it.
_NOTABLE = 0.1

log = get_logger()


class _Profiler(torch.profiler.profile):
    """dtf's own profiler, which its type tells from a profiler of the script's."""


class Profile:
    """Traces a few steps, and logs where their time goes. All ranks call each method together."""

    def __init__(self, directory: Path, train_state: TrainState, workers: int, done: int, steps: int | None) -> None:
        world = island()
        left = _WARMUP + _RECORDED if steps is None else steps - done
        self._first = done + min(_WARMUP, left // 2)
        self.end = min(self._first + _RECORDED, done + left)
        self._path, self._world = directory / "profile" / f"rank-{world.rank}.json", world
        self._train_state, self._workers = train_state, workers
        self._on_gpu = world.device.type in ("cuda", "xpu")
        self._recording = ExitStack()
        self._profiler: _Profiler | None = None
        self._is_due = self._first < self.end
        self._saves_s: list[float] = []

    def close(self, kind: type[BaseException] | None, *_: object) -> None:
        """At the end of the loop, with the arguments of `__exit__`."""
        self._recording.close()
        if self._is_due and kind is None:
            log.warning("There is no profile, as the run has ended within its first %d steps.", self.end)

    def before_step(self, number: int) -> None:
        """Start to record, if that step is the first of the profile."""
        if number != self._first or not self._is_due:
            return
        self._synchronize()
        # Two profilers at once crash the process. Torch has no way to ask for one that still waits on its schedule
        # (its KinetoStepTracker forgets all profilers when any one exits), so the live objects are searched, once.
        has_other = spans.recorder is not None or any(type(obj) is torch.profiler.profile for obj in gc.get_objects())
        if any(control.current().gather_and_broadcast("the start of the profile", has_other or compat.is_profiling())):
            self._is_due = False
            log.warning("There is no profile, as the script has another profiler, and torch takes one at a time.")
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or each rank prints that it starts and stops.
        on_device = {"cuda": [ProfilerActivity.CUDA], "xpu": [ProfilerActivity.XPU]}.get(self._world.device.type, [])
        self._profiler = _Profiler(activities=[ProfilerActivity.CPU, *on_device], acc_events=True)
        self._profiler.start()
        self._recording.callback(self._stop, self._profiler)
        control.current().gather_and_broadcast("the profile's first step")
        spans.recorder = torch.profiler.record_function
        self._recording.enter_context(spans.span(spans.STEP))

    @contextmanager
    def saving(self, place: Place) -> Iterator[None]:
        """Time a save."""
        began = time.monotonic()
        with spans.span(spans.SAVING):
            yield
        if place == "disk" and self._is_due:
            self._saves_s.append(time.monotonic() - began)

    def report(self, save: Callable[[], None] | None, save_policy: SavePolicy) -> None:
        """After step `end`: write the trace and log the times. `save` is timed, if no save has been."""
        if not self._is_due:
            return
        self._synchronize()
        self._recording.close()
        if save and not self._saves_s:
            with self.saving("disk"):
                save()
        self._is_due = False
        if not (known := [*filter(None, control.current().gather_and_broadcast("the profile", self._export()))]):
            return
        step_s = {part: fmean(times[part] for times in known) / (self.end - self._first) for part in spans.PARTS}
        # Not as the saves fell into these few steps, but shared over the steps between two.
        steps_between = save_policy.every or max(1, save_policy.every_s / (sum(step_s.values()) - step_s["saving"]))
        step_s["saving"] = fmean(self._saves_s or [0]) / steps_between
        whole_s = sum(step_s.values())
        lines = [
            f"Steps {self._first} to {self.end - 1}, as a mean over {len(known)} rank(s):",
            *(f"  {part:<22}{1000 * part_s:10,.1f} ms {part_s / whole_s:5.0%}" for part, part_s in step_s.items()),
            f"  {'a step':<22}{1000 * whole_s:10,.1f} ms",
            f"Most likely to help: {self._advise(step_s)}.",
            f"Open the traces in {self._path.parent} at ui.perfetto.dev.",
        ]
        log.info("%s", "\n".join(lines))

    def _advise(self, step_s: dict[str, float]) -> str:
        """The setting that is most likely to shorten a step, given the seconds of each part."""
        model, parallel = self._train_state.models[0], self._train_state.parallel_state
        part = max((name for name in step_s if name != "compute"), key=step_s.__getitem__)
        if step_s[part] < _NOTABLE * sum(step_s.values()):
            if self._on_gpu and model._autocast is None and parallel.dtype != torch.bfloat16:
                return 'DistributedModel(precision="bf16"), which uses the GPU\'s fast matrix units'
            if self._on_gpu and model._compile_options is None:
                return "DistributedModel(compile=True), which fuses small operations"
            return "a larger Run(batch_size=), if the device has room: the step is nearly all computing"
        if part == "data":
            workers = max(4, 2 * self._workers)
            return f"Run(num_workers={workers}), which loads the next steps' samples in the background"
        if part == "saving":
            return "a larger Run(checkpoint_every=)"
        if coordinator().has_rounds:
            is_sparse = type(model.gradient_compression).__name__ == "Sparse"
            return "a larger Run(local_steps=)" if is_sparse else 'gradient_compression="sparse"'
        if parallel.stages is not None:
            return "a smaller Run(micro_batch_size=), as more micro-batches keep a pipeline's stages busier"
        if parallel.is_split:
            return "a larger Run(micro_batch_size=), as this layout sends in every micro-batch"
        if model.gradient_compression is None:
            return "DistributedModel(gradient_compression=True), which picks a codec for the link"
        return "a larger Run(batch_size=), so that each exchange of gradients covers more work"

    def _stop(self, profiler: _Profiler) -> None:
        spans.recorder = None
        if compat.is_profiling():
            profiler.stop()
        else:
            self._profiler = None
            log.warning("There is no profile, as the script has stopped torch's profiler.")

    def _export(self) -> dict[str, float] | None:
        if (profiler := self._profiler) is None:
            return None
        self._profiler = None
        try:
            renames.pinned(self._path).parent.mkdir(parents=True, exist_ok=True)
            self._path = renames.locate(self._path)
            profiler.export_chrome_trace(str(self._path))
            return spans.divide(json.loads(self._path.read_text(errors="replace"), strict=False)["traceEvents"])
        except (OSError, ValueError, RuntimeError) as error:
            log.error("Cannot write the profile %s: %s. Training goes on.", self._path, error)
            return None

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.accelerator.synchronize()
