"""torchao's float8 layers under tensor parallelism, emulated on the CPU."""

import pytest
import torch

import dtf
from tests.lab.language import language_model
from tests.lab.ranks import alone, run_ranks

pytestmark = pytest.mark.long


def gradients(parallelism, is_float8):
    """By name, the gradient of each whole parameter; and the numbers of values in this rank's float8 layers."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.set_default_dtype(torch.float32)
    net = language_model("llama", hidden_size=64, intermediate_size=128, head_dim=32, initializer_range=0.05)
    if is_float8:
        convert_to_float8_training(net.model, config=Float8LinearConfig(emulate=True))
    before = {name: value.clone() for name, value in net.state_dict().items()}
    model = dtf.DistributedModel(net, parallelism)
    dtf.CausalLMLoss()(model, torch.arange(64).view(2, 32) % 37).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    sizes = [layer.weight.numel() for layer in net.modules() if type(layer).__name__ == "Float8Linear"]
    return {name: before[name] - value for name, value in model.state_dict().items()}, sizes


@pytest.mark.parametrize("parallelism", ["tensor", dtf.Tensor(sequence=True)], ids=["tensor", "sequence"])
def test_split_float8_layers_round_no_worse_than_whole_ones(parallelism):
    pytest.importorskip("torchao", reason="make test-long installs torchao")
    (exact, _), (whole, whole_sizes) = alone(gradients, "data", False), alone(gradients, "data", True)
    end = run_ranks(2, gradients, parallelism, True)[0]
    assert end.code == 0 and "split sequence" not in end.stderr and "are gathered" not in end.stderr, end.stderr
    split, sizes = end.value
    assert len(sizes) == 14 and [2 * size for size in sizes] == whole_sizes
    for name, expected in exact.items():
        rounding, error = ((found[name] - expected).norm() / expected.norm() for found in (whole, split))
        assert 1e-3 < error < 1.5 * rounding < 0.5, name
