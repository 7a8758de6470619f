"""A run's part in rounds."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dtf.checkpoint.format import manifest
from dtf.comm import compat
from dtf.comm.coordinator import RunCoordinator, Used
from dtf.comm.world import island
from dtf.data.sources import MicroBatch, RankBatch
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.metrics.values import Entry, average, resolve
from dtf.parallel.scaling import Factor
from dtf.rpc import control
from dtf.wan.aggregator import Verdict
from dtf.wan.batch_assigner import Assignment, BatchAssigner
from dtf.wan.gradients import coordinator_of
from dtf.wan.local_sgd import LocalSGD
from dtf.wan.membership import Membership, MemberStats
from dtf.wan.monitoring import IslandMetrics
from dtf.wan.report import Fingerprint, Report
from dtf.wan.running_stats import BufferValues
from dtf.wan.sync_sgd import SyncSGD

if TYPE_CHECKING:  # It loads torch's compiler, which a script with only collectives does not need.
    from dtf.train.train_state import TrainState

#: Weights are compared this often, unless that would take more than this share of the time.
_COMPARE_EVERY_S, _COMPARING_SHARE = 20.0, 0.01

log = get_logger()


class WanRunCoordinator(RunCoordinator):
    """Decides what each step sends, and when the islands may stop, save or compare their weights."""

    decides_alone = has_whole_batch = False

    def __init__(
        self, membership: Membership, train_state: "TrainState", micro_batch_size: int | None, local_steps: int
    ) -> None:
        self.client, self._membership, self._train_state = membership.client, membership, train_state
        self._models = [coordinator_of(grad_sync) for grad_sync in train_state.grad_syncs]
        self.assigner = BatchAssigner(self._membership, train_state, micro_batch_size)
        self.predict_micro_batches = self.assigner.predict
        self._local_steps, self._island_metrics = local_steps, IslandMetrics(self.client)
        trained = [grad_sync for grad_sync in train_state.grad_syncs if grad_sync.parameters]
        kinds = {grad_sync.coordinator.sends_updates or local_steps > 1 for grad_sync in trained}
        if len(kinds) > 1:
            raise UsageError('Across islands, all of a run\'s models use gradient_compression="sparse", or none does.')
        #: None where islands send gradients in place of updates.
        self._local_sgd: LocalSGD | None = None
        if True in kinds:
            make_report = partial(self._make_report, 0.0)
            self._local_sgd = LocalSGD(
                self._membership, self.assigner, train_state.optimizers, local_steps, make_report, self._take_verdict
            )
        #: Set during an inner loop, where islands send gradients.
        self._sync_sgd: SyncSGD | None = None
        self._is_over = self._was_over = self._wants_to_stop = False
        self._compare_at = 0.0
        #: Each model's buffers, as the last round left them.
        self._buffers: list[BufferValues] = []
        self._fingerprint: Fingerprint | None = None

    @property
    def can_save(self) -> bool:
        return self._local_sgd is None or self._local_sgd.is_settled

    def join(self, settings: dict[str, Any], done: int, loop: dict[str, Any] | None) -> None:
        """Check that the islands run alike. A checkpoint from this attempt spares the replay of earlier rounds."""
        stored = loop.get("rounds") if loop else None
        is_same_attempt = stored is not None and stored["log"] == self.client.setup.log
        mine = {**settings, "local_steps": self._local_steps, "resumed at step": done}
        digests = [] if is_same_attempt else [digest for model in self._models for digest in model.digests()]
        what = "the start of the run"
        weights = control.current().run_on_rank_0(what, hashlib.sha256(repr(digests).encode()).hexdigest)
        theirs = self.client.gather_and_broadcast(what, {**mine, "weights": weights})
        compared = [key for key in mine if not (is_same_attempt and key == "resumed at step")]
        for other in theirs:
            if odd := [key for key in compared if other[key] != mine[key]]:
                raise UsageError(
                    f"Run must be the same on every island, but {odd[0]} is {mine[odd[0]]} on "
                    f"{self.client.seat.name} and {other[odd[0]]} on another."
                )
        if not is_same_attempt and len({other["weights"] for other in theirs}) > 1:
            for model in self._models:
                model.sync_initial_weights()
        elif not is_same_attempt and weights != theirs[0]["weights"]:
            self.client.quit("broken", "its first weights differ from the others', so it needs a checkpoint to join")
        self._membership.stats = MemberStats(kinds=self._membership.stats.kinds, compares=True)
        if stored is not None and is_same_attempt:
            self.client.load_state_dict(stored["islands"])
            self._membership.stats, self._was_over = MemberStats(**stored["roster"]), stored["is_over"]

    def state_dict(self, checkpoint: Callable[[], Path]) -> dict[str, Any]:
        """Also tells the worker that the rounds so far can be deleted once the checkpoint is on the server."""
        if not self.client.is_leader:
            return {}
        self.client.tell("saved", path=str(checkpoint() / manifest.NAME), number=self.client.number)
        rounds = {"log": self.client.setup.log, "islands": self.client.state_dict()}
        return {"rounds": {**rounds, "roster": asdict(self._membership.stats), "is_over": self._is_over}}

    @contextmanager
    def running(self) -> Iterator[None]:
        for model in self._models:
            model.local_steps = self._local_steps
            model.after_optimizer = self._local_sgd.after_optimizer if self._local_sgd else None
        self.client.is_in_run, self.client.is_asked_to_stop = True, False
        self.assigner.take_speed()
        self._island_metrics = IslandMetrics(self.client)
        try:
            yield
        finally:
            self.client.is_in_run = False
            self.client.renumber()
            if self._local_sgd and self._local_sgd.leave():
                self._return_to_last_round()
            for model in self._models:
                model.local_steps, model.after_optimizer, model.anchors = 1, None, {}

    def has_ended(self) -> bool:
        was_over, self._was_over, self._is_over = self._was_over, False, False
        return was_over

    def should_stop(self, *, stop: bool, signalled: bool) -> bool:
        """After a signal, only the leader must reach a state that can be saved before it leaves."""
        self._wants_to_stop |= stop
        if signalled and (self.can_save or not self.client.is_leader):
            self.client.tell("leave")
            return True
        if self.can_save and (self.client.is_asked_to_stop or (self._wants_to_stop and self.client.vote_to_stop())):
            self._is_over, self._wants_to_stop = True, False
        return self._is_over

    def begin_step(
        self, number: int, batch: RankBatch, take_metrics: Callable[[], list[Entry]], *, is_last: bool
    ) -> None:
        self.client.renumber()
        self._number, self._batch, self._take_metrics = number, batch, take_metrics
        self.metrics = self._island_metrics.changes() if island().rank == 0 else []
        stats = self._membership.stats
        if not (self._local_sgd and self._local_sgd.unsent) and (stats.compares or is_last):
            stats.compares = False
            self._take_fingerprint()
        if self._local_sgd:
            if self._local_steps > 1 and not self._local_sgd.unsent:
                self._buffers = [model.statistics.copy() for model in self._models]
            self._local_sgd.begin_step(number, batch, is_last=is_last)

    def micro_batches(self, batch: RankBatch) -> list[MicroBatch]:
        return self._begin_inner_loop(has_data=True)

    def begin_without_data(self) -> None:
        self._begin_inner_loop(has_data=False)

    def _begin_inner_loop(self, *, has_data: bool) -> list[MicroBatch]:
        if self._local_sgd:
            return self._load(self._local_sgd.assign() if has_data else [])
        samples = self._batch.samples if has_data else None
        self._sync_sgd = SyncSGD(self._membership, self.assigner, self._train_state.grad_syncs, samples)
        return self._load([(self._batch, self._sync_sgd.begin())])

    def sum_gradients(self, inner_loop: int, used: Used, weight: Factor) -> tuple[Used, Factor] | list[MicroBatch]:
        weight = float(weight)  # First, as this waits for the device, whose time is being measured.
        self.assigner.count_done(self._samples)
        if self._local_sgd:
            return used, weight
        what = f"inner loop {inner_loop + 1} of step {self._number}" if inner_loop else f"step {self._number}"
        assert self._sync_sgd is not None
        self._take_verdict(self._sync_sgd.end(what, used, self._make_report(weight)))
        if not self._sync_sgd.is_over:
            return self._load([(self._batch, self._sync_sgd.begin())])
        sync_sgd, self._sync_sgd = self._sync_sgd, None
        self.must_skip_update = sync_sgd.gradients.aggregator.is_non_finite
        return sync_sgd.gradients.deliver(what), sync_sgd.gradients.aggregator.weight

    def end_step(self) -> None:
        if self._local_sgd:
            self._local_sgd.end_step()

    def end_run(self) -> None:
        if self._local_sgd:
            self._local_sgd.end_run()

    def _return_to_last_round(self) -> None:
        """Only there do all islands have the same model. A further loop assigns the samples since then again."""
        for grad_sync, buffers in zip(self._train_state.grad_syncs, self._buffers, strict=False):
            model = coordinator_of(grad_sync)
            model.statistics.load(buffers)
            for _, parameter in grad_sync.named_parameters():
                if (anchor := model.anchors.get(id(parameter))) is not None:
                    compat.local(parameter).detach().copy_(anchor)
        if self._buffers:
            log.warning("The loop was left between rounds, so the model is the last round's. run.stop() loses no step.")

    def _load(self, assignments: list[Assignment]) -> list[MicroBatch]:
        self._samples = sum(len(places) for _, places in assignments)
        return self.assigner.load(assignments)

    def _make_report(self, weight: float) -> Report:
        entries = control.current().gather_and_broadcast("the metrics", resolve(self._take_metrics()), _summarise)
        entries += self._island_metrics.times()
        report = Report(
            weight, speed=self.assigner.take_speed(), entries=entries, weights=self._fingerprint, mark=self._batch.mark
        )
        report.wants_comparison = self.client.is_leader and time.monotonic() > self._compare_at
        self._fingerprint = None
        return report

    def _take_verdict(self, verdict: Verdict) -> None:
        if island().rank == 0:
            self.metrics = [*self.metrics, *(entry for report in verdict.accepted.values() for entry in report.entries)]

    def _take_fingerprint(self) -> None:
        if self.client.seat not in self.client.members:
            return
        began, here = time.monotonic(), island()
        device = torch.backends.cpu.get_cpu_capability() + f" {torch.get_num_threads()}"
        device = device if here.device.type == "cpu" else torch.get_device_module(here.device).get_device_name()
        shards = [grad_sync.parallel_state.layout.sizes["sharded"] for grad_sync in self._train_state.grad_syncs]
        kind = f"{device} {torch.__version__} {shards}"
        wholes = (
            whole
            for grad_sync in self._train_state.grad_syncs
            for whole in coordinator_of(grad_sync).wholes(
                [(name, p) for name, p in grad_sync.named_parameters() if p.requires_grad]
            )
        )
        self._fingerprint = Fingerprint.take(kind, wholes)
        now = time.monotonic()
        self._compare_at = now + max(_COMPARE_EVERY_S, (now - began) / _COMPARING_SHARE)


def _summarise(sent: list[list[Entry]]) -> list[Entry]:
    """The ranks' metrics as one weighted mean for each name."""
    entries, weights = [entry for theirs in sent for entry in theirs], defaultdict[str, float](float)
    for name, _, weight in entries:
        weights[name] += weight
    return [(name, mean, weights[name]) for name, mean in average(entries).items()]
