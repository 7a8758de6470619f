"""The fingerprint of a torch data set, taken without a trace in the generators."""

from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from dtf.comm import generators
from dtf.keeping.fingerprint import Fingerprint, take_fingerprint
from dtf.link import control


def fingerprint_of(dataset: Any, *, in_worker: bool) -> Fingerprint:
    """Only rank 0 reads, and only a map-style data set.

    One that is meant for workers may open its files at its first sample, which must not happen before they fork.
    """
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if control.current().rank or not is_indexed or isinstance(dataset, IterableDataset) or not len(dataset):
        return []
    if not in_worker:
        with generators.preserved():
            return take_fingerprint(dataset, generators.seed)
    (fingerprint,) = DataLoader(_Probe(dataset), None, sampler=[0], num_workers=1, generator=torch.Generator())
    return list(fingerprint)


class _Probe(Dataset[Fingerprint]):
    """A data set whose one item is the fingerprint of another."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: int) -> Fingerprint:
        return take_fingerprint(self._dataset, generators.seed)
