"""A training job for any launcher: `python -m tests.lab.training [BACKEND]`."""

import json
import socket
import sys
from functools import cache
from pathlib import Path

import torch

import dtf
from tests.lab.models import assert_same, in_order, mlp, plain_training, points, train
from tests.lab.ranks import alone

TRAIN = [sys.executable, "-m", "tests.lab.training"]


@cache
def _expected():
    return alone(lambda: plain_training(mlp(), in_order(points(), 16))[0])


def assert_trained(done, hosts, backend="gloo"):
    """The job succeeded, its ranks ran on `hosts` in that order, and they ended with the weights of plain PyTorch."""
    assert done.returncode == 0, done.stdout + done.stderr
    reports = sorted(json.loads(path.read_text()) for path in Path().glob("weights-*.json"))
    local = [(hosts[:rank].count(host), hosts.count(host)) for rank, host in enumerate(hosts)]
    assert [report[:5] for report in reports] == [[r, host, *local[r], backend] for r, host in enumerate(hosts)]
    states = [
        {name: torch.tensor(values, dtype=torch.float64) for name, values in report[5].items()} for report in reports
    ]
    assert_same(states, _expected())


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    world = dtf.init(*sys.argv[1:])
    model = dtf.DistributedModel(mlp(), dtf.Data(bucket_mb=0.0002))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    state = train(dtf.Run(points(), model, optimizer, epochs=1, batch_size=16, shuffle=False), model, optimizer)
    place = [world.rank, socket.gethostname(), world.local_rank, world.local_size, world.backend]
    weights = {name: tensor.tolist() for name, tensor in state.items()}
    Path(f"weights-{world.rank}.json").write_text(json.dumps([*place, weights]))
