"""What a checkpoint holds: the script's objects as state, and back."""

from collections.abc import Mapping, MutableMapping, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import nn

from dtf.checkpoint import names, pieces
from dtf.checkpoint.residuals import Residuals
from dtf.checkpoint.snapshot import digest
from dtf.checkpoint.start import Start, labelled, state_label
from dtf.checkpoint.tensor_file import Entry
from dtf.errors import UsageError
from dtf.link import control
from dtf.store import tree

Item = TypeVar("Item")


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def list_of(kind: type[Item], name: str, value: Any) -> list[Item]:
    items = as_list(value)
    for item in items:
        if not isinstance(item, kind):
            raise UsageError(f"{name} must be a torch {kind.__name__} or a list of them, not a {type(item).__name__}.")
    return items


class Contents:
    """The models, optimizers, schedulers and further objects that a checkpoint holds."""

    def __init__(self, model: Any, optimizer: Any, scheduler: Any, extras: dict[str, Any]) -> None:
        self.models = list_of(nn.Module, "model", model)
        self.optimizers = list_of(torch.optim.Optimizer, "optimizer", optimizer)
        self.schedulers = as_list(scheduler)
        self.extras = extras
        self._residuals = [Residuals(model, self.optimizers) for model in self.models]
        for value in self.schedulers:
            if not hasattr(value, "state_dict"):
                raise UsageError(f"scheduler must have a state_dict, but it is a {type(value).__name__}. Use LambdaLR.")

    def shared(self, *, alone: bool = False) -> dict[str, Any]:
        """The state that is the same on every rank, or of which each has a piece. `alone`, it will join no other's."""
        models = [names.module_state(model) for model in self.models]
        parameter_names = self.parameter_names()
        return {
            "model": models,
            "parallelism": self.layouts(),
            "optimizer": [names.optimizer_state(optimizer, parameter_names) for optimizer in self.optimizers],
            "scheduler": [scheduler.state_dict() for scheduler in self.schedulers],
            "loss_scale": [scale and scale.state_dict() for scale in self._loss_scales()],
            "compression": [residuals.state(alone=alone) for residuals in self._residuals],
            "modules": {name: names.module_state(v) for name, v in self.extras.items() if isinstance(v, nn.Module)},
        }

    def describe(self) -> Start:
        """On all ranks together: the settings of all these objects as they are now."""
        schedulers = labelled("scheduler", self.schedulers) | self._in_state(torch.optim.lr_scheduler.LRScheduler)
        return Start(self.modules(), self.all_optimizers(), schedulers, self.extras, self.parameter_names())

    def modules(self) -> dict[str, nn.Module]:
        """By label: the models, and the modules in `state`."""
        return labelled("model", self.models) | self._in_state(nn.Module)

    def all_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """By label, with those in `state`."""
        return labelled("optimizer", self.optimizers) | self._in_state(torch.optim.Optimizer)

    def layouts(self) -> list[Any]:
        """Of the models that are split."""
        return [pieces.layout(names.unwrap(model)) for model in self.models]

    def is_split(self) -> bool:
        """Whether rank 0 lacks a part of `shared`."""
        return any(residuals.differ_between_ranks for residuals in self._residuals) or not self.is_replicated()

    def is_replicated(self) -> bool:
        """Whether any one rank has all that is needed to go on."""
        return not any(pieces.is_split(names.unwrap(module)) for module in self.modules().values())

    def wanted(self, outline: Any, aliases: Mapping[str, str], entries: Mapping[str, Entry]) -> names.Wanted:
        """The pieces that this rank takes of a checkpoint's arrays."""
        asked: list[tuple[Any, pieces.Piece | None]] = []
        extras = [(self.extras.get(name), nodes) for name, nodes in outline["modules"].items()]
        for module, nodes in [*zip(self.models, outline["model"], strict=False), *extras]:
            for name, piece in names.pieces_wanted(module).items() if isinstance(module, nn.Module) else ():
                asked += [(nodes[name], piece)] if name in nodes else []
        for number, model in enumerate(self.models):
            for name, piece in names.pieces_wanted(model).items():
                if gradient := outline.get("gradients", {}).get(f"{number}/{name}"):
                    asked.append((gradient, piece))
                for optimizer in outline["optimizer"]:
                    for node in optimizer["state"].get(f"{number}/{name}", {}).values():
                        is_tensor = isinstance(node, dict) and node.get("$") == "tensor"
                        if is_tensor and (piece is None or entries[node["name"]].shape == piece.shape):
                            asked.append((node, piece))
        for residuals, stored in zip(self._residuals, outline.get("compression", ()), strict=False):
            asked += [(node, None) for node in residuals.unwanted(stored)]
        return names.settle((aliases.get(node["name"], node["name"]), piece) for node, piece in asked)

    def own(self) -> dict[str, Any]:
        """The state that may differ between ranks."""
        state = {}
        for name, value in self.extras.items():
            if not isinstance(name, str):
                raise UsageError(f"The names in state must be strings, not {name!r}.")
            if isinstance(value, nn.Module):
                continue
            if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
                state[name] = value.state_dict()
            elif isinstance(value, MutableMapping):
                state[name] = dict(value)
            else:
                raise UsageError(
                    f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place. "
                    "Give it state_dict and load_state_dict methods, or keep it in a dict."
                )
        return state

    def check_storable(self) -> None:
        """Raise now what would else be raised at the first checkpoint, hours into the run."""
        for section, value in {**self.shared(), "state": self.own()}.items():
            tree.flatten(value, section, arrays := dict[str, Any]())
            for array in arrays.values():
                if isinstance(array, torch.Tensor):
                    Entry.of(array.dtype, array.shape)

    def require_equal_copies(self) -> None:
        """On all ranks together. A checkpoint holds one copy of each model, which must stand for all."""
        for model in self.models:
            if (replica := names.replica_of(names.unwrap(model))) is not None:
                replica.require_equal_copies()

    def load_own_parts(self, shared: dict[str, Any]) -> None:
        """After the optimizers: what dtf itself keeps for compression and for fp16."""
        for residuals, stored in zip_longest(self._residuals, shared.get("compression", ())):
            residuals.load(stored)
        for scale, stored in zip(self._loss_scales(), shared["loss_scale"], strict=True):
            if scale and stored:
                scale.load_state_dict(stored)

    def parameters(self) -> dict[str, torch.Tensor | None]:
        """Those of all models, by the name that a checkpoint uses. One that another pipeline stage holds is None."""
        found: dict[str, torch.Tensor | None] = {}
        for number, module in enumerate(map(names.unwrap, self.models)):
            found |= dict.fromkeys(f"{number}/{name}" for name in pieces.absent(module))
            found |= {f"{number}/{names.plain(name)}": parameter for name, parameter in module.named_parameters()}
        return found

    def parameter_names(self) -> dict[int, str]:
        """By each parameter's id."""
        return {id(parameter): name for name, parameter in self.parameters().items() if parameter is not None}

    def _in_state(self, kind: type[Item]) -> dict[str, Item]:
        return {state_label(name): value for name, value in self.extras.items() if isinstance(value, kind)}

    def _loss_scales(self) -> list[Any]:
        return [vars(model).get("_loss_scale") for model in self.models]


def gather(own: dict[str, Any], *, for_all: bool) -> list[dict[str, Any]]:
    """On rank 0, or `for_all`: rank 0's state, then for every other rank the entries in which that one differs."""
    job = control.current()
    if job.size == 1:
        return [own]
    digests = {name: digest(value, f"state/{name}") for name, value in own.items()}
    first = job.on_first("a checkpoint", lambda: digests)
    differing = {name: value for name, value in own.items() if digests[name] != first.get(name)}
    gathered = [own]

    def receive(_: Sequence[Any], blobs: list[bytes]) -> tuple[None, bytes]:
        gathered.extend(tree.unpack(blob) for blob in blobs[1:])
        return None, tree.pack(gathered, "state") if for_all else b""

    _, answer = job.trade("a checkpoint", None, tree.pack(differing, "state"), receive)
    return tree.unpack(answer) if answer and job.rank else gathered
