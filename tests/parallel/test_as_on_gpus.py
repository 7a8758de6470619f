"""What torch does only on a GPU, brought about on the CPU."""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import dtf
from dtf.data.workers import in_workers
from dtf.parallel import materialize
from tests.lab.models import assert_same, mlp
from tests.lab.ranks import alone, on_ranks


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Dropout()) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(input=x)
        return x


def test_a_recomputed_block_that_is_called_by_keyword_shows_torch_its_device():
    """Else dropout would draw another mask the second time."""

    def job():
        model = dtf.DistributedModel(ByKeyword(), dtf.Sharded(activation_checkpointing=True))
        find = torch.utils.checkpoint._infer_device_type
        with mock.patch.object(torch.utils.checkpoint, "_infer_device_type", wraps=find) as spy:
            model(torch.randn(2, 6)).sum().backward()
        return [any(map(torch.is_tensor, call.args)) for call in spy.call_args_list]

    assert all(shown and all(shown) for shown in on_ranks(2, job))


@pytest.mark.parametrize(("kinds", "expected"), [(["H100", "H100"], "meta"), (["H100", "A100"], "cpu")])
def test_ranks_with_unlike_devices_draw_first_values_on_the_cpu(kinds, expected):
    def job():
        world = dtf.init(device="meta")
        with mock.patch.object(materialize, "_kind_of", lambda _: kinds[world.rank]):
            return materialize.Initialiser(nn.Linear(2, 2, device="meta"))._device.type

    assert on_ranks(2, job) == [expected] * 2


def test_one_optimizer_takes_a_sharded_model_and_a_whole_one():
    def job(parallelism):
        sys.modules["torch.optim.optimizer"]._get_foreach_kernels_supported_devices = lambda: ["cpu"]
        models = [dtf.DistributedModel(mlp(1), parallelism), dtf.DistributedModel(mlp(2))]
        optimizer = torch.optim.AdamW([p for model in models for p in model.parameters()], lr=0.02)
        x = torch.linspace(-1, 1, 24).view(4, 6)
        for _ in range(2):
            F.mse_loss(models[0](x), models[1](x)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {"output": (models[0](x) + models[1](x)).detach()}

    assert_same(on_ranks(2, job, "sharded"), alone(job, "data"))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_worker_hands_over_no_expanded_tensor_for_pinning():
    def job():
        (batch,) = in_workers([{"positions": torch.arange(5).expand(3, 5)}], [0], 1, pin=True)
        return batch["positions"].stride(), batch["positions"].tolist()

    assert alone(job) == ((5, 1), [[0, 1, 2, 3, 4]] * 3)
