"""The end of a backward pass: the ranks settle which parameters had a gradient anywhere, and finish reducing them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from dtf.comm import compat
from dtf.errors import UsageError
from dtf.link import control
from dtf.metrics import traffic
from dtf.parallel import clipping, norms, riding

if TYPE_CHECKING:
    from dtf.parallel.replica import Replica


def reduce_gradients(
    replicas: Sequence["Replica"],
    what: str,
    value: Any,
    decide: Callable[[list[Any]], Any],
    *,
    mean: bool,
    overlaps: bool,
) -> tuple[list[list[nn.Parameter] | None], Any]:
    """Reduce the gradients and align the buffers. `value` and `decide` ride along in the ranks' meeting.

    `overlaps` says whether any rank may have sent buckets during its backward pass.
    Returns the decision, after each replica's parameters that got a gradient on any rank; None if no stage's did.
    """
    for replica in replicas:
        replica.parts.check_gradients(replica.touched)
    reports = [
        [
            replica.parts.mesh.rank("pipeline"),
            replica.buckets.signature if replica.buckets else len(replica.parameters),
            f"{replica.used_mask() | _late_mask(replica) << len(replica.parameters):x}",
            replica.shards.trail if replica.shards else 0,
        ]
        for replica in replicas
    ]
    factors = [replica.hand_scaling.take_factor() for replica in replicas]
    for replica in replicas if overlaps else ():
        if replica.buckets is not None:
            replica.buckets.catch_up(mean=mean)
    rider = replicas[0].buckets.rider() if len(replicas) == 1 and replicas[0].buckets else None

    def settle(sent: list[Any], riders: list[bytes]) -> tuple[Any, bytes]:
        all_reports, values, factors = zip(*sent, strict=True)
        clipping.require_same_factors(factors)
        agreed = _agree(list(all_reports)), decide(list(values))
        return agreed, b"" if rider is None else riding.add_up(riders, rider.dtype)

    with traffic.waiting(replicas[0].world.device) if replicas[0].world.size > 1 else nullcontext():
        mine = b"" if rider is None else riding.pack(rider)
        (all_masks, decision), total = control.current().trade(what, [reports, value, factors], mine, settle)
    all_used: list[list[nn.Parameter] | None] = []
    for replica, masks in zip(replicas, all_masks, strict=True):
        bits = f"{int(masks[replica.parts.mesh.rank('pipeline')], 16):b}"[::-1]
        used = [parameter for parameter, bit in zip(replica.parameters, bits, strict=False) if bit == "1"]
        late_bits = bits[len(replica.parameters) :]
        late = [parameter for parameter, bit in zip(replica.parameters, late_bits, strict=False) if bit == "1"]
        replica.touched.clear()
        if replica.buckets is not None:
            replica.buckets.reduce(set(map(id, used)), late, total, mean=mean, overlaps=overlaps)
        if replica.shards is not None:
            replica.shards.conclude(set(map(id, used)))
        replica.align()
        is_trained = any(mask != "0" for mask in masks)
        if is_trained and replica.reducer.codec and (replica.reducer.has_residuals or replica.parts.is_split):
            _handle_non_finite(replica, used)
        all_used.append(_add_tied(replica, used) if is_trained else None)
    return all_used, decision


def _late_mask(replica: "Replica") -> int:
    """A bit for each parameter whose gradient came after its bucket had been sent."""
    if replica.buckets is None or not replica.buckets.late:
        return 0
    return sum(1 << bit for bit, parameter in enumerate(replica.parameters) if id(parameter) in replica.buckets.late)


def _agree(sent: list[Any]) -> list[list[str]]:
    """For each model and each of its stages, the union of the masks."""
    if sent.count(sent[0]) == len(sent):  # As in most steps of data parallelism.
        return [[mask] for _, _, mask, _ in sent[0]]
    layouts: dict[Any, Any] = {}
    mine = [(tuple(it[0] for it in reports), tuple(it[1] for it in reports)) for reports in sent]
    if any(layouts.setdefault(stages, it) != it or len(it) != len(sent[0]) for stages, it in mine):
        states = (f"training set {hash(it) & 0xFFFF:04x}" for _, it in mine)
        raise UsageError(
            f"The ranks train different parameters: {control.describe_ranks(states)}. Freeze and thaw alike on "
            "all ranks, and let each backward pass reach the same models."
        )
    agreed = []
    for reports in zip(*sent, strict=True):
        masks, trails = dict[int, int](), dict[int, int]()
        for stage, _, mask, trail in reports:
            masks[stage] = masks.get(stage, 0) | int(mask, 16)
            if trails.setdefault(stage, trail) != trail:
                raise UsageError(
                    "The ranks ran the model's blocks in different orders, forward or backward, and so gathered each "
                    "other's. Name only those that always run in order, and not inside an autograd.Function, with "
                    "dtf.Sharded(blocks=[...]), and resume from a checkpoint."
                )
        agreed.append([f"{masks[stage]:x}" for stage in sorted(masks)])
    return agreed


def _handle_non_finite(replica: "Replica", used: list[nn.Parameter]) -> None:
    """So that a script can skip such a step on all ranks, and be rid of it."""
    is_finite = norms.total_norm(used, [replica]).isfinite()
    if replica.reducer.is_sparse or replica.parts.is_split:  # It has not reached every rank.
        norms.scale(used, torch.where(is_finite, 1.0, torch.nan))
    if not replica.reducer.is_sparse:  # The codec has kept nothing of it, but the values beside it can be absurd too.
        replica.reducer.memory.forget_unless(is_finite)


def _add_tied(replica: "Replica", used: list[nn.Parameter]) -> list[nn.Parameter]:
    """Add up the gradients of the parameters that several stages hold."""
    for parameter, group in replica.parts.tied:
        if parameter.requires_grad:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            held = compat.local(parameter.grad)
            total = held.to(replica.world.device)  # It is elsewhere if it is offloaded.
            dist.all_reduce(total, group=group)
            if total is not held:
                held.copy_(total)
            used += [] if any(parameter is other for other in used) else [parameter]
    return used
