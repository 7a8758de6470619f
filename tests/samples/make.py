"""Writes a sample of each stored format: python -m tests.samples.make FOLDER.

Old samples are never written again. Of a new one, keep only the parts whose format has changed.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import dtf
from dtf.checkpoint.shares import plan
from tests.lab import commands
from tests.lab.pool import Talker, server
from tests.lab.ranks import on_ranks


def train(directory, steps):
    """Nothing in it is drawn by torch, whose generators may change."""
    torch.set_default_dtype(torch.float64)
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    nn.utils.vector_to_parameters(torch.arange(29.0).sin(), net.parameters())
    net[0].bias.requires_grad_(False)
    model, notes = dtf.DistributedModel(net), {"seen": []}
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    options = {"batch_size": 8, "micro_batch_size": 4, "directory": directory, "state": {"notes": notes}}
    for step in dtf.Run(torch.arange(60.0).cos().view(20, 3), model, optimizer, scheduler, steps=steps, **options):
        step.forward_backward(lambda output, x: F.mse_loss(output, x[:, :1]))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        notes["seen"].append(step.number)
    dtf.save(model, f"{directory}/model.safetensors")
    return net.state_dict(), notes["seen"]


def train_in_shares():
    plan.SMALLEST_PART_BYTES = 64
    sys.modules["__main__"].__file__ = None  # A checkpoint would record the script's path.
    train("run", 4)


def make_pool(folder):
    with server() as made:
        room = made.room("samples")
        job, talker = room.pool.submit("true", name="finished"), Talker(room)
        talker.tell(order := talker.take(), "a line of the log\n", range(3))
        talker.write(order, {"result.txt": b"a result"})
        talker.finish(order)
        commands.wait_until(lambda: job.status().state == "done")
        assert commands.dtf("server", "--data", made.home, "--backup", folder / "pool").returncode == 0
    (folder / "pool.json").write_text(json.dumps({"job": job.id, "token": room.submitter}) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make_pool(target)
        on_ranks(2, train_in_shares)
        shutil.copytree(
            "run", target / "run", ignore=shutil.ignore_patterns("logs", ".writer")
        )  # They name the machine.
    for name in ("tls.pem", ".gitignore"):
        (target / "pool" / name).unlink()
