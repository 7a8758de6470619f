"""On the meta device, reading a value or mixing in a CPU tensor raises. So steps there show that dtf does neither."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import dtf
from dtf.examples.transformer import GPT, SIZES
from tests.lab.codecs import Signs
from tests.lab.models import metrics, noisy_net, points
from tests.lab.ranks import on_ranks, run_ranks


class Collectives(TorchDispatchMode):
    """Gloo has no meta kernels. This stands in for them, and checks that only device tensors are sent."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            assert all(t.is_meta for t in torch.utils._pytree.tree_leaves(args) if isinstance(t, torch.Tensor))
            self.count += 1
            args = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), args)
        return func(*args, **(kwargs or {}))


def on_meta(network, precision, reads=False, codec=None):
    torch.set_default_dtype(torch.float32)
    dtf.init(device="meta")
    with Collectives() as collectives:
        model = dtf.DistributedModel(GPT(SIZES["tiny"]) if network == "gpt" else noisy_net(), "data", codec, precision)
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = torch.utils.data.TensorDataset(*torch.zeros(2, 50, 16, dtype=torch.uint8))
        options = {"steps": 3, "batch_size": 16, "micro_batch_size": 4, "clip_norm": 1.0, "directory": "run"}
        for step in dtf.Run(tokens if network == "gpt" else points(), model, optimizer, **options):
            for x, y in step:
                loss = model(x, y) if network == "gpt" else F.cross_entropy(model(x), y)
                step.backward(loss, weight=None if network == "gpt" else (y >= 0).sum())
                step.log(logged=loss.item() if reads else loss)
            assert step.loss.is_meta and step.grad_norm.is_meta
            optimizer.step()
            optimizer.zero_grad()
    return collectives.count


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("network", "precision"), [("gpt", "bf16"), ("batchnorm", None), ("batchnorm", "fp16")])
def test_steps_never_wait_for_the_device(size, network, precision):
    assert (on_ranks(size, on_meta, network, precision)[0] > 0) == (size > 1)
    assert [record["step"] for record in metrics("run")] == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["bf16", "int8", "int4", "powersgd", "sparse", Signs()], ids=str)
def test_nor_does_a_codec(codec):
    on_ranks(3, on_meta, "gpt", None, False, codec)
    assert all(record["bytes_sent"] for record in metrics("run"))


def test_a_read_would_be_caught():
    assert "meta" in run_ranks(1, on_meta, "gpt", None, True)[0].error
