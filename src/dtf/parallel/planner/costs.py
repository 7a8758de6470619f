"""What one micro-batch costs, in terms that do not depend on the layout."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

#: A number for each `Use`, or a row of them for each moment.
ByUse = NDArray[np.float64]
_CHUNK_TOKENS = 1024


class Use(IntEnum):
    """What memory holds. That decides which kinds of parallelism divide it."""

    #: What a block gets besides its hidden states, such as masks and rotary angles.
    WHOLE = 0
    #: The model's output, which a script's variable keeps alive through the backward pass.
    OUTPUT = 1
    #: Activations outside the pairs of column- and row-parallel layers, and inside them.
    BETWEEN = 2
    INSIDE = 3
    #: The input of column-parallel layers, and autocast's further copies of it, which tensor parallelism avoids.
    GATHERED = 4
    REPEATED = 5
    #: Autocast's copies of weights.
    CAST = 6
    #: Short-lived tensors that are divided as the weights are, such as a gradient on its way to `.grad`.
    SCRATCH = 7
    #: The parameters' `.grad`.
    GRADIENT = 8


def by_use(**sizes: float) -> ByUse:
    """The `sizes`, which are named after their `Use`, as a vector."""
    vector = np.zeros(len(Use))
    for name, size in sizes.items():
        vector[Use[name.upper()]] = size
    return vector


@dataclass
class Attention:
    """One call of `F.scaled_dot_product_attention`."""

    heads: int
    key_heads: int
    #: Of one head's queries.
    head_bytes: int


@dataclass
class Cost:
    """The FLOPs and bytes of one call of a block, or of the code that runs between blocks."""

    #: The block's name, or else empty.
    name: str = ""
    flops: float = 0
    backward_flops: float = 0
    #: Of `flops`: those in float32.
    float32_flops: float = 0
    #: The bytes that its forward pass leaves for the backward pass, and those of the gradients that it gives.
    saved: ByUse = field(default_factory=by_use)
    gradients: float = 0
    #: The bytes at each moment that may be a pass's peak, without what earlier parts have saved or later ones given.
    forward: ByUse = field(default_factory=lambda: by_use()[None])
    backward: ByUse = field(default_factory=lambda: by_use()[None])
    #: A block's first input: its bytes, and its length if it has sequences.
    hidden: int = 0
    length: int | None = None
    attention: list[Attention] = field(default_factory=list)
    #: Under tensor parallelism: what is all-reduced in both passes together, and in how many calls.
    exchanged: float = 0
    exchanges: int = 0
    #: Under expert parallelism: the bytes of the tokens that each layer sends to its experts.
    routed: list[int] = field(default_factory=list)
    #: False for a script's loss, which runs after autocast has dropped its copies of the weights.
    in_model: bool = True


def chunked_loss_cost(head: list[tuple[int, int, bool]], hidden_shape: tuple[int, ...], size: int) -> Cost:
    """The cost of `CausalLMLoss` with its default chunks, where activations have `size` bytes each.

    `head` has, for each parameter of the head: its values, the bytes of each, and whether it is trained.
    """
    tokens, width = int(np.prod(hidden_shape[:-1])), hidden_shape[-1]
    weights, trained = sum(count for count, _, _ in head), sum(count for count, _, is_trained in head if is_trained)
    casts = sum(count * size for count, own_size, _ in head if own_size > size)
    gradients = sum(count * own_size for count, own_size, is_trained in head if is_trained)
    wide, hidden = max(size, 4), tokens * width * head[0][1]
    logits, sums = min(tokens, _CHUNK_TOKENS) * weights / width, wide * trained
    # A chunk has its logits, their softmax and a gradient of each. Later it has the gradient of the weights.
    in_chunk = max(4 * wide * logits, size * (logits + trained))
    # The backward pass multiplies the sums by the loss's gradient, and may then round the product.
    scaled = sums + (gradients if gradients < sums else 0)
    return Cost(
        flops=2 * tokens * weights,
        backward_flops=2 * tokens * (weights + trained),
        float32_flops=2 * tokens * weights if size > 2 else 0,
        saved=by_use(between=hidden, scratch=sums),
        gradients=gradients,
        forward=by_use(between=4 * hidden, scratch=casts + sums + in_chunk)[None],
        backward=by_use(between=4 * hidden, scratch=sums + scaled)[None],
    )
