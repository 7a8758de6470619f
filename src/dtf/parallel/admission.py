"""What a model must be like before dtf takes it. All ranks call these together."""

from collections.abc import Sequence

from torch import nn

from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.link import control
from dtf.parallel import values


def require_supported(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
            raise UsageError(f"{name or 'The model'} is lazy. Run one batch through the model before wrapping it.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad:
            raise UsageError(f"{name or 'The model'} has sparse gradients, which dtf cannot reduce. Set sparse=False.")
    if island().device.type != "meta" and any(values.meta_attributes(module)):
        values.Initialiser(module).fill_attributes(module)


def require_same(parameters: Sequence[nn.Parameter], how: str = "") -> None:
    shapes = hash(tuple((*parameter.shape, parameter.is_meta) for parameter in parameters)) & 0xFFFFFF
    summary = f"wrapping {sum(p.numel() for p in parameters):,} values in {len(parameters)} tensors ({shapes:06x})"
    control.current().require_same("DistributedModel", summary + how, "Every rank must build the same model")
