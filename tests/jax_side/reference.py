"""How job.py is started, and what plain PyTorch makes of the same training."""

import functools
import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F

from tests.lab.models import mlp
from tests.lab.ranks import alone
from tests.train.test_equivalence import set_up

JOB = Path(__file__).with_name("job.py")


def words(run, **asked):
    return [JOB, json.dumps({"run": run, **asked})]


def weights(run, folder="."):
    found = safetensors.torch.load_file(f"{folder}/{run}.safetensors")
    return {name: value for name, value in found.items() if "residual" not in name}


def _with_torch():
    """What plain PyTorch ends with, on the samples in the order of torch's Run."""
    rng = np.random.default_rng(0)
    x, y = torch.tensor(rng.normal(size=(51, 32))), torch.tensor(rng.integers(4, size=51))
    values = {"first": rng.normal(size=(32, 64)) / 6, "bias": np.zeros(64), "last": rng.normal(size=(64, 4)) / 8}
    params = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    optimizer = torch.optim.AdamW(params.values(), weight_decay=1e-4)
    for step in set_up(mlp(), torch.arange(51), epochs=3, batch_size=16)[0]:
        for index in step:
            hidden = torch.tanh(x[index] @ params["first"] + params["bias"])
            F.cross_entropy(hidden @ params["last"], y[index]).backward()
        optimizer.param_groups[0]["lr"] = 0.02 - 0.001 * min(step.number, 10)
        optimizer.step()
        optimizer.zero_grad()
    return {f"params/{name}": value.detach() for name, value in params.items()}


@functools.cache
def torch_weights():
    return alone(_with_torch, env={"TORCH_DEVICE": "cpu"})


def assert_like_torch(found):
    expected = torch_weights()
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=1e-9)
