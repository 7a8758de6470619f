"""Checking and summing the islands' gradients or updates.

Every island checks the very same bytes, its own too, by arithmetic that does not round. So all reach one verdict.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dtf.comm.world import island
from dtf.compress.codec_state import CodecState
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.rpc import control
from dtf.rpc.island import Seat
from dtf.wan.client import Delivery
from dtf.wan.membership import OUTLIER_FACTOR, Membership
from dtf.wan.model_coordinator import FlatParameters
from dtf.wan.report import Report, drifted

_NOT_FINITE = "holds a value that is not finite"
_OUTLIER = f"holds a value over {OUTLIER_FACTOR} times the usual largest"
_DRIFTED = "comes from weights that have drifted from the others'"

log = get_logger()


@dataclass
class Verdict:
    """Which blobs of a round were accepted."""

    #: By island, the reports of the blobs that count.
    accepted: dict[int, Report] = field(default_factory=dict)
    #: The faults of refused blobs that are well formed, and whose extreme values may be due to their samples.
    doubted: dict[Seat, str] = field(default_factory=dict)
    #: Whether a believed island sent such values too, which shows that the samples caused them.
    is_confirmed: bool = False


class Aggregator:
    """Sums the islands' payloads over one round or several, and leaves out bad blobs."""

    def __init__(self, membership: Membership, flats: Sequence[FlatParameters]) -> None:
        self._membership, self._client, self.flats = membership, membership.client, flats
        self.weight, self.used = 0.0, [0] * len(flats)
        #: Whether the gradients are truly not finite, so that the step is to be skipped.
        self.is_non_finite = False
        self._buffers: list[tuple[int, list[Any]]] = []

    def add(
        self,
        what: str,
        payloads: Sequence[torch.Tensor | None],
        report: Report,
        shares: Mapping[int, float],
        *,
        places: Mapping[int, int] | None = None,
        believed: Collection[int] = (),
    ) -> Verdict:
        """Send the payloads in one round, and add the good ones of all islands to the sum.

        By island, `shares` gives the fraction of the batch that it was to train on, and `places` where that begins.
        The values of `believed` islands count even if they are extreme.
        """
        client, stats, before = self._client, self._membership.stats, self._client.members
        buffers = [flat.model.statistics.take() for flat in self.flats]
        sent_before = client.sent_bytes
        client.record_step_time()
        sent = client.exchange(what, {"note": report.to_json(), "payloads": list(payloads), "buffers": buffers})
        codec = self.flats[0].model.codec if self.flats else None
        self._membership.traffic.after_round(codec, client.sent_bytes - sent_before)
        sent = [blob for blob in sent if not stats.is_banned(blob.seat.island)]
        checks = control.current().run_on_rank_0(what, lambda: list(map(self._inspect, sent)))
        reports, faults, sizes = dict[int, Report](), dict[int, str](), dict[int, list[float | None]]()
        for blob, (fault, parsed, largest) in zip(sent, checks, strict=True):
            sender = blob.seat.island
            if parsed:
                reports[sender] = Report.parse(parsed)
            if fault:
                faults[sender] = fault
            elif share := shares.get(sender):
                sizes[sender] = [size and size / share for size in largest]
        faults |= dict.fromkeys(self._compare(reports), _DRIFTED)
        for number, flat in enumerate(self.flats):
            column = {
                sender: size
                for sender, own in sizes.items()
                if sender not in faults and (size := own[number]) is not None
            }
            faults |= dict.fromkeys(stats.outliers(flat.name, column), _OUTLIER)
        verdict = Verdict()
        for blob in sent:
            fault, sender = faults.get(blob.seat.island), blob.seat.island
            is_believed = (sender in believed and fault in (_NOT_FINITE, _OUTLIER)) or (
                fault == _NOT_FINITE and reports[sender].may_overflow
            )
            if fault and not is_believed:
                self._refuse(blob.seat, fault, what, verdict)
                continue
            verdict.accepted[sender], verdict.is_confirmed = reports[sender], verdict.is_confirmed or is_believed
            if fault == _NOT_FINITE:
                self.is_non_finite = True
                self._forget_residuals()
                continue
            if fault and blob.seat == client.seat:  # What is left of the spike would be taken for its own fault.
                self._forget_residuals()
            if shares.get(sender):
                self._take(blob, reports[sender], (places or {}).get(sender, 0))
        for number, flat in enumerate(self.flats):
            if good := [size for sender, own in sizes.items() if sender in verdict.accepted and (size := own[number])]:
                stats.record_accepted(flat.name, good)
        stats.update_speeds({sender: report.speed for sender, report in reports.items()}, client.members)
        has_newcomer = not {*client.members} <= {*before}  # Its first step is a time to compare weights.
        stats.compares |= has_newcomer or any(report.wants_comparison for report in reports.values())
        return verdict

    def settle_buffers(self) -> None:
        """Merge the islands' buffers into the models. All ranks call it after the last round."""
        in_order = [buffers for _, buffers in sorted(self._buffers, key=lambda pair: pair[0])]
        for number, flat in enumerate(self.flats):
            if (statistics := flat.model.statistics).has_any:
                statistics.rewind()
                sent = [buffers[number] for buffers in in_order]
                statistics.load(self._client.broadcast("the buffers", functools.partial(statistics.merge, sent)))

    def _inspect(self, delivery: Delivery) -> tuple[str | None, Any, list[float | None]]:
        """A blob's fault, its report, and for each model its largest value."""
        if delivery.fault:
            return delivery.fault, None, []
        try:
            report, largest = Report.parse(delivery.value["note"]), list[float | None]()
            parts = zip(self.flats, report.used, delivery.value["payloads"], delivery.value["buffers"], strict=True)
            is_finite = True
            for flat, _, payload, buffers in parts:
                is_finite &= flat.model.statistics.check(buffers)
                largest.append(None if payload is None else flat.largest(payload))
        except Exception as error:  # A script's own codec can raise anything.
            is_ours = type(error) is ValueError and str(error).startswith("has ")
            return str(error) if is_ours else "cannot be read", None, []
        is_finite &= all(size is None or math.isfinite(size) for size in largest)
        return None if is_finite else _NOT_FINITE, report.to_json(), largest

    def _compare(self, reports: Mapping[int, Report]) -> set[int]:
        stats = self._membership.stats
        if len({report.mark for report in reports.values()}) > 1:
            raise UsageError(
                "The islands' streams differ. One that shards itself cannot follow islands that come and go: "
                "give every rank the whole stream, with any generator of its own seeded alike."
            )
        fingerprints = {sender: report.weights for sender, report in reports.items() if report.weights}
        stats.kinds = sorted({*stats.kinds, *(theirs.kind for theirs in fingerprints.values())})
        return drifted(fingerprints, by_digest=len(stats.kinds) == 1)

    def _refuse(self, seat: Seat, fault: str, what: str, verdict: Verdict) -> None:
        log.warning("In %s, the blob of %s %s, and is left out.", what, seat.name, fault)
        if seat == self._client.seat:
            self._forget_residuals()
            if fault == _DRIFTED:
                self._client.quit("broken", "its weights had drifted, so it starts again from the checkpoint")
        if fault in (_NOT_FINITE, _OUTLIER):
            verdict.doubted[seat] = fault
        elif fault != _DRIFTED:
            self._membership.blame(seat, fault)

    def _forget_residuals(self) -> None:
        for flat in self.flats:
            flat.model.memory = CodecState()

    def _take(self, delivery: Delivery, report: Report, place: int) -> None:
        self.weight += report.weight
        self.used = [ours | theirs for ours, theirs in zip(self.used, report.used, strict=True)]
        if island().rank == 0:
            # Copies, or each would keep its whole blob alive.
            buffers = [{name: value.clone() for name, value in model.items()} for model in delivery.value["buffers"]]
            self._buffers.append((place, buffers))
            for flat, payload in zip(self.flats, delivery.value["payloads"], strict=True):
                if payload is not None:
                    flat.add(payload)
