"""One training job, written for each contender of overhead.py, which starts this on every rank."""

import json
import os
import resource
import socket
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dtf.examples.transformer import GPT, SIZES

ON_GPU = torch.cuda.is_available()


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, x, y):
        return F.cross_entropy(self.layers(x), y)


def workload(name, ranks):
    """The model, the data and the global batch size."""
    torch.manual_seed(0)
    if name == "mlp":
        return MLP(), TensorDataset(torch.randn(2**16, 64), torch.randint(10, (2**16,))), 32 * ranks
    tokens = torch.randint(256, (2**14, SIZES[name].context + 1), dtype=torch.uint8)
    return GPT(SIZES[name]), TensorDataset(tokens[:, :-1], tokens[:, 1:]), (4 if name == "small" else 16) * ranks


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def with_dtf(net, data, batch_size, steps):
    import dtf

    model = dtf.DistributedModel(net, precision="bf16" if ON_GPU else None)
    optimizer = adamw(model)
    for step in dtf.Run(data, model, optimizer, steps=steps, batch_size=batch_size):
        for x, y in step:
            step.backward(model(x, y))
        optimizer.step()
        optimizer.zero_grad()
        yield


def with_ddp(net, data, batch_size, steps):
    """As lean as it can be written: no DataLoader, no metrics, no checkpoint."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    torch.distributed.init_process_group("nccl" if ON_GPU else "gloo", device_id=device if ON_GPU else None)
    if ON_GPU:
        torch.cuda.set_device(device)
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = nn.parallel.DistributedDataParallel(net.to(device), gradient_as_bucket_view=True)
    optimizer = adamw(model)
    order = torch.randperm(len(data))[: len(data) // batch_size * batch_size].view(-1, size, batch_size // size)
    for step in range(steps):
        batch = data[order[step % len(order), rank]]
        x, y = (tensor.pin_memory().to(device, non_blocking=True) if ON_GPU else tensor for tensor in batch)
        with torch.autocast(device.type, torch.bfloat16, enabled=ON_GPU):
            loss = model(x, y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield
    torch.distributed.destroy_process_group()


def with_accelerate(net, data, batch_size, steps):
    from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=not ON_GPU,
        mixed_precision="bf16" if ON_GPU else "no",
        dataloader_config=DataLoaderConfiguration(non_blocking=ON_GPU),
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
    )
    assert accelerator.num_processes == int(os.environ["WORLD_SIZE"])
    loader = DataLoader(data, batch_size // accelerator.num_processes, shuffle=True, pin_memory=ON_GPU)
    model, optimizer, loader = accelerator.prepare(net, adamw(net), loader)
    batches = (batch for _ in range(steps) for batch in loader)
    for _, (x, y) in zip(range(steps), batches, strict=False):
        accelerator.backward(model(x, y))
        optimizer.step()
        optimizer.zero_grad()
        yield
    accelerator.end_training()


def main(contender, name, turns, steps_per_turn, address):
    train = {"dtf": with_dtf, "ddp": with_ddp, "accelerate": with_accelerate}[contender]
    steps = train(*workload(name, int(os.environ["WORLD_SIZE"])), 1 + int(turns) * int(steps_per_turn))
    take_turns(steps, turns, steps_per_turn, address)


def take_turns(steps, turns, steps_per_turn, address):
    def take(count):
        for _ in range(count):
            next(steps)
        if ON_GPU:
            torch.cuda.synchronize()

    take(1)
    first_step_at = time.time()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        line = connection.makefile("rw", buffering=1)
        print(first_step_at, file=line, flush=True)
        for _ in range(int(turns)):
            line.readline()
            start = time.perf_counter()
            take(int(steps_per_turn))
            print(time.perf_counter() - start, file=line, flush=True)
        line.readline()
        assert not list(steps)  # dtf writes its last checkpoint here, which counts towards its memory.
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps(torch.cuda.max_memory_allocated() if ON_GPU else resident), file=line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
