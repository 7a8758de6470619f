"""What a trial has left in its folder: its metric, whether it is paused, and its model."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dtf.cluster.programs import exception_in
from dtf.metrics import jsonl
from dtf.metrics.columns import ACROSS_RANKS
from dtf.metrics.records import runs_under
from dtf.record.reader import FAILURE_PATH, PAUSED

#: A trial's value is the metric's mean over this share of its steps, as one step's training loss is mostly noise.
_AVERAGED_SHARE = 0.05
_WEIGHTS = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".msgpack")


@dataclass(frozen=True)
class Reading:
    """The state of a trial's run."""

    directory: Path
    is_paused: bool
    #: The finished steps.
    step: int | None
    #: None if the metric was never logged, and NaN if the run has diverged.
    value: float | None
    #: All that it has logged.
    names: list[str]


def runs_of(folder: Path) -> list[Path]:
    """The directories of a trial's runs: its folder, those of a script's later runs, and any that the script names."""
    later = sorted(folder.parent.glob(f"{folder.name}.*"), key=lambda path: (len(path.name), path.name))
    # A link may lead to a run that is not this trial's.
    return [
        run
        for root in (folder, *later)
        for run in runs_under(root, depth=6)
        if run.resolve().is_relative_to(root.resolve())
    ]


def read(folder: Path, metric: str) -> Reading:
    """The trial's run that has paused, or else its last run that has logged the metric."""
    readings = [_read_run(run, metric) for run in runs_of(folder)] or [Reading(folder, False, None, None, [])]
    *_, best = sorted(readings, key=lambda reading: (reading.value is not None, reading.is_paused))
    is_paused = any(reading.is_paused for reading in readings)
    return Reading(best.directory, is_paused, best.step, best.value, best.names)


def _read_run(run: Path, metric: str) -> Reading:
    table = jsonl.table(run / jsonl.NAME)
    (steps, values), all_steps, losses = table.curve(metric), table.curve("step")[0], table.curve("loss")[1]
    value = None
    if len(values) and np.isfinite(values[-1]) and np.isfinite(losses[-1:]).all():
        is_recent = steps > steps[-1] - max(1, math.floor(_AVERAGED_SHARE * (steps[-1] + 1)))
        value = float(values[is_recent & np.isfinite(values)].mean())
    elif len(values):
        value = math.nan
    # A listing, since NFS may go on saying that a file is missing after another machine has made it.
    is_paused = any(path.name == PAUSED for path in run.iterdir())
    names = [name for name in table.names if name != "step" and not name.startswith(ACROSS_RANKS)]
    return Reading(run, is_paused, int(all_steps[-1]) + 1 if len(all_steps) else None, value, names)


def failure_logs(folder: Path) -> list[Path]:
    """The files in which the launcher has said why the trial failed."""
    return [path for run in {folder, *runs_of(folder)} if (path := run / FAILURE_PATH).exists()]


def exception_of(folder: Path) -> str:
    """The exception with which the trial has failed, or ""."""
    return next((exception_in(path.read_text(errors="replace")) for path in failure_logs(folder)), "")


def find_model(folder: Path) -> Path | None:
    """The largest weights that the trial's script has saved, or else its last checkpoint."""
    runs = runs_of(folder) or [folder]
    files = [path for root in {folder, *runs} for path in root.rglob("*") if path.suffix in _WEIGHTS]
    saved = [path for path in files if path.is_file() and not path.with_name("manifest.json").exists()]
    if not saved:
        return max(runs[-1].glob("checkpoints/step-*"), default=None)
    model = max(saved, key=_likeness_to_model)
    is_in_folder = any(model.parent.glob("*config.json")) or any(model.parent.glob("*.index.json"))
    return model.parent if is_in_folder and model.suffix == ".safetensors" and model.parent not in runs else model


def _likeness_to_model(path: Path) -> tuple[bool, bool, int, float]:
    """An optimizer's state or a cache of tokens may be larger than the model."""
    is_named_so = "model" in path.name or path.suffix in (".safetensors", ".ckpt")
    return "optim" not in path.name, is_named_so, path.stat().st_size, path.stat().st_mtime
