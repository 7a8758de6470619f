"""The load on the experts: how many of a step's tokens each gets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

from dtf.comm.batches import to_device
from dtf.comm.mesh import Axis
from dtf.comm.world import island
from dtf.metrics.values import Entry, capture


class ExpertLoad:
    """Counts this rank's tokens for each expert, from numbers that the host has anyway."""

    def __init__(self, sizes: Sequence[int], peers: Axis) -> None:
        """`sizes` has the number of experts in each set."""
        self._peers, self._is_counting = peers, False
        #: A row for each set. Those of the smaller sets are padded with negative numbers.
        self._no_tokens = np.array([[0] * size + [-1] * (max(sizes) - size) for size in sizes], np.int64)
        self._tokens = self._no_tokens.copy()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around a micro-batch that is no filler."""
        self._is_counting = True
        try:
            yield
        finally:
            self._is_counting = False

    def add(self, number: int, first: int, tokens: Sequence[int]) -> None:
        """Count `tokens` for the experts of the set `number`, from the expert `first` on."""
        if self._is_counting:
            self._tokens[number, first : first + len(tokens)] += tokens

    def take_metrics(self) -> list[Entry]:
        """The metrics of all ranks' tokens since the last call, which all ranks make together.

        Their weight is the number of this stage's layers that had tokens, so a step's record has the mean over all.
        """
        counted, self._tokens = self._tokens, self._no_tokens.copy()
        # On the devices, since Gloo's all-reduce would pass through every host in turn, while all of them wait.
        tokens = to_device(torch.from_numpy(counted), island().device)
        dist.all_reduce(tokens, group=self._peers.group)
        if self._peers.rank != 0:
            return []
        is_expert, is_active = tokens >= 0, (tokens > 0).any(1)
        experts = is_expert.sum(1)
        mean = tokens.clamp(min=0).sum(1) / experts
        by_layer = {
            "expert_load_max": tokens.amax(1) / mean,
            "expert_load_min": tokens.where(is_expert, torch.inf).amin(1) / mean,
            "experts_idle": (tokens == 0).sum(1) / experts,
        }
        layers = is_active.sum()
        weight = capture(layers)
        return [(name, capture(value.where(is_active, 0).sum() / layers), weight) for name, value in by_layer.items()]
