"""A moving average of a model's weights, of which each rank keeps the part that it has of the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dtf.checkpoint.torch import names, pieces
from dtf.checkpoint.torch.weights.whole import of_all_stages
from dtf.comm import compat, marks
from dtf.errors import UsageError
from dtf.parallel.ddp.grad_sync import GradSync


class MovingAverage(nn.Module):
    """An exponential moving average of the parameters that `model` trains, under any layout. Make it on every rank.

    Put it in a run's `state` to have it in checkpoints. `dtf.save(average, path)` writes the model with these weights.
    """

    _updates: Tensor

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise UsageError(f"MovingAverage takes a model, not a {type(model).__name__}.")
        if not 0 <= decay <= 1:
            raise UsageError(f"decay must be from 0 to 1, not {decay!r}.")
        #: The share of the average that an update keeps. The script may change it between updates.
        self.decay = decay
        self._is_applied = False
        vars(self)[marks.AVERAGED] = model  # Not by assignment, which would make it a child.
        self.register_buffer("_updates", torch.zeros((), dtype=torch.long, device="cpu"))
        self._weights = _zeros_like_trained(names.unwrap(model))
        self.register_state_dict_pre_hook(_refuse_checkpoint)  # type: ignore[no-untyped-call]

    def update(self) -> None:
        """Move the average towards the model's weights; the first call copies them. Call it after `optimizer.step`."""
        self._require_not_applied("average.update()")
        share, pairs = 1 - self.decay if self._updates else 1.0, self._pairs()
        for grad_sync in GradSync.live:
            if grad_sync.coordinator.has_unsent_updates and any(grad_sync.owns(parameter) for _, parameter in pairs):
                raise UsageError(
                    "average.update() came between two rounds, when each island has weights of its own. With "
                    "local_steps=N, call it only after every Nth step."
                )
        for average, parameter in pairs:
            average.lerp_(_held(parameter).to(average.dtype), share)
        self._updates += 1

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """A block in which the model has the averaged weights, to evaluate or to generate. Enter it on every rank."""
        pairs = self._pairs() if self._updates else []
        trained = [_held(parameter).clone() for _, parameter in pairs]
        ids = {id(parameter) for _, parameter in pairs}

        def refuse_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if not ids.isdisjoint(map(id, names.parameters_of(optimizer))):
                self._require_not_applied("optimizer.step()")

        hook = register_optimizer_step_pre_hook(refuse_step)
        was_applied, self._is_applied = self._is_applied, True
        try:
            for average, parameter in pairs:
                _held(parameter).copy_(average)
            yield vars(self)[marks.AVERAGED]
        finally:
            hook.remove()
            self._is_applied = was_applied
            _release_gathered()
            for values, (_, parameter) in zip(trained, pairs, strict=True):
                _held(parameter).copy_(values)

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError("A MovingAverage cannot be called. Use the model itself, inside `with average.applied():`.")

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each of this rank's averages, with the model's parameter."""
        averages, pairs = dict(self._weights.named_buffers()), []
        for name, parameter in _parameters(names.unwrap(vars(self)[marks.AVERAGED])).items():
            average = averages.get(name)
            if average is not None and average.shape == compat.local(parameter).shape:
                pairs.append((average, parameter))
            elif average is not None or parameter.requires_grad:
                raise UsageError(
                    f"{name} was frozen, missing or of another shape when the MovingAverage was made. Make the "
                    "average after wrapping the model, while all parameters that will ever train require gradients."
                )
        return pairs

    def _require_not_applied(self, what: str) -> None:
        if self._is_applied:
            raise UsageError(
                f"{what} came inside `with average.applied():`, where the model does not have its trained weights. "
                "Move it out of that block."
            )


def _refuse_checkpoint(average: MovingAverage, *_: Any) -> None:
    average._require_not_applied("A checkpoint")


def _zeros_like_trained(module: nn.Module) -> nn.Module:
    """Bare modules with a buffer under the name of each trained parameter, which checkpoints see as split alike."""
    own = {name: parameter for name, parameter in _parameters(module).items() if parameter.requires_grad}
    shapes = of_all_stages(module, {name: pieces.whole_shape(parameter) for name, parameter in own.items()})
    root = nn.Module()
    for name in shapes:
        *path, key = name.split(".")
        layer = root
        for part in path:
            layer = compat.child_table(layer).setdefault(part, nn.Module())
        if name in own:
            # In 16 bits, an update of a thousandth would be rounded away.
            zeros = torch.zeros_like(_held(own[name]), dtype=torch.promote_types(own[name].dtype, torch.float32))
            piece = pieces.piece_of(own[name])
            compat.buffer_table(layer)[key] = zeros if piece is None else pieces.mark(zeros, piece)
    if (layout := pieces.layout(module)) is not None:
        vars(root)[marks.LAYOUT] = layout
        pieces.record_in_layers(root, {name: tuple(shape) for name, shape in shapes.items() if name not in own})
    return root


def _parameters(module: nn.Module) -> dict[str, Tensor]:
    _release_gathered()
    return {compat.uncompiled_name(name): parameter for name, parameter in module.named_parameters()}


def _release_gathered() -> None:
    """FSDP may have left gathered copies of the weights in place of the shards."""
    for grad_sync in GradSync.live:
        if grad_sync.shards is not None:
            grad_sync.shards.release()


def _held(parameter: Tensor) -> Tensor:
    return compat.local(parameter.detach())
