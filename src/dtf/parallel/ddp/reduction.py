"""The end of a backward pass: the ranks settle which parameters had a gradient anywhere, and finish reducing them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from dtf.comm import compat
from dtf.errors import UsageError
from dtf.metrics import traffic
from dtf.parallel import norms
from dtf.rpc import control, tree

if TYPE_CHECKING:
    from dtf.parallel.ddp.grad_sync import GradSync


class _Report(NamedTuple):
    """What a rank tells rank 0 about one model at the end of a backward pass. It travels as a list."""

    stage: int
    #: Equal on the ranks of a stage if they train the same parameters.
    signature: Any
    #: In hexadecimal: a bit for each parameter that has a gradient, then a bit for each whose gradient came late.
    mask: str
    #: Of the order of FSDP's collectives.
    order_checksum: int


class Summary(NamedTuple):
    """What some ranks tell rank 0 at the end of a backward pass. Its size does not grow with their number."""

    #: Ranks whose reports differ only in the masks, and for each model their `_Report` with the union of those.
    groups: list[tuple[tree.Ranges, list[Any]]]
    #: For each model, the least and the greatest factor by which the script scaled its gradients, or None if unknown.
    least_factors: list[float | None]
    greatest_factors: list[float | None]
    value: Any


def reduce_gradients(
    grad_syncs: Sequence["GradSync"],
    what: str,
    value: Any,
    merge: Callable[[list[Any]], Any],
    decide: Callable[[Any], Any],
    *,
    mean: bool,
    overlaps: bool,
) -> tuple[list[list[nn.Parameter] | None], Any]:
    """Reduce the gradients and align the buffers. `value` travels in the same control message.

    `merge` and `decide` are for `value`, as in `Control.reduce_and_broadcast`.
    `overlaps` says whether any rank may have sent buckets during its backward pass.
    Returns a pair: for each model, the parameters that got a gradient on any rank (None if no stage's did), and what
    `decide` made of all ranks' values.
    """
    for grad_sync in grad_syncs:
        if grad_sync.parallel_state.checks is not None:
            grad_sync.parallel_state.checks.check_gradients(grad_sync.touched)
    reports = [list(_report(grad_sync)) for grad_sync in grad_syncs]
    factors = [grad_sync.hand_scaling.take_factor() for grad_sync in grad_syncs]
    for grad_sync in grad_syncs if overlaps else ():
        if grad_sync.buckets is not None:
            grad_sync.buckets.catch_up(mean=mean)

    def decide_on_rank_0(merged: Any) -> Any:
        summary = Summary(*merged)
        norms.require_same_factors([summary.least_factors, summary.greatest_factors])
        _require_same_parameters(summary.groups)
        return _agree([reports for _, reports in summary.groups]), decide(summary.value)

    job = control.current()
    own = Summary([(tree.only(job.rank), reports)], factors, factors, value)
    with traffic.waiting(grad_syncs[0].world.device) if grad_syncs[0].world.size > 1 else nullcontext():
        all_masks, decision = job.reduce_and_broadcast(what, own, partial(merge_summaries, merge), decide_on_rank_0)
    all_used: list[list[nn.Parameter] | None] = []
    for grad_sync, masks in zip(grad_syncs, all_masks, strict=True):
        bits = f"{int(masks[grad_sync.parallel_state.mesh.rank('pipeline')], 16):b}"[::-1]
        used = [parameter for parameter, bit in zip(grad_sync.parameters, bits, strict=False) if bit == "1"]
        late_bits = bits[len(grad_sync.parameters) :]
        late = [parameter for parameter, bit in zip(grad_sync.parameters, late_bits, strict=False) if bit == "1"]
        grad_sync.touched.clear()
        if grad_sync.buckets is not None:
            grad_sync.buckets.reduce(set(map(id, used)), late, mean=mean, overlaps=overlaps)
        if grad_sync.shards is not None:
            grad_sync.shards.conclude(set(map(id, used)))
        if grad_sync.parallel_state.experts is not None:
            grad_sync.parallel_state.experts.reduce(used, mean=mean)
        grad_sync.align()
        reducer, is_trained = grad_sync.reducer, any(mask != "0" for mask in masks)
        if is_trained and reducer.codec and (reducer.has_residuals or grad_sync.parallel_state.is_split):
            _handle_non_finite(grad_sync, used)
        all_used.append(_add_tied(grad_sync, used) if is_trained else None)
    return all_used, decision


def _report(grad_sync: "GradSync") -> _Report:
    buckets, parameters = grad_sync.buckets, grad_sync.parameters
    mask = grad_sync.used_mask()
    if buckets is not None and buckets.late:
        mask |= sum(1 << bit for bit, p in enumerate(parameters, len(parameters)) if id(p) in buckets.late)
    signature = buckets.signature if buckets else len(parameters)
    order_checksum = grad_sync.shards.order_checksum if grad_sync.shards else 0
    return _Report(grad_sync.parallel_state.mesh.rank("pipeline"), signature, f"{mask:x}", order_checksum)


def merge_summaries(merge_values: Callable[[list[Any]], Any], sent: list[Any]) -> Summary:
    """One `Summary` for all the ranks of several."""
    all_groups, leasts, greatests, values = zip(*sent, strict=True)
    alike: dict[Any, list[tuple[tree.Ranges, list[Any]]]] = {}
    for ranks, reports in chain.from_iterable(all_groups):
        key = tuple((stage, signature, order) for stage, signature, _, order in reports)
        alike.setdefault(key, []).append((ranks, reports))
    groups = []
    for found in alike.values():
        by_model = zip(*(reports for _, reports in found), strict=True)
        groups.append((tree.union(ranks for ranks, _ in found), list(map(_join_masks, by_model))))
    return Summary(groups, _extremes(min, leasts), _extremes(max, greatests), merge_values(list(values)))


def _join_masks(reports: Sequence[Any]) -> _Report:
    joined = 0
    for mask in {mask for _, _, mask, _ in reports}:
        joined |= int(mask, 16)
    return _Report(*reports[0])._replace(mask=f"{joined:x}")


def _extremes(pick: Callable[[Any], float], factors: Sequence[list[float | None]]) -> list[float | None]:
    return [None if None in of_model else pick(of_model) for of_model in zip(*factors, strict=False)]


def _require_same_parameters(groups: list[tuple[tree.Ranges, list[Any]]]) -> None:
    stages = [tuple(stage for stage, _, _, _ in reports) for _, reports in groups]
    signatures = [tuple(signature for _, signature, _, _ in reports) for _, reports in groups]
    by_stages = dict(zip(stages, signatures, strict=True))
    if len(set(map(len, stages))) > 1 or [by_stages[key] for key in stages] != signatures:
        by_rank = {
            rank: signature
            for (ranks, _), signature in zip(groups, signatures, strict=True)
            for rank in tree.members(ranks)
        }
        states = (f"training set {hash(by_rank[rank]) & 0xFFFF:04x}" for rank in sorted(by_rank))
        raise UsageError(
            f"The ranks train different parameters: {control.describe_ranks(states)}. Freeze and thaw alike on "
            "all ranks, and let each backward pass reach the same models."
        )


def _agree(sent: list[Any]) -> list[list[str]]:
    """From each group's reports: for each model and each of its stages, the union of the ranks' masks."""
    agreed = []
    for reports in zip(*sent, strict=True):
        masks, orders = dict[int, int](), dict[int, int]()
        for stage, _, mask, order in reports:
            masks[stage] = masks.get(stage, 0) | int(mask, 16)
            if orders.setdefault(stage, order) != order:
                raise UsageError(
                    "The ranks ran the model's blocks in different orders, forward or backward, and so gathered each "
                    "other's. Name only those that always run in order, and not inside an autograd.Function, with "
                    "dtf.Sharded(blocks=[...]), and resume from a checkpoint."
                )
        agreed.append([f"{masks[stage]:x}" for stage in sorted(masks)])
    return agreed


def _handle_non_finite(grad_sync: "GradSync", used: list[nn.Parameter]) -> None:
    """Spread a NaN or an infinity to all ranks, and clear the residuals, so that a script can skip the step."""
    is_finite = norms.total_norm(used, [grad_sync]).isfinite()
    if grad_sync.reducer.is_sparse or grad_sync.parallel_state.is_split:  # The value has not reached every rank.
        norms.scale(used, torch.where(is_finite, 1.0, torch.nan))
    if not grad_sync.reducer.is_sparse:  # The codec has kept no NaN, but the values beside a NaN can be absurd too.
        grad_sync.reducer.memory.forget_unless(is_finite)


def _add_tied(grad_sync: "GradSync", used: list[nn.Parameter]) -> list[nn.Parameter]:
    """Add up the gradients of the parameters that several stages hold."""
    for parameter, group in grad_sync.parallel_state.tied:
        if parameter.requires_grad:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            held = compat.local(parameter.grad)
            total = held.to(grad_sync.world.device)  # An offloaded gradient is on the CPU.
            dist.all_reduce(total, group=group)
            if total is not held:
                held.copy_(total)
            if not any(parameter is other for other in used):
                used.append(parameter)
    return used
