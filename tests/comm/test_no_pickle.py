"""dtf's own messages between ranks use no pickle. The linter forbids torch's object collectives too."""

import dataclasses
from collections import UserDict, namedtuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dtf
from tests.lab.models import assert_same, mlp
from tests.lab.ranks import alone, on_ranks

pytestmark = pytest.mark.slow

Pair = namedtuple("Pair", "x note")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    pair: Pair


class Encoding(UserDict):
    @property
    def x(self):
        return self["records"][0].x


class Graph:
    def __init__(self, rows):
        self.x = torch.stack(rows)


def encode(rows):
    return Encoding(records=[Record(torch.stack(rows), Pair(None, "text"))])


def forbid_unpickling():
    def refuse(*_):
        raise AssertionError("an object was unpickled")

    dist.distributed_c10d._tensor_to_object = refuse


def test_the_start_a_groups_collectives_and_a_split_checkpoint():
    def job():
        forbid_unpickling()
        rank = dtf.init().rank
        group = dist.new_group([0, 2])
        gathered = dtf.all_gather(10**rank, group=group) if rank != 1 else [1, 100]
        torch.manual_seed(rank)
        with torch.device("meta"):
            model = nn.Linear(4, 4)
            nn.init.constant_(model.bias, rank + 0.5)
            model.weight.data.copy_(torch.eye(4, device="cpu") * (rank + 1))
        model = dtf.DistributedModel(model, "sharded")
        with dtf.Checkpointer(model, directory="run") as checkpointer:
            checkpointer.save(1)
        return gathered, model.state_dict()

    gathered, states = zip(*on_ranks(3, job), strict=True)
    assert gathered == ([1, 100],) * 3
    assert_same(states, {"weight": torch.eye(4).double(), "bias": torch.full((4,), 0.5).double()})


@pytest.mark.parametrize(("kind", "collate", "workers"), [(list, Graph, 0), (list, Graph, 1), (iter, encode, 0)])
def test_a_rank_with_no_sample_gets_filler_of_the_scripts_own_type(kind, collate, workers):
    def job(parallelism):
        forbid_unpickling()
        model = dtf.DistributedModel(mlp(), parallelism)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        options = {"epochs": 1, "batch_size": 2, "collate_fn": collate, "num_workers": workers}
        for step in dtf.Run(kind(torch.randn(5, 6).unbind()), model, optimizer, directory=parallelism, **options):
            for batch in step:
                assert type(batch) is type(collate([torch.zeros(6)]))
                step.backward(model(batch.x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same(on_ranks(3, job, "sharded"), alone(job, "data"))
