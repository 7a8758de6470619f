"""Exchanging gradients or weight updates between islands, once each island has reduced its own."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dtf.comm import compat
from dtf.comm.coordinator import Used
from dtf.compress import updates
from dtf.compress.builtin import Sparse
from dtf.log import get_logger
from dtf.parallel import norms
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.wan.aggregator import Aggregator, Verdict
from dtf.wan.membership import Membership
from dtf.wan.model_coordinator import FlatParameters, WanModelCoordinator
from dtf.wan.report import Report

log = get_logger()


def coordinator_of(grad_sync: GradSync) -> WanModelCoordinator:
    """A model's coordinator, with the type that it has in a job with rounds."""
    assert isinstance(grad_sync.coordinator, WanModelCoordinator)
    return grad_sync.coordinator


class GradientSum:
    """The sum of some models' gradients over the islands. All ranks of the island make one together."""

    def __init__(self, membership: Membership, grad_syncs: Sequence[GradSync]) -> None:
        self._client, self._grad_syncs = membership.client, grad_syncs
        self._loss_scales = [grad_sync.loss_scale for grad_sync in grad_syncs if grad_sync.loss_scale]
        flats = [FlatParameters(coordinator_of(sync), _named(sync, sync.parameters)) for sync in grad_syncs]
        self.aggregator = Aggregator(membership, flats)

    def add(
        self, what: str, used: Used, scale: float, report: Report, shares: Mapping[int, float], **options: Any
    ) -> Verdict:
        """Send the gradients times `scale` in one round, and clear them. `options` are those of `Aggregator.add`."""
        flats, sends = self.aggregator.flats, self._client.contributes
        payloads = [
            flat.pack(_gradient, scale) if some and sends else None for flat, some in zip(flats, used, strict=True)
        ]
        for flat, some in zip(flats, used, strict=True):
            keys = set(map(id, some or ()))
            report.used.append(sum(1 << bit for bit, (_, p) in enumerate(flat.named) if id(p) in keys))
        # Only while the scale can still fall, or a broken GPU would stall the run.
        report.may_overflow = any(loss_scale.value > 1 for loss_scale in self._loss_scales)
        verdict = self.aggregator.add(what, payloads, report, shares, **options)
        for parameter in (parameter for some in used for parameter in some or ()):
            parameter.grad = None
        return verdict

    def deliver(self, what: str) -> Used:
        """Set the gradients to the sum. Returns each model's parameters that have one."""
        aggregator, delivered = self.aggregator, Used()
        aggregator.settle_buffers()
        if aggregator.is_non_finite:
            return self._skip(what)
        for flat, mask in zip(aggregator.flats, aggregator.used, strict=True):
            used: list[Any] = []
            for bit, ((_, parameter), total) in enumerate(zip(flat.named, flat.totals(), strict=True) if mask else ()):
                if mask >> bit & 1:
                    parameter.grad = torch.empty_like(parameter)
                    compat.local(parameter.grad).copy_(total)
                    used.append(parameter)
            delivered.append(used or None)
        return delivered

    def _skip(self, what: str) -> Used:
        if not self._loss_scales:  # With no gradient, an optimizer changes nothing.
            _warn_of_skipping(what)
            return [None] * len(self._grad_syncs)
        for parameter in (parameter for grad_sync in self._grad_syncs for parameter in grad_sync.parameters):
            parameter.grad = torch.full_like(parameter, torch.nan)  # Which lowers the loss scale too.
        return [list(grad_sync.parameters) for grad_sync in self._grad_syncs]


def average_gradients(membership: Membership, grad_syncs: Sequence[GradSync], used: Used) -> None:
    """Average a plain loop's gradients. Such a loop cannot reassign samples, so no island may join it."""
    membership.client.is_fixed = True
    senders = {sync: some for sync, some in zip(grad_syncs, used, strict=True) if not sync.coordinator.sends_updates}
    if not senders:
        return
    gradients = GradientSum(membership, list(senders))
    shares, what = membership.shares_by_ranks(), "backward()"
    share = shares.get(membership.client.seat.island, 0.0)
    verdict = gradients.add(what, list(senders.values()), share, Report(share), shares, believed=membership.believed())
    for seat, fault in verdict.doubted.items():
        membership.blame(seat, fault)
    delivered = [parameter for some in gradients.deliver(what) for parameter in some or ()]
    if verdict.accepted.keys() != shares.keys() and (accepted := sum(shares[island] for island in verdict.accepted)):
        norms.scale(delivered, 1 / accepted)


