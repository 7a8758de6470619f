"""The fingerprint of a torch data set, taken without a trace in the generators."""

import copy
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from dtf.comm import generators
from dtf.comm.batches import map_tensors
from dtf.keeping.fingerprint import Fingerprint, take_fingerprint
from dtf.link import control

_COLLATED_SAMPLES = 4


def fingerprints_of(dataset: Any, collate: Any, *, in_worker: bool) -> list[Fingerprint]:
    """That of the samples, and that of a few batches. Only rank 0 reads, and only a map-style data set.

    One that is meant for workers may open its files at its first sample, which must not happen before they fork.
    """
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if control.current().rank or not is_indexed or isinstance(dataset, IterableDataset) or not len(dataset):
        return [[], []]
    probe = _Probe(dataset, collate or default_collate)
    if not in_worker:
        with generators.preserved():
            return probe[0]
    (fingerprints,) = DataLoader(probe, None, sampler=[0], num_workers=1, generator=torch.Generator())
    return list(fingerprints)


class _Probe(Dataset[list[Fingerprint]]):
    """A data set whose one item is the fingerprints of another."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, index: int) -> list[Fingerprint]:
        samples = take_fingerprint(self._dataset, generators.seed)
        return [samples, take_fingerprint(self._dataset, generators.seed, self._collated, _COLLATED_SAMPLES)]

    def _collated(self, sample: Any) -> Any:
        """Of copies, since a collate_fn may change its samples, or count its calls."""
        return copy.copy(self._collate)([copy.deepcopy(map_tensors(torch.Tensor.clone, sample)) for _ in range(2)])
