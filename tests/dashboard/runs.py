"""Run and sweep directories that are written by hand."""

import json
import os
import time
from pathlib import Path

from tests.metrics.test_curves import write


def falling(steps, floor=0.0, name="loss", **more):
    return [{"step": step, name: floor + 1 / (step + 1), "seconds": 1.0, **more} for step in range(steps)]


def make_run(directory, records, config=None, how="finished", age_s=3600):
    """A run that was last at work `age_s` ago. With no `how`, it has not said how it ended."""
    directory, at = Path(directory), time.time() - age_s
    write(directory / "metrics.jsonl", records)
    setup = {"command": ["python", "train.py"], "config": config or {}, "settings": {"seed": 0}}
    events = [{"event": "start", "time": at - 100}, {"event": "setup", "time": at - 100, "setup": setup}]
    events += [{"event": "end", "time": at, "how": how, "text": ""}] if how else []
    (directory / "run.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in events))
    os.utime(directory / "metrics.jsonl", (at, at))
    return directory


def make_sweep(directory, trials, mode="min"):
    """`trials` are (params, state, value, step). One with no step has no directory."""
    listed = []
    Path(directory).mkdir(parents=True, exist_ok=True)
    for number, (params, state, value, step) in enumerate(trials):
        listed.append({"params": params, "directory": f"trial-{number}", "state": state, "value": value, "step": step})
        if step:
            how = {"done": "finished", "running": None}.get(state, state)
            make_run(Path(directory, f"trial-{number}"), falling(step, (value or 9) - 1 / step), how=how, age_s=0)
    command = ["python", "train.py", "--lr", "{lr}", "--token", "hunter2"]
    sweep = {"format": "dtf-sweep", "version": 1, "metric": "loss", "mode": mode, "command": command, "trials": listed}
    Path(directory, "new").write_text(json.dumps(sweep))
    Path(directory, "new").replace(Path(directory, "sweep.json"))
