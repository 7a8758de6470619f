"""The global loss and gradient norm of an inner loop. What costs time is computed only if the script reads it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist

from dtf.comm import compat
from dtf.comm.group import of_island
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.parallel import norms
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.parallel.scaling import Factor
from dtf.rpc import control


class LossTerms(NamedTuple):
    """The parts of the weighted mean of all ranks' losses."""

    #: The sum of loss times weight over all ranks, for the losses that are on hosts.
    sum_on_hosts: float
    #: This rank's other losses, each with its weight. None if no rank has any.
    on_device: list[tuple[torch.Tensor, Factor]] | None
    total_weight: Factor
    dtype: torch.dtype

    def own_sum(self, device: torch.device) -> torch.Tensor:
        """The sum of loss times weight over `on_device`."""
        total = torch.zeros((), dtype=self.dtype, device=device)
        for loss, weight in self.on_device or ():
            if isinstance(weight, torch.Tensor):
                total += torch.where(weight > 0, loss * weight, 0)
            elif weight:
                total += loss * weight
        return total


def largest_norm(groups: Sequence[list[GradSync]], dtype: torch.dtype, factor: Factor = 1.0) -> torch.Tensor:
    """The largest norm of any group's gradients, times `factor`; a zero of `dtype` if there is no group."""
    found = [norms.total_norm([p for sync in group for p in sync.parameters], group, factor=factor) for group in groups]
    return torch.stack(found).max() if found else torch.zeros((), dtype=dtype, device=island().device)


class StepResult:
    """What `step.loss` and `step.grad_norm` give. `trained` has the groups of models that share a norm."""

    def __init__(self, terms: LossTerms, norm: torch.Tensor | None, trained: Sequence[list[GradSync]]) -> None:
        self._terms, self._trained = terms, trained
        #: The norm before clipping, if the run clips.
        self.clipped_norm = norm
        self._gradients = self._first_gradients() if norm is None else []

    @cached_property
    def loss(self) -> torch.Tensor:
        """The mean loss of the global batch; NaN if the batch has no weight."""
        terms, world = self._terms, island()
        total = terms.own_sum(world.device)
        if terms.on_device is not None and world.size > 1:
            control.current().gather_and_broadcast("step.loss")
            dist.all_reduce(total, group=of_island())
        return (total + terms.sum_on_hosts) / terms.total_weight

    @cached_property
    def grad_norm(self) -> torch.Tensor:
        """The norm before clipping; the largest, if several groups were trained."""
        if self.clipped_norm is not None:
            return self.clipped_norm
        if self._first_gradients() != self._gradients:
            raise UsageError(
                "step.grad_norm was first read after the gradients had been changed or cleared. Read it right after "
                "the inner loop, or give Run clip_norm=, for which math.inf clips nothing."
            )
        grad_syncs = [grad_sync for group in self._trained for grad_sync in group]
        if any(grad_sync.parallel_state.is_split or grad_sync.reducer.is_sparse for grad_sync in grad_syncs):
            control.current().gather_and_broadcast("step.grad_norm")
        return largest_norm(self._trained, self._terms.dtype)

    def _first_gradients(self) -> list[tuple[int, int, int]]:
        """The id of one gradient of each model, with the counts of its changes in place."""
        found = []
        for grad_sync in (grad_sync for group in self._trained for grad_sync in group):
            gradient = next((p.grad for p in grad_sync.parameters if p.grad is not None), None)
            if gradient is not None:
                found.append((id(gradient), compat.version(gradient), compat.version(compat.local(gradient))))
        return found
