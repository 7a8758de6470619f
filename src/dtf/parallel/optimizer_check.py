"""Whether an optimizer's step on a rank's part of a model is that part of its step on the whole.

A name cannot tell. So copies of the optimizer take a few steps on small made-up parameters: once on whole ones, and
once on what a rank would hold. Adam gives the same both times; Muon on a slice of a matrix does not.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtf.checkpoint.pieces import piece_of
from dtf.comm import compat, generators
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.parallel.parts import Parts

_ELEMENTWISE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_STEPS = 4
#: Above the sizes at which optimizers begin to factor or to quantise their state.
_MOST_ROWS = 136
#: A warm-up begins with steps that are too small to compare.
_LEAST_LR = 1e-3
#: The gradients are changed by this share, to learn how much of a difference is only rounding or noise.
_PERTURBATION = 1e-3


class _Probe(NamedTuple):
    """Stands for all parameters of a group that have as many dimensions, and are split in the same way."""

    original: Tensor
    shape: tuple[int, ...]
    #: The dimension that tensor parallelism cuts.
    cut: int | None


class _SearchBegun(Exception):
    """An optimizer has called its closure twice in a step. It would go on to the same minimum on any part."""


def check_optimizer(optimizer: torch.optim.Optimizer, parts: Parts, *, is_last_chance: bool) -> bool:
    """Raise if it would be wrong. Returns False if it cannot take a step yet. The ranks call this together."""
    if type(optimizer) in _ELEMENTWISE or island().device.type == "meta":
        return True
    groups = [list({_kind(p, parts): _probe(p, parts) for p in g["params"]}.values()) for g in optimizer.param_groups]
    name, has_stages = type(optimizer).__name__, parts.stages is not None
    with generators.preserved(island().device):
        try:
            whole = _whole_updates(optimizer, groups, with_stranger=has_stages)
            if any(probe.original.requires_grad for probe in chain(*groups)) and not any(map(torch.any, whole[0])):
                raise ValueError("it changed no parameter")
        except Exception as error:  # It is anybody's code.
            # Operations on FSDP's DTensors mean what they do on whole tensors, so shards alone need no proof.
            if not is_last_chance or parts.mesh.size("tensor", "pipeline") == 1:
                return is_last_chance
            raise UsageError(
                f"dtf cannot check that {name} is right on a part of a model, as a copy of it fails with {error!r}. "
                'Use AdamW or SGD, or parallelism="data".'
            ) from error
        try:
            if _agree(_updates(optimizer, groups, _as_held), *whole, groups):
                return True
            result = "gives other updates"
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            result = f"fails with {error!r:.200}"
    raise UsageError(
        f"{name} needs whole matrices, or all parameters at once: on a rank's part under {parts.layout}, it {result}. "
        'Use an optimizer that treats each value by itself, such as AdamW or SGD, or parallelism="data".'
    )


def _kind(parameter: Tensor, parts: Parts) -> Any:
    return parameter.dim(), parameter.dtype, parts.cut_dims.get(id(parameter)), parameter.requires_grad


def _probe(parameter: Tensor, parts: Parts) -> _Probe:
    piece = piece_of(parameter)
    shape = tuple(min(length, _MOST_ROWS) for length in (piece.shape if piece else parameter.shape))
    return _Probe(parameter, shape, parts.cut_dims.get(id(parameter)))


def _whole_updates(
    optimizer: torch.optim.Optimizer, groups: list[list[_Probe]], *, with_stranger: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The updates, and those with perturbed gradients. A stranger stands for the parameters of other stages."""
    extended = [probes + probes[:1] if with_stranger else probes for probes in groups]

    def both(place: Callable[[_Probe, Tensor], Tensor]) -> Any:
        return [_updates(optimizer, extended, place, perturbation, groups) for perturbation in (0.0, _PERTURBATION)]

    try:
        return both(lambda _, value: value)  # type: ignore[no-any-return]
    except (AttributeError, TypeError, AssertionError):  # It was written for DTensors.
        return both(_as_replicated)  # type: ignore[no-any-return]


def _agree(found: list[Tensor], exact: list[Tensor], perturbed: list[Tensor], groups: list[list[_Probe]]) -> bool:
    for probe, *updates in zip(chain(*groups), exact, perturbed, found, strict=True):
        expected, nearby = (_slice(probe, update) for update in updates[:2])
        if not (updates[2] - expected).norm() <= 5 * (nearby - expected).norm() + _PERTURBATION * expected.norm():
            return False
    return True


