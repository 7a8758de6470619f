"""What chooses each trial's parameters: a grid, a random search, or one of Optuna's samplers."""

import itertools
import math
import random
import warnings
from pathlib import Path
from typing import Any

from dtf.errors import UsageError
from dtf.seeds import derive
from dtf.sweep.halving import Trial
from dtf.sweep.space import Choices, Params, Range, Space

MOST_TRIALS = 10_000
#: The names for `--sampler`, and Optuna's classes.
OPTUNA = {"tpe": "TPESampler", "gp": "GPSampler", "qmc": "QMCSampler"}
_JOURNAL = "optuna.log"


class Sampler:
    """Chooses the parameters of `total` trials."""

    total: int
    #: Whether it learns from results, so that a trial should be chosen only when it can start.
    is_adaptive = False

    def open(self, directory: Path, mode: str, trials: list[Trial]) -> None:
        """Get ready for the sweep in `directory`, which has chosen `trials` so far."""

    def choose(self, trials: list[Trial]) -> Params:
        """The parameters of the trial that follows `trials`."""
        raise NotImplementedError


class ListSampler(Sampler):
    """Takes the trials from a list that was made beforehand."""

    def __init__(self, settings: list[Params]) -> None:
        self._settings, self.total = settings, len(settings)

    def choose(self, trials: list[Trial]) -> Params:
        return self._settings[len(trials)]


class OptunaSampler(Sampler):
    """Asks an Optuna study, which it tells each trial's first value: at the first rung, or at the trial's end."""

    is_adaptive = True

    def __init__(self, name: str, space: Space, total: int, seed: int) -> None:
        try:
            import optuna
        except ImportError:
            raise UsageError(f"--sampler {name} needs Optuna: pip install optuna") from None
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self._name, self._space, self.total, self._seed = name, space, total, seed

    def open(self, directory: Path, mode: str, trials: list[Trial]) -> None:
        import optuna
        from optuna.storages.journal import JournalFileBackend

        # With the first seed, a sweep that goes on would draw its first trials again.
        sampler = getattr(optuna.samplers, OPTUNA[self._name])(seed=derive(self._seed, len(trials)) % 2**32)
        Path(directory, f"{_JOURNAL}.lock").unlink(missing_ok=True)  # A killed sweep's, as we hold the sweep's own.
        self._study = optuna.create_study(
            storage=optuna.storages.JournalStorage(JournalFileBackend(str(directory / _JOURNAL))),
            sampler=sampler,
            study_name="sweep",
            direction="minimize" if mode == "min" else "maximize",
            load_if_exists=True,
        )

    def choose(self, trials: list[Trial]) -> Params:
        from optuna.trial import TrialState

        # If a sweep was killed before it had recorded a choice, the study has two trials for that number.
        asked = {known.user_attrs.get("trial"): known for known in self._study.get_trials(deepcopy=False)}
        for trial in trials:
            if (known := asked.get(trial.number)) is None or known.state != TrialState.RUNNING:
                continue
            if trial.values:
                self._study.tell(known.number, trial.values[0])
            elif trial.state == "failed":  # Optuna learns nothing from a failure, and would try there again.
                self._study.tell(known.number, self._worst_value(trials))
        try:
            new = self._study.ask()
            params = {name: self._suggest(new, name, parameter) for name, parameter in self._space.items()}
        except ImportError as error:
            raise UsageError(f"--sampler {self._name} needs another package. {error}") from None
        new.set_user_attr("trial", len(trials))
        return params

    def _worst_value(self, trials: list[Trial]) -> float:
        from optuna.study import StudyDirection

        values = [trial.values[0] for trial in trials if trial.values]
        if self._study.direction == StudyDirection.MINIMIZE:
            return max(values, default=math.inf)
        return min(values, default=-math.inf)

    @staticmethod
    def _suggest(new: Any, name: str, parameter: Choices | Range) -> str:
        if isinstance(parameter, Choices):  # By its place, since Optuna's journal would store a secret value.
            return parameter.values[int(new.suggest_categorical(name, list(range(len(parameter.values)))))]
        if parameter.kind == "int":
            return parameter.format(new.suggest_int(name, int(parameter.low), int(parameter.high)))
        return parameter.format(new.suggest_float(name, parameter.low, parameter.high, log=parameter.kind == "log"))


def make_sampler(name: str | None, space: Space, total: int | None, seed: int) -> Sampler:
    """The sampler that `--sampler` and `--trials` ask for. With neither, it is the grid."""
    lists = {key: parameter.values for key, parameter in space.items() if isinstance(parameter, Choices)}
    combinations = math.prod(map(len, lists.values())) if len(lists) == len(space) else math.inf
    if name == "grid" or (name is None and total is None):
        if len(lists) < len(space) or total is not None:
            raise UsageError("A grid takes lists of values, and no --trials. To draw from a range, give --trials N.")
        if combinations > MOST_TRIALS:
            raise UsageError(f"The grid has {combinations:,} trials, over {MOST_TRIALS:,}. Draw some with --trials N.")
        return ListSampler([dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())])
    if total is None:
        raise UsageError(f"--sampler {name} needs --trials N, the number of trials to run.")
    if name in OPTUNA:
        return OptunaSampler(name, space, total, seed)
    return ListSampler(_draw_distinct(space, total, random.Random(seed)))


def _draw_distinct(space: Space, total: int, generator: random.Random) -> list[Params]:
    """`total` different settings, or all that there are if the space is smaller."""
    drawn: dict[tuple[str, ...], None] = {}
    repeats = 0
    while len(drawn) < total and repeats < 30 * len(drawn) + 30:
        values = tuple(parameter.draw(generator) for parameter in space.values())
        repeats = repeats + 1 if values in drawn else 0
        drawn[values] = None
    return [dict(zip(space, values, strict=True)) for values in drawn]
