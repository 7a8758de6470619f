"""A model's weights as one plain safetensors file, or as a folder in Transformers' layout."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from dtf.checkpoint import names, pieces, tensor_file
from dtf.checkpoint.snapshot import aliases_in
from dtf.checkpoint.tensor_file import Entry
from dtf.checkpoint.transfer import Gathering, scatter
from dtf.errors import DtfError, UsageError
from dtf.link import control
from dtf.store.files import cannot_write, write_whole
from dtf.store.tensors import weights_metadata

# Training changes these as well, though they have no gradient.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FILE_BYTES = 5 * 10**9


def save(model: nn.Module, path: str | os.PathLike[str], trainable_only: bool = False) -> None:
    """Write the weights under the unwrapped model's names. Call it on every rank; rank 0 writes.

    A folder gets Transformers' layout. For one of its models, a path with no suffix is taken for a folder.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"dtf.save takes a model and then a path, but its first argument is a {type(model).__name__}.")
    target, job = Path(path).expanduser(), control.current()
    is_theirs = hasattr(names.unwrap(model), "save_pretrained") and not target.suffix
    as_folder = job.on_first("dtf.save", lambda: is_theirs or str(path).endswith("/") or target.is_dir())
    state = _tensors_of(model)
    if trainable_only:
        state = {name: value for name, value in state.items() if value.requires_grad or name.endswith(_STATISTICS)}
    # A plain load_state_dict wants a tied weight under each of its names, and Transformers under the first.
    aliases = aliases_in(state) if as_folder else {}
    state = {name: value for name, value in state.items() if name not in aliases}
    arrays = Gathering(state, split=pieces.is_split(names.unwrap(model)))
    entries = {name: arrays.entries[name] for name in tensor_file.describe(arrays.entries)}
    tensors = arrays.tensors(entries)
    metadata = weights_metadata(trainable_only=trainable_only)
    problem: OSError | None = None
    try:
        if job.rank == 0 and as_folder:
            _write_folder(target, names.unwrap(model), entries, tensors, metadata)
        elif job.rank == 0:
            target.parent.mkdir(parents=True, exist_ok=True)
            tensor_file.write_file(target, entries, tensors, metadata)
    except OSError as error:
        problem = error
    deque(tensors, 0)

    def report() -> None:
        if problem:
            raise cannot_write(target, problem)

    job.on_first("dtf.save", report)


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a safetensors file, or a folder of them, into `model`. Call it on every rank; rank 0 reads."""
    source, reader, job = Path(path).expanduser(), tensor_file.Reader(), control.current()

    def find() -> Any:
        try:
            for file in _files_in(source):
                reader.add(file)
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise DtfError(
                f"Cannot read {source}: {error}. It must be a whole safetensors file, or a folder with {_SINGLE}."
            ) from None
        return [reader.listing(), reader.metadata.get("dtf_contents") == "trainable"]

    listing, partial = job.on_first("dtf.load", find)
    stored = tensor_file.entries_in(listing)
    in_file = _match(names.unwrap(model), stored)
    entries = {name: stored[theirs] for name, theirs in in_file.items()}
    shapes = {name: torch.empty(entry.shape, device="meta") for name, entry in entries.items()}
    try:
        names.check_fit(model, shapes, str(source), partial=partial)
        problem = None
    except DtfError as error:
        problem = str(error)
    if problem := job.meet("dtf.load", problem, lambda sent: next(filter(None, sent), None)):
        raise DtfError(problem)
    names.load_module(model, scatter(entries, lambda name: reader.read(in_file[name]), names.pieces_wanted(model)))


def whole_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """A split model's state, on the CPU of every rank."""
    arrays = Gathering(_tensors_of(model), split=True)
    tensors = arrays.tensors(arrays.entries)
    whole = dict(zip(arrays.entries, [tensor.clone() for tensor in tensors], strict=False))
    return dict(scatter(arrays.entries, whole.__getitem__, {}))


def _tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    state = names.module_state(model)
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"{name} is not a tensor, so safetensors cannot hold it. Use a Checkpointer.")
    return state


def _write_folder(
    folder: Path,
    module: nn.Module,
    entries: dict[str, Entry],
    tensors: Iterator[torch.Tensor],
    metadata: dict[str, str],
) -> None:
    groups: list[dict[str, Entry]] = [{}]
    for name, entry in entries.items():
        if groups[-1] and sum(it.bytes for it in groups[-1].values()) + entry.bytes > _FILE_BYTES:
            groups.append({})
        groups[-1][name] = entry
    numbered = {f"model-{number:05}-of-{len(groups):05}.safetensors": it for number, it in enumerate(groups, 1)}
    files = {_SINGLE: groups[0]} if len(groups) == 1 else numbered
    folder.mkdir(parents=True, exist_ok=True)
    # Aside until all are whole, so that a full disk never leaves a mix of two models.
    try:
        for file, group in files.items():
            tensor_file.write_file(folder / f".{file}.new", group, tensors, metadata)
        for old in [folder / _INDEX, folder / _SINGLE, *folder.glob("model-?????-of-?????.safetensors")]:
            if old.name not in files:
                old.unlink(missing_ok=True)
        for file in files:
            (folder / f".{file}.new").replace(folder / file)
    finally:
        for file in files:
            (folder / f".{file}.new").unlink(missing_ok=True)
    if len(files) > 1:
        where = {name: file for file, group in files.items() for name in group}
        index = {"metadata": {"total_size": sum(entry.bytes for entry in entries.values())}, "weight_map": where}
        write_whole(folder / _INDEX, lambda file: file.write_text(json.dumps(index, indent=1)))
    config: Any = getattr(module, "config", None)
    if hasattr(config, "save_pretrained"):
        config.architectures = [type(module).__name__.removeprefix("FSDP")]
        config.dtype = (
            next(iter(entries.values())).torch_dtype
            if len({it.dtype for it in entries.values()}) == 1
            else config.dtype
        )
        for settings in filter(None, (config, getattr(module, "generation_config", None))):
            settings.save_pretrained(folder)


def _files_in(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    if not (source / _INDEX).exists():
        return [source / _SINGLE]
    return sorted({source / file for file in json.loads((source / _INDEX).read_bytes())["weight_map"].values()})


def _match(module: nn.Module, stored: Mapping[str, Entry]) -> dict[str, str]:
    """For each of the model's names, the file's. Transformers' files may lack a prefix, and hold old buffers."""
    live = {*names.module_state(module), *pieces.absent(module)}
    prefix = getattr(module, "base_model_prefix", None)
    ignored = [
        *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()),
        r"\.(attn\.(masked_)?bias|inv_freq)$",
    ]
    matched = {}
    for theirs in stored:
        name = names.plain(theirs)
        name = f"{prefix}.{name}" if name not in live and f"{prefix}.{name}" in live else name
        if name in live or not (prefix and any(re.search(pattern, name) for pattern in ignored)):
            matched[name] = theirs
    return matched
