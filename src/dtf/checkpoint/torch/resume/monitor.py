"""Watches optimizer steps: refuses optimizers that would not be saved, and adopts or refuses such schedulers."""

import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from dtf.checkpoint.torch.contents import CheckpointContents
from dtf.checkpoint.torch.names import parameters_of, unwrap
from dtf.checkpoint.torch.resume import schedules
from dtf.checkpoint.torch.resume.settings import as_plain
from dtf.comm import compat
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.rpc import serialization

log = get_logger()


class OptimizerMonitor:
    """Observes every optimizer's `step()` through torch's global hook. Call `check` after each training step."""

    def __init__(self, contents: CheckpointContents, *, notes_gradients: bool) -> None:
        """With `notes_gradients` it notes the gradients and the layers' modes at each step, as a plain loop needs."""
        self._models, self._optimizers, self._notes_gradients = contents.models, contents.optimizers, notes_gradients
        self._schedulers, self._extras = contents.schedulers, contents.extras
        self._layers = [layer for model in self._models for layer in model.modules()]
        #: Whether each layer was training at the last step of an optimizer.
        self._modes: list[bool] = []
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped_before: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        #: For each optimizer, one gradient as its last step left it: the parameter, the gradient and its version.
        self._used: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        self._reference_counts: set[tuple[int, ...]] = set()
        #: The schedulers that nobody saves, as one made after `resume()`, each with the position at which it was found.
        self._unlisted: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._has_warned = False
        self.has_seen_step = False
        note = weakref.WeakMethod(self._note_step)
        handle = register_optimizer_step_post_hook(lambda optimizer, *_: _call_if_alive(note, optimizer))
        weakref.finalize(self, handle.remove)

    def check(self, step: int, *, is_saving: bool = False) -> None:
        """Refuse to go on with an optimizer or a scheduler that has taken the place of a saved one."""
        stepped, self._stepped = self._stepped, weakref.WeakSet()
        unknown = [optimizer for optimizer in stepped if optimizer not in self._optimizers]
        for optimizer in unknown if self._optimizers else ():
            if self._matters(optimizer, stepped, is_lasting=is_saving or optimizer in self._stepped_before):
                raise UsageError(
                    f"By step {step} the script has trained the model with a {type(optimizer).__name__} that dtf was "
                    "not given, so no checkpoint would hold it and a resume would go wrong. Build every optimizer "
                    "before the loop and give them all as a list, or change the first one in place, with "
                    "add_param_group, its param_groups or state.clear()."
                )
            self._stepped_before.add(optimizer)
        if new := self.find_schedulers():
            raise UsageError(
                f"By step {step} the script has made a new {type(new[0]).__name__}, which no checkpoint would hold, so "
                "a resume would go wrong. Build the whole schedule before the loop, with SequentialLR or LambdaLR, "
                "and give that as the scheduler."
            )
        if not self._has_warned and (moved := self.unlisted_positions()):
            self._has_warned = True
            log.warning("The script steps a %s that is not saved. Give it as the scheduler.", min(moved))

    def find_schedulers(self) -> list[Any]:
        """The schedulers that the script has made since the first call.

        Torch has no hook for schedulers, but each refers to its optimizer. So when an optimizer's count of references
        is one that has not been seen, the garbage collector is asked who holds them.
        """
        counts = (*map(sys.getrefcount, self._optimizers), len(self._unlisted))
        if counts in self._reference_counts or not self._optimizers:
            return []
        is_first = not self._reference_counts
        new = [
            scheduler
            for scheduler in self._unsaved_schedulers()
            if scheduler not in self._unlisted and hasattr(scheduler, "last_epoch")
        ]
        self._unlisted.update((scheduler, scheduler.last_epoch) for scheduler in new)
        self._reference_counts.add((*counts[:-1], len(self._unlisted)))
        return [] if is_first else new

    def adopt_schedulers(self) -> list[Any]:
        """Find the schedulers that the script has not given to dtf, add them to the saved ones, and return them."""
        found = self._unsaved_schedulers()
        inner = {id(part) for scheduler in found for part in schedules.parts(scheduler)[1:]}
        found = [scheduler for scheduler in found if id(scheduler) not in inner and _can_be_stored(scheduler)]
        if self._schedulers or len(found) > 1:  # One that has moved already is left over from an earlier stage.
            found = [scheduler for scheduler in found if not schedules.position_of(scheduler)]
        found.sort(key=self._sort_key)
        self._schedulers += found
        return found

    def unlisted_positions(self, *, only_moved: bool = True) -> dict[str, int]:
        """By class, the `last_epoch` of the schedulers that nobody saves."""
        ordered = sorted(self._unlisted.items(), key=lambda pair: pair[0].last_epoch)
        return {
            type(scheduler).__name__: int(scheduler.last_epoch)
            for scheduler, first in ordered
            if scheduler.last_epoch != first or not only_moved
        }

    def spent_gradients(self) -> set[int]:
        """The ids of the parameters whose gradients a step has used, and which a plain loop is about to clear."""
        spent: set[int] = set()
        for optimizer, (parameter, gradient, version) in self._used.items():
            if parameter.grad is not None and parameter.grad is gradient() and compat.version(gradient()) == version:
                spent.update(map(id, parameters_of(optimizer)))
        if spent or not self._optimizers:  # model.zero_grad() would also clear those that no optimizer has.
            given = {id(parameter) for optimizer in self._optimizers for parameter in parameters_of(optimizer)}
            spent |= {id(parameter) for model in self._models for parameter in model.parameters()} - given
        return spent

    def modes_in_training(self) -> dict[int, bool]:
        """By id, `training` at the last optimizer step, for the layers of models that have since been put in eval()."""
        modes = {id(layer): mode for layer, mode in zip(self._layers, self._modes, strict=False)}
        roots = [unwrap(model) for model in self._models]
        evaluating = [root for root in roots if modes.get(id(root)) and not root.training]
        return {id(layer): modes[id(layer)] for root in evaluating for layer in root.modules() if id(layer) in modes}

    def _note_step(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
        self.has_seen_step = True
        if self._notes_gradients:
            self._modes = [layer.training for layer in self._layers]
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if parameter.grad is not None:
                    self._used[optimizer] = parameter, weakref.ref(parameter.grad), compat.version(parameter.grad)
                    break

    def _unsaved_schedulers(self) -> list[Any]:
        known = {id(part) for holder in self._saved_objects() for part in schedules.parts(holder)}
        found = _schedulers_of(self._optimizers) if self._optimizers else []
        return [scheduler for scheduler in found if id(scheduler) not in known]

    def _sort_key(self, scheduler: Any) -> tuple[list[bool], str, str]:
        """A stable order for schedulers, as the garbage collector's may differ between ranks and starts."""
        owner = [optimizer is not scheduler.optimizer for optimizer in self._optimizers]
        return owner, type(scheduler).__name__, repr(as_plain(scheduler.state_dict()))

    def _saved_objects(self) -> list[Any]:
        """The saved objects and their attributes, since a wrapper saves the optimizer or scheduler that it steps."""
        given = [*self._optimizers, *self._schedulers, *self._extras.values()]
        inner = [value for holder in given for value in getattr(holder, "__dict__", {}).values()]
        return [*given, *inner, *(item for value in inner if isinstance(value, list) for item in value[:16])]

    def _matters(self, optimizer: Optimizer, stepped: "weakref.WeakSet[Optimizer]", *, is_lasting: bool) -> bool:
        """Whether a resume would miss an optimizer that was not given: it has state, or has replaced another."""
        if any(optimizer is saved for saved in self._saved_objects()):
            return False
        trained = set(map(id, parameters_of(optimizer)))
        owners = [own for own in self._optimizers if not trained.isdisjoint(map(id, parameters_of(own)))]
        if owners and not any(own in stepped for own in owners):
            return True
        has_state = is_lasting and any(optimizer.state.values())
        return has_state and any(id(parameter) in trained for model in self._models for parameter in model.parameters())


def _call_if_alive(method: Callable[[], Any], optimizer: Optimizer) -> None:
    if (note := method()) is not None:
        note(optimizer)


def _schedulers_of(optimizers: Sequence[Optimizer]) -> list[Any]:
    """The live schedulers of these optimizers, as the garbage collector knows them.

    A scheduler that no checkpoint holds would silently start again on a resume. Torch keeps no list of schedulers, and
    an optimizer does not refer to its own. A patch of `LRScheduler.__init__` would change torch for the whole process,
    and miss those made before dtf was imported.
    """
    holders = gc.get_referrers(*optimizers)
    dicts = [holder for holder in holders if type(holder) is dict]
    if attributes := [holder for holder in dicts if "last_epoch" in holder or compat.INNER_SCHEDULERS in holder]:
        holders += gc.get_referrers(*attributes)
    return [holder for holder in holders if issubclass(type(holder), torch.optim.lr_scheduler.LRScheduler)]


def _can_be_stored(scheduler: Any) -> bool:
    try:
        serialization.flatten(scheduler.state_dict(), "scheduler", {})
    except UsageError:
        return False
    return True
