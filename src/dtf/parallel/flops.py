"""The arithmetic that training a language model takes, by the count that published MFUs use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from dtf.parallel import blocks


class TokenCost(NamedTuple):
    #: For each token, and for each pair of tokens in a sequence.
    flops: int
    pair_flops: int


def token_cost(module: nn.Module) -> TokenCost | None:
    """Of a model that is still whole. None if it has no embedding, and so takes no tokens."""
    if not (tables := [it for it in module.modules() if isinstance(it, nn.Embedding)]):
        return None
    layers = (it for it in module.modules() if not isinstance(it, nn.Embedding))
    matrices = {it for layer in layers for it in layer.parameters(recurse=False) if _is_matrix(it)}
    attending = [
        block
        for block in blocks.main_stack(module)
        if any("attn" in name or "attention" in name for name, _ in block.module.named_modules())
    ]
    width = max(tables, key=lambda it: it.num_embeddings).embedding_dim
    return TokenCost(sum(it.numel() * (6 if it.requires_grad else 4) for it in matrices), 12 * len(attending) * width)


def _is_matrix(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.dim() > 1


def sequence_length(batch: Any) -> int | None:
    """Of a micro-batch whose `input_ids`, or else first item, is a matrix of whole numbers."""
    first = batch[0] if isinstance(batch, list | tuple) and batch else batch
    first = first.get("input_ids") if isinstance(first, Mapping) else first
    if isinstance(first, torch.Tensor) and first.dim() == 2 and not first.is_floating_point():
        return first.shape[1]
    return None
