"""What a checkpoint holds: the script's objects as state, and back."""

import hashlib
import json
from collections.abc import Mapping, MutableMapping, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.torch import names, pieces
from dtf.checkpoint.torch.residuals import ResidualState
from dtf.checkpoint.torch.tensor_file import header_of
from dtf.checkpoint.torch.weights import configs
from dtf.checkpoint.weights.export import CONFIGS
from dtf.comm import marks
from dtf.comm.batches import raw_bytes
from dtf.errors import UsageError
from dtf.rpc import control, serialization

Item = TypeVar("Item")


def as_list(value: Any) -> list[Any]:
    """None, one item or a sequence of items, as a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def list_of(kind: type[Item], name: str, value: Any) -> list[Item]:
    """Like `as_list`, but refuse items that are no `kind`. `name` is the argument's, for the error."""
    items = as_list(value)
    for item in items:
        if not isinstance(item, kind):
            raise UsageError(f"{name} must be a torch {kind.__name__} or a list of them, not a {type(item).__name__}.")
    return items


def labelled(kind: str, items: Sequence[Any]) -> dict[str, Any]:
    """The items by labels such as "optimizer", and "optimizer[1]" for a second one."""
    return {f"{kind}[{place}]" if place else kind: item for place, item in enumerate(items)}


def state_label(name: str) -> str:
    """The label of an object in `state`."""
    return f"state[{name!r}]"


