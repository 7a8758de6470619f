"""A model's weights as one plain safetensors file, as a folder in Transformers' layout, or as PEFT's adapters."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf.checkpoint import adapters, folders, names, pieces, pretrained, tensor_file, whole
from dtf.checkpoint.tensor_file import Entry
from dtf.checkpoint.transfer import scatter
from dtf.errors import DtfError, UsageError
from dtf.link import control
from dtf.store.tensors import weights_metadata

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def save(model: nn.Module, path: str | os.PathLike[str], trainable_only: bool = False) -> None:
    """Write the weights of a model, or of any module in it or around it. Call it on every rank; rank 0 writes.

    A file gets the unwrapped model's names. A folder gets what `save_pretrained` would write: Transformers' layout,
    or a PEFT model's adapters. For such models, a path is a folder unless it ends like a file of weights.
    """
    module = _module_of(model, "dtf.save")
    _save(module, path, trainable_only)
    # Afterwards, so that an error loses nothing.
    if (replica := names.replica_of(module)) is not None:
        replica.require_equal_copies()


def _save(module: nn.Module, path: str | os.PathLike[str], trainable_only: bool) -> None:
    target, job = Path(path).expanduser(), control.current()
    is_theirs = hasattr(module, "save_pretrained") and target.suffix not in _FILE_SUFFIXES
    if not job.on_first("dtf.save", lambda: is_theirs or str(path).endswith("/") or target.is_dir()):
        return _save_own_names(module, target, trainable_only, as_folder=False)
    is_adapter = adapters.has_adapters(module)
    job.on_first("dtf.save", lambda: _require_one_kind(target, is_adapter))
    if is_adapter:
        return adapters.save(adapters.owner(module), target)
    if trainable_only or not pretrained.is_model(module):
        return _save_own_names(module, target, trainable_only, as_folder=True)
    if any(map(adapters.is_adapter_layer, module.modules())):
        raise UsageError(
            f"This {type(module).__name__} has PEFT's layers in it, so from_pretrained would not find its weights. "
            "Save the PEFT model, or the result of its merge_and_unload(), or save to a .safetensors file."
        )
    return pretrained.save(module, target)


def _module_of(model: nn.Module, caller: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"{caller} takes a model and then a path, but its first argument is a {type(model).__name__}.")
    return names.unwrap(model)


def _require_one_kind(folder: Path, is_adapter: bool) -> None:
    if folders.holds_model(folder) if is_adapter else (folder / adapters.CONFIG).exists():
        raise UsageError(
            f"{folder} holds {'a whole model' if is_adapter else 'an adapter'} already, and from_pretrained would "
            "put the adapter on top of the model. Give each a folder of its own."
        )


def _save_own_names(module: nn.Module, target: Path, trainable_only: bool, *, as_folder: bool) -> None:
    state = whole.WholeState(module)
    # A plain load_state_dict wants a tied weight under each of its names, and a folder has it under the first.
    copies = whole.tied_names(module) if as_folder else {}
    entries = {
        name: state.entries[name]
        for name in tensor_file.describe(state.entries)
        if name not in copies and (name in state.trained or not trainable_only)
    }
    metadata = weights_metadata(trainable_only=trainable_only)

    def write(tensors: Iterator[torch.Tensor]) -> None:
        if as_folder:
            folders.write(target, entries, tensors, metadata)
            if pretrained.is_model(module):  # With a config, from_pretrained would make up the missing weights.
                (target / pretrained.CONFIG).unlink(missing_ok=True)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            tensor_file.write_file(target, entries, tensors, metadata)

    state.write(target, list(entries), write)


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a safetensors file, a folder of them or an adapter into `model`. Call it on every rank; rank 0 reads."""
    module, source, job = _module_of(model, "dtf.load"), Path(path).expanduser(), control.current()
    if name := next((name for name, value in names.module_state(module).items() if _is_meta(value)), None):
        raise UsageError(
            f"{name} is on the meta device, which cannot hold values. Wrap the model in dtf.DistributedModel first, "
            "and then load."
        )
    if files := job.on_first("dtf.load", lambda: _adapter_files(module, source)):
        return adapters.load(adapters.owner(module), files)
    tied = whole.tied_names(module)
    stored = _Source(module, source)
    listing, optional, is_partial = job.on_first("dtf.load", stored.open)
    entries = tensor_file.entries_in(listing)
    shapes = {name: entry.empty() for name, entry in {**tensor_file.entries_in(optional), **entries}.items()}
    # A stage that holds none of a tied weight cannot see that one of its names stands for all.
    shapes = {first: shapes[name] for name, first in tied.items() if name in shapes} | shapes
    shapes = {name: shapes[first] for name, first in tied.items() if first in shapes} | shapes
    try:
        names.check_fit(module, shapes, str(source), partial=is_partial)
        problem = None
    except DtfError as error:
        problem = str(error)
    if problem := job.meet("dtf.load", problem, lambda sent: next(filter(None, sent), None)):
        raise DtfError(problem)
    names.load_module(module, scatter(entries, stored.read, names.pieces_wanted(module)))
    return pieces.note_loaded(module, entries)


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _adapter_files(module: nn.Module, source: Path) -> dict[str, str]:
    if adapters.has_adapters(module):
        with tensor_file.reading(source):
            return adapters.files_in(adapters.owner(module), source)
    if source.name == adapters.WEIGHTS or ((source / adapters.WEIGHTS).exists() and not folders.holds_model(source)):
        raise UsageError(
            f"{source} is a PEFT adapter, but this model has none. Load it into the result of "
            "peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))."
        )
    return {}


