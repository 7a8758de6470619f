"""Reads the `sweep.json` that `dtf sweep` keeps in a sweep's directory."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from dtf.dashboard.protocol import Setting
from dtf.dashboard.settings import command_text, settings_of_trial
from dtf.metrics.columns import number_in
from dtf.record.masking import mask_text
from dtf.rpc.http_messages import Message

NAME = "sweep.json"


class Trial(Message):
    """One trial, as its sweep last saw it."""

    params: Annotated[dict[str, Setting], BeforeValidator(settings_of_trial)]
    #: Its run's directory, from the sweep's.
    directory: str
    state: str
    value: Annotated[float | None, BeforeValidator(lambda value: number_in({"value": value}, "value"))] = None
    step: int | None = None
    #: The metric at each rung of early stopping that it has come to.
    values: list[Any] = []  # noqa: RUF012
    reason: Annotated[str, BeforeValidator(mask_text)] = ""


class Sweep(Message):
    """A sweep, with its trials best first."""

    metric: str
    mode: Literal["min", "max"]
    command: Annotated[str | None, BeforeValidator(command_text)] = None
    trials: list[Trial]


def read_sweep(directory: Path) -> Sweep | None:
    """The sweep in that directory. None if its file is damaged, or another program's."""
    with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
        if (stored := json.loads((directory / NAME).read_bytes())).get("format") == "dtf-sweep":
            sweep = Sweep.model_validate(stored)
            sweep.trials.sort(key=lambda trial: _rank(trial, sweep.mode))
            return sweep
    return None


def _rank(trial: Trial, mode: str) -> tuple[bool, bool, bool, int, float]:
    """A value from an earlier step says little against a later one, so trials that got further come first."""
    reach = 0 if trial.state == "done" else len(trial.values) or trial.step or 0
    value = (trial.value or 0.0) * (1 if mode == "min" else -1)
    return trial.state == "failed", trial.value is None, trial.state != "done", -reach, value