class CheckpointContents:
    """The models, optimizers, schedulers and further objects that a checkpoint holds."""

    def __init__(self, model: Any, optimizer: Any, scheduler: Any, extras: dict[str, Any]) -> None:
        self.models = list_of(nn.Module, "model", model)
        self.optimizers = list_of(torch.optim.Optimizer, "optimizer", optimizer)
        self.schedulers = as_list(scheduler)
        self.extras = extras
        self._residuals = [ResidualState(model, self.optimizers) for model in self.models]
        for value in self.schedulers:
            if not hasattr(value, "state_dict"):
                raise UsageError(f"scheduler must have a state_dict, but it is a {type(value).__name__}. Use LambdaLR.")

    def shared(self) -> dict[str, Any]:
        """The state that is the same on every rank, or of which each rank has a piece."""
        models = [names.module_state(model) for model in self.models]
        parameter_names = self.parameter_names()
        return {
            "model": models,
            "parallelism": self.layouts(),
            "optimizer": [names.optimizer_state(optimizer, parameter_names) for optimizer in self.optimizers],
            "scheduler": [scheduler.state_dict() for scheduler in self.schedulers],
            "loss_scale": [scale and scale.state_dict() for scale in self._loss_scales()],
            "compression": [residuals.state() for residuals in self._residuals],
            "modules": {name: names.module_state(v) for name, v in self.extras.items() if isinstance(v, nn.Module)},
            **({CONFIGS: self._configs()} if control.current().rank == 0 else {}),
        }

    def modules(self) -> dict[str, nn.Module]:
        """The models and the modules in `state`, by their labels in messages."""
        return labelled("model", self.models) | self._in_state(nn.Module)

    def all_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """The optimizers, with those in `state`, by their labels in messages."""
        return labelled("optimizer", self.optimizers) | self._in_state(torch.optim.Optimizer)

    def all_schedulers(self) -> dict[str, Any]:
        """The schedulers, with those in `state`, by their labels in messages."""
        return labelled("scheduler", self.schedulers) | self._in_state(torch.optim.lr_scheduler.LRScheduler)

    def layouts(self) -> list[Any]:
        """For each model, the ranks of each kind of parallelism; None if it is not split."""
        return [pieces.layout(names.unwrap(model)) for model in self.models]

    def is_split(self) -> bool:
        """Whether rank 0 lacks a part of `shared`."""
        has_residuals = any(residuals.differ_between_ranks for residuals in self._residuals)
        return has_residuals or any(pieces.is_split(names.unwrap(module)) for module in self.modules().values())

    def replicas(self) -> set[int]:
        """The ids of the tensors that are known to be the same on all ranks that hold the same piece.

        These are a wrapped model's parameters, their moving averages, and the optimizers' state of their shape.
        """
        kept_equal, with_own_moments = set[int](), set[int]()
        for module in (layer for root in self.modules().values() for layer in root.modules()):
            if isinstance(module, DistributedDataParallel) or names.grad_sync_of(module) is not None:
                kept_equal.update(map(id, module.parameters()))
                if names.reducer_of(module).is_sparse:
                    with_own_moments.update(map(id, module.parameters()))
            elif marks.AVERAGED in vars(module) and names.grad_sync_of(names.unwrap(vars(module)[marks.AVERAGED])):
                kept_equal.update(map(id, module.buffers()))
        moments = {
            id(value)
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
            if id(parameter) in kept_equal and id(parameter) not in with_own_moments
            for value in (state.values() if isinstance(state, Mapping) else ())
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape
        }
        return kept_equal | moments

    def wanted(self, outline: Any, aliases: Mapping[str, str], headers: Mapping[str, TensorHeader]) -> names.Wanted:
        """The pieces that this rank takes of a checkpoint's arrays."""
        asked: list[tuple[Any, ShardSpec | None]] = []
        extras = [(self.extras.get(name), nodes) for name, nodes in outline["modules"].items()]
        for module, nodes in [*zip(self.models, outline["model"], strict=False), *extras]:
            for name, piece in names.pieces_wanted(module).items() if isinstance(module, nn.Module) else ():
                if name in nodes:
                    asked.append((nodes[name], piece))
        for number, model in enumerate(self.models):
            for name, piece in names.pieces_wanted(model).items():
                if gradient := outline.get("gradients", {}).get(f"{number}/{name}"):
                    asked.append((gradient, piece))
                for optimizer in outline["optimizer"]:
                    for node in optimizer["state"].get(f"{number}/{name}", {}).values():
                        is_tensor = isinstance(node, dict) and node.get("$") == "tensor"
                        if is_tensor and (piece is None or headers[node["name"]].shape == piece.shape):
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
            serialization.flatten(value, section, arrays := dict[str, Any]())
            for array in arrays.values():
                if isinstance(array, torch.Tensor):
                    header_of(array.dtype, array.shape)

    def require_equal_copies(self) -> None:
        """Raise if the ranks' replicas differ, since a checkpoint holds only one. Call it on every rank."""
        for model in self.models:
            if (grad_sync := names.grad_sync_of(names.unwrap(model))) is not None:
                grad_sync.require_equal_copies()

    def load_own_parts(self, shared: dict[str, Any]) -> None:
        """Load dtf's own state for compression and fp16. Call it after loading the optimizers."""
        for residuals, stored in zip_longest(self._residuals, shared.get("compression", ())):
            residuals.load(stored)
        for scale, stored in zip(self._loss_scales(), shared["loss_scale"], strict=True):
            if scale and stored:
                scale.load_state_dict(stored)

    def parameters(self) -> dict[str, torch.Tensor | None]:
        """All models' parameters, by their names in a checkpoint; None for another pipeline stage's."""
        found: dict[str, torch.Tensor | None] = {}
        for number, module in enumerate(map(names.unwrap, self.models)):
            found |= dict.fromkeys(f"{number}/{name}" for name in pieces.absent(module))
            found |= names.named_parameters(module, number)
        return found

    def parameter_names(self) -> dict[int, str]:
        """Each parameter's name in a checkpoint, by its id."""
        return {id(parameter): name for name, parameter in self.parameters().items() if parameter is not None}

    def _configs(self) -> dict[str, str]:
        in_state = {name: value for name, value in self.extras.items() if isinstance(value, nn.Module)}
        return configs.describe({str(number): model for number, model in enumerate(self.models)} | in_state)

    def _in_state(self, kind: type[Item]) -> dict[str, Item]:
        return {state_label(name): value for name, value in self.extras.items() if isinstance(value, kind)}

    def _loss_scales(self) -> list[Any]:
        grad_syncs = map(marks.grad_sync_of_wrapper, self.models)
        return [grad_sync.loss_scale if grad_sync else None for grad_sync in grad_syncs]


def gather(own: dict[str, Any]) -> list[dict[str, Any]]:
    """On rank 0: rank 0's state, then for every other rank the entries in which that one differs."""
    job = control.current()
    if job.size == 1:
        return [own]
    digests = {name: _digest(value, f"state/{name}") for name, value in own.items()}
    first = job.run_on_rank_0("a checkpoint", lambda: digests)
    differing = {name: value for name, value in own.items() if digests[name] != first.get(name)}
    gathered = [own]

    def receive(_: Sequence[Any], blobs: list[bytes]) -> tuple[None, bytes]:
        gathered.extend(serialization.unpack(blob) for blob in blobs[1:])
        return None, b""

    job.gather_and_broadcast_bytes("a checkpoint", None, serialization.pack(differing, "state"), receive)
    return gathered


def _digest(value: Any, path: str) -> str:
    """A hash of nested state with its arrays, to compare between ranks. `path` names the state in errors."""
    arrays: dict[str, Any] = {}
    total = hashlib.sha256(json.dumps(serialization.flatten(value, path, arrays)).encode())
    for name, array in arrays.items():
        total.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        total.update(array.tobytes() if isinstance(array, np.ndarray) else raw_bytes(array).data)
    return total.hexdigest()
