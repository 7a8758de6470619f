"""Loading ahead in worker processes, by way of torch's DataLoader."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from dtf.comm.batches import map_tensors


def in_workers(
    dataset: Dataset[Any],
    keys: Iterable[Any] | None,
    workers: int,
    pin: bool,
    ahead: int = 2,
    start_method: str | None = None,
) -> Generator[Any, None, None]:
    """Loads `dataset[key]` for each key in worker processes, in order; with no keys, an iterable data set's items."""
    closing = multiprocessing.RawValue("b", 0)
    allow_exit = partial(setattr, closing, "value", 1)
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        prefetch_factor=ahead,
        collate_fn=partial(map_tensors, _pinnable) if pin else _identity,
        pin_memory=pin,
        multiprocessing_context=start_method,
        worker_init_fn=partial(_ignore_stop_signals, closing),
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


def call_in_worker(function: Callable[[], Any], start_method: str | None = None) -> Any:
    """`function()` in a new worker. A data set that is meant for workers may open files that they must not inherit."""
    (result,) = in_workers(_Call(function), [0], 1, pin=False, start_method=start_method)
    return result


class _Call(Dataset[Any]):
    """A function as a data set of one item."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __getitem__(self, index: int) -> Any:
        return self._function()


def _identity(item: Any) -> Any:
    return item


def _pinnable(tensor: torch.Tensor) -> torch.Tensor:
    """Pinning keeps the strides, and cannot write to those of an expanded tensor."""
    return tensor.contiguous() if tensor.layout == torch.strided and 0 in tensor.stride() else tensor


def _ignore_stop_signals(closing: Any, _: int) -> None:
    """A scheduler signals every process of a job, and a worker that died of it would keep its rank from saving."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if closing.value else None)