class _Source:
    """A file or folder on rank 0, with its tensors under the module's names."""

    def __init__(self, module: nn.Module, path: Path) -> None:
        self._module, self._path, self._reader = module, path, tensor_file.Reader()
        self._conversion: pretrained.Conversion | None = None
        #: For each of the module's names, the name in the file or, after a conversion, in the base model.
        self._names: dict[str, str] = {}

    def open(self) -> list[Any]:
        """The listing of its tensors, that of the tensors which it need not have, and whether it may lack any."""
        module, reader = self._module, self._reader
        with tensor_file.reading(self._path):
            for file in folders.files_in(self._path):
                reader.add(file)
        stored, optional = reader.entries, {}
        is_base = adapters.has_adapters(module) and not adapters.holds_own_state(module, stored)
        own_names: dict[str, str] = {}
        if is_base or pretrained.is_model(module):
            target = whole.unsplit_copy(module)
            live = target.state_dict(keep_vars=True)
            target = adapters.without_adapters(target) if is_base else target
            by_id = {id(tensor): name for name, tensor in live.items()}
            wanted = target.state_dict(keep_vars=True)
            own_names = {name: by_id[id(tensor)] for name, tensor in wanted.items()} if is_base else {}
            if pretrained.is_model(target):
                self._conversion = pretrained.conversion_to_load(target, stored, reader.metadata, self._path)
                stored = self._conversion.entries
                wanted = {name: wanted[name] for name in wanted.keys() - pretrained.never_stored(target)}
            required = set(map(id, wanted.values()))
            optional = {
                name: Entry.of(tensor.dtype, tensor.shape)
                for name, tensor in live.items()
                if id(tensor) not in required
            }
        self._names = {own_names.get(name, names.plain(name)): name for name in stored}
        listing = tensor_file.listing_of({name: stored[theirs] for name, theirs in self._names.items()})
        return [listing, tensor_file.listing_of(optional), reader.metadata.get("dtf_contents") == "trainable"]

    def read(self, name: str) -> torch.Tensor:
        if self._conversion is None:
            return self._reader.read(self._names[name])
        return self._conversion.take(self._names[name], self._reader.read)
