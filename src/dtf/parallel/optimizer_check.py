"""Whether an optimizer's step on a rank's part of a model is that part of its step on the whole.

A name cannot tell. So copies of the optimizer take a few steps on small made-up parameters: once on whole ones, and
once on what a rank would hold. Adam gives the same both times; Adafactor on a slice of a matrix does not.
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

from dtf.checkpoint.torch.pieces import whole_shape
from dtf.comm import compat, generators, marks
from dtf.comm.batches import map_tensors, tensors_in
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.parallel.muon import MuonAdamW
from dtf.parallel.state import ParallelState

_ELEMENTWISE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
#: Some optimizers warm up for a few.
_STEPS = 8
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
    #: The dimension that tensor or expert parallelism cuts.
    cut: int | None


class _SearchBegun(Exception):
    """An optimizer has called its closure twice in a step. It would go on to the same minimum on any part."""


def check_optimizer(optimizer: torch.optim.Optimizer, parallel_state: ParallelState) -> None:
    """Raise if the optimizer would step a rank's part differently from the whole. All ranks call this together."""
    is_known = type(optimizer) in _ELEMENTWISE or getattr(optimizer, "is_elementwise", False)
    # Muon gathers a slice by its place in the model, which a made-up parameter does not have.
    is_muon = type(optimizer) in (MuonAdamW, getattr(torch.optim, "Muon", None))
    if is_known or is_muon or island().device.type == "meta":
        return
    groups = [_probes(group["params"], parallel_state) for group in optimizer.param_groups]
    name, lacks_layers = type(optimizer).__name__, parallel_state.mesh.size("pipeline", "expert") > 1
    with generators.preserved(island().device):
        try:
            whole = _whole_updates(optimizer, groups, with_other_stage=lacks_layers)
            if whole[0] and not any(map(torch.any, whole[0])):
                raise ValueError("it changed no parameter")
        except Exception as error:  # It is anybody's code.
            # Operations on FSDP's DTensors mean what they do on whole tensors, so shards alone need no proof.
            if parallel_state.mesh.size("tensor", "pipeline", "expert") == 1:
                return
            raise UsageError(
                f"dtf cannot check that {name} is right on a part of a model, as a copy of it fails with {error!r}. "
                'If it treats each value by itself, set optimizer.is_elementwise = True. Else use parallelism="data".'
            ) from error
        try:
            if _agree(_updates(optimizer, groups, _as_held), whole, groups):
                return
            result = "gives other updates"
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            result = f"fails with {error!r:.200}"
    raise UsageError(
        f"{name} needs whole matrices, or all parameters at once: on a rank's part under {parallel_state.layout}, "
        f"it {result}. "
        'Use an optimizer that treats each value by itself, such as AdamW or SGD, or parallelism="data".'
    )


def _probes(parameters: list[Tensor], parallel_state: ParallelState) -> list[_Probe]:
    """One probe for each kind of parameter."""
    shards = parallel_state.mesh.size("sharded", "expert", "context")
    by_kind = {}
    for parameter in parameters:
        cut = parallel_state.cuts[id(parameter)].dim if id(parameter) in parallel_state.cuts else None
        is_expert = parallel_state.is_expert(id(parameter))
        is_even = is_expert or (parameter.dim() and len(parameter) % shards == 0)
        # Some operations on DTensors fail unless the shards are of one size, so the remainder stays as it is.
        shape = tuple(min(length, _MOST_ROWS + (length - _MOST_ROWS) % shards) for length in whole_shape(parameter))
        by_kind[parameter.dim(), parameter.dtype, cut, is_even, is_expert] = _Probe(parameter, shape, cut)
    return list(by_kind.values())


def _whole_updates(
    optimizer: torch.optim.Optimizer, groups: list[list[_Probe]], *, with_other_stage: bool
) -> list[list[Tensor]]:
    """The updates, those with perturbed gradients, and those with another seed.

    `with_other_stage` adds a parameter that stands for those of other pipeline stages or experts.
    """
    extended = [probes + probes[:1] if with_other_stage else probes for probes in groups]

    def all_three(place: Callable[[_Probe, Tensor], Tensor]) -> list[list[Tensor]]:
        return [_updates(optimizer, extended, place, groups, *how) for how in ((0.0, 0), (_PERTURBATION, 0), (0.0, 1))]

    try:
        return all_three(lambda _, value: value)
    except (AttributeError, TypeError, AssertionError):  # It was written for DTensors.
        return all_three(_as_replicated)


