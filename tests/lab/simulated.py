"""Rank 0 of a job of any size, by itself: torch's fake process group, tensors without data, and peers that echo it.

Call `train` in a process of its own.
"""

import os
import tempfile
import time
import weakref
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import dtf
from dtf.benchmarks import models
from dtf.comm import mesh, world
from dtf.parallel import fsdp
from dtf.parallel.ddp import drift
from dtf.parallel.planner.workload import token_length
from dtf.rpc import control
from tests.lab.echo import Echo


class Memory(TorchDispatchMode):
    """Counts the bytes of the tensors that are alive. Asked for a value, it makes one up."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __enter__(self):
        resize = torch.UntypedStorage.resize_  # FSDP frees and refills gathered weights in this way.
        torch.UntypedStorage.resize_ = lambda storage, size: self._note(resize(storage, size))
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back with its local tensors.
        if func is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0
        output = func(*args, **kwargs or {})
        for tensor in torch.utils._pytree.tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._note(tensor.untyped_storage())
        return output

    def _note(self, storage):
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)
        return storage

    def _forget(self, key):
        self.now -= self.sizes.pop(key)


@dataclass
class Report:
    parameters: int
    #: In bytes: the peaks while the model is built and while it trains, and what is left between steps.
    building: int = 0
    training: int = 0
    resting: int = 0
    build_s: float = 0.0


def join(size):
    os.environ.update(RANK="0", WORLD_SIZE=str(size), LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(min(size, 8)))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    control._current, world._start_control = Echo(0, size), lambda *_, **__: None
    drift.first_unequal = lambda *_: None  # Its checksums would be made-up values.
    make_group = mesh._group
    mesh._group = lambda teams, _, *options: make_group(teams, None, *options)  # Gloo's would look for the others.
    fsdp._fsdp_options = _disable_current_modes()(fsdp._fsdp_options)  # A mesh's table of ranks must be real.
    # DTensor finds a result's shape by running the operation on whole tensors without data, which take no memory.
    find_shapes = ShardingPropagator._propagate_tensor_meta_non_cached
    ShardingPropagator._propagate_tensor_meta_non_cached = _disable_current_modes()(find_shapes)
    dtf.init(device="cpu")


def train(build, size, parallelism, micro_batch_size, *, steps=2, has_data=False):
    """With AdamW as on a GPU, and two micro-batches a step. With `has_data` the tensors are real, and not counted."""
    torch.set_default_dtype(torch.float32)
    join(size)
    with torch.device("meta"):
        net = build()
    report, length, memory = Report(sum(p.numel() for p in net.parameters())), token_length(net), Memory()
    with ExitStack() as stack:
        if not has_data:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            stack.enter_context(memory)
        started = time.perf_counter()
        model = dtf.DistributedModel(net, parallelism)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        report.building, report.build_s, memory.peak = memory.peak, time.perf_counter() - started, 0
        options = {"batch_size": 2 * micro_batch_size * size, "micro_batch_size": micro_batch_size, "clip_norm": 1.0}
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for step in dtf.Run(None, model, optimizer, steps=steps + 1, directory=folder, **options):
            for places in step:
                tokens = torch.zeros(len(places), length, dtype=torch.long)
                step.backward(models.loss(model(**models.inputs(net, tokens))))
            optimizer.step()
            optimizer.zero_grad()
            if step.number + 1 == steps:
                break  # Nobody would send the pieces of a checkpoint.
        report.training, report.resting = memory.peak, memory.now
    return report
