"""Putting a checkpoint into the script's objects, with what the script gives differently."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from dtf.checkpoint.torch import gradients, names
from dtf.checkpoint.torch.contents import CheckpointContents, labelled, state_label
from dtf.checkpoint.torch.resume import groups, schedules
from dtf.checkpoint.torch.resume.initial import InitialSettings
from dtf.checkpoint.torch.resume.settings import as_plain, is_same, settle, shown
from dtf.comm import generators
from dtf.errors import DtfError
from dtf.log import get_logger

log = get_logger()


class RestorePlan:
    """How a checkpoint goes into the script's objects. Making one checks the fit; only `load` changes anything."""

    def __init__(
        self,
        contents: CheckpointContents,
        start: InitialSettings,
        shared: dict[str, Any],
        own: dict[str, Any],
        step: int,
        source: str,
        fresh: Collection[str] = (),
    ) -> None:
        """With "optimizer" or "scheduler" in `fresh`, those begin as in a new run."""
        self._contents, self._start, self._shared, self._own = contents, start, shared, own
        self._step, self._source = step, source
        self._now: dict[str, Any] = start.record
        #: A checkpoint with no record counts as made by this very script, apart from its schedulers' arguments.
        self._was: dict[str, Any] = shared.get("start", self._now)
        self._changes: dict[str, Any] = shared.get("changes", {"models": {}, "schedulers": {}, "unlisted": {}})
        self._stored_modules = labelled("model", shared["model"])
        self._stored_modules |= {state_label(name): stored for name, stored in shared["modules"].items()}
        self._stored_states = labelled("optimizer", shared["optimizer"]) | labelled("scheduler", shared["scheduler"])
        self._stored_states |= {state_label(name): stored for name, stored in own.items()}
        for label in contents.all_optimizers().keys() & self._stored_states if "optimizer" in fresh else ():
            self._stored_states[label] = {**self._stored_states[label], "state": {}}
        self._has_fresh_schedule = "scheduler" in fresh
        if self._has_fresh_schedule:
            self._changes = {**self._changes, "schedulers": {}, "unlisted": {}}
        if "start" not in shared:
            self._was = {**self._now, "schedulers": self._unrecorded_schedulers()}
        self._check_counts()
        self._check_modules()
        self._optimizer_loaders = self._regroup(self._was)
        held = {*own, *shared["modules"]}
        #: The names in `state` that only the script has, and those that it had at the last start and lacks now.
        self.new_state = sorted(contents.extras.keys() - held)
        self.dropped_state = sorted(held & self._was["state"].keys() - contents.extras.keys())

    def differences(self) -> list[str]:
        """What the script gives differently. Each completes "The run had ..."."""
        is_same_layout = self._shared["parallelism"] == self._contents.layouts()
        found = self._start.differences_from(self._was, is_same_layout=is_same_layout)
        found += [f"no {state_label(name)}" for name in self.new_state]
        return found + [f"{state_label(name)} (now left out)" for name in self.dropped_state]

    def unknown_functions(self) -> list[str]:
        """The schedulers to which the script gave a new function in mid-run."""
        stored = self._changes["schedulers"]
        return [
            label for label in self._start.schedules if any(None in part["places"] for part in stored.get(label, ()))
        ]

    def guessed_schedulers(self) -> list[Any]:
        """The schedulers that the checkpoint lacks, which `load` steps once for each finished step."""
        new = [item.scheduler for label, item in self._start.schedules.items() if label not in self._was["schedulers"]]
        return [] if self._changes["unlisted"] or self._has_fresh_schedule else new

    def unrestored(self) -> dict[str, Any]:
        """The changes in mid-run that only the script can make again."""
        models = self._changes["models"]
        is_listed = len(self._now["schedulers"]) > len(self._was["schedulers"])
        return {
            "structure": {label: models[label]["structure"] for label in self._start.layers if label in models},
            "flags": {label: models[label]["flags"] for label in self._start.layers if label in models},
            "unlisted": {} if is_listed else self._changes["unlisted"],
        }

    def load(self, *, keeps_settings: bool) -> None:
        """Load everything. With `keeps_settings` the checkpoint's settings always win, as when no step is left."""
        was = self._was
        if keeps_settings:
            was = {**self._now, "state": {**was["state"], **self._now["state"]}}
            was["optimizers"] = _with_classes(self._now["optimizers"], self._was["optimizers"])
            was["schedulers"] = _with_classes(self._now["schedulers"], self._was["schedulers"])
            self._optimizer_loaders = self._regroup(was)
        for label, module in self._contents.modules().items():
            if label in self._stored_modules:
                old, new = was["models"].get(label, {}), self._now["models"][label]
                changes = self._changes["models"].get(label, {})
                # A setting that the script gives differently wins over a change in mid-run.
                kept = {key: text for key, text in changes.get("settings", {}).items() if old.get(key) == new.get(key)}
                self._start.layers[label].restore(kept)
                if cached := changes.get("cached"):
                    log.info("Caches start afresh, and with them the %s's %s.", label, ", ".join(cached[:3]))
                names.load_module(module, self._stored_modules[label].items())
        self._load_extras(was)
        for loader in self._optimizer_loaders.values():
            loader.load()
        with generators.preserved():
            if self._has_fresh_schedule:
                self._begin_schedules()
            else:
                self._load_schedulers(was, keeps_settings=keeps_settings)
        if "gradients" in self._shared:
            gradients.load(self._contents.parameters(), self._shared)

    def _unrecorded_schedulers(self) -> dict[str, Any]:
        return {
            label: schedules.with_stored_arguments(self._now["schedulers"][label], schedule.scheduler, stored)
            for label, schedule in self._start.schedules.items()
            if (stored := self._stored_states.get(label)) is not None
        }

    def _check_counts(self) -> None:
        counts = {"model": len(self._contents.models), "optimizer": len(self._contents.optimizers)}
        if "start" not in self._shared and len(self._shared["scheduler"]) > len(self._contents.schedulers):
            counts["scheduler"] = len(self._contents.schedulers)
        for kind, count in counts.items():
            if len(self._shared[kind]) != count:
                raise DtfError(
                    f"{self._source} holds {len(self._shared[kind])} {kind}(s), but the script gives {count}. "
                    "Give the same ones, or use another directory."
                )

    def _check_modules(self) -> None:
        for label, module in self._contents.modules().items():
            try:
                if label in self._stored_modules:
                    names.check_fit(module, self._stored_modules[label], self._source)
            except DtfError as error:
                if not (changed := self._changes["models"].get(label, {}).get("structure")):
                    raise
                raise DtfError(
                    f"{error} The script changed its layers in mid-run ({describe_changes(changed)}), which dtf cannot "
                    f"repeat. To resume, build the model as it was after step {self._step}. In a new run, build all "
                    "layers at the start, and keep those that are not needed yet frozen."
                ) from None

    def _regroup(self, was: Mapping[str, Any]) -> dict[str, groups.OptimizerLoader]:
        parameters, found = self._contents.parameters(), {}
        for label, optimizer in self._contents.all_optimizers().items():
            if (stored := self._stored_states.get(label)) is None or label not in was["optimizers"]:
                continue
            now = self._now["optimizers"][label]
            if optimizer not in self._contents.optimizers:
                stored = names.with_names(stored, optimizer, self._contents.parameter_names())
            if "start" not in self._shared:
                self._check_unrecorded(label, now["groups"], stored["param_groups"])
            old = was["optimizers"][label]
            found[label] = groups.OptimizerLoader(optimizer, old, now, stored, parameters, self._source)
        return found

    def _check_unrecorded(self, label: str, now: list[dict[str, Any]], stored: list[dict[str, Any]]) -> None:
        if [set(group["params"]) for group in now] != [set(group["params"]) for group in stored]:
            raise DtfError(f"{self._source} has other parameter groups than this {label}. Build it as it was.")
        rates = [[as_plain(group.get("initial_lr", group.get("lr"))) for group in side] for side in (stored, now)]
        if not is_same(*rates):
            log.warning(
                "%s does not record what the script gave at its start, so the run keeps %s. To change that, set it "
                "in the loop.",
                self._source,
                shown(f"the {label}'s lr", *rates),
            )

    def _load_extras(self, was: Mapping[str, Any]) -> None:
        extras = self._contents.extras
        special = {*self._optimizer_loaders, *self._start.schedules}
        for name, stored in self._own.items():
            value = extras.get(name)
            if value is None and name not in self._was["state"] and "start" in self._shared:
                extras[name] = stored  # A dict that the script added in mid-run.
            elif value is None or isinstance(value, nn.Module) or state_label(name) in special:
                continue
            elif hasattr(value, "load_state_dict"):
                options = was["state"].get(name, {}), self._now["state"].get(name, {})
                value.load_state_dict(settle(*options, stored) if all(options) else stored)
            else:
                value.clear()
                value.update(stored)

    def _begin_schedules(self) -> None:
        """Put each scheduler at its start, and its optimizer at the rate and momentum that the script gave."""
        for owner, loader in self._optimizer_loaders.items():
            new = [
                schedules.ResumedScheduler(label, self._start.schedules[label], None, now, None, [], 0)
                for label, now in self._now["schedulers"].items()
                if now["optimizer"] == owner
            ]
            schedules.load(new, loader, was_dropped=True)
            for group, planned in zip(loader.optimizer.param_groups, loader.groups, strict=True):
                given = planned.now or {}
                group.update({key: given[key] for key in ("momentum", "betas") if key in given})

    def _load_schedulers(self, was: Mapping[str, Any], *, keeps_settings: bool) -> None:
        steps = max(self._changes["unlisted"].values(), default=self._step)
        loaders = self._optimizer_loaders
        by_optimizer: dict[str | None, list[schedules.ResumedScheduler]] = {label: [] for label in loaders}
        for label, schedule in self._start.schedules.items():
            old, now = was["schedulers"].get(label), self._now["schedulers"][label]
            stored, functions = self._stored_states.get(label), self._changes["schedulers"].get(label, [])
            item = schedules.ResumedScheduler(label, schedule, old, now, stored, functions, steps)
            if item.is_same_kind or not keeps_settings:
                by_optimizer.setdefault(now["optimizer"], []).append(item)
        dropped = {old["optimizer"] for label, old in was["schedulers"].items() if label not in self._start.schedules}
        for owner, resumed in by_optimizer.items():
            if keeps_settings:
                for item in resumed:
                    item.schedule.set_functions(item.functions)
                    item.schedule.scheduler.load_state_dict(item.state)
            elif schedules.load(resumed, loaders.get(owner or ""), was_dropped=owner in dropped):
                log.info("The schedule's function gives another rate at step %d, which takes effect.", self._step)


def describe_changes(pairs: Mapping[str, Any]) -> str:
    """A few names, each with what it was and what it became."""
    parts = [f"{name} from {was or 'nothing'} to {now or 'nothing'}" for name, (was, now) in list(pairs.items())[:3]]
    return "; ".join(parts) + (f"; and {len(pairs) - 3} more" if len(pairs) > 3 else "")


def _with_classes(now: Mapping[str, Any], was: Mapping[str, Any]) -> dict[str, Any]:
    return {label: {**item, "classes": was[label]["classes"]} for label, item in now.items() if label in was}
