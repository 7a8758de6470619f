"""One training job, written for each contender of overhead.py, which starts this on every rank."""

import os
import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from turns import Turns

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


def with_dtf(net, data, batch_size, turns):
    import dtf

    model = dtf.DistributedModel(net, precision="bf16" if ON_GPU else None)
    optimizer = adamw(model)
    run = dtf.Run(data, model, optimizer, steps=turns.steps, batch_size=batch_size)
    for step in run:
        for x, y in step:
            step.backward(model(x, y))
        optimizer.step()
        optimizer.zero_grad()
        turns.after_step(run)


def with_ddp(net, data, batch_size, turns, wrap=True):
    """As lean as it can be written: no DataLoader, no metrics, no checkpoint."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    torch.distributed.init_process_group("nccl" if ON_GPU else "gloo", device_id=device if ON_GPU else None)
    if ON_GPU:
        torch.cuda.set_device(device)
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = net.to(device)
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if wrap else model
    optimizer = adamw(model)
    order = torch.randperm(len(data))[: len(data) // batch_size * batch_size].view(-1, size, batch_size // size)
    for step in range(turns.steps):
        batch = data[order[step % len(order), rank]]
        x, y = (tensor.pin_memory().to(device, non_blocking=True) if ON_GPU else tensor for tensor in batch)
        with torch.autocast(device.type, torch.bfloat16, enabled=ON_GPU):
            loss = model(x, y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        turns.after_step()
    torch.distributed.destroy_process_group()


def with_accelerate(net, data, batch_size, turns):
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
    batches = (batch for _ in range(turns.steps) for batch in loader)
    for _, (x, y) in zip(range(turns.steps), batches, strict=False):
        accelerator.backward(model(x, y))
        optimizer.step()
        optimizer.zero_grad()
        turns.after_step()
    accelerator.end_training()


def with_lightning(net, data, batch_size, turns):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return self.net(*batch)

        def on_train_batch_end(self, *_):
            turns.after_step()

        def configure_optimizers(self):
            return adamw(self)

    size = int(os.environ["WORLD_SIZE"])
    trainer = lightning.Trainer(
        devices=size,
        strategy=lightning.pytorch.strategies.DDPStrategy(gradient_as_bucket_view=True),
        precision="bf16-mixed" if ON_GPU else "32-true",
        max_steps=turns.steps,
        barebones=True,
    )
    trainer.fit(Module(), DataLoader(data, batch_size // size, shuffle=True, pin_memory=ON_GPU))


def main(contender, name, *words):
    trainers = {"dtf": with_dtf, "ddp": with_ddp, "accelerate": with_accelerate, "lightning": with_lightning}
    train = partial(with_ddp, wrap=False) if contender == "plain" else trainers[contender]
    train(*workload(name, int(os.environ["WORLD_SIZE"])), turns := Turns(*words))
    turns.end()


if __name__ == "__main__":
    main(*sys.argv[1:])
