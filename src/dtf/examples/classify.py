"""Trains any classifier on MNIST, sharded. The `cnn` and `vit` examples use it."""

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


def scaled_pixels(batch: list[torch.Tensor]) -> torch.Tensor:
    """The model's input, from a batch of bytes and labels."""
    pixels, _ = batch
    return pixels / 255


def cross_entropy(logits: torch.Tensor, batch: list[torch.Tensor]) -> torch.Tensor:
    """The loss, from the model's output and the batch."""
    _, labels = batch
    return F.cross_entropy(logits, labels)


def train(make_model: Callable[[], nn.Module], description: str | None, *, steps: int, lr: float) -> None:
    """Parses the command line, and trains and tests a model that takes rows of 784 pixels from 0 to 1."""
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

    data: Any = None
    if dtf.init().rank == 0:  # One rank finds the data, so that all train on the same whatever each machine has.
        try:
            name, folder = mnist.find(args.data, args.offline)
            data = mnist.read(folder), mnist.read(folder, "t10k")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        dtf.get_logger("mnist").info("Training on %s.", name)
    training, test = dtf.broadcast(data)

    model = dtf.DistributedModel(make_model(), args.parallelism)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.05)
    total_steps = max(args.steps, 1)

    def warm_up_then_decay(step: int) -> float:
        return min(10 * (step + 1), total_steps - step) / total_steps

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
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
        step.forward_backward(cross_entropy, inputs=scaled_pixels)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    dtf.save(model, run.directory / "model.safetensors")
    report_accuracy(run, *test)


def report_accuracy(run: dtf.Run, rows: torch.Tensor, labels: torch.Tensor) -> None:
    """Prints the accuracy on a test set. Call it on every rank: they share the work."""
    test = TensorDataset(rows / 255, labels)
    accuracy = run.evaluate(test, lambda logits, batch: (logits.argmax(1) == batch[1]).float().mean())
    if dtf.init().rank == 0:
        print(f"test accuracy: {accuracy:.2%}")
