"""A model's weights as one plain safetensors file, as a folder in Transformers' layout, or as PEFT's adapters."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.format.tensors import headers_from, weights_metadata
from dtf.checkpoint.torch import names, pieces, tensor_file
from dtf.checkpoint.torch.weights import adapters, hub, loading, pretrained, saving, whole
from dtf.checkpoint.weights import folders
from dtf.checkpoint.weights.output import Output, unchanged
from dtf.comm import marks
from dtf.compress import nf4
from dtf.errors import DtfError, UsageError
from dtf.rpc import control


def save(model: nn.Module, path: str | os.PathLike[str], trainable_only: bool = False) -> None:
    """Write the weights of a model, or of any module in it or around it. Call it on every rank.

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
    is_pretrained = hasattr(module, "save_pretrained")
    if not job.run_on_rank_0("dtf.save", lambda: folders.is_folder(os.fspath(path), is_pretrained=is_pretrained)):
        return _save_own_names(module, target, trainable_only, as_folder=False)
    is_adapter = adapters.has_adapters(module)
    job.run_on_rank_0("dtf.save", lambda: adapters.require_one_kind(target, is_adapter=is_adapter))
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


def _save_own_names(module: nn.Module, target: Path, trainable_only: bool, *, as_folder: bool) -> None:
    # A plain load_state_dict wants a tied weight under each of its names, and a folder has it under the first.
    copies = whole.tied_names(module) if as_folder else {}

    def remove_config() -> None:
        if as_folder and pretrained.is_model(module):  # With a config, from_pretrained would make up missing weights.
            (target / pretrained.CONFIG).unlink(missing_ok=True)

    with saving.tensors_of(module) as state:
        headers = {
            name: header
            for name, header in state.headers.items()
            if name not in copies and (name in state.trained or not trainable_only)
        }
        metadata = weights_metadata(trainable_only=trainable_only)
        state.write(lambda: Output(target, unchanged(headers), metadata, as_folder, remove_config))


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a safetensors file, a folder, an adapter or a hub name into `model`. Call it on every rank."""
    module, source, job = _module_of(model, "dtf.load"), Path(path).expanduser(), control.current()
    if name := next((name for name, value in names.module_state(module).items() if _is_meta(value)), None):
        raise UsageError(
            f"{name} is on the meta device, which cannot hold values. Wrap the model in dtf.DistributedModel first, "
            "and then load."
        )
    if isinstance(path, str) and hasattr(module, "save_pretrained") and source.suffix not in folders.FILE_SUFFIXES:
        source = Path(job.run_on_rank_0("dtf.load", lambda: hub.folder_of(path))).expanduser()
    if files := job.run_on_rank_0("dtf.load", lambda: _adapter_files(module, source)):
        return adapters.load(adapters.owner(module), files)
    tied = whole.tied_names(module)
    stored = loading.Source(module, source)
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
        names.load_module(module, stored.tensors(headers))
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
