"""PEFT's adapters. PEFT's own functions choose and name the tensors, on an unsplit copy of the model."""

import copy
import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.format.replacing import replacing
from dtf.checkpoint.format.tensors import TensorHeader, headers_from, in_file_order
from dtf.checkpoint.torch import names, pieces, tensor_file
from dtf.checkpoint.torch.transfer import scatter
from dtf.checkpoint.torch.weights import whole
from dtf.comm import compat
from dtf.errors import DtfError, UsageError
from dtf.rpc import control

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PREFIX = "base_model.model."
#: The settings that change what an adapter computes, and that the names and shapes of its tensors do not show.
_SETTINGS = re.compile(r"peft_type|alpha|scal(e|ing)|rslora|seed|prng|token_indices|invocation_tokens|rank_pattern")


def is_adapter_layer(layer: nn.Module) -> bool:
    """Whether PEFT has put this layer in place of one of the base model's."""
    return isinstance(layer, getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ()))


def has_adapters(module: nn.Module) -> bool:
    """Whether this is a PeftModel, or a model into which PEFT or Transformers has put adapters."""
    if "peft" not in sys.modules or not getattr(module, "peft_config", None):
        return False
    return isinstance(module, sys.modules["peft"].PeftModel) or any(map(is_adapter_layer, module.modules()))


def owner(module: nn.Module) -> nn.Module:
    """For a tuner, such as a PeftModel's `base_model`, the model inside it; any other module itself."""
    is_tuner = isinstance(module, getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTuner", ()))
    return module.get_submodule("model") if is_tuner else module


def _configs(module: Any) -> dict[str, Any]:
    return dict(module.peft_config)


def _prefix(module: nn.Module) -> str:
    """What an adapter's file has before each name, beyond what PEFT's functions give for this module."""
    return "" if isinstance(module, sys.modules["peft"].PeftModel) else _PREFIX


def _owned(module: nn.Module, adapters: Collection[str]) -> list[str]:
    """The names of these adapters' own tensors, which PEFT keeps in dict-like modules under the adapter's name."""
    found: list[str] = []
    for path, layer in whole.unsplit_copy(module).named_modules(remove_duplicate=False):
        if hasattr(type(layer), "keys"):
            found += [f"{path}.{key}" for key in layer.state_dict() if key.partition(".")[0] in adapters]
    return list(dict.fromkeys(found))


def save(module: nn.Module, folder: Path) -> None:
    """Write each adapter where `save_pretrained` would. Call it on every rank."""
    state = whole.WholeState(module)
    trained_base = state.trained - set(_owned(module, _configs(module)))
    for adapter in _configs(module):
        _save_one(module, adapter, state, trained_base, folder if adapter == "default" else folder / adapter)


def _save_one(module: nn.Module, adapter: str, state: whole.WholeState, trained_base: set[str], folder: Path) -> None:
    import peft

    owned = _owned(module, [adapter])
    state.require_values(owned)
    gathered = state.on_first_rank(owned)
    chosen: dict[str, torch.Tensor] = {}
    headers: dict[str, TensorHeader] = {}
    model: Any = None

    def plan() -> list[str]:
        """The names of the base model's tensors that go into the file, which have not been gathered yet."""
        nonlocal model
        model = whole.unsplit_copy(module, gathered)
        live = model.state_dict(keep_vars=True)
        if not (found := peft.get_peft_model_state_dict(model, live, adapter)):
            raise UsageError(f"The adapter {adapter!r} has been unloaded. Save what merge_and_unload() returned.")
        # PEFT would leave out layers that the script has thawed and running statistics, but it does load them.
        taken = set(map(id, found.values()))
        found |= {name: live[name] for name in live if name in trained_base and id(live[name]) not in taken}
        chosen.update({_prefix(module) + name: tensor for name, tensor in found.items()})
        described = {name: tensor_file.header_of(tensor.dtype, tensor.shape) for name, tensor in chosen.items()}
        headers.update(in_file_order(described))
        live_names = {id(tensor): name for name, tensor in live.items()}
        missing = {name: live_names.get(id(chosen[name]), "") for name in headers if chosen[name].is_meta}
        if name := next((name for name, source in missing.items() if not source), None):
            raise UsageError(f"dtf cannot gather {name} for an adapter. Save the model to a .safetensors file.")
        return list(missing.values())

    def write(tensors: Iterator[torch.Tensor]) -> None:
        values = (next(tensors) if chosen[name].is_meta else chosen[name] for name in headers)
        with replacing(folder / WEIGHTS) as new:
            tensor_file.write_file(new, headers, values, {"format": "pt"})
        _write_config(model, adapter, folder)

    state.write(folder, control.current().run_on_rank_0("dtf.save", plan), write)


def _write_config(model: Any, adapter: str, folder: Path) -> None:
    config, base = copy.copy(model.peft_config[adapter]), _base_of(model)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    # With no task, AutoPeftModel needs this to find the base model's class.
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else origin)


