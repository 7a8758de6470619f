"""Autograd for dtf's collectives. Training lowers the mean of the ranks' losses, so each rank's gradient counts."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from dtf.comm import compat
from dtf.comm.leaves import by_path, walk

#: Tensors by their paths in a collective's argument.
Leaves = dict[str, torch.Tensor]


def _unweighted(what: str, is_whole_job: bool) -> float:
    return 1.0


#: The factor that this rank's gradients get only when they reach its parameters. Other ranks' must not get it.
#: dtf.parallel replaces this function, with one that also raises if the gradients cannot be right.
late_factor: Callable[[str, bool], float] = _unweighted


#: The collectives in living graphs whose backward pass has not run.
_pending: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_still_to_come() -> bool:
    """From a gradient hook: whether the running backward pass has yet to go through a collective."""
    return any(map(compat.backward_runs, _pending)) if _pending else False


def requiring_grad(value: Any) -> Leaves:
    """The tensors in `value` that autograd follows, in the same order on every rank."""
    leaves = by_path(value) if torch.is_grad_enabled() else {}
    return {path: leaf for path, leaf in leaves.items() if getattr(leaf, "requires_grad", False)}


def connect(what: str, inputs: Leaves, result: Any, backward: Callable[[Leaves], Leaves], group: Any) -> Any:
    """`result`, with its leaves at the paths of `inputs` in the graph. `backward` gives the inputs' gradients."""
    if not inputs:
        return result

    def weighted(*gradients: torch.Tensor) -> list[torch.Tensor]:
        factor = late_factor(what, group is None)
        # In 16 bits, dividing by a loss scale would undo its purpose.
        wide = [gradient.to(torch.promote_types(gradient.dtype, torch.float32)) for gradient in gradients]
        found = backward({path: gradient * factor for path, gradient in zip(inputs, wide, strict=True)})
        return [found[path] / factor for path in inputs]

    leaves = by_path(result)
    outputs = _Collective.apply(weighted, [leaves[path] for path in inputs], *inputs.values())  # type: ignore[no-untyped-call]
    leaves.update(zip(inputs, outputs, strict=True))
    return walk(result, lambda path, _: leaves[path])


class _Collective(torch.autograd.Function):
    """One node for all tensors of a call, so that its backward pass is one collective too."""

    @staticmethod
    def forward(ctx: Any, backward: Any, results: list[torch.Tensor], *_: torch.Tensor) -> Any:
        ctx.collective = backward
        _pending.add(ctx)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        _pending.discard(ctx)
        return None, None, *ctx.collective(*gradients)
