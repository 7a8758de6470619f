"""Refusing a loss that uses results or weights of which this rank has only a part.

Blocks can hand a result to the loss through a list, a global or an attribute. Whichever way it took, the loss's graph
then reaches into the blocks past their output.
"""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.batches import map_tensors, tensors_in
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.graph import edges_behind, leaves_of

#: In the metadata of a node that made the last block's output: which outputs, and the numbers of the blocks' nodes.
_BLOCKS = "dtf blocks"
#: Past these nodes all ranks have whole tensors, or the graph cannot be read. The last two are torch.compile's.
_OPAQUE = ("_ExchangeBackward", "_FromTorchTensorBackward", "CompiledFunctionBackward", "ApplyTemplateBackward")
_FIX = 'Detach it if it is not part of the loss. Else use parallelism="data" or "sharded".'


def mark_blocks(runs: Sequence[Sequence[blocks.Block]], *, last_of_pipeline: blocks.Block | None) -> None:
    """`runs` are the blocks of each of this rank's stages, or those along which a sequence is split."""
    for run in runs:
        is_stage = last_of_pipeline is not None
        _BlockRun(run, is_stage=is_stage, is_before_last=is_stage and run[-1] is not last_of_pipeline)


def check_loss(loss: Tensor) -> set[int]:
    """Returns the ids of the parameters that it reaches outside those blocks, and not through a split layer."""
    numbers: list[range] = []

    def is_boundary(node: Any, output: int) -> bool:
        outputs, made = node.metadata.get(_BLOCKS, ((), None))
        if output in outputs:
            numbers.append(made)
        return output in outputs

    reached = list(edges_behind([loss], is_boundary, _OPAQUE))
    # Autocast makes a weight's cast where it is first used, and uses it again later.
    made = (compat.node_number(node) for node, _ in reached if node.name() != "ToCopyBackward0")
    if any(number in inside for number in made for inside in numbers):
        raise UsageError(
            "The loss uses a result from inside the model's blocks, such as an auxiliary loss, which would cover "
            f"only this rank's blocks or positions. {_FIX}"
        )
    leaves = leaves_of(reached)
    if any(hasattr(leaf, "_dtf_trial") for leaf in leaves):
        raise UsageError(f"The loss uses a result that a layer has kept from dtf's trial of its split. {_FIX}")
    return set(map(id, leaves))


class _BlockRun:
    """Marks the output of consecutive blocks with the nodes that they made."""

    def __init__(self, run: Sequence[blocks.Block], *, is_stage: bool, is_before_last: bool) -> None:
        self._names, self._is_stage = f"{run[0].name} to {run[-1].name}", is_stage
        self._is_before_last = is_before_last
        self._first_node, self._has_searched = 0, False
        run[0].module.register_forward_pre_hook(self._begin, prepend=True)
        run[-1].module.register_forward_hook(self._end)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, *_: Any) -> None:
        self._first_node = compat.next_node_number()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, _: nn.Module, __: Any, output: Any) -> Any:
        if not torch.is_grad_enabled() or compat.in_backward():
            return None
        output = map_tensors(blocks.unviewed, output)
        made = range(self._first_node, compat.next_node_number())
        # Of a split sequence, only the first output is joined.
        for tensor in tensors_in(output)[: None if self._is_stage else 1]:
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata.setdefault(_BLOCKS, ([], made))[0].append(tensor.output_nr)
        if not self._has_searched:
            self._has_searched = True
            self._refuse_kept_losses(made, tensors_in(output))
        return output

    def _refuse_kept_losses(self, made: range, outputs: list[Tensor]) -> None:
        """Look, once, for results that the blocks keep for a loss. A stage before the last never sees that loss.

        Only the garbage collector knows every list and global in which a block may have put a tensor.
        """
        used, objects = set(edges_behind(outputs)), gc.get_objects()

        def is_of_blocks(value: Any) -> bool:
            is_result = type(value) is Tensor and value.grad_fn is not None and not hasattr(value, "_dtf_ghost")
            return is_result and compat.node_number(value.grad_fn) in made and all(value is not own for own in outputs)

        scalars = [value for value in objects if is_of_blocks(value) and value.numel() == 1]
        lists = [value for value in objects if type(value) is list and value] if self._is_before_last else []
        # Keys, values and attention maps have four dimensions, and are kept for other ends.
        is_listed = any(is_of_blocks(held[-1]) and held[-1].dim() != 4 for held in lists)
        if is_listed or any((scalar.grad_fn, scalar.output_nr) not in used for scalar in scalars):
            raise UsageError(
                f"One of the blocks {self._names} keeps a result that looks like an auxiliary loss, which would "
                f"cover only this rank's blocks or positions. {_FIX}"
            )
