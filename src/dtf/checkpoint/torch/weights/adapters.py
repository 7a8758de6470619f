"""PEFT's adapters. PEFT's own functions choose and name the tensors, on an unsplit copy of the model."""

import copy
import json
import re
import sys
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.format.tensors import TensorHeader, headers_from
from dtf.checkpoint.torch import names, pieces, tensor_file
from dtf.checkpoint.torch.transfer import scatter
from dtf.checkpoint.torch.weights import saving, whole
from dtf.checkpoint.weights import folders
from dtf.checkpoint.weights.output import Group, Output, WholeTensors
from dtf.comm import compat
from dtf.comm.batches import raw_bytes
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


def owned(module: nn.Module, adapters: Collection[str]) -> list[str]:
    """The names of these adapters' own tensors, which PEFT keeps in dict-like modules under the adapter's name."""
    found: list[str] = []
    for path, layer in whole.unsplit_copy(module).named_modules(remove_duplicate=False):
        if hasattr(type(layer), "keys"):
            found += [f"{path}.{key}" for key in layer.state_dict() if key.partition(".")[0] in adapters]
    return list(dict.fromkeys(found))


def require_one_kind(folder: Path, *, is_adapter: bool) -> None:
    """Refuse to put an adapter and a whole model into one folder."""
    if folders.holds_model(folder) if is_adapter else (folder / CONFIG).exists():
        raise UsageError(
            f"{folder} holds {'a whole model' if is_adapter else 'an adapter'} already, and from_pretrained would "
            "put the adapter on top of the model. Give each a folder of its own."
        )


def save(module: nn.Module, folder: Path) -> None:
    """Write each adapter where `save_pretrained` would. Call it on every rank."""
    with saving.tensors_of(module) as state:
        for adapter in _configs(module):
            # PEFT needs an adapter's values to name them, so only one rank does that.
            state.write(partial(output, module, adapter, state, state.trained, folder), only_rank_0=True)


def output(module: nn.Module, adapter: str, source: WholeTensors, trained: Collection[str], folder: Path) -> Output:
    """One adapter's file and config. The values come from `source`, and training has changed those in `trained`."""
    import peft

    own = owned(module, [adapter])
    arrays = zip(own, source.read(own), strict=True)
    values = {name: tensor_file.from_bytes(array, source.headers[name]) for name, array in arrays}
    model = whole.unsplit_copy(module, values)
    live = model.state_dict(keep_vars=True)
    if not (found := peft.get_peft_model_state_dict(model, live, adapter)):
        raise UsageError(f"The adapter {adapter!r} has been unloaded. Save what merge_and_unload() returned.")
    # PEFT would leave out layers that the script has thawed and running statistics, but it does load them.
    taken, trained_base = set(map(id, found.values())), set(trained) - set(owned(module, _configs(module)))
    found |= {name: live[name] for name in live if name in trained_base and id(live[name]) not in taken}
    live_names = {id(tensor): name for name, tensor in live.items()}

    def group(name: str, tensor: torch.Tensor) -> Group:
        if not tensor.is_meta:
            header = tensor_file.header_of(tensor.dtype, tensor.shape)
            return Group([], {name: header}, lambda _: {name: raw_bytes(tensor)})
        if id(tensor) not in live_names:
            raise UsageError(f"dtf cannot gather {name} for an adapter. Save the model to a .safetensors file.")
        return Group([live_names[id(tensor)]], {name: source.headers[live_names[id(tensor)]]})

    groups = [group(_prefix(module) + name, tensor) for name, tensor in found.items()]
    folder = folder if adapter == "default" else folder / adapter
    return Output(folder / WEIGHTS, groups, {"format": "pt"}, finish=partial(_write_config, model, adapter, folder))


def _write_config(model: Any, adapter: str, folder: Path) -> None:
    config, base = copy.copy(model.peft_config[adapter]), base_of(model)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    # With no task, AutoPeftModel needs this to find the base model's class.
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else origin)


def base_of(model: Any) -> Any:
    """The model that a PeftModel wraps; any other model itself."""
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
    if "dtf_version" in reader.metadata or reader.headers.keys() & set(owned(module, _configs(module))):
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
    targets = [name for name in (*owned(module, [adapter]), *stored) if name in shapes]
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
    marks = ("base_model.", *owned(module, _configs(module)))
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
    base = base_of(model)
    for layer in list(base.modules()):
        for key, child in list(layer.named_children()):
            if is_adapter_layer(child):
                setattr(layer, key, child.get_base_layer())
    return base
