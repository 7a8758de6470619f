"""The entry point of this package: the coordinator that `dtf.init()` loads in a job that has rounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from dtf import rundir
from dtf.comm.coordinator import Coordinator, ModelCoordinator, RunCoordinator, Used
from dtf.comm.world import World
from dtf.compress.builtin import Int8
from dtf.compress.codec import Compressor
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel.ddp.grad_sync import GradSync, in_order
from dtf.parallel.options import Auto, Data, Layout, Parallelism, kinds_of
from dtf.rpc.island import IslandSetup
from dtf.wan import gradients, process_group
from dtf.wan.client import RoundClient, values_in
from dtf.wan.collectives import WanCollectives
from dtf.wan.membership import Membership
from dtf.wan.model_coordinator import WanModelCoordinator
from dtf.wan.run_coordinator import WanRunCoordinator

if TYPE_CHECKING:
    from dtf.train.train_state import TrainState

#: The kinds of parallelism that a job with rounds can have.
_KINDS = ("data", "sharded")


class WanCoordinator(Coordinator):
    """Joins this island to the job's others by rounds. Making one replaces torch's default process group."""

    has_rounds = True

    def __init__(self, island: World, setup: IslandSetup) -> None:
        super().__init__(replace(island, backend=process_group.NAME))
        self._island, self.client = island, RoundClient(setup, self.world, island.rank)
        self._membership, self.collectives = Membership(self.client), WanCollectives(self.client)
        self.stop_notice = f"{setup.seat.name} is stopped"
        process_group.make_default(self.client)

    def for_model(self, grad_sync: GradSync) -> ModelCoordinator:
        return WanModelCoordinator(grad_sync, self.client)

    def for_run(self, train_state: TrainState, micro_batch_size: int | None, local_steps: int) -> RunCoordinator:
        return WanRunCoordinator(self._membership, train_state, micro_batch_size, local_steps)

    def gather_and_broadcast(self, what: str, value: Any = None, decide: Callable[[list[Any]], Any] = list) -> Any:
        return self.client.gather_and_broadcast(what, value, decide)

    def map_reduce(self, what: str, work: Callable[[], Any], join: Callable[[list[Any]], Any]) -> Any:
        """If an island is lost with its samples, the others do all the work again."""
        while True:
            members = self.client.members
            sent = self.client.exchange(what, self.client.gather(what, work()), is_patient=True)
            if len(sent) == len(members):
                return self.client.broadcast(what, lambda: join(values_in(sent, what)))  # noqa: B023

    def data_rank(self, in_layout: int) -> int:
        return self.world.rank

    def data_size(self, in_layout: int) -> int:
        return self.world.size

    def local_parallelism(self, parallelism: Parallelism) -> Parallelism:
        if parallelism == "auto" or isinstance(parallelism, Auto):
            auto = parallelism if isinstance(parallelism, Auto) else Auto()
            return replace(auto, kinds=[kind for kind in auto.kinds if kind in _KINDS])
        kinds, ranks = kinds_of(parallelism), self._island.size
        if split := next((name for name, kind in kinds.items() if name not in _KINDS and kind.size != 1), None):
            raise UsageError(
                f'"{split}" parallelism cannot work over rounds: its ranks trade activations in every micro-batch, and '
                'stop when one of them leaves. Use "data" or "sharded", or workers that reach each other (--listen).'
            )
        if (shards := kinds["sharded"].size if "sharded" in kinds else 1) and ranks % shards:
            raise UsageError(
                f"Shards cannot cross islands, as they are gathered in every micro-batch, and {shards} of them do not "
                f'divide this island\'s {ranks} rank(s). Plain "sharded" shards within each island.'
            )
        return {**kinds, "data": replace(kinds.get("data", Data()), size=ranks // shards if shards else 1)}

    def allows_layout(self, layout: Layout) -> bool:
        return all(size == 1 or kind in _KINDS for kind, size in layout.sizes.items())

    def assign_codec(self, codec: Compressor | bool) -> tuple[Compressor | bool, Compressor | None]:
        """An island sums its own gradients exactly. The codec is for rounds."""
        if codec is False:
            return False, None
        if codec is True:
            get_logger().info("Rounds cross the internet, so gradients travel as int8.")
            codec = Int8()
        codec.prepare(self._island.device)
        codec.prepare(torch.device("cpu"))  # Blobs are checked on the host.
        return False, codec

    def count_all_reduce(self, sent_bytes: int) -> None:
        """Only what leaves the island is of interest."""

    def finish_plain_backward(self, grad_syncs: Sequence[GradSync], used: Used) -> None:
        gradients.average_gradients(self._membership, grad_syncs, used)

    def step_optimizer(
        self,
        optimizer: Optimizer,
        grad_syncs: set[GradSync],
        step: partial[Any],
        guarded: Callable[[Optimizer, Callable[[], Any]], Any],
    ) -> Any:
        local = [grad_sync for grad_sync in in_order(grad_syncs) if grad_sync.coordinator.sends_updates]
        if not local:
            return guarded(optimizer, step)
        result = guarded(optimizer, partial(gradients.step_alone, optimizer, local, step))
        gradients.after_step(self._membership, optimizer, local)
        return result

    def check_checkpoint_directory(self, directory: Any) -> None:
        if rundir.is_url(directory):
            raise UsageError(
                "Across islands, newcomers get checkpoints from the pool's server. Name a folder, not a URL."
            )

    @property
    def writes_checkpoints(self) -> bool:
        return self.client.is_leader