def _base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def files_in(module: nn.Module, source: Path) -> dict[str, str]:
    """For each of the module's adapters that a file or folder holds, its file. Empty if it holds no adapter."""
    configs = _configs(module)
    found = {name: str(source / name / WEIGHTS) for name in configs if (source / name / WEIGHTS).exists()}
    file = source / WEIGHTS if source.is_dir() else source
    if file.exists() and _is_adapter(module, file):
        fitting = [name for name in (file.parent.name, "default", *configs) if name in configs and name not in found]
        found |= dict.fromkeys(fitting[:1], str(file))
    return found


def _is_adapter(module: nn.Module, file: Path) -> bool:
    """Whether a file holds an adapter, rather than the module's whole state or that of its base model."""
    (reader := tensor_file.Reader()).add(file)
    if "dtf_version" in reader.metadata or reader.headers.keys() & set(_owned(module, _configs(module))):
        return False
    return any(name.startswith(("base_model.", "prompt_embeddings")) for name in reader.headers)


def load(module: nn.Module, files: Mapping[str, str]) -> None:
    """Load each adapter from its file, or none unless all fit. Call it on every rank."""
    loaded: dict[str, torch.Tensor] = {}
    for adapter, file in files.items():
        loaded |= _read(module, adapter, Path(file))
    names.load_module(module, loaded.items())
    pieces.note_loaded(module, loaded)


def _read(module: nn.Module, adapter: str, file: Path) -> dict[str, torch.Tensor]:
    """The file's tensors under the module's names."""
    import peft

    reader = tensor_file.Reader()

    def look() -> dict[str, TensorHeader]:
        with tensor_file.reading(file):
            reader.add(file)
            if file.name == WEIGHTS and file.with_name(CONFIG).exists():
                _require_same_settings(_configs(module)[adapter], file.with_name(CONFIG))
        return reader.headers

    headers = headers_from(control.current().run_on_rank_0("dtf.load", look))
    stored = {name.removeprefix(_prefix(module)): tensor for name, tensor in scatter(headers, reader.read, {})}
    shapes = whole.unsplit_copy(module).state_dict()
    targets = [name for name in (*_owned(module, [adapter]), *stored) if name in shapes]
    model = whole.unsplit_copy(module, {name: torch.zeros_like(shapes[name], device="cpu") for name in targets})
    live = model.state_dict()
    needed = peft.get_peft_model_state_dict(model, live, adapter, save_embedding_layers=False)
    versions = {id(tensor): compat.version(tensor) for tensor in [*live.values(), *needed.values()]}

    def is_loaded(tensor: torch.Tensor) -> bool:
        return compat.version(tensor) != versions[id(tensor)] and not tensor.is_meta

    try:
        result: Any = peft.set_peft_model_state_dict(model, stored, adapter)
        problems = [f"{name} is not in the model" for name in result.unexpected_keys if name not in needed]
        problems += [f"{name} is missing" for name in needed if name not in stored and not is_loaded(needed[name])]
    except KeyError as error:
        problems = [f"{error.args[0]} is missing"]
    except (RuntimeError, ValueError) as error:
        problems = [" ".join(" ".join(str(error).splitlines()[:2]).split()).rstrip(".")]
    if problems:
        raise DtfError(
            f"{file} does not fit this model: {'; '.join(problems[:3])}. Build the adapter with the config that it "
            "was saved with: peft.PeftConfig.from_pretrained(folder) reads that."
        )
    return {name: tensor for name, tensor in live.items() if is_loaded(tensor)}


def _require_same_settings(config: Any, file: Path) -> None:
    theirs, ours = json.loads(file.read_bytes()), json.loads(json.dumps(config.to_dict(), default=str))
    keys = [key for key in ours if key in theirs and _SETTINGS.search(key)]
    if _changes_base(theirs) or _changes_base(ours):
        keys.append("init_lora_weights")
    for key in keys:
        if (theirs.get(key) or None) != (ours.get(key) or None):
            raise DtfError(
                f"{file} has {key}={theirs.get(key)!r}, but the model's adapter has {ours.get(key)!r}, and would "
                "compute something else. Build the adapter with peft.PeftConfig.from_pretrained(folder)."
            )


def _changes_base(settings: Mapping[str, Any]) -> bool:
    """Whether LoRA's first values come from the base model's weights, as with PiSSA, which then also alters those."""
    return settings.get("init_lora_weights", True) not in (True, False, "gaussian", "orthogonal", "eva")


def holds_own_state(module: nn.Module, stored: Collection[str]) -> bool:
    """Whether these are the names of a model with adapters, and not those of its base model."""
    marks = ("base_model.", *_owned(module, _configs(module)))
    return any(name.startswith(marks) for name in stored)


def without_adapters(model: Any) -> Any:
    """Take the adapters out of an unsplit copy, and return its base model, for weights to be loaded into."""
    for config in _configs(model).values():
        settings = config.to_dict()
        derived = [key for key in ("use_dora", "modules_to_save", "trainable_token_indices") if settings.get(key)]
        if derived or _changes_base(settings) or config.peft_type != "LORA":
            raise UsageError(
                "This adapter may have taken its first values from the base model's weights, and so cannot be given "
                "another base. Load the base model first, and then call get_peft_model."
            )
    base = _base_of(model)
    for layer in list(base.modules()):
        for key, child in list(layer.named_children()):
            if is_adapter_layer(child):
                setattr(layer, key, child.get_base_layer())
    return base
