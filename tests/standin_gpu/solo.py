"""One process as any one rank of a large job. The other ranks are taken to say what this one says."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

import dtf
from dtf.comm import group, world
from dtf.parallel.ddp import reduction
from dtf.parallel.pipeline import p2p
from dtf.rpc import control
from tests.lab.echo import Echo
from tests.lab.ranks import alone

_GPUS_PER_HOST = 8


def as_rank(rank, size, fn, *args):
    """The result of `fn(*args)` in a new process that is rank `rank` of `size`."""

    def job():
        torch.set_default_dtype(torch.float32)
        _pretend(rank, size)
        dtf.init()
        return fn(*args)

    return alone(job, timeout_s=500)


def among_stages(stages, shape, dtype):
    """For a pipeline of so many `stages`, in which this one receives activations of that `shape` and `dtype`."""
    header = p2p.make_header(torch.empty(shape, dtype=dtype, device="meta", requires_grad=True), 0)
    receive = dist.recv

    def receive_header(tensor, *args, **options):
        return tensor.copy_(header) if tensor.is_cpu else receive(tensor, *args, **options)

    dist.recv = receive_header
    reduction._agree = lambda sent: [[mask] * stages for _, _, mask, _ in sent[0]]


def _pretend(rank, size):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers the backend "fake".

    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % _GPUS_PER_HOST}
    place["LOCAL_WORLD_SIZE"] = min(size, _GPUS_PER_HOST)
    os.environ.update({name: str(number) for name, number in place.items()})
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=5))
    for key in ("0", *(f"UniqueNCCLID:{root}" for root in range(size))):  # NCCL's ids, which other ranks would set.
        store.set(f"0//cuda//{key}", bytes(128))
    group._connect_store = lambda *_: store
    world._start_control = lambda *_, **__: setattr(control, "_current", Echo(rank, size))
    new_group = dist.new_group

    def new_group_without_peers(ranks=None, timeout=None, backend=None, **options):
        return new_group(ranks, timeout, "fake" if backend == "gloo" else backend, **options)

    dist.new_group = new_group_without_peers
