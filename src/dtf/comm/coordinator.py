"""The interface between training and the job's other ranks, with its implementation for a single cluster.

`dtf.init()` makes one `Coordinator`, which makes a `ModelCoordinator` for each `DistributedModel` and a
`RunCoordinator` for each `Run`. In a cluster all ranks reach each other and the layouts have summed the gradients
already, so most methods here do nothing. `dtf.wan` overrides them for islands of ranks that are joined over the
internet. The idea is that of torchft's `Manager`.

All ranks of the cluster or island call each method together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from dtf.comm.direct_collectives import Collectives
from dtf.metrics import traffic
from dtf.rpc import control, serialization

if TYPE_CHECKING:
    from dtf.comm.world import World
    from dtf.compress.codec import Compressor
    from dtf.data.sources import MicroBatch, RankBatch
    from dtf.metrics.values import Entry
    from dtf.parallel.ddp.grad_sync import GradSync
    from dtf.parallel.options import Layout, Parallelism
    from dtf.parallel.scaling import Factor
    from dtf.train.train_state import TrainState

#: For each model, the parameters that have a gradient; None for a model that was not trained.
Used = list[list[nn.Parameter] | None]


class Coordinator:
    """Does whatever involves all ranks of the job."""

    #: Only for reports. Whatever works differently with rounds is a method.
    has_rounds = False
    #: How the log line begins that reports a stop by a signal.
    stop_notice = "Stopped"

    def __init__(self, world: World) -> None:
        #: The whole job, as the script sees it.
        self.world = world
        self.collectives = Collectives(world)

    def for_model(self, grad_sync: GradSync) -> ModelCoordinator:
        return ModelCoordinator(grad_sync)

    def for_run(self, train_state: TrainState, micro_batch_size: int | None, local_steps: int) -> RunCoordinator:
        return RunCoordinator()

    def gather_and_broadcast(self, what: str, value: Any = None, decide: Callable[[list[Any]], Any] = list) -> Any:
        """Give every rank `decide(values)`, of one JSON value from each rank."""
        return control.current().gather_and_broadcast(what, value, decide)

    def map_reduce(self, what: str, work: Callable[[], Any], join: Callable[[list[Any]], Any]) -> Any:
        """Give every rank `join` of all ranks' `work()`, which may hold tensors. `work` may be called again."""
        label = f"{what}'s result"

        def join_blobs(_: list[Any], blobs: list[bytes]) -> tuple[None, bytes]:
            return None, serialization.pack(join(list(map(serialization.unpack, blobs))), label)

        mine = serialization.pack(work(), label)
        return serialization.unpack(control.current().gather_and_broadcast_bytes(what, None, mine, join_blobs)[1])

    def data_rank(self, in_layout: int) -> int:
        """Which share of the job's data this rank takes, given its share under a model's layout."""
        return in_layout

    def data_size(self, in_layout: int) -> int:
        """Into how many shares the job's data is divided, given their number under a model's layout."""
        return in_layout

    def local_parallelism(self, parallelism: Parallelism) -> Parallelism:
        """What the script's `parallelism=` means for the ranks that reach each other directly."""
        return parallelism

    def allows_layout(self, layout: Layout) -> bool:
        return True

    def assign_codec(self, codec: Compressor | bool) -> tuple[Compressor | bool, Compressor | None]:
        """The codec for the layout's own reductions (True: dtf is to choose), and the model's, if it is known yet."""
        return codec, None if isinstance(codec, bool) else codec

    def count_all_reduce(self, sent_bytes: int) -> None:
        """Add the bytes of a direct all-reduce to the `bytes_sent` metric."""
        traffic.count(sent_bytes)

    def finish_plain_backward(self, grad_syncs: Sequence[GradSync], used: Used) -> None:
        """After `loss.backward()` in a plain loop: turn the layouts' mean gradients into the whole job's."""

    def step_optimizer(
        self,
        optimizer: Optimizer,
        grad_syncs: set[GradSync],
        step: partial[Any],
        guarded: Callable[[Optimizer, Callable[[], Any]], Any],
    ) -> Any:
        """Take an attached optimizer's `step`, inside the checks of `guarded`."""
        return guarded(optimizer, step)

    def check_checkpoint_directory(self, directory: Any) -> None:
        """Raise if the job cannot keep its checkpoints there."""

    @property
    def writes_checkpoints(self) -> bool:
        """False on ranks whose state others save for them."""
        return True


