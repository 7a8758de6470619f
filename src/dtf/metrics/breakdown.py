"""Where a step's time goes, from a profiler's trace, and the setting that is most likely to help. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dtf.metrics import spans

PARTS = ("data", "compute", "exposed communication", "saving")
#: A shorter pause between two operations on a CPU is Python's, and no wait.
_PAUSE_US = 200
#: A part is worth a setting from this share of a step.
_NOTABLE = 0.1

Intervals = list[tuple[float, float]]


def divide(events: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The seconds of all steps in a Chrome trace, by part. What a busy device hides counts as computing."""

    def of(categories: tuple[str, ...], keep: Any, join_us: float = 0) -> Intervals:
        found = (it for it in events if it.get("cat") in categories and "dur" in it and keep(it["name"]))
        return _union(((it["ts"], it["ts"] + it["dur"]) for it in found), join_us)

    def named(name: str) -> Intervals:
        return of(("user_annotation",), name.__eq__)

    steps, data, saving = named(spans.STEP), named(spans.DATA), named(spans.SAVING)
    if busy := of(("kernel",), lambda name: not _is_collective(name)):
        data, saving = _less(data, busy), _less(saving, busy)
    else:
        busy = of(("cpu_op",), lambda name: name.startswith("aten::"), _PAUSE_US)
    sending = _union([*named(spans.WAITING), *of(("kernel", "user_annotation"), _is_collective)])
    waiting = _less(sending, _union([*busy, *data, *saving]))
    found = {"data": data, "exposed communication": waiting, "saving": saving}
    seconds = {part: (_length(it) - _length(_less(it, steps))) / 1e6 for part, it in found.items()}
    seconds["compute"] = _length(steps) / 1e6 - sum(seconds.values())
    return {part: seconds[part] for part in PARTS}


def _is_collective(name: str) -> bool:
    return name.lower().startswith(("nccl", "rccl", "gloo:", "xccl", "mpi:"))


def _union(intervals: Iterable[tuple[float, float]], join_us: float = 0) -> Intervals:
    joined: Intervals = []
    for start, end in sorted(intervals):
        if joined and start <= joined[-1][1] + join_us:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined


def _less(whole: Intervals, holes: Intervals) -> Intervals:
    """Both are unions."""
    left, at = [], 0
    for start, end in whole:
        while at < len(holes) and holes[at][0] < end:
            if holes[at][0] > start:
                left.append((start, holes[at][0]))
            start = max(start, holes[at][1])
            if start >= end:
                break
            at += 1
        if start < end:
            left.append((start, end))
    return left


def _length(intervals: Intervals) -> float:
    return sum(end - start for start, end in intervals)


@dataclass(frozen=True)
class Settings:
    """The run's, as far as the advice depends on them."""

    on_gpu: bool
    workers: int
    #: The codec's name, and whether the layout cuts the model.
    codec: str | None
    is_split: bool
    has_stages: bool
    has_rounds: bool
    is_mixed: bool
    is_compiled: bool


def advise(step_s: Mapping[str, float], run: Settings) -> str:
    part = max((it for it in PARTS if it != "compute"), key=step_s.__getitem__)
    if step_s[part] < _NOTABLE * sum(step_s.values()):
        if run.on_gpu and not run.is_mixed:
            return 'DistributedModel(precision="bf16"), which uses the GPU\'s fast matrix units'
        if run.on_gpu and not run.is_compiled:
            return "DistributedModel(compile=True), which fuses small operations"
        return "a larger Run(batch_size=), if the device has room: the step is nearly all computing"
    if part == "data":
        return f"Run(num_workers={max(4, 2 * run.workers)}), which loads the next steps' samples in the background"
    if part == "saving":
        return "a larger Run(checkpoint_every=)"
    if run.has_rounds:
        return "a larger Run(local_steps=)" if run.codec == "Sparse" else 'gradient_compression="sparse"'
    if run.has_stages:
        return "a smaller Run(micro_batch_size=), as more micro-batches keep a pipeline's stages busier"
    if run.is_split:
        return "a larger Run(micro_batch_size=), as this layout sends in every micro-batch"
    if run.codec is None:
        return "DistributedModel(gradient_compression=True), which picks a codec for the link"
    return "a larger Run(batch_size=), so that each exchange of gradients covers more work"


def report(step_s: Mapping[str, float], run: Settings) -> str:
    whole = sum(step_s.values())
    lines = [f"  {part:<22}{1000 * step_s[part]:10,.1f} ms {step_s[part] / whole:5.0%}" for part in PARTS]
    return "\n".join(
        [*lines, f"  {'a step':<22}{1000 * whole:10,.1f} ms", f"Most likely to help: {advise(step_s, run)}."]
    )
