"""Training any classifier on MNIST, sharded. `cnn` and `vit` use it."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dtf
from dtf.examples import mnist


def train(make: Callable[[], nn.Module], description: str | None, *, steps: int, lr: float) -> None:
    """The model takes rows of 784 values from 0 to 1."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a folder with MNIST's files")
    parser.add_argument("--offline", action="store_true", help="do not try to download MNIST")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--batch-size", type=int, default=128, help="on all ranks together")
    parser.add_argument("--lr", type=float, default=lr, help="the peak learning rate")
    parser.add_argument("--parallelism", default="sharded")
    parser.add_argument("--directory", help="the run's directory, which is resumed if it holds a checkpoint")
    parser.add_argument("--allow-changes", action="store_true", help="resume it with other data or settings")
    parser.add_argument("--profile", action="store_true", help="trace a few steps, and say where their time goes")
    args = parser.parse_args()

    found: Any = None
    if dtf.init().rank == 0:  # One rank finds the data, so that all train on the same whatever each machine has.
        try:
            name, folder = mnist.find(args.data, args.offline)
            found = mnist.read(folder), mnist.read(folder, "t10k")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        dtf.get_logger("mnist").info("Training on %s.", name)
    training, test = dtf.broadcast(found)

    model = dtf.DistributedModel(make(), args.parallelism)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.05)
    whole = max(args.steps, 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1), whole - step) / whole)
    run = dtf.Run(
        TensorDataset(*training),
        model,
        optimizer,
        scheduler,
        steps=args.steps,
        batch_size=args.batch_size,
        directory=args.directory,
        allow_changes=args.allow_changes,
        trackers="auto",
        profile=args.profile,
    )
    for step in run:
        step.forward_backward(lambda logits, batch: F.cross_entropy(logits, batch[1]), inputs=lambda it: it[0] / 255)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    dtf.save(model, run.directory / "model.safetensors")
    report_accuracy(run, *test)


def report_accuracy(run: dtf.Run, rows: torch.Tensor, labels: torch.Tensor) -> None:
    test = TensorDataset(rows / 255, labels)
    accuracy = run.evaluate(test, lambda logits, batch: (logits.argmax(1) == batch[1]).float().mean())
    if dtf.init().rank == 0:
        print(f"test accuracy: {accuracy:.2%}")