def step_alone(optimizer: Optimizer, grad_syncs: Sequence[GradSync], step: functools.partial[Any]) -> Any:
    """Take the island's own optimizer step, and remember the weights from which its update is measured."""
    parameters = updates.parameters_of(optimizer)
    for grad_sync in grad_syncs:
        anchors = coordinator_of(grad_sync).anchors
        for _, parameter in _named(grad_sync, parameters):
            if id(parameter) not in anchors:
                anchors[id(parameter)] = compat.local(parameter).detach().clone()
    if not norms.total_norm(parameters, grad_syncs).isfinite():  # It would stay in the optimizer's state for good.
        _warn_of_skipping("optimizer.step()")
        compat.count_as_stepped(optimizer)
        return None
    model = coordinator_of(grad_syncs[0])
    # Sparse updates' residual replaces momentum, but cannot if the rounds are several steps apart.
    if isinstance(model.codec, Sparse) and model.local_steps == 1:
        return updates.step_without_momentum(optimizer, *step.args, **step.keywords)
    return step()


def send_updates(
    membership: Membership,
    what: str,
    optimizer: Optimizer,
    grad_syncs: Sequence[GradSync],
    report: Report,
    shares: Mapping[int, float],
    believed: list[int],
) -> Verdict:
    """Set the weights to what they were after the last round, plus the islands' changes since, by their shares."""
    parameters = updates.parameters_of(optimizer)
    flats = [
        FlatParameters(coordinator_of(grad_sync), named)
        for grad_sync in grad_syncs
        if (named := _named(grad_sync, parameters))
    ]
    aggregator, payloads = Aggregator(membership, flats), []
    share = shares.get(membership.client.seat.island, 0.0) if membership.client.contributes else 0.0
    for flat in flats:
        codec = flat.model.codec
        scale = updates.scale_for(codec, optimizer) if isinstance(codec, Sparse) else 1
        payloads.append(flat.pack(functools.partial(_change, flat.model), share * scale) if share else None)
    report.used = [1] * len(flats)
    verdict = aggregator.add(what, payloads, report, shares, believed=believed)
    aggregator.settle_buffers()
    for flat in flats:
        for (_, parameter), total in zip(flat.named, flat.totals(), strict=True):
            held = compat.local(parameter).detach()
            torch.add(flat.model.anchors.pop(id(parameter), held), total.to(held.device), out=held)
    return verdict


def after_step(membership: Membership, optimizer: Optimizer, grad_syncs: Sequence[GradSync]) -> None:
    """After `step_alone`: exchange the updates now in a plain loop, or leave that to the `Run`."""
    if (after_optimizer := coordinator_of(grad_syncs[0]).after_optimizer) is not None:
        after_optimizer(optimizer)
    else:
        membership.client.is_fixed = True
        shares, believed = membership.shares_by_ranks(), membership.believed()
        verdict = send_updates(membership, "optimizer.step()", optimizer, grad_syncs, Report(), shares, believed)
        for seat, fault in verdict.doubted.items():
            membership.blame(seat, fault)


def _named(grad_sync: GradSync, parameters: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    keys = set(map(id, parameters)) & set(map(id, grad_sync.parameters))
    return [(name, parameter) for name, parameter in grad_sync.named_parameters() if id(parameter) in keys]


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(compat.local(parameter)) if parameter.grad is None else compat.local(parameter.grad)


def _change(model: WanModelCoordinator, parameter: Tensor) -> Tensor:
    """The update since the last round. It overwrites the weights, as the round will replace them."""
    held, anchor = compat.local(parameter).detach(), model.anchors.get(id(parameter))
    return torch.zeros_like(held) if anchor is None else held.sub_(anchor)


_skipped = 0


def _warn_of_skipping(what: str) -> None:
    global _skipped
    _skipped += 1
    if _skipped.bit_count() == 1:
        log.warning("In %s, the gradients are not finite, so they change nothing (%d time(s) so far).", what, _skipped)
