"""`nn.Embedding(max_norm=...)` shrinks the rows that it looks up, in place. Every replica must shrink them all."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from dtf.comm import compat, marks
from dtf.comm.mesh import Axis
from dtf.errors import UsageError
from dtf.parallel.blocks import count_uses, first_input


def limits_norm(layer: nn.Module) -> bool:
    """Whether the layer is an embedding with a `max_norm`."""
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None


def watch_lookups(module: nn.Module) -> list[nn.Module]:
    """The layers of `module` that have a `max_norm`. From now on they note which rows they look up."""
    layers = [layer for layer in module.modules() if limits_norm(layer) and "weight" in compat.parameter_table(layer)]
    uses = count_uses(module) if layers else {}
    for layer in layers:
        if uses[id(layer.weight)] > 1:
            raise UsageError(
                "An embedding with a max_norm is tied to another layer, which would see only the rows that this rank "
                "has shrunk. Leave out max_norm, and call torch.renorm on the weight after optimizer.step()."
            )
        if not compat.has_forward_pre_hook(layer, _note_rows):
            layer.register_forward_pre_hook(_note_rows, with_kwargs=True)
    return layers


def shrink_rows(layers: list[Any], peers: Axis) -> None:
    """Renormalise the rows that any of the `peers` has looked up since the last call. All call this together."""
    for layer in layers:
        rows = _rows_of(layer)
        dist.all_reduce(rows, dist.ReduceOp.MAX, peers.group)
        with torch.no_grad():
            F.embedding(rows.nonzero()[:, 0], layer.weight, max_norm=layer.max_norm, norm_type=layer.norm_type)
        rows.zero_()


def _rows_of(layer: Any) -> torch.Tensor:
    if marks.ROWS not in vars(layer):
        with torch.inference_mode(False):
            vars(layer)[marks.ROWS] = layer.weight.new_zeros(len(layer.weight), dtype=torch.uint8)
    return vars(layer)[marks.ROWS]  # type: ignore[no-any-return]


def _note_rows(layer: nn.Module, args: Any, kwargs: Any) -> None:
    _rows_of(layer)[first_input(args, kwargs)] = 1
