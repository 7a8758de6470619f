"""Builds a checkpoint's model on the meta device, so that Transformers and PEFT can name its tensors for an export."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dtf.checkpoint.torch import tensor_file
from dtf.checkpoint.torch.weights import adapters, pretrained, saving
from dtf.checkpoint.weights.output import Output
from dtf.errors import UsageError

if TYPE_CHECKING:
    from dtf.checkpoint.weights.export import StoredModel


def outputs(stored: "StoredModel", folder: Path) -> list[Output]:
    """What `dtf.save` would write to `folder`: a whole model, or each adapter."""
    description = json.loads(stored.config or "{}")
    adapters.require_one_kind(folder, is_adapter="adapters" in description)
    if "problem" in description:
        raise _unfit(stored, description["problem"])
    # No code that a checkpoint names is imported.
    if not description["module"].startswith("transformers.models."):
        raise _unfit(stored, f"its class, {description['class']}, is not one of Transformers' own")
    try:
        model = _build(description)
    except ImportError:
        raise
    except Exception as error:  # Both libraries check a config in their own ways.
        raise _unfit(stored, f"it cannot be built from its config ({type(error).__name__}: {error})") from None
    if "adapters" not in description:
        _require_fit(stored, model, model.state_dict())
        first = next(name for name, parameter in model.named_parameters() if parameter.is_floating_point())
        model.to(tensor_file.empty(stored.headers[first]).dtype)
        return [pretrained.output(model, stored.headers, stored.tied_names(), folder)]
    # The base model's weights stay behind, so they may be 4-bit ones.
    _require_fit(stored, model, adapters.owned(model, model.peft_config))
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    trained = (parameters - stored.frozen_names()) | {
        name for name in stored.headers if name.endswith(saving.STATISTICS)
    }
    return [adapters.output(model, adapter, stored, trained, folder) for adapter in model.peft_config]


def _build(description: dict[str, Any]) -> Any:
    import transformers

    kind = getattr(transformers, description["class"])
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(description["config"]))
    if "generation_config" in description:
        model.generation_config = transformers.GenerationConfig.from_dict(description["generation_config"])
    return _with_adapters(model, description) if "adapters" in description else model


def _with_adapters(model: Any, description: dict[str, Any]) -> Any:
    import peft

    for name, settings in description["adapters"].items():
        # Only names and shapes matter here, and some ways to initialise an adapter need the base model's values.
        plain = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM"}
        config = peft.PeftConfig.from_peft_type(**{key: plain.get(key, value) for key, value in settings.items()})
        if not description["is_peft_model"]:
            peft.inject_adapter_in_model(config, model, name)
        elif isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
    for name, settings in description["adapters"].items():
        model.peft_config[name] = peft.PeftConfig.from_peft_type(**settings)
    return model


def _require_fit(stored: "StoredModel", model: Any, compared: Iterable[str]) -> None:
    """Raise unless the checkpoint has the model's names, and the shapes of those `compared`."""
    built = model.state_dict()
    if name := min(built.keys() ^ stored.headers.keys(), default=None):
        raise _unfit(stored, f"it has been changed since it was built from its config, at {name}")
    for name in compared:
        if (shape := stored.headers[name].shape) != tuple(built[name].shape):
            reason = f"{name} has shape {list(shape)} and not the config's {list(built[name].shape)}"
            raise _unfit(stored, f"{reason}, so it has been changed or packed into 4 bits")


def _unfit(stored: "StoredModel", reason: str) -> UsageError:
    return UsageError(
        f"The model in {stored.label} cannot be exported as a folder: {reason}. Give -o a name that ends in "
        ".safetensors. A script can then build the model, dtf.load that file, and dtf.save it."
    )
