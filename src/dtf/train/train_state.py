"""A run's models, optimizers and schedulers, and how they belong together."""

from typing import Any

import torch
from torch import nn

from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel.model import DistributedModel
from dtf.parallel.norms import clip
from dtf.parallel.optimizer import Guard, check_parameters, parameters_of
from dtf.parallel.precision import LossScale
from dtf.parallel.replica import Replica
from dtf.parallel.scaling import Factor

log = get_logger()


class Trainees:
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
        self.replicas: list[Replica] = [model._replica for model in self.models]
        if len(set(self.replicas)) < len(self.replicas):
            raise UsageError("The same model is in the list twice. Give it once.")
        #: The first model's, which decides who gets which samples.
        self.parts = self.replicas[0].parts
        if (
            len({(r.parts.data_size, r.parts.mesh.size("context"), r.parts.mesh.size("tensor")) for r in self.replicas})
            > 1
        ):
            raise UsageError("A run's models must divide the data alike. Give them the same parallelism=.")
        #: Whether a rank's micro-batch needs other ranks to run one of their own meanwhile.
        self.in_lockstep = any(replica.shards for replica in self.replicas)
        self.loss_scales: list[LossScale] = [m._loss_scale for m in self.models if m._loss_scale is not None]
        self.optimizers, self._schedulers, self.clip_norm = optimizers, schedulers, clip_norm
        # Models that share an optimizer are clipped by one norm; a GAN's two each have their own.
        self._clip_groups = [{replica} for replica in self.replicas]
        for optimizer in optimizers:
            owners = self._attach(optimizer)
            joined = set[Replica]().union(*(group for group in self._clip_groups if group & owners))
            self._clip_groups = [group for group in self._clip_groups if not group & owners] + [joined]
        self._idle: dict[str, Any] = {}

    def _attach(self, optimizer: torch.optim.Optimizer) -> set[Replica]:
        check_parameters(optimizer)
        for replica in self.replicas:
            replica.refresh()
        parameters = parameters_of(optimizer)
        for parameter in parameters:
            if not any(replica.owns(parameter) for replica in self.replicas):
                raise UsageError(
                    f"The optimizer has a parameter of shape {list(parameter.shape)} that is in none of the run's "
                    "models, so it would be neither reduced nor saved. Put it in a model, and give Run them all."
                )
        owners = [model for model in self.models if any(map(model._replica.owns, parameters))]
        for model in owners:
            model.attach(optimizer)
        Guard.of(optimizer).scales = self.loss_scales
        return {model._replica for model in owners}

    def clip(self, trained: set[Replica], factor: Factor) -> torch.Tensor | None:
        """Clip the groups that have new gradients, times `factor`, and return the largest of their norms."""
        if self.clip_norm is None:
            return None
        norms = [
            clip([replica for replica in self.replicas if replica in group], self.clip_norm, factor=factor)
            for group in self._clip_groups
            if group & trained
        ]
        return None if not norms else norms[0] if len(norms) == 1 else torch.stack(norms).max()

    def note_progress(self) -> None:
        """Remember how often each optimizer and scheduler has been stepped, for `warn_of_idle`."""
        self._idle = self._progress()

    def warn_of_idle(self, *, schedulers: bool) -> None:
        for name, progress in self._progress().items():
            if self._idle.get(name, -1) == progress and (schedulers or name.startswith("optimizer")):
                del self._idle[name]
                log.warning(
                    "The script has never called %s.step(). dtf leaves that to it, after the inner loop.",
                    name,
                )

    def _progress(self) -> dict[str, Any]:
        counts = {"optimizer": [Guard.of(optimizer).steps for optimizer in self.optimizers]}
        counts["scheduler"] = [
            scheduler.last_epoch for scheduler in self._schedulers if hasattr(scheduler, "last_epoch")
        ]
        return {
            f"{kind}[{number}]" if len(values) > 1 else kind: value
            for kind, values in counts.items()
            for number, value in enumerate(values)
        }


def _wrapped(model: nn.Module) -> DistributedModel:
    if isinstance(model, DistributedModel):
        return model
    # A module that is wrapped already keeps its wrapper, and with it its precision.
    replica = Replica.of(model)
    wrapper: DistributedModel = replica.wrapper if replica and replica in Replica.live else DistributedModel(model)
    return wrapper
