"""Checks an inner loop before the optimizer's step, replays it if it is bad, and reports what the replays show."""

import math
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from dtf.cluster.hosts import list_some
from dtf.comm.batches import copy_batch
from dtf.comm.world import island
from dtf.data.sources import MicroBatch
from dtf.launch.recovery import reports
from dtf.log import get_logger
from dtf.loop.spikes import Values
from dtf.parallel.ddp import norm_trace
from dtf.rpc import control
from dtf.train import diagnosis
from dtf.train.bad_steps import BadStepMonitor, Fault
from dtf.train.diagnosis import Difference, RankGroups, Trace
from dtf.train.step_result import LossTerms
from dtf.train.step_samples import StepSamples
from dtf.train.train_state import TrainState

#: What is to become of a pass's gradients.
Action = Literal["keep", "replay", "skip"]

log = get_logger()


class _Pass(NamedTuple):
    """One pass over the inner loop: the global values, and this rank's own norms."""

    values: Values
    trace: Trace


class CheckedLoop:
    """The passes over one inner loop: usually one, two if the data or the model is bad, and three after a fault.

    All ranks call `begin_pass` and `end_pass` for each. `suffix` follows the names of this inner loop's metrics.
    """

    def __init__(
        self,
        monitor: BadStepMonitor,
        train_state: TrainState,
        samples: StepSamples,
        suffix: str,
        directory: Callable[[], Path],
    ) -> None:
        self._monitor, self._detector, self._train_state = monitor, monitor.detector_for(samples), train_state
        self._samples, self._number, self._directory = samples, samples.span.number, directory
        self._loss_name, self._norm_name = f"loss{suffix}", f"grad_norm{suffix}"
        self._batches: list[MicroBatch] = []
        self._passes: list[_Pass] = []
        #: A few words for the step's record, if the loop was replayed.
        self.event: str | None = None

    @property
    def is_replay(self) -> bool:
        return bool(self._passes)

    def begin_pass(self, batches: list[MicroBatch] | None = None) -> list[MicroBatch]:
        """Begin the first pass with its `batches`, or a replay. Returns the micro-batches for the script."""
        self._trace = norm_trace.current = norm_trace.NormTrace()
        if batches is None:
            reports.heartbeat.note_progress()
            return _copied(self._batches)
        self._batches = _copied(batches)  # The script may change a batch in place.
        return batches

    def end_pass(self, loss: LossTerms, norm: torch.Tensor) -> Action:
        """Decide about a pass whose gradients have been reduced, and have that `norm`."""
        norm_trace.current = None
        self._trace.add_value("reduced", "the reduced gradients", norm)
        values = self._agree_on_values(loss, norm)
        if self._passes or self._detector.bad_names(values):
            self._passes.append(_Pass(values, self._trace.read(island().device)))
            if len(self._passes) == 1:
                return "replay"
            if len(self._passes) == 2 and self._detector.differ(self._passes[0].values, values):
                return "replay"
        if len(self._passes) == 3:
            self._report_difference()
        is_bad = bool(self._detector.bad_names(values))
        is_skipped = is_bad and self._monitor.mode == "skip"
        if len(self._passes) == 2 or is_bad:
            self._report_samples(is_skipped=is_skipped)
        self._monitor.note_checked(self._samples, values)
        return "skip" if is_skipped else "keep"

    def _agree_on_values(self, loss: LossTerms, norm: torch.Tensor) -> Values:
        """The same on all ranks, even if one rank's copy of the reduced gradients is wrong. The host waits here."""
        numbers = [loss.own_sum(norm.device), norm]
        if isinstance(loss.total_weight, torch.Tensor):
            numbers.append(loss.total_weight)
        own_sum, own_norm, *on_device = torch.stack(numbers).tolist()
        weight = float(on_device[0] if on_device else loss.total_weight)

        def merge(sent: list[Any]) -> list[float]:
            sums, norms = zip(*sent, strict=True)
            return [sum(sums), max(norms)]

        def decide(merged: list[float]) -> Values:
            mean = {self._loss_name: (merged[0] + loss.sum_on_hosts) / weight} if weight else {}
            return self._monitor.without_overflows({**mean, self._norm_name: merged[1]})

        own = [own_sum, math.inf if math.isnan(own_norm) else own_norm]  # A maximum can drop a NaN.
        values: Values = control.current().reduce_and_broadcast(f"the check of step {self._number}", own, merge, decide)
        return values

    def _report_difference(self) -> None:
        """After two replays: name the faulty ranks, and end the process if no pass of theirs can be trusted."""
        first, second, third = self._passes
        differences = [diagnosis.first_difference(other.trace, second.trace) for other in (first, third)]
        own = [socket.gethostname(), self._trace.has_collective, *differences]
        hosts, collectives, *sent = zip(
            *control.current().gather_and_broadcast(f"the replay of step {self._number}", own), strict=True
        )
        from_first, between_replays = ([found and Difference(*found) for found in by_rank] for by_rank in sent)
        is_confirmed, suspects = diagnosis.diagnose(from_first, between_replays, self._groups(any(collectives)))
        what = f"Step {self._number} had {self._detector.describe(first.values)}"
        if not is_confirmed and not suspects:
            self.event = "Replayed: not repeatable"
            log.warning(
                "%s, and two replays each gave another result. Either several devices are faulty, or the inner loop "
                "is not repeatable: it may keep state, or draw from a random generator of its own.",
                what,
            )
            return
        self.event = f"Replayed: faulty hardware{f' on {_ranks(suspects)}' if suspects else ''}"
        log.warning(
            "%s, but %s. %s %s%s",
            what,
            "two replays agree on another result" if is_confirmed else "its replays differ from that and each other",
            _describe_suspects(suspects, hosts),
            _describe_differences(from_first, suspects),
            " The run goes on from the last replay." if is_confirmed else "",
        )
        if len({hosts[rank] for rank in suspects}) == 1:
            subject = "it" if len(suspects) == 1 else f"it or another of {_ranks(suspects)} on its host"
            fault = Fault(suspects[0], f"{subject} gave another result when step {self._number} was replayed")
            if not is_confirmed:
                reports.report_faulty_hardware(*fault)
            self._monitor.note_fault(hosts[suspects[0]], fault)

    def _groups(self, has_collective: bool) -> RankGroups:
        if has_collective:
            return RankGroups([range(island().size)], [range(island().size)])
        meshes = (grad_sync.parallel_state.mesh for grad_sync in self._train_state.grad_syncs)
        mesh = max(meshes, key=lambda mesh: mesh.size("expert"))  # A run's models have the other sizes in common.
        within_stage = ("expert", "context", "tensor")
        return RankGroups(mesh.lines(*within_stage), mesh.lines("pipeline", *within_stage))

    def _report_samples(self, *, is_skipped: bool) -> None:
        """Name the samples of a step that is bad in its last replay too, and those among them that stand out."""
        values = self._passes[0 if len(self._passes) == 2 else -1].values
        by_loss = self._loss_name in self._detector.bad_names(values)
        scores = diagnosis.micro_batch_scores(self._passes[-1].trace, by_loss=by_loss)
        own = [[batch.place, batch.samples, scores[batch.place]] for batch in self._batches if batch.place in scores]

        def warn(sent: list[list[Any]]) -> None:
            what = f"Step {self._number} had {self._detector.describe(values)} in its last replay."
            if len(self._passes) == 2:
                what = (
                    f"Step {self._number} had {self._detector.describe(values)}, and so did its replay. The cause is "
                    "the data or the model, unless a device is wrong in the same way twice."
                )
            log.warning(
                "%s Its samples are %s.%s %s",
                what,
                self._samples.describe_all(self._directory()),
                self._describe_worst(sent, self._detector.highest(self._loss_name) if by_loss else 0.0),
                "Its gradients are dropped."
                if is_skipped
                else 'Its gradients are kept; on_bad_step="skip" drops them.',
            )

        control.current().gather_and_broadcast(f"the samples of step {self._number}", own, warn)
        self.event = f"{self.event or 'Replayed: the same result'}{'; skipped' if is_skipped else ''}"

    def _describe_worst(self, sent: list[list[Any]], usual: float) -> str:
        """A sentence about the micro-batches that stand out, if only some do. `sent` is by rank."""
        scores, sizes = dict[int, float](), dict[int, int]()
        for place, samples, score in (micro_batch for of_rank in sent for micro_batch in of_rank):
            scores[place], sizes[place] = max(scores.get(place, -math.inf), score), samples
        worst = diagnosis.standing_out(scores, usual)
        if len(worst) in (0, len(scores)):
            return ""
        places = [place for first in worst for place in range(first, first + sizes[first])]
        ranks = [rank for rank, of_rank in enumerate(sent) if any(place in worst for place, _, _ in of_rank)]
        return f" The micro-batches that stand out ran on {_ranks(ranks)}, and hold {self._samples.describe(places)}."


def _copied(batches: list[MicroBatch]) -> list[MicroBatch]:
    return [batch._replace(data=copy_batch(batch.data)) for batch in batches]


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {list_some(ranks)}"


def _describe_suspects(suspects: list[int], hosts: Sequence[str]) -> str:
    if not suspects:
        return "That points to faulty hardware, but not to any one rank."
    where = list_some(sorted({hosts[rank] for rank in suspects}))
    return f"The faulty hardware is that of {'one of ' if len(suspects) > 1 else ''}{_ranks(suspects)}, on {where}."


def _describe_differences(differences: Sequence[Difference | None], suspects: list[int]) -> str:
    ranks = [rank for rank in diagnosis.differing_ranks(differences) if rank in suspects or not suspects]
    labels = dict.fromkeys(found.label for rank in ranks if (found := differences[rank]))
    return f"On {_ranks(ranks)}, the first to differ: {list_some(labels, 3)}." if ranks else "No rank's norms differ."
