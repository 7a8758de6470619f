"""An MLP on MNIST, which checks its own training. `dtf test` runs it."""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dtf
from dtf.examples import classify, mnist, text

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a folder with MNIST's files")
parser.add_argument("--offline", action="store_true", help="do not try to download MNIST")
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--directory", help="the run's directory, which is resumed if it holds a checkpoint")
parser.add_argument("--allow-changes", action="store_true", help="resume it with other data or settings")
parser.add_argument("--profile", action="store_true", help="trace a few steps, and say where their time goes")


def load(folder: Path | None, offline: bool) -> tuple[str, list[torch.Tensor]]:
    """The data's description, and its tensors: rows of bytes and labels, then the same for testing if there are any."""
    tensors: list[torch.Tensor] = []
    try:
        name, folder = mnist.find(folder, offline)
        tensors += mnist.read(folder)
        with suppress(FileNotFoundError):
            tensors += mnist.read(folder, "t10k")
    except mnist.Unavailable:
        train, _ = text.windows(text.read([])[: 2**20], 16)
        rows = train.tensors[0]  # The task is then to predict each row's last byte.
        return "Python's standard library as text, as there is no MNIST", [rows[:, :-1].clone(), rows[:, -1].long()]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return name, tensors


def main() -> None:
    """Trains the model, and fails unless the loss has fallen and all ranks hold the same weights."""
    args = parser.parse_args()
    world = dtf.init()
    # One rank finds the data, so that all train on the same whatever each machine has.
    name, tensors = dtf.broadcast(load(args.data, args.offline) if world.rank == 0 else ("", []))
    rows, labels, *test = tensors
    dtf.get_logger("mlp").info("Training on %s.", name)

    layers = nn.Linear(rows.shape[1], 128), nn.ReLU(), nn.Linear(128, int(labels.max()) + 1)
    model = dtf.DistributedModel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)
    run = dtf.Run(
        TensorDataset(rows, labels),
        model,
        optimizer,
        scheduler,
        steps=args.steps,
        batch_size=256,
        directory=args.directory,
        allow_changes=args.allow_changes,
        trackers="auto",
        profile=args.profile,
    )

    def mean_loss() -> float:
        sample = TensorDataset(rows[:4096] / 255, labels[:4096])
        return float(run.evaluate(sample, classify.cross_entropy))

    before = mean_loss()
    for step in run:
        for x, y in step:
            step.backward(F.cross_entropy(model(x / 255), y))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    after = mean_loss()

    weights = dtf.all_gather(nn.utils.parameters_to_vector(model.parameters())[None])
    if not after < 0.9 * before:
        sys.exit(f"FAILED: the loss went from {before:.3f} to {after:.3f}, and did not fall by a tenth.")
    if not (weights == weights[0]).all():
        sys.exit("FAILED: the ranks hold different weights.")
    if world.rank == 0:
        print(f"passed on {name}: the loss fell from {before:.3f} to {after:.3f}, ", end="")
        print(f"and all {world.size} rank(s) on {world.device.type} hold the same weights")
    if test:
        classify.report_accuracy(run, *test)


if __name__ == "__main__":
    main()
