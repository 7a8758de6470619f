"""`quantize="nf4"`: the frozen linear layers of a model's blocks hold 4-bit weights, as in QLoRA.

This file chooses the layers and replaces their forward passes. `materialize` packs the weights, a block at a time.
"""

import importlib.util
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtf.checkpoint.torch.weights import adapters
from dtf.comm import marks
from dtf.comm.coordinator import Coordinator
from dtf.compress import nf4
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.options import Layout


def apply_quantization(module: nn.Module, kind: str, layout: Layout, coordinator: Coordinator) -> None:
    """Mark the layers whose weights are to be packed, or refuse before anything is changed."""
    if kind != "nf4":
        raise UsageError(f'quantize must be "nf4" or None, not {kind!r}.')
    if any(layout.sizes[other] > 1 for other in ("tensor", "pipeline", "context", "expert")):
        raise UsageError('quantize="nf4" works only under "data" and "sharded".')
    if type(coordinator) is not Coordinator:
        raise UsageError('quantize="nf4" does not work in a job that trains in rounds. Run it within one island.')
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UsageError('quantize="nf4" needs bitsandbytes: pip install bitsandbytes')
    if not (layers := _frozen_linear_layers(module)):
        raise UsageError(
            f'quantize="nf4" finds no frozen linear layer in the blocks of this {type(module).__name__}. 4-bit '
            "weights cannot be trained, so add an adapter with peft.get_peft_model, or call requires_grad_(False)."
        )
    for layer in layers:
        vars(layer).update({marks.NF4_SHAPE: tuple(layer.weight.shape), "forward": partial(_forward, layer)})


def refuse_merging(module: nn.Module) -> None:
    """Replace `merge` in PEFT's layers around a 4-bit layer."""
    for layer in filter(adapters.is_adapter_layer, module.modules()):
        if any(map(nf4.shape_before, layer.modules())):
            vars(layer)["merge"] = _refuse_merge


def _refuse_merge(*_: Any, **__: Any) -> None:
    raise UsageError(
        "An adapter cannot be merged into 4-bit weights. Save it with dtf.save, and merge it into the original "
        "model: PeftModel.from_pretrained(base, folder).merge_and_unload()."
    )


def _frozen_linear_layers(module: nn.Module) -> list[Any]:
    uses = blocks.count_uses(module)
    # PEFT keeps each adapter's own layers in a ModuleDict, and freezes those of an adapter that is not active.
    tables = [table for table in module.modules() if isinstance(table, nn.ModuleDict)]
    in_tables = {layer for table in tables for layer in table.children()}
    stack = blocks.repeated(blocks.main_stack(module))
    for found in blocks.block_lists(module):  # An adapter's layer in a head or a projector is no block.
        stack += [block for block in blocks.repeated(found) if not adapters.is_adapter_layer(block.module)]
    layers: list[Any] = [layer for block in dict(stack).values() for layer in block.modules() if layer not in in_tables]
    return [
        layer
        for layer in layers
        if type(layer) is nn.Linear or type(layer).__name__ in ("Conv1D", "FalconLinear")
        if not layer.weight.requires_grad and layer.weight.is_floating_point() and uses[id(layer.weight)] == 1
    ]


def _forward(layer: Any, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise UsageError("This model casts a layer's input to the dtype of its 4-bit weight. Leave out quantize=.")
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device))
    rows, columns = getattr(layer, marks.NF4_SHAPE)
    output: Tensor = nf4.matmul(x, layer.weight, rows, columns, isinstance(layer, nn.Linear))
    return output if layer.bias is None else output + layer.bias.to(output.dtype)
