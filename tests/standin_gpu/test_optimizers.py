"""What a step of Muon and an update of a moving average cost at Llama-3-8B's size."""

import pytest
import torch

import dtf
from tests.standin_gpu.counts import count
from tests.standin_gpu.jobs import llama
from tests.standin_gpu.solo import as_rank

pytestmark = pytest.mark.standin

LARGEST_MATRIX_BYTES = 14_336 * 4096 * 2


def test_muon_sends_four_bytes_a_value_and_needs_room_for_a_few_matrices():
    def job():
        with torch.device("meta"):
            net = llama()
        model = dtf.DistributedModel(net, "sharded")
        optimizer, average = dtf.MuonAdamW(model), dtf.MovingAverage(model)
        matrices = optimizer.param_groups[0]["params"]
        for parameter in [*matrices, model.model.norm.weight]:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        return count(optimizer.step), count(average.update), before, sum(matrix.numel() for matrix in matrices)

    muon, average, before, values = as_rank(1, 8, job)
    print(muon, average, muon.peak_bytes - before, values)  # The figures of docs/benchmarks.md.
    assert muon.syncs == average.syncs == 0 and not average.collectives
    assert sum(call.bytes for call in muon.calls("send")) == pytest.approx(4 * values / 8, rel=0.05)
    assert muon.peak_bytes - before < 8 * LARGEST_MATRIX_BYTES
