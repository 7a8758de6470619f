"""The kinds of linear layer that can be split: Linear and its subclasses, GPT-2's Conv1D, and PEFT's LoRA on those."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtf.checkpoint.torch.weights.adapters import is_adapter_layer
from dtf.comm import compat, generators
from dtf.comm.mesh import Axis
from dtf.parallel import blocks
from dtf.parallel.mappings import all_reduced, copy_to_tp_region

_PROBE_WIDTH = 64


def base_of(layer: Any) -> Any:
    """The layer to which PEFT has added an adapter, or else `layer` itself."""
    return layer.base_layer if is_adapter_layer(layer) else layer


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer stores its weight as (inputs, outputs), unlike nn.Linear."""
    return blocks.inherits(layer, "Conv1D")


def is_linear(layer: nn.Module) -> bool:
    """Whether the layer can be split by its outputs and by its inputs."""
    if is_adapter_layer(layer):
        return _is_lora(layer) and is_linear(base_of(layer))
    if "weight" not in compat.parameter_table(layer):
        return False
    if type(layer).forward is nn.Linear.forward or is_transposed(layer):
        return True
    # torchao scales each slice by its own largest value, so it rounds differently from the whole layer.
    return isinstance(layer, nn.Linear) and (blocks.inherits(layer, "Float8Linear") or _works_on_slices(layer))


def split_dims(layer: Any, *, is_row: bool) -> dict[str, int]:
    """By their names in a row- or column-parallel layer, the dimension along which its parameters are cut."""
    if not is_adapter_layer(layer):
        outputs, inputs = (1, 0) if is_transposed(layer) else (0, 1)
        return {"weight": inputs} if is_row else {"weight": outputs, "bias": 0}
    dims = {f"base_layer.{key}": dim for key, dim in split_dims(layer.base_layer, is_row=is_row).items()}
    for name, _ in layer.named_parameters():
        if is_row and name.startswith("lora_A."):
            dims[name] = 1
        elif not is_row and name.startswith(("lora_B.", "lora_magnitude_vector.")):
            dims[name] = 0
    return dims


class SlicedLinear:
    """Runs a layer's own forward on this rank's slice of its weights. A row's result lacks the bias."""

    def __init__(self, layer: Any, axis: Axis, *, is_row: bool) -> None:
        base, self._axis = base_of(layer), axis
        if is_transposed(base):  # Its own forward needs a bias, and knows the whole width.
            vars(base)["forward"] = MethodType(_transposed_forward, base)
        self._forward: Callable[..., Tensor] = layer.forward
        self._without_bias = [(base, "bias", None)] if is_row and base.bias is not None else []
        split = split_dims(layer, is_row=is_row)
        #: An adapter's parameters that every rank holds whole. Each rank computes only a term of their gradients.
        whole = (slot for slot in blocks.slots(layer) if slot.layer is not base and slot.name not in split)
        self._partial_slots = [(slot.layer, slot.key) for slot in whole]
        for dora in getattr(layer, "lora_magnitude_vector", {}).values() if is_row else ():
            vars(dora)["get_weight_norm"] = partial(_whole_norm, dora.get_weight_norm, axis)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        replacements = self._without_bias + summing_gradients(self._partial_slots, self._axis)
        result: Tensor = blocks.call_replacing(replacements, self._forward, *args, **kwargs)
        return result


def summing_gradients(parameters: list[tuple[nn.Module, str]], axis: Axis) -> list[tuple[nn.Module, str, Any]]:
    """For `call_replacing`: these layers' parameters, such that their gradients are summed over the ranks."""
    held = [(layer, key, getattr(layer, key)) for layer, key in parameters if torch.is_grad_enabled()]
    return [(layer, key, copy_to_tp_region(value, axis)) for layer, key, value in held if value.requires_grad]


def _transposed_forward(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight.t(), layer.bias)


def _whole_norm(own_norm: Callable[..., Tensor], axis: Axis, /, *args: Any, **kwargs: Any) -> Tensor:
    """DoRA's norm of each output's weights, which a row-parallel layer has spread over the ranks."""
    norm = own_norm(*args, **kwargs).detach()
    return all_reduced(norm.to(torch.promote_types(norm.dtype, torch.float32)).square(), axis).sqrt().to(norm.dtype)


def _is_lora(layer: Any) -> bool:
    """Whether this is plain LoRA or DoRA. Other adapters are split layer by layer, which is slower."""
    variants = getattr(layer, "lora_variant", {}).values()
    return (
        (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")
        and all(type(variant).__name__ == "DoraLinearVariant" for variant in variants)
        and all(up.bias is None for up in layer.lora_B.values())
    )


def _works_on_slices(layer: nn.Linear) -> bool:
    """Whether a subclass's forward gives, on slices of a small random weight, what it gives on all of it."""
    if any(slot.name not in ("weight", "bias") for slot in blocks.slots(layer)):
        return False

    def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return blocks.call_replacing([(layer, "weight", weight), (layer, "bias", bias)], layer.forward, x)

    with generators.preserved(torch.device("cpu")), torch.no_grad():
        x, weight = torch.randn(2, _PROBE_WIDTH, _PROBE_WIDTH, dtype=torch.float32, device="cpu")
        bias, halves = None if layer.bias is None else x[0], [slice(_PROBE_WIDTH // 2), slice(_PROBE_WIDTH // 2, None)]
        try:
            whole = run(x, weight, bias)
            columns = torch.cat([run(x, weight[half], None if bias is None else bias[half]) for half in halves], -1)
            rows = sum(run(x[:, half], weight[:, half], None) for half in halves) + (0 if bias is None else bias)
            return all((found - whole).norm() <= 1e-4 * whole.norm() for found in (columns, rows))
        except (RuntimeError, ValueError, TypeError, AttributeError, AssertionError):
            return False
