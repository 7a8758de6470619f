"""Reading the autograd graph behind a tensor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

#: A node, and the number of one of the outputs of the operation that made it.
Edge = tuple[Any, int]


def edges_behind(
    tensors: Iterable[Tensor], is_boundary: Callable[[Any, int], bool] | None = None, opaque: Sequence[str] = ()
) -> Iterator[Edge]:
    """Each edge once, up to the boundaries, and without the inputs of the nodes whose names are `opaque`."""
    todo: list[Edge] = [(tensor.grad_fn, tensor.output_nr) for tensor in tensors]
    seen: set[Edge] = set()
    while todo:
        edge = node, output = todo.pop()
        if node is None or edge in seen or (is_boundary and is_boundary(node, output)):
            continue
        seen.add(edge)
        yield edge
        if not opaque or node.name() not in opaque:
            todo += node.next_functions


def leaves_of(edges: Iterable[Edge]) -> Iterator[Tensor]:
    """The tensors that get a `.grad`."""
    return (node.variable for node, _ in edges if hasattr(node, "variable"))
