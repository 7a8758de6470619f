"""Finds the sequence dimension of a block's arguments, and cuts them down to a few tokens."""

from typing import Any

import torch
from torch import Tensor

from dtf.comm.batches import map_tensors, tensors_in
from dtf.parallel import blocks

_ROWS = 3
#: FlashAttention's arguments for packed documents. Transformers can do without them.
_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def is_mask(name: int | str, tensor: Tensor, length: int) -> bool:
    """Whether the argument `name` is an attention mask or bias."""
    if "mask" in str(name) or tensor.dtype == torch.bool:
        return True
    if tensor.shape[-2:] != (length, length):
        return False
    # A square matrix may also be a table of rotary angles. Only an additive mask has very negative values.
    return tensor.dim() > 3 or (tensor.is_floating_point() and bool(tensor.min() < -1e3))


def sequence_dim(tensor: Tensor, length: int) -> int | None:
    """The dimension that most likely holds the `length` positions."""
    is_table = tensor.dim() == 2 and (tensor.is_floating_point() or tensor.is_complex())
    order = (0, 1) if is_table else (1, 2, 0)
    return next((dim for dim in order if dim < tensor.dim() and tensor.shape[dim] == length), None)


def shorten(arguments: blocks.Arguments, tokens: int) -> blocks.Arguments:
    """A block's arguments for the first few samples and `tokens` positions, with masks that hide no whole row.

    The block may refuse this guess. Arguments with integers that may be indices stay as they are, since a bad index
    ends a GPU's whole process.
    """
    args, kwargs = arguments[0], {name: value for name, value in arguments[1].items() if name not in _OFFSETS}
    hidden = blocks.first_input(args, kwargs)
    others = [value for name, value in [*enumerate(args), *kwargs.items()] if not _is_safe_name(name)]
    if not isinstance(hidden, Tensor) or hidden.dim() < 2 or any(map(_is_integer, tensors_in(others))):
        return arguments
    rows, length = hidden.shape[:2] if hidden.dim() > 2 else (None, len(hidden))
    short_hidden = hidden[:tokens] if rows is None else hidden[:_ROWS, :tokens]

    def cut(name: int | str, value: Any) -> Any:
        def cut_tensor(tensor: Tensor) -> Tensor:
            if tensor is hidden:
                return short_hidden
            has_rows = tensor.dim() > 0 and len(tensor) == rows
            if masks := is_mask(name, tensor, length):
                dims = [dim for dim in range(tensor.dim())[-2:] if tensor.shape[dim] == length]
            else:
                dims = [dim for dim in [sequence_dim(tensor, length)] if dim is not None]
            for dim in dims:
                tensor = tensor.narrow(dim, 0, min(tokens, length))
            tensor = tensor[:_ROWS] if has_rows and 0 not in dims else tensor
            return _alternating(tensor) if masks and dims and not tensor.requires_grad else tensor

        return map_tensors(cut_tensor, value)

    return tuple(cut(*pair) for pair in enumerate(args)), {name: cut(name, value) for name, value in kwargs.items()}


def _alternating(mask: Tensor) -> Tensor:
    """A mask of alternating ones and zeros. Every query sees some keys, whether a one or a zero means "masked"."""
    return (torch.arange(1, mask.shape[-1] + 1, device=mask.device) % 2).to(mask.dtype).expand_as(mask).contiguous()


def _is_safe_name(name: object) -> bool:
    return name in ("position_ids", "cache_position") or "mask" in str(name)


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
