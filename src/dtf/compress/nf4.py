"""Frozen weights in 4-bit NormalFloat (QLoRA; Dettmers et al., 2023), with the kernels of bitsandbytes.

A packed weight is one plain tensor of bytes: two values in each byte, and then a float32 scale for each 64 values.
So FSDP, checkpoints and `dtf.load` treat it as any other frozen parameter.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtf.comm import marks

_BLOCK_VALUES = 64
_CODE_BYTES, _SCALE_BYTES = _BLOCK_VALUES // 2, 4


def shape_before(layer: nn.Module) -> tuple[int, int] | None:
    """The shape that a 4-bit layer's weight had before it was packed; None for any other layer."""
    return vars(layer).get(marks.NF4_SHAPE)


def packed_bytes(values: int) -> int:
    """The length of a packed weight of so many values."""
    return -(-values // _BLOCK_VALUES) * (_CODE_BYTES + _SCALE_BYTES)


def pack(weight: Tensor) -> Tensor:
    """Quantise a weight, on its device."""
    from bitsandbytes.functional import quantize_4bit

    values = weight.detach().flatten().to(_kernel_dtype(weight.dtype))
    if padding := -len(values) % _BLOCK_VALUES:
        values = F.pad(values, (0, padding))
    codes, state = quantize_4bit(values, blocksize=_BLOCK_VALUES, quant_type="nf4")
    return torch.cat([codes.flatten(), state.absmax.view(torch.uint8)])


def unpack(packed: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """The matrix that a packed weight stands for."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    blocks = len(packed) // (_CODE_BYTES + _SCALE_BYTES)
    codes, scales = packed.split([blocks * _CODE_BYTES, blocks * _SCALE_BYTES])
    layout: dict[str, Any] = {"shape": (blocks, _BLOCK_VALUES), "blocksize": _BLOCK_VALUES, "quant_type": "nf4"}
    state = QuantState(scales.view(torch.float32), dtype=_kernel_dtype(dtype), **layout)
    values: Tensor = dequantize_4bit(codes.view(-1, 1), state)
    return values.flatten()[: rows * columns].view(rows, columns).to(dtype)


def _kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32


# One opaque operator, or torch.compile would keep the unpacked weight for the backward pass.
@torch.library.custom_op("dtf::nf4_matmul", mutates_args=())
def matmul(x: Tensor, packed: Tensor, rows: int, columns: int, transpose: bool) -> Tensor:
    """`x` times the packed matrix, or times its transpose. Only `x` gets a gradient."""
    weight = unpack(packed, rows, columns, x.dtype)
    return x @ (weight.T if transpose else weight)


@matmul.register_fake
def _empty_result(x: Tensor, packed: Tensor, rows: int, columns: int, transpose: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows if transpose else columns))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, ctx.rows, ctx.columns, ctx.transpose = inputs
    ctx.save_for_backward(packed)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return matmul(gradient, ctx.saved_tensors[0], ctx.rows, ctx.columns, not ctx.transpose), None, None, None, None


matmul.register_autograd(_backward, setup_context=_save_weight)