def _agree(found: list[Tensor], whole: list[list[Tensor]], groups: list[list[_Probe]]) -> bool:
    for probe, update, *references in zip(chain(*groups), found, *whole, strict=True):
        expected, perturbed, reseeded = (_slice(probe, reference) for reference in references)
        size, sensitivity = expected.norm(), (perturbed - expected).norm()
        # Less is how any smooth function follows its gradients, and more is chaos, which would excuse anything.
        rounding = sensitivity if 3 * _PERTURBATION * size < sensitivity < 0.05 * size else 0
        # Shards add up in another order, which shows in an optimizer that computes in bf16, as Muon does.
        least = 1e-2 if compat.is_dtensor(probe.original) else 1e-4
        if not (update - expected).norm() <= least * size + 5 * rounding + 2 * (reseeded - expected).norm():
            return False
    return True


def _updates(
    optimizer: torch.optim.Optimizer,
    groups: list[list[_Probe]],
    place: Callable[[_Probe, Tensor], Tensor],
    wanted: list[list[_Probe]] | None = None,
    perturbation: float = 0.0,
    seed: int = 0,
) -> list[Tensor]:
    """How far a copy of `optimizer` moves each probe that is `wanted`. `place` lays out a whole value."""
    generators.seed(seed, island().device)
    keyed = [[(probe, (row, column)) for column, probe in enumerate(probes)] for row, probes in enumerate(groups)]
    made = [[_parameter(probe, place(probe, 0.02 * _values(probe, key))) for probe, key in row] for row in keyed]
    starts = [[_full(parameter) for parameter in row] for row in made]
    clone = _copy_of(optimizer, groups, made)
    trained = list(zip(chain(*keyed), chain(*made), strict=True))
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
        loss = set_gradients(step)
        for _, parameter in trained[1:2]:  # As a frozen or unused layer has it.
            parameter.grad = None
        return loss

    with suppress(_SearchBegun):
        for step in range(_STEPS):
            set_gradients(step)
            try:
                clone.step()
            except (TypeError, AssertionError):
                clone.step(partial(closure, step))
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
            state[parameter] = _first_state(optimizer.state.get(probe.original, {}), probe.original, parameter)
    for inner in vars(optimizer).values():
        if isinstance(inner, torch.optim.Optimizer):
            memo[id(inner.state)] = defaultdict(dict)
    clone = object.__new__(type(optimizer))
    memo |= {id(optimizer): clone, id(optimizer.state): state}
    own = {key: value for key, value in vars(optimizer).items() if key not in ("step", marks.GUARD)}
    hooks = {key: type(value)() for key, value in own.items() if key.endswith("_hooks")}
    vars(clone).update(copy.deepcopy(own | hooks, memo))
    for group in clone.param_groups:
        if group.get("lr") is not None and group["lr"] < _LEAST_LR:
            group["lr"] = group["lr"] * 0 + _LEAST_LR
    if callable(train := getattr(clone, "train", None)):  # Schedule-free optimizers step only in this mode.
        train()
    return clone


def _first_state(state: dict[str, Any], original: Tensor, parameter: Tensor) -> dict[str, Any]:
    """For optimizers that fill their state when they are made. One that has other shapes in it has taken steps."""
    shapes = {value.shape for value in tensors_in(state) if value.dim()}
    if shapes - {original.shape}:
        return {}
    return map_tensors(lambda value: torch.zeros_like(parameter) if value.dim() else value.clone(), dict(state))  # type: ignore[no-any-return]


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
    is_wide = dtype.itemsize >= 4 and (dtype.is_floating_point or dtype.is_complex)
    return values.to(compat.local(probe.original).device, dtype if is_wide else torch.float32)


def _parameter(probe: _Probe, value: Tensor) -> Tensor:
    parameter = nn.Parameter(value)  # Even for a frozen one, which may be thawed.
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
