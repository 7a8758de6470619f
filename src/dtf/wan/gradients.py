"""Gradients and updates between islands, once each has reduced its own."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtf.comm import compat, islands
from dtf.compress import updates
from dtf.compress.builtin import Sparse
from dtf.log import get_logger
from dtf.parallel import norms
from dtf.parallel.crossing import Crossing, FlatParameters
from dtf.parallel.tally import Fleet, Tally, Verdict
from dtf.rounds.note import Note

if TYPE_CHECKING:
    from dtf.parallel.replica import Replica

Used = list[list[nn.Parameter] | None]

log = get_logger()


def fleet() -> Fleet:
    return Fleet.of(islands.current())


def crossing_of(replica: "Replica") -> Crossing:
    assert replica.crossing is not None
    return replica.crossing


def shares_by_ranks() -> dict[int, float]:
    members = fleet().islands.members
    return {seat.island: seat.ranks / sum(it.ranks for it in members) for seat in members}


class Gradients:
    """The sum of some models' gradients. All ranks of the island make one together."""

    def __init__(self, replicas: Sequence["Replica"]) -> None:
        self._replicas = replicas
        self._loss_scales = [it for replica in replicas if (it := replica.wrapper._loss_scale)]
        self.tally = Tally(fleet(), [FlatParameters(crossing_of(it), _named(it, it.parameters)) for it in replicas])

    def add(self, what: str, used: Used, scale: float, note: Note, shares: Mapping[int, float], **how: Any) -> Verdict:
        """Send the gradients times `scale`, which are then cleared."""
        flats, sends = self.tally.flats, fleet().islands.contributes
        payloads = [
            flat.pack(_gradient, scale) if some and sends else None for flat, some in zip(flats, used, strict=True)
        ]
        for flat, some in zip(flats, used, strict=True):
            keys = set(map(id, some or ()))
            note.used.append(sum(1 << bit for bit, (_, it) in enumerate(flat.named) if id(it) in keys))
        note.may_overflow = any(it.value > 1 for it in self._loss_scales)  # Or a broken GPU would stall the run.
        verdict = self.tally.add(what, payloads, note, shares, **how)
        for parameter in (parameter for some in used for parameter in some or ()):
            parameter.grad = None
        return verdict

    def deliver(self, what: str) -> Used:
        """Make the sum the gradients. Returns each model's parameters that have one."""
        tally, delivered = self.tally, Used()
        tally.settle_buffers()
        if tally.is_spoilt:
            return self._skip(what)
        for flat, mask in zip(tally.flats, tally.used, strict=True):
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
            return [None] * len(self._replicas)
        for parameter in (parameter for replica in self._replicas for parameter in replica.parameters):
            parameter.grad = torch.full_like(parameter, torch.nan)  # Which lowers the loss scale too.
        return [list(replica.parameters) for replica in self._replicas]


def average_gradients(replicas: Sequence["Replica"], used: Used) -> None:
    """In a plain loop, which cannot deal samples anew, and so keeps its ranks."""
    fleet().islands.is_fixed = True
    pairs = [
        (replica, some) for replica, some in zip(replicas, used, strict=True) if not crossing_of(replica).sends_updates
    ]
    if not pairs:
        return
    gradients, shares, what = Gradients([replica for replica, _ in pairs]), shares_by_ranks(), "backward()"
    share = shares.get(fleet().islands.seat.island, 0.0)
    verdict = gradients.add(what, [some for _, some in pairs], share, Note(share), shares, believed=fleet().believed())
    for seat, fault in verdict.doubted.items():
        fleet().blame(seat, fault)
    delivered = [parameter for some in gradients.deliver(what) for parameter in some or ()]
    if verdict.accepted.keys() != shares.keys() and (accepted := sum(shares[it] for it in verdict.accepted)):
        norms.scale(delivered, 1 / accepted)


def step_alone(
    optimizer: Optimizer, replicas: Sequence["Replica"], step: Callable[[], Any], *args: Any, **kwargs: Any
) -> Any:
    """An island's own step, before it sends the change."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for replica in replicas:
        anchors = crossing_of(replica).anchors
        for _, parameter in _named(replica, parameters):
            if id(parameter) not in anchors:
                anchors[id(parameter)] = compat.local(parameter).detach().clone()
    if not norms.total_norm(parameters, replicas).isfinite():  # It would stay in the optimizer's state for good.
        _warn_of_skipping("optimizer.step()")
        compat.count_as_stepped(optimizer)
        return None
    if _is_without_momentum(crossing_of(replicas[0])):
        return updates.step_without_momentum(optimizer, *args, **kwargs)
    return step()


def send_updates(
    what: str,
    optimizer: Optimizer,
    replicas: Sequence["Replica"],
    note: Note,
    shares: Mapping[int, float],
    believed: list[int],
) -> Verdict:
    """Set the weights to what they were after the last round, plus the islands' changes since, by their shares."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    flats = [FlatParameters(crossing_of(it), named) for it in replicas if (named := _named(it, parameters))]
    tally, payloads = Tally(fleet(), flats), []
    share = shares.get(fleet().islands.seat.island, 0.0) if fleet().islands.contributes else 0.0
    for flat in flats:
        codec = flat.crossing.codec
        scale = updates.scale_for(codec, optimizer) if isinstance(codec, Sparse) else 1
        payloads.append(flat.pack(functools.partial(_change, flat.crossing), share * scale) if share else None)
    note.used = [1] * len(flats)
    verdict = tally.add(what, payloads, note, shares, believed=believed)
    tally.settle_buffers()
    for flat in flats:
        for (_, parameter), total in zip(flat.named, flat.totals(), strict=True):
            held = compat.local(parameter).detach()
            torch.add(flat.crossing.anchors.pop(id(parameter), held), total.to(held.device), out=held)
    return verdict


def after_step(optimizer: Optimizer, replicas: Sequence["Replica"]) -> None:
    if (pilot := crossing_of(replicas[0]).pilot) is not None:
        pilot(optimizer)
    else:
        fleet().islands.is_fixed = True
        verdict = send_updates("optimizer.step()", optimizer, replicas, Note(), shares_by_ranks(), fleet().believed())
        for seat, fault in verdict.doubted.items():
            fleet().blame(seat, fault)


def _is_without_momentum(crossing: Crossing) -> bool:
    """Between rounds that are several steps apart, the remainder cannot take its place."""
    return isinstance(crossing.codec, Sparse) and crossing.local_steps == 1


def _named(replica: "Replica", parameters: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    keys = set(map(id, parameters)) & set(map(id, replica.parameters))
    return [(name, parameter) for name, parameter in replica.named_parameters() if id(parameter) in keys]


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(compat.local(parameter)) if parameter.grad is None else compat.local(parameter.grad)


def _change(crossing: Crossing, parameter: Tensor) -> Tensor:
    """In the weights' own memory, as the round will replace them."""
    held, anchor = compat.local(parameter).detach(), crossing.anchors.get(id(parameter))
    return torch.zeros_like(held) if anchor is None else held.sub_(anchor)


_skipped = 0


def _warn_of_skipping(what: str) -> None:
    global _skipped
    _skipped += 1
    if _skipped.bit_count() == 1:
        log.warning("In %s, the gradients are not finite, so they change nothing (%d time(s) so far).", what, _skipped)
