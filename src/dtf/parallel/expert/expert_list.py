"""ExpertList: a model's own experts behind one call, so that all their tokens can travel at once."""

import torch
from torch import Tensor, nn


class ExpertList(nn.ModuleList):
    """A list of experts that is called with all tokens and their routes. It works under any layout, and without dtf.

    Each expert maps a matrix of tokens to a matrix, row by row. An expert that gets no token is called with no rows.
    """

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each row of `hidden_states`, the weighted sum of its experts' outputs. The others are (tokens, k)."""
        order = top_k_index.flatten().argsort(stable=True)
        parts = sort_tokens(hidden_states, top_k_index, order).split(count_tokens(top_k_index, len(self)).tolist())
        outputs = torch.cat([expert(rows) for expert, rows in zip(self, parts, strict=True)])
        return weighted_sum(outputs, order, top_k_weights).to(hidden_states.dtype)


def count_tokens(top_k_index: Tensor, experts: int) -> Tensor:
    """The tokens of each expert. Unlike `bincount`, this does not make the host wait."""
    index = top_k_index.flatten().long()
    return index.new_zeros(experts).scatter_add_(0, index, torch.ones_like(index))


def sort_tokens(hidden_states: Tensor, top_k_index: Tensor, order: Tensor) -> Tensor:
    """A row for each token and each of its experts, in `order`."""
    # Repeating first leaves no two rows with one index, whose gradients a GPU would add in any order.
    return hidden_states.repeat_interleave(top_k_index.shape[1], 0).index_select(0, order)


def weighted_sum(outputs: Tensor, order: Tensor, top_k_weights: Tensor) -> Tensor:
    """From the experts' outputs for the rows of `sort_tokens`, a row for each token."""
    by_token = outputs.index_select(0, order.argsort()).view(*top_k_weights.shape, outputs.shape[1])
    return (by_token * top_k_weights[..., None]).sum(1)
