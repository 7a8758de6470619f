"""A model's weights as one plain safetensors file."""

import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from dtf.checkpoint import names
from dtf.checkpoint.writer import on_host
from dtf.comm.collectives import broadcast
from dtf.errors import DtfError, UsageError
from dtf.link import control
from dtf.store.files import write_whole

# Training changes these as well, though they have no gradient.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def save(model: nn.Module, path: str | os.PathLike[str], trainable_only: bool = False) -> None:
    """Write the weights under the unwrapped model's names. Call it on every rank; rank 0 writes."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"dtf.save takes a model and then a path, but its first argument is a {type(model).__name__}.")
    target = Path(path).expanduser()

    def write() -> None:
        state = names.module_state(model)
        for name, value in state.items():
            if not isinstance(value, torch.Tensor):
                raise UsageError(f"{name} is not a tensor, so safetensors cannot hold it. Use a Checkpointer.")
        if trainable_only:
            state = {name: value for name, value in state.items() if value.requires_grad or name.endswith(_STATISTICS)}
        # A tied weight is written under each of its names, as a plain load_state_dict wants them all.
        tensors = on_host(state, copy=False)
        metadata = {
            "format": "pt",
            "dtf_version": "1",
            "dtf_contents": "trainable" if trainable_only else "all",
        }
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            write_whole(target, lambda file: safetensors.torch.save_file(tensors, file, metadata))
        except (OSError, safetensors.SafetensorError) as error:
            raise DtfError(f"Cannot write {target}: {error}. Free some space, or name another file.") from None

    control.current().on_first("dtf.save", write)


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a safetensors file into `model`, wrapped or not. Call it on every rank; rank 0 reads."""
    source = Path(path).expanduser()
    tensors: dict[str, Any] = {}

    def read() -> None:
        try:
            with safetensors.safe_open(source, "pt") as file:
                tensors.update((names.plain(name), file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
                partial = (file.metadata() or {}).get("dtf_contents") == "trainable"
        except (OSError, safetensors.SafetensorError) as error:
            raise DtfError(f"Cannot read {source}: {error}. It must be a whole safetensors file.") from None
        names.check_fit(model, tensors, str(source), partial=partial)

    job = control.current()
    job.on_first("dtf.load", read)
    names.load_module(model, broadcast(tensors) if job.size > 1 else tensors)
