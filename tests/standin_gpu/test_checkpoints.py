"""What planning a checkpoint costs rank 0 of a large job."""

import json
import math
import time

import pytest
import torch

import dtf
from dtf.checkpoint.format.manifest import FileChecksum, Manifest
from dtf.checkpoint.shares.volumes import Volumes
from dtf.checkpoint.torch import snapshot
from dtf.checkpoint.torch.contents import CheckpointContents
from tests.standin_gpu.solo import as_rank
from tests.standin_gpu.test_split_layers import MODELS

pytestmark = [pytest.mark.standin, pytest.mark.long]
RANKS = 512


class AllRanks:
    """Rank 0's control plane. The other ranks hold the other tiles of its tensors. Messages go through JSON."""

    rank, size = 0, RANKS

    def __init__(self, shapes):
        self.shapes, self.bytes, self.simulating_s = shapes, 0, 0

    def gather_and_broadcast(self, what, value, decide):
        started = time.perf_counter()
        if self.bytes:  # The second exchange, in which only the first rank with each table sends.
            text = json.dumps([value, *[None] * (RANKS - 1)])
        else:
            digest, spans = value
            text = json.dumps(
                [[digest, [tile(*row, rank) for row in zip(self.shapes, spans, strict=True)]] for rank in range(RANKS)]
            )
        self.simulating_s += time.perf_counter() - started
        answer = json.dumps(decide(json.loads(text)))
        self.bytes += len(text) + len(answer)
        return json.loads(answer)


def tile(shape, first, rank):
    spans = []
    for length, ((_, each),) in zip(shape, first, strict=True):
        rank, place = divmod(rank, math.ceil(length / each))
        spans.append([[place * each, min(length, (place + 1) * each)]])
    return spans


@pytest.mark.parametrize("sizes", [{"sharded": 512}, {"sharded": 64, "tensor": 8}], ids=str)
def test_planning_the_save_of_a_70b_model_takes_little_metadata(sizes):
    def job():
        with torch.device("meta"):
            net = MODELS["70B"]()
        model = dtf.DistributedModel(net, sizes, precision="bf16")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        contents, agree = CheckpointContents(model, optimizer, None, {}), snapshot.agree_on_plan

        def among_all_ranks(_, pieces, *more):
            pieces = list(pieces)
            job.shapes = [
                key[0].shape for key in dict.fromkeys((p.header, p.section, p.is_replica, p.spec) for p in pieces)
            ]
            return agree(job, pieces, *more)

        job, snapshot.agree_on_plan = AllRanks([]), among_all_ranks
        volumes = Volumes.by_label([rank // 8 for rank in range(RANKS)], [f"host{rank // 8}" for rank in range(RANKS)])
        started = time.perf_counter()
        taken = snapshot.take(
            contents.shared(), volumes, "partner", is_split=True, replicas=contents.replicas(), staging=None
        )
        seconds, index = time.perf_counter() - started - job.simulating_s, taken.plan.index
        shards = dict.fromkeys(index.files, FileChecksum(10**9, "0" * 64))
        manifest = Manifest(1, shards, taken.state, index.to_json()).to_bytes()
        own = sum(index.tensor_bytes(file) for file in index.files if 0 in taken.plan.writers(file))
        return seconds, job.bytes, len(manifest), own, sum(map(index.tensor_bytes, index.files))

    seconds, messages, manifest, own, total = as_rank(0, RANKS, job)
    print(f"{seconds:.2f} s; messages {messages}; manifest {manifest}; rank 0 writes {own} of {total}")  # For the docs.
    assert total > 12 * 70e9 and own < 2.01 * total / RANKS
    assert messages + manifest < 5e6
