"""The load on the experts: how many of a step's tokens each gets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

from dtf.comm.mesh import Axis
from dtf.metrics.values import Entry


class ExpertLoad:
    """Counts this rank's tokens for each expert, from numbers that the host has anyway."""

    def __init__(self, sizes: Sequence[int], peers_on_host: Axis) -> None:
        """`sizes` has the number of experts in each set."""
        self._sizes, self._peers, self._is_counting = sizes, peers_on_host, False
        self._tokens = np.zeros((len(sizes), max(sizes)), np.int64)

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

        There is an entry for each layer of this pipeline stage, so a step's record has the mean over all layers.
        """
        tokens, self._tokens = self._tokens, np.zeros_like(self._tokens)
        dist.all_reduce(torch.from_numpy(tokens), group=self._peers.group)
        entries: list[Entry] = []
        for row, size in zip(tokens, self._sizes, strict=True):
            if self._peers.rank == 0 and row.any():
                load = row[:size] / row[:size].mean()
                entries += [("expert_load_max", float(load.max()), 1), ("expert_load_min", float(load.min()), 1)]
                entries.append(("experts_idle", float((load == 0).mean()), 1))
        return entries
