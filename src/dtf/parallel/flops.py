"""The arithmetic that training a language model takes, by the count that published MFUs use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from dtf.parallel import blocks


class TokenCost(NamedTuple):
    """A language model's training FLOPs, as counted in PaLM's appendix B (Chowdhery et al., 2022)."""

    #: For each token, and for each pair of tokens in a sequence.
    flops: int
    pair_flops: int


def token_cost(module: nn.Module) -> TokenCost | None:
    """The cost of a model that is not yet split. None if it has no embedding, and so takes no tokens."""
    if not (tables := [layer for layer in module.modules() if isinstance(layer, nn.Embedding)]):
        return None
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    matrices = {weight for layer in layers for weight in layer.parameters(recurse=False) if _is_matrix(weight)}
    attending = [block for _, block in blocks.main_stack(module) if _has_attention(block)]
    width = max(tables, key=lambda table: table.num_embeddings).embedding_dim
    shares = _shares_of_experts(module)
    flops = sum(shares.get(weight, 1) * weight.numel() * (6 if weight.requires_grad else 4) for weight in matrices)
    return TokenCost(round(flops), 12 * len(attending) * width)


def _shares_of_experts(module: nn.Module) -> dict[nn.Parameter, float]:
    """For the stacked weights of a Transformers model's experts, the share that one token uses."""
    chosen = getattr(getattr(module, "config", None), "num_experts_per_tok", None)
    stacked = (weight for name, weight in module.named_parameters() if ".experts." in name and weight.dim() == 3)
    return {weight: chosen / len(weight) for weight in stacked} if chosen else {}


def _has_attention(block: nn.Module) -> bool:
    return any("attn" in name or "attention" in name for name, _ in block.named_modules())


def _is_matrix(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.dim() > 1


def sequence_length(batch: Any) -> int | None:
    """The tokens in each sequence of a micro-batch whose `input_ids`, or first item, is a matrix of integers."""
    first = batch[0] if isinstance(batch, list | tuple) and batch else batch
    first = first.get("input_ids") if isinstance(first, Mapping) else first
    if isinstance(first, torch.Tensor) and first.dim() == 2 and not first.is_floating_point():
        return first.shape[1]
    return None
