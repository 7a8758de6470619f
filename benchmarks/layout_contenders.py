"""One GPT under each layout, through dtf and written by hand on torch's own parts. layouts.py starts this."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from contenders import ON_GPU
from torch import nn
from torch.utils.data import TensorDataset
from turns import Turns

from dtf.examples.transformer import GPT, SIZES, Config

CONFIG = SIZES["gpt2"] if ON_GPU else Config(layers=4, heads=4, width=256, context=128)
BATCH, MICRO_BATCHES = 16, 8


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def with_dtf(kind, net, data, turns):
    import dtf

    model = dtf.DistributedModel(net, kind, precision="bf16" if ON_GPU else None)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    micro_batch_size = BATCH // MICRO_BATCHES if kind == "pipeline" else None
    run = dtf.Run(data, model, optimizer, steps=turns.steps, batch_size=BATCH, micro_batch_size=micro_batch_size)
    for step in run:
        step.forward_backward(lambda logits, batch: loss_of(logits, batch[1]))
        optimizer.step()
        optimizer.zero_grad()
        turns.after_step(run)


def sharded(net, mesh, device):
    from torch.distributed.fsdp import fully_shard

    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh)
    share = slice(mesh.get_rank(), None, mesh.size())
    return net.parameters(), lambda x, y: backward(net, x[share], y[share])


def tensor(net, mesh, device):
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in net.blocks:
        columns = {name: ColwiseParallel() for name in ("qkv", "mlp_in")}
        parallelize_module(block, mesh, columns | {name: RowwiseParallel() for name in ("attention_out", "mlp_out")})
    groups = [{"params": [p for p in net.parameters() if isinstance(p, DTensor) == split]} for split in (True, False)]
    return groups, lambda x, y: backward(net, x, y)


def backward(net, x, y):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=ON_GPU):
        loss = loss_of(net(x), y)
    loss.backward()


class Stage(nn.Module):
    def __init__(self, net, rank, size):
        super().__init__()
        each = len(net.blocks) // size
        self.blocks = nn.Sequential(*net.blocks[rank * each : (rank + 1) * each])
        self.tokens, self.positions = (net.tokens, net.positions) if rank == 0 else (None, None)
        self.end = nn.Sequential(net.norm, net.head) if rank == size - 1 else nn.Identity()

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=ON_GPU):
            return self.end(self.blocks(x if self.tokens is None else self.tokens(x) + self.positions.weight)).float()


def pipeline(net, mesh, device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, size = mesh.get_rank(), mesh.size()
    stage, ends = Stage(net, rank, size), dist.new_group([0, size - 1])
    schedule = Schedule1F1B(PipelineStage(stage, rank, size, device), MICRO_BATCHES, loss_of)

    def step(x, y):
        schedule.step(*[x] * (rank == 0), target=y if rank == size - 1 else None, return_outputs=False)
        if rank in (0, size - 1):
            dist.all_reduce(net.tokens.weight.grad, group=ends)  # The embedding is tied to the head.

    return stage.parameters(), step


def by_hand(kind, net, data, turns):
    from torch.distributed.device_mesh import init_device_mesh

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    mesh = init_device_mesh(device.type, (int(os.environ["WORLD_SIZE"]),))
    parameters, step = {"sharded": sharded, "tensor": tensor, "pipeline": pipeline}[kind](net.to(device), mesh, device)
    optimizer = torch.optim.AdamW(parameters, fused=True)
    order = torch.randperm(len(data)).view(-1, BATCH)
    for number in range(turns.steps):
        batch = data[order[number % len(order)]]
        step(*(tensor.pin_memory().to(device, non_blocking=True) if ON_GPU else tensor for tensor in batch))
        optimizer.step()
        optimizer.zero_grad()
        turns.after_step()
    dist.destroy_process_group()


def main(contender, kind, *words):
    torch.manual_seed(0)
    tokens = torch.randint(256, (2**11, CONFIG.context + 1))
    train = with_dtf if contender == "dtf" else by_hand
    train(kind, GPT(CONFIG), TensorDataset(tokens[:, :-1], tokens[:, 1:]), turns := Turns(*words))
    turns.end()


if __name__ == "__main__":
    main(*sys.argv[1:])
