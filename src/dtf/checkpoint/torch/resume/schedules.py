"""Schedulers on a resume. One that the script gives differently is stepped from its start to the checkpoint's step."""

import copy
import dis
import inspect
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from dtf.checkpoint.torch.resume.groups import OptimizerLoader
from dtf.checkpoint.torch.resume.settings import as_plain, as_tensor_like, differences, is_same, settle, shown
from dtf.comm import compat
from dtf.errors import DtfError

#: A function is in no `state_dict`, so it is known by its values at these steps.
_PROBED_STEPS = (0, 1, 2, 3, 5, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
#: What schedulers read from a parameter group.
_SCHEDULE_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


def parts(scheduler: Any) -> list[Any]:
    """The scheduler, and all those inside a SequentialLR or a ChainedScheduler."""
    return [scheduler, *(part for inner in compat.inner_schedulers(scheduler) for part in parts(inner))]


def describe(scheduler: Any) -> dict[str, Any]:
    """The scheduler's classes, its state, and the values of its functions."""
    return {
        "classes": "+".join(type(part).__name__ for part in parts(scheduler)),
        "state": as_plain(scheduler.state_dict()),
        "lambdas": [_values(function, _PROBED_STEPS) for part in parts(scheduler) for function in lambdas_of(part)],
    }


def with_stored_arguments(now: dict[str, Any], scheduler: Any, stored: Any) -> dict[str, Any]:
    """For a checkpoint with no record: the description `now`, with the constructor's arguments that `stored` holds."""
    was = copy.deepcopy(now)
    for part, start, saved in zip(parts(scheduler), _states(was["state"]), _states(stored), strict=False):
        arguments = inspect.signature(type(part)).parameters.keys() - {"last_epoch", "schedulers"}
        start.update({key: as_plain(saved[key]) for key in start.keys() & saved if key.lstrip("_") in arguments})
    return was


def position_of(scheduler: Any) -> int | None:
    """How often a scheduler has been stepped; None if it has no `last_epoch`."""
    return next((int(part.last_epoch) for part in parts(scheduler) if hasattr(part, "last_epoch")), None)


def compare(was: dict[str, Any] | None, now: dict[str, Any] | None, label: str) -> Iterator[str]:
    """How two descriptions differ, apart from the learning rates that they have from the optimizer."""
    if not was or not now or was["classes"] != now["classes"]:
        yield shown(label, was and was["classes"], now and now["classes"])
        return
    for name, *pair in differences(was["state"], now["state"]):
        if compat.LAST_RATES not in name and "base_lrs" not in name:
            yield shown(f"{label} {name}", *pair)
    if len(was["lambdas"]) == len(now["lambdas"]) and not is_same(was["lambdas"], now["lambdas"]):
        yield f"another function in the {label}"


def lambdas_of(scheduler: Any) -> list[Any]:
    """The functions of a LambdaLR or a MultiplicativeLR; none for any other scheduler."""
    return list(getattr(scheduler, "lr_lambdas", ()))


class SchedulerTracker:
    """Remembers the functions that a scheduler began with, since no `state_dict` holds them."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._lambdas = [lambdas_of(part) for part in parts(scheduler)]
        self._probed = self._probe()

    def functions(self) -> list[dict[str, Any]]:
        """For a checkpoint: which of its first functions each part has now, and their present values."""
        is_pure = self._probe() == self._probed  # Or it reads a variable of the script's, and its value says nothing.
        return [
            {
                "places": [_place_among(given, function) for function in lambdas_of(part)],
                "values": [_values(function, [part.last_epoch]) for function in lambdas_of(part) if is_pure],
            }
            for part, given in zip(parts(self.scheduler), self._lambdas, strict=False)
        ]

    def set_functions(self, stored: list[dict[str, Any]]) -> None:
        """Give a LambdaLR the functions of the parameter groups that the script added in mid-run."""
        for part, given, functions in zip(parts(self.scheduler), self._lambdas, stored, strict=False):
            if given:
                missing = len(part.optimizer.param_groups) - len(given)
                added = functions["places"][-missing:] if 0 < missing < len(functions["places"]) else []
                part.lr_lambdas = [*given, *(given[min(place or 0, len(given) - 1)] for place in added)]

    def has_other_values(self, stored: list[dict[str, Any]], state: Any) -> bool:
        """Whether a function gives another value at the checkpoint's step, which need not be among the probed ones."""
        return any(
            not is_same(_values(function, [saved["last_epoch"]]), value)
            for given, functions, saved in zip(self._lambdas, stored, _states(state), strict=False)
            for function, value in zip(given, functions["values"], strict=False)
            if isinstance(function, FunctionType | partial)  # An object's own state is not loaded yet.
        )

    def _probe(self) -> list[list[str | None]]:
        return [_values(function, _PROBED_STEPS) for given in self._lambdas for function in given]


@dataclass
class ResumedScheduler:
    """A scheduler with its descriptions at both starts, and what the checkpoint holds of it."""

    label: str
    schedule: SchedulerTracker
    was: dict[str, Any] | None
    now: dict[str, Any]
    state: Any
    functions: list[dict[str, Any]]
    #: How often it is to have been stepped, if the checkpoint does not hold it.
    steps: int

    @property
    def is_same_kind(self) -> bool:
        """Whether the checkpoint's state is of this scheduler's class."""
        return self.was is not None and self.state is not None and self.was["classes"] == self.now["classes"]

    def steps_to_take(self) -> int | None:
        """The steps from the script's start to the checkpoint. None if unknown, or if `step()` needs an argument."""
        try:
            inspect.signature(self.schedule.scheduler.step).bind()
        except (AttributeError, TypeError):
            return None
        start = _position(self.now["state"]) or 0
        if self.state is None or self.was is None:
            return max(self.steps - start, 0)
        if (position := _position(self.state)) is not None:
            return position - start if position >= start else None
        counters = {
            b - a for _, a, b in differences(self.was["state"], as_plain(self.state)) if type(a) is type(b) is int
        }
        if len(counters) > 1:
            return None
        return max([0, *counters])


def load(resumed: Sequence[ResumedScheduler], loader: OptimizerLoader | None, *, was_dropped: bool) -> bool:
    """Load the schedulers of one optimizer, after that optimizer. Returns whether a function had another value.

    `was_dropped` says that the checkpoint's run had one more scheduler on it.
    """
    groups = loader.groups if loader else []
    starts = [(group.was or {}, group.now) for group in groups if group.now is not None]
    has_other_base = any(not is_same(was.get(key), now.get(key)) for was, now in starts for key in _SCHEDULE_KEYS)
    for entry in resumed:
        entry.schedule.set_functions(entry.functions if entry.is_same_kind else [])
    other_values = [
        entry.is_same_kind and entry.schedule.has_other_values(entry.functions, entry.state) for entry in resumed
    ]
    counts = [entry.steps_to_take() for entry in resumed]
    starts_again = was_dropped or any(
        not entry.is_same_kind or (count is not None and (has_other_base or is_other or _is_changed(entry)))
        for entry, count, is_other in zip(resumed, counts, other_values, strict=True)
    )
    replayed = []
    for entry, count in zip(resumed, counts, strict=True):
        if starts_again and count is not None:
            replayed.append((entry, count))
        elif entry.was is not None and entry.is_same_kind:
            entry.schedule.scheduler.load_state_dict(settle(entry.was["state"], entry.now["state"], entry.state))
    if loader and starts_again:
        _replay(replayed, loader)
    elif loader and any(isinstance(entry.schedule.scheduler, ReduceLROnPlateau) for entry in resumed):
        _keep_reductions(loader)
    return any(other_values)


def _is_changed(entry: ResumedScheduler) -> bool:
    return any(compare(entry.was, entry.now, entry.label))


def _replay(replayed: list[tuple[ResumedScheduler, int]], loader: OptimizerLoader) -> None:
    live = loader.optimizer.param_groups
    bases: list[Any] = []
    for entry, _ in replayed:
        bases = _rewind(entry, len(live)) or bases
    first = loader.groups[0].now or {}
    start_factor = first["lr"] / first["initial_lr"] if first.get("initial_lr") else 1
    unscheduled = []
    for place, (group, planned) in enumerate(zip(live, loader.groups, strict=True)):
        if planned.now is not None:
            group["lr"] = as_tensor_like(group["lr"], planned.now["lr"])
        elif place < len(bases):
            group["lr"] = as_tensor_like(group["lr"], as_plain(bases[place]) * start_factor)
        else:  # Added in mid-run, with no base rate to go by.
            unscheduled.append((group, copy.copy(group["lr"])))
    most = max((count for _, count in replayed), default=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the optimizer has not been stepped.
        for turn in range(most):
            for entry, count in replayed:
                try:
                    if (turn + 1) * count // most > turn * count // most:
                        entry.schedule.scheduler.step()
                except Exception as error:
                    raise DtfError(
                        f"The {entry.label} has changed, and cannot be stepped {count} times to where the checkpoint "
                        f"is: {error}. Give a schedule that reaches that far, or use another directory."
                    ) from error
    for group, rate in unscheduled:
        group["lr"] = rate


def _rewind(entry: ResumedScheduler, groups: int) -> list[Any]:
    """Put the scheduler at its start, with the groups that were added in mid-run. Returns its base rates."""
    scheduler = entry.schedule.scheduler
    state = scheduler.state_dict()
    scheduler.load_state_dict(settle(as_plain(state), entry.now["state"], state))
    entry.schedule.set_functions(entry.functions if entry.is_same_kind else [])
    saved: list[Any] = next((part["base_lrs"] for part in _states(entry.state) if "base_lrs" in part), [])
    bases = []
    for part in parts(scheduler):
        if hasattr(part, "base_lrs"):
            if 0 < (missing := groups - len(part.base_lrs)) < len(saved) > len(part.base_lrs):
                part.base_lrs = [*part.base_lrs, *saved[-missing:]]
            bases = part.base_lrs
    return bases


def _keep_reductions(loader: OptimizerLoader) -> None:
    """A new rate under ReduceLROnPlateau is reduced as often as the old one had been."""
    for group, planned in zip(loader.optimizer.param_groups, loader.groups, strict=True):
        was, now, stored = planned.was, planned.now, planned.stored
        if was and now and stored and was["lr"] and was["lr"] != now["lr"]:
            group["lr"] = as_tensor_like(group["lr"], now["lr"] * float(stored["lr"]) / was["lr"])


def _states(state: Any) -> list[Any]:
    """A `state_dict` in the order of `parts`."""
    if not isinstance(state, dict):
        return []
    return [state, *(part for inner in state.get(compat.INNER_SCHEDULERS, ()) for part in _states(inner))]


def _position(state: Any) -> int | None:
    return next((int(part["last_epoch"]) for part in _states(state) if "last_epoch" in part), None)


def _place_among(given: list[Any], function: Any) -> int | None:
    if function in given:
        return given.index(function)
    values = _values(function, _PROBED_STEPS)
    alike = (place for place, other in enumerate(given) if values and _values(other, _PROBED_STEPS) == values)
    return next(alike, None)


def _values(function: Any, steps: Sequence[int]) -> list[str | None]:
    """A function's values at these steps, rounded, as machines differ in the last bits of a cosine."""
    values: list[str | None] = []
    for step in () if _may_change_state(function) else steps:
        try:
            values.append(f"{round(float(function(step)), 14):.10g}")
        except Exception:  # It may be a table that ends with the run.
            values.append(None)
    return values


def _may_change_state(function: Any) -> bool:
    """Whether a call of dtf's could change what the function gives the scheduler, as with `next(rates)`.

    Its bytecode is read, since a trial call would already have done the harm.
    """
    function = function.func if isinstance(function, partial) else function
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return True
    stores = {"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR"}
    calls = {"next", "send", "pop", "popleft", "append", "print"}
    has_store = any(instruction.opname in stores for instruction in dis.get_instructions(code))
    return has_store or not calls.isdisjoint(code.co_names)
