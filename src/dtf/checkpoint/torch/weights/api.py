"""A model's weights as one plain safetensors file, as a folder in Transformers' layout, or as PEFT's adapters."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.format.replacing import replacing
from dtf.checkpoint.format.tensors import TensorHeader, headers_from, in_file_order, weights_metadata
from dtf.checkpoint.torch import names, pieces, tensor_file
from dtf.checkpoint.torch.transfer import scatter
from dtf.checkpoint.torch.weights import adapters, folders, hub, pretrained, whole
from dtf.comm import compat, marks
from dtf.comm.world import island
from dtf.compress import nf4
from dtf.errors import DtfError, UsageError
from dtf.rpc import control

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def save(model: nn.Module, path: str | os.PathLike[str], trainable_only: bool = False) -> None:
    """Write the weights of a model, or of any module in it or around it. Call it on every rank; rank 0 writes.

    A file gets the unwrapped model's names. A folder gets what `save_pretrained` would write: Transformers' layout,
    or a PEFT model's adapters. For such models, a path is a folder unless it ends like a file of weights.
    """
    module = _module_of(model, "dtf.save")
    if marks.AVERAGED in vars(module):
        with module.applied() as averaged:  # type: ignore[operator]
            save(averaged, path, trainable_only)
        return
    _save(module, path, trainable_only)
    # Afterwards, so that an error loses nothing.
    if (grad_sync := names.grad_sync_of(module)) is not None:
        grad_sync.require_equal_copies()


def _save(module: nn.Module, path: str | os.PathLike[str], trainable_only: bool) -> None:
    target, job = Path(path).expanduser(), control.current()
    is_theirs = hasattr(module, "save_pretrained") and target.suffix not in _FILE_SUFFIXES
    if not job.run_on_rank_0("dtf.save", lambda: is_theirs or str(path).endswith("/") or target.is_dir()):
        return _save_own_names(module, target, trainable_only, as_folder=False)
    is_adapter = adapters.has_adapters(module)
    job.run_on_rank_0("dtf.save", lambda: _require_one_kind(target, is_adapter))
    if is_adapter:
        return adapters.save(adapters.owner(module), target)
    if trainable_only or not pretrained.is_model(module):
        return _save_own_names(module, target, trainable_only, as_folder=True)
    if any(map(nf4.shape_before, module.modules())):
        raise UsageError(
            "from_pretrained cannot open dtf's 4-bit weights. Save an adapter, or save to a .safetensors file."
        )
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
    headers = {
        name: header
        for name, header in in_file_order(state.headers).items()
        if name not in copies and (name in state.trained or not trainable_only)
    }
    metadata = weights_metadata(trainable_only=trainable_only)

    def write(tensors: Iterator[torch.Tensor]) -> None:
        if as_folder:
            folders.write(target, headers, tensors, metadata)
            if pretrained.is_model(module):  # With a config, from_pretrained would make up the missing weights.
                (target / pretrained.CONFIG).unlink(missing_ok=True)
        else:
            with replacing(target) as new:
                tensor_file.write_file(new, headers, tensors, metadata)

    state.write(target, list(headers), write)


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a safetensors file, a folder, an adapter or a hub name into `model`. Call it on every rank; rank 0 reads."""
    module, source, job = _module_of(model, "dtf.load"), Path(path).expanduser(), control.current()
    if name := next((name for name, value in names.module_state(module).items() if _is_meta(value)), None):
        raise UsageError(
            f"{name} is on the meta device, which cannot hold values. Wrap the model in dtf.DistributedModel first, "
            "and then load."
        )
    if isinstance(path, str) and hasattr(module, "save_pretrained") and source.suffix not in _FILE_SUFFIXES:
        source = Path(job.run_on_rank_0("dtf.load", lambda: hub.folder_of(path))).expanduser()
    if files := job.run_on_rank_0("dtf.load", lambda: _adapter_files(module, source)):
        return adapters.load(adapters.owner(module), files)
    tied = whole.tied_names(module)
    stored = _Source(module, source)
    held, optional, is_partial = job.run_on_rank_0("dtf.load", stored.open)
    headers = headers_from(held)
    shapes = {name: tensor_file.empty(header) for name, header in (headers_from(optional) | headers).items()}
    # A stage that holds none of a tied weight cannot see that one of its names stands for all.
    shapes = {first: shapes[name] for name, first in tied.items() if name in shapes} | shapes
    shapes = {name: shapes[first] for name, first in tied.items() if first in shapes} | shapes
    try:
        names.check_fit(module, shapes, str(source), partial=is_partial)
        problem = None
    except DtfError as error:
        problem = str(error)
    if problem := job.gather_and_broadcast("dtf.load", problem, lambda sent: next(filter(None, sent), None)):
        raise DtfError(problem)
    try:
        names.load_module(module, scatter(headers, stored.read, names.pieces_wanted(module)))
    except BaseException:
        pieces.note_half_loaded(module, headers)
        raise
    return pieces.note_loaded(module, headers)


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _adapter_files(module: nn.Module, source: Path) -> dict[str, str]:
    if adapters.has_adapters(module):
        with tensor_file.reading(source):
            files = adapters.files_in(adapters.owner(module), source)
        if files and folders.holds_model(source):
            raise UsageError(
                f"{source} holds both a whole model and an adapter, and dtf cannot tell whether the adapter is merged "
                "into that model already. Give each a folder of its own, or load only the adapter by its file, "
                f"{min(files.values())}."
            )
        return files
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
        #: The module's names of the weights that are quantised as they are read.
        self._to_pack: set[str] = set()

    def open(self) -> list[Any]:
        """The headers of its tensors, those of the tensors which it need not have, and whether it may lack any."""
        module, reader = self._module, self._reader
        with tensor_file.reading(self._path):
            for file in folders.files_in(self._path):
                reader.add(file)
        stored, optional = reader.headers, {}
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
                stored = self._conversion.headers
                wanted = {name: wanted[name] for name in wanted.keys() - pretrained.never_stored(target)}
            required = set(map(id, wanted.values()))
            optional = {
                name: tensor_file.header_of(tensor.dtype, tensor.shape)
                for name, tensor in live.items()
                if id(tensor) not in required
            }
        self._names = {own_names.get(name, compat.uncompiled_name(name)): name for name in stored}
        held = {name: stored[theirs] for name, theirs in self._names.items()}
        held |= self._packed_headers(held)
        return [held, optional, reader.metadata.get("dtf_contents") == "trainable"]

    def _packed_headers(self, held: dict[str, TensorHeader]) -> dict[str, TensorHeader]:
        """For the weights of 4-bit layers, unless the file has them packed already."""
        packed = {}
        for path, layer in self._module.named_modules():
            name, shape = compat.uncompiled_name(f"{path}.weight".lstrip(".")), nf4.shape_before(layer)
            if shape and name in held and held[name].dtype != "U8":
                if tuple(held[name].shape) != shape:
                    raise DtfError(
                        f"{self._path} does not fit this model: {name} has shape {list(held[name].shape)}, not "
                        f"{list(shape)}. Build the model as it was."
                    )
                packed[name] = tensor_file.header_of(torch.uint8, [nf4.packed_bytes(math.prod(shape))])
        self._to_pack = set(packed)
        return packed

    def read(self, name: str) -> torch.Tensor:
        theirs, read = self._names[name], self._reader.read
        tensor = read(theirs) if self._conversion is None else self._conversion.take(theirs, read)
        return nf4.pack(tensor.to(island().device)) if name in self._to_pack else tensor
