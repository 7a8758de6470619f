"""Loading ahead in worker processes, by way of torch's DataLoader."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from dtf.comm.batches import map_tensors


def in_workers(
    dataset: Dataset[Any], keys: Iterable[Any] | None, workers: int, pin: bool
) -> Generator[Any, None, None]:
    """`dataset[key]` for each key, or with no keys the items of an iterable one, in order."""
    closing = multiprocessing.RawValue("b", 0)
    allow_exit = partial(setattr, closing, "value", 1)
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=partial(map_tensors, _pinnable) if pin else _as_it_is,
        pin_memory=pin,
        worker_init_fn=partial(_outlast_preemption, closing),
        generator=torch.Generator(),  # Or the loader would draw from the global one.
    )
    atexit.register(allow_exit)
    items = iter(loader)
    try:
        yield from items
    finally:
        allow_exit()
        atexit.unregister(allow_exit)
        del items  # This stops the workers.


def _as_it_is(item: Any) -> Any:
    return item


def _pinnable(tensor: torch.Tensor) -> torch.Tensor:
    """Pinning keeps the strides, and cannot write to those of an expanded tensor."""
    return tensor.contiguous() if tensor.layout == torch.strided and 0 in tensor.stride() else tensor


def _outlast_preemption(closing: Any, _: int) -> None:
    """A scheduler signals every process of a job, and a worker that died of it would keep its rank from saving."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if closing.value else None)