def _updates(
    optimizer: torch.optim.Optimizer,
    groups: list[list[_Probe]],
    place: Callable[[_Probe, Tensor], Tensor],
    perturbation: float = 0.0,
    wanted: list[list[_Probe]] | None = None,
) -> list[Tensor]:
    """How far a copy of `optimizer` moves each probe that is `wanted`. `place` lays out a whole value."""
    generators.seed(int(perturbation > 0), island().device)
    keyed = [[(probe, (row, column)) for column, probe in enumerate(probes)] for row, probes in enumerate(groups)]
    made = [[_parameter(probe, place(probe, 0.02 * _values(probe, key))) for probe, key in row] for row in keyed]
    starts = [[_full(parameter) for parameter in row] for row in made]
    twin = _copy_of(optimizer, groups, made)
    trained = [pair for pair in zip(chain(*keyed), chain(*made), strict=True) if pair[1].requires_grad]
    calls = count()

    def set_gradients(step: int) -> Tensor:
        """Returns the loss: a quadratic, whose curvature second-order methods need."""
        loss = torch.zeros((), dtype=torch.float64, device="cpu")
        for (probe, key), parameter in trained:
            slope = _values(probe, key) + _values(probe, (*key, step), power=step % 2 * 2 - 1)
            slope = place(probe, slope * (1 + perturbation * _values(probe, (*key, step, 1), power=0)))
            parameter.grad = slope + 50 * parameter.detach()
            loss += _full((slope + 25 * parameter) * parameter).real.sum()
        return loss

    def closure(step: int) -> Tensor:
        if next(calls) > step:
            raise _SearchBegun
        return set_gradients(step)

    with suppress(_SearchBegun):
        for step in range(_STEPS):
            set_gradients(step)
            try:
                twin.step()
            except TypeError:
                twin.step(partial(closure, step))
    return [
        _full(made[row][column]) - starts[row][column]
        for row, probes in enumerate(wanted or groups)
        for column in range(len(probes))
    ]


def _copy_of(optimizer: torch.optim.Optimizer, groups: list[list[_Probe]], made: list[list[Tensor]]) -> Any:
    """With the `made` parameters in place of its own, wherever it keeps those."""
    memo: dict[int, Any] = {}
    state: defaultdict[Tensor, Any] = defaultdict(dict)
    for group, probes, parameters in zip(optimizer.param_groups, groups, made, strict=True):
        memo[id(group["params"])] = parameters
        memo |= {id(original): parameters[0] for original in group["params"]}
        for probe, parameter in reversed(list(zip(probes, parameters, strict=True))):
            memo[id(probe.original)] = parameter
            for key, value in optimizer.state.get(probe.original, {}).items():  # Some fill it when they are made.
                is_per_value = isinstance(value, Tensor) and value.shape == probe.original.shape and value.dim()
                state[parameter][key] = torch.zeros_like(parameter) if is_per_value else copy.deepcopy(value)
    twin = object.__new__(type(optimizer))
    memo |= {id(optimizer): twin, id(optimizer.state): state}
    own = {key: value for key, value in vars(optimizer).items() if key != "step" and not key.startswith("_dtf")}
    hooks = {key: type(value)() for key, value in own.items() if key.endswith("_hooks")}
    vars(twin).update(copy.deepcopy(own | hooks, memo))
    for group in twin.param_groups:
        if group.get("lr") is not None and group["lr"] < _LEAST_LR:
            group["lr"] = group["lr"] * 0 + _LEAST_LR
    return twin


def _values(probe: _Probe, key: tuple[int, ...], power: int = 1) -> Tensor:
    """Random, and growing along each dimension, so that no slice has the statistics of the whole."""
    generator = torch.Generator("cpu").manual_seed(hash(key) & 0xFFFFFFFF)
    values = torch.randn(probe.shape, generator=generator, dtype=torch.float32, device="cpu")
    values += 0.5 * abs(power)
    for dim, length in enumerate(probe.shape):
        ramp = torch.logspace(-0.5 * power, 0.5 * power, length, dtype=torch.float32, device="cpu")
        values *= ramp.view(-1, *[1] * (len(probe.shape) - dim - 1))
    values *= math.pow(3, key[1] * power)
    dtype = probe.original.dtype
    return values.to(compat.local(probe.original).device, dtype if dtype.itemsize >= 4 else torch.float32)


def _parameter(probe: _Probe, value: Tensor) -> Tensor:
    parameter = nn.Parameter(value, probe.original.requires_grad)
    vars(parameter).update({key: mark for key, mark in vars(probe.original).items() if not key.startswith("_")})
    return parameter


def _slice(probe: _Probe, whole: Tensor) -> Tensor:
    return whole if probe.cut is None else whole.chunk(2, probe.cut)[0].clone()


def _as_held(probe: _Probe, whole: Tensor) -> Tensor:
    value, original = _as_replicated(probe, _slice(probe, whole)), probe.original
    return value.redistribute(placements=original.placements) if compat.is_dtensor(original) else value  # type: ignore[attr-defined]


def _as_replicated(probe: _Probe, whole: Tensor) -> Tensor:
    if not compat.is_dtensor(probe.original):
        return whole
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(whole, probe.original.device_mesh)  # type: ignore[attr-defined]


def _full(parameter: Any) -> Tensor:
    value = parameter.detach()
    return (value.full_tensor() if compat.is_dtensor(value) else value.clone()).cpu()  # type: ignore[no-any-return]
