"""A run's models, optimizers and schedulers, and how they belong together."""

from typing import Any

import torch
from torch import nn

from dtf.comm import compat
from dtf.comm.marks import grad_sync_of_wrapper
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.parallel.model import DistributedModel
from dtf.parallel.norms import clip
from dtf.parallel.optimizer import OptimizerGuard, check_parameters, parameters_of
from dtf.parallel.scaling import Factor
from dtf.rpc import control

log = get_logger()


class TrainState:
    """The objects that a run trains, checked against each other, and their gradient clipping."""

    def __init__(
        self,
        models: list[nn.Module],
        optimizers: list[torch.optim.Optimizer],
        schedulers: list[Any],
        clip_norm: float | None,
    ) -> None:
        if not models:
            raise UsageError("Run needs a model.")
        if clip_norm is not None and not clip_norm > 0:
            raise UsageError(f"clip_norm must be above 0, or None, not {clip_norm!r}.")
        self.models = [_wrapped(model) for model in models]
        self.grad_syncs: list[GradSync] = [grad_sync_of_wrapper(model) for model in self.models]
        if len(set(self.grad_syncs)) < len(self.grad_syncs):
            raise UsageError("The same model is in the list twice. Give it once.")
        #: The first model's layout, which decides who gets which samples.
        self.parallel_state = self.grad_syncs[0].parallel_state
        layouts = [grad_sync.parallel_state for grad_sync in self.grad_syncs]
        if len({(layout.data_size, layout.mesh.size("context"), layout.mesh.size("tensor")) for layout in layouts}) > 1:
            raise UsageError("A run's models must divide the data alike. Give them the same parallelism=.")
        #: Whether a rank's micro-batch needs other ranks to run one of their own meanwhile.
        self.in_lockstep = any(layout.in_lockstep for layout in layouts)
        self.loss_scales = [grad_sync.loss_scale for grad_sync in self.grad_syncs if grad_sync.loss_scale]
        self.optimizers, self._schedulers, self.clip_norm = optimizers, schedulers, clip_norm
        # Models that share an optimizer are clipped by one norm; a GAN's two each have their own.
        self._clip_groups = [{grad_sync} for grad_sync in self.grad_syncs]
        for optimizer in optimizers:
            owners = self._attach(optimizer)
            joined = set[GradSync]().union(*(group for group in self._clip_groups if group & owners))
            self._clip_groups = [group for group in self._clip_groups if not group & owners] + [joined]
        self._idle: dict[str, Any] = {}

    def _attach(self, optimizer: torch.optim.Optimizer) -> set[GradSync]:
        check_parameters(optimizer)
        for grad_sync in self.grad_syncs:
            grad_sync.refresh()
        parameters = parameters_of(optimizer)
        for parameter in parameters:
            if not any(grad_sync.owns(parameter) for grad_sync in self.grad_syncs):
                raise UsageError(
                    f"The optimizer has a parameter of shape {list(parameter.shape)} that is in none of the run's "
                    "models, so it would be neither reduced nor saved. Put it in a model, and give Run them all."
                )
        owners = [grad_sync for grad_sync in self.grad_syncs if any(map(grad_sync.owns, parameters))]
        for grad_sync in owners:
            grad_sync.wrapper.attach(optimizer)
        OptimizerGuard.of(optimizer).scales = self.loss_scales
        return set(owners)

    def norm_groups(self, trained: set[GradSync]) -> list[list[GradSync]]:
        """The groups of models that share a gradient norm, of which any model is among the `trained`."""
        return [[sync for sync in self.grad_syncs if sync in group] for group in self._clip_groups if group & trained]

    def clip(self, groups: list[list[GradSync]], factor: Factor) -> torch.Tensor | None:
        """Clip each group's gradients, times `factor`, and return the largest of their norms."""
        if self.clip_norm is None:
            return None
        norms = [clip(group, self.clip_norm, factor=factor) for group in groups]
        return None if not norms else norms[0] if len(norms) == 1 else torch.stack(norms).max()

    def drop_zero_gradients(self) -> None:
        """On all ranks together: set the gradients of each model that has only zeros to None.

        `zero_grad(set_to_none=False)` leaves zeros, with which an optimizer still applies momentum and weight decay.
        """

        def has_values(grad_sync: GradSync) -> bool:
            gradients = (compat.local(p.grad) for p in grad_sync.parameters if p.grad is not None)
            return any(gradient.is_meta or gradient.any() for gradient in gradients)

        on_any_rank = control.current().reduce_and_broadcast(
            "a skipped step", [has_values(grad_sync) for grad_sync in self.grad_syncs], _any_of_each, list
        )
        for grad_sync, is_kept in zip(self.grad_syncs, on_any_rank, strict=True):
            for parameter in () if is_kept else grad_sync.parameters:
                parameter.grad = None

    def note_progress(self) -> None:
        """Remember how often each optimizer and scheduler has been stepped, for `warn_of_idle`."""
        self._idle = self._progress()

    def warn_of_idle(self, *, schedulers: bool) -> None:
        """Warn of each optimizer, and scheduler if asked, that has not stepped since `note_progress`."""
        for name, progress in self._progress().items():
            if self._idle.get(name, -1) == progress and (schedulers or name.startswith("optimizer")):
                del self._idle[name]
                log.warning("The script has never called %s.step(). dtf leaves that to it, after the inner loop.", name)

    def _progress(self) -> dict[str, Any]:
        counts = {"optimizer": [OptimizerGuard.of(optimizer).steps for optimizer in self.optimizers]}
        counts["scheduler"] = [
            scheduler.last_epoch for scheduler in self._schedulers if hasattr(scheduler, "last_epoch")
        ]
        return {
            f"{kind}[{number}]" if len(values) > 1 else kind: value
            for kind, values in counts.items()
            for number, value in enumerate(values)
        }


def _any_of_each(sent: list[list[bool]]) -> list[bool]:
    return [any(flags) for flags in zip(*sent, strict=True)]


def _wrapped(model: nn.Module) -> DistributedModel:
    if isinstance(model, DistributedModel):
        return model
    # A module that is wrapped already keeps its wrapper, and with it its precision.
    grad_sync = GradSync.of(model)
    return grad_sync.wrapper if grad_sync and grad_sync in GradSync.live else DistributedModel(model)
