"""What a checkpoint records of a Transformers or PEFT model, so that it can be exported as a folder."""

import json
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from dtf.checkpoint.torch import names
from dtf.checkpoint.torch.weights import adapters, pretrained
from dtf.comm import compat
from dtf.rundir import without_password

#: A config keeps any keyword that it was given. Names such as `image_token` and `eos_token` are no secrets.
_SECRET_KEY = re.compile(
    r"^_*token$|(auth|access|api|hf|hub|bearer|session|refresh|wandb)_?token|(api|access|private)_?key"
    r"|secret|password|credential|authorization",
    re.IGNORECASE,
)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def describe(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """For each of these modules that is a Transformers or PEFT model, its class and configs as JSON text."""
    found = {}
    for name, module in zip(modules, map(names.unwrap, modules.values()), strict=True):
        if pretrained.is_model(module) or adapters.has_adapters(module):
            try:
                found[name] = json.dumps(_without_secrets(_describe(module)))
            except Exception as error:  # A config may hold anything, and must not cost the run its checkpoint.
                found[name] = json.dumps({"problem": f"its config could not be recorded ({type(error).__name__})"})
    return found


def _describe(module: Any) -> dict[str, Any]:
    description: dict[str, Any] = {}
    base = module
    if adapters.has_adapters(module):
        module = adapters.owner(module)
        base = names.unwrap(adapters.base_of(module))
        description["adapters"] = {name: config.to_dict() for name, config in module.peft_config.items()}
        description["is_peft_model"] = base is not module
    kind = type(compat.copy_without_hooks(base, lambda _: True))
    description |= {"class": kind.__name__, "module": kind.__module__}
    if pretrained.is_model(base):
        description["config"] = base.config.to_dict()
        if base.can_generate():
            description["generation_config"] = base.generation_config.to_diff_dict()
    return description


def _without_secrets(value: Any) -> Any:
    """`value` with sets as lists, and without tokens, keys and passwords."""
    if isinstance(value, Mapping):
        return {key: _without_secrets(item) for key, item in value.items() if not _is_secret(key, item)}
    if isinstance(value, list | tuple | set):
        return [_without_secrets(item) for item in (sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, str) and "://" in value:
        value = without_password(value).partition("?")[0]  # A signed URL has its key in the query.
    return _HUB_TOKEN.sub("", value) if isinstance(value, str) and _HUB_TOKEN.search(value) else value


def _is_secret(key: Any, value: Any) -> bool:
    """A number is none, such as that of a label which is named "password"."""
    return bool(_SECRET_KEY.search(str(key))) and not isinstance(value, int | float)