class ModelCoordinator:
    """What one model needs to know of how its copies are kept equal."""

    def __init__(self, grad_sync: GradSync) -> None:
        self._reducer = grad_sync.reducer
        #: Whether a backward pass must end with a reduction.
        self.has_peers = grad_sync.world.size > 1

    @property
    def codec(self) -> Compressor | None:
        """The codec in use."""
        return self._reducer.codec

    @property
    def sends_updates(self) -> bool:
        """Whether the optimizer steps by a part of the job's gradients, and the coordinator averages the changes."""
        return False

    @property
    def has_unsent_updates(self) -> bool:
        """Whether the weights have changes that the rest of the job has yet to get."""
        return False

    def sync_initial_weights(self) -> None:
        """Give the whole job rank 0's weights, once the layout has done so for its own ranks."""


class RunCoordinator:
    """Shares out each step of a `Run`, completes its gradients, and decides when the run may save or stop.

    The methods are in the order in which a run calls them.
    """

    #: Predicts this rank's micro-batches from a step's number of samples. None where the schedule fixes them.
    predict_micro_batches: Callable[[int], list[range]] | None = None
    #: Metrics of the running step that came from beyond the control plane.
    metrics: Sequence[Entry] = ()
    #: Whether the gradients that `sum_gradients` gave last must not change the weights.
    must_skip_update = False
    #: Whether these ranks alone decide to save or to stop. Otherwise the coordinator's own state records a stop.
    decides_alone = True
    #: Whether these ranks hold all samples of a step between them.
    has_whole_batch = True

    def join(self, settings: dict[str, Any], done: int, loop: dict[str, Any] | None) -> None:
        """Once the run has resumed at step `done`. `loop` holds what `state_dict` gave for that checkpoint."""

    def running(self) -> AbstractContextManager[None]:
        """Around the loop over the steps."""
        return nullcontext()

    def has_ended(self) -> bool:
        """Whether the rest of the job had stopped at the checkpoint from which these ranks have resumed."""
        return False

    def begin_step(
        self, number: int, batch: RankBatch, take_metrics: Callable[[], list[Entry]], *, is_last: bool
    ) -> None:
        """`take_metrics` removes the step's metrics so far, for a coordinator that returns them in `metrics`."""

    def micro_batches(self, batch: RankBatch) -> list[MicroBatch]:
        """Begin an inner loop, and return this rank's micro-batches for it."""
        return batch.micro_batches

    def begin_without_data(self) -> None:
        """Begin an inner loop of a run without a data set, in which each rank brings its own samples."""

    def sum_gradients(self, inner_loop: int, used: Used, weight: Factor) -> tuple[Used, Factor] | list[MicroBatch]:
        """Turn the layout's sums of gradients and of loss weights into the job's.

        Returns more micro-batches instead, if this rank must first make up for ranks that were lost.
        """
        return used, weight

    def end_step(self) -> None:
        """After the script's optimizer step."""

    @property
    def can_save(self) -> bool:
        """Whether the whole job has the same weights now, and has trained on every sample so far."""
        return True

    def state_dict(self, checkpoint: Callable[[], Path]) -> dict[str, Any]:
        """What to add to the loop's state in the checkpoint that is about to be written to `checkpoint()`."""
        return {}

    def should_stop(self, *, stop: bool, signalled: bool) -> bool:
        """After a step. `stop` is set by `run.stop()` on any of these ranks."""
        return stop or signalled

    def end_run(self) -> None:
        """After the last step, unless the run was stopped."""
