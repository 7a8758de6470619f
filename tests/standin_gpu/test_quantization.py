"""The device and host memory of a frozen Llama-3-8B, in bf16 and in 4 bits."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import dtf
from tests.standin_gpu.counts import steady_step
from tests.standin_gpu.jobs import llama
from tests.standin_gpu.solo import as_rank

pytestmark = pytest.mark.standin


class LoRA(nn.Module):
    """What PEFT's layer computes, with its casts. A bare GPU machine has no PEFT."""

    def __init__(self, base, rank=16):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)

    def forward(self, x):
        result = self.base(x)
        return (result + self.up(self.down(x.float())) * 2.0).to(result.dtype)


def frozen_llama(**changes):
    with torch.device("meta"):
        return llama(**changes).to(torch.bfloat16).requires_grad_(False)


def qlora_steps():
    net = frozen_llama()
    with torch.device("meta"):
        for parent in list(net.model.layers.modules()):
            for key, child in list(parent.named_children()):
                if isinstance(child, nn.Linear):
                    setattr(parent, key, LoRA(child))
    layout = dtf.Sharded(activation_checkpointing=True)
    model = dtf.DistributedModel(net, layout, precision="bf16", quantize="nf4")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    rows = dtf.pack([[1] * 4096] * model.data_size, 4096)
    for step in dtf.Run(rows, model, optimizer, steps=99, batch_size=model.data_size, clip_norm=1.0):
        yield
        step.forward_backward(dtf.CausalLMLoss())
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("ranks", [1, 8])
def test_a_4_bit_8b_model_with_lora_fits_in_12_gb_at_4096_tokens(ranks):
    def job():
        steps = qlora_steps()
        next(steps)
        building = torch.cuda.max_memory_allocated()
        return building, steady_step(steps, warm_up=1), torch.cuda.max_memory_reserved()

    building, counts, reserved = as_rank(0, ranks, job)
    print(f"building: {building}, reserved: {reserved}, step: {counts}")  # The figures of docs/benchmarks.md.
    assert max(building, counts.peak_bytes, reserved) < 12e9
    assert all("transformers/masking_utils" in line for line in counts.sync_lines), counts
    # Two passes over 3.9 GB of packed blocks, and the embedding and the head once. Cast to bf16, it would be 18 GB.
    assert sum(call.bytes for call in counts.collectives) < 11e9


def write_zeros(net, path):
    """A safetensors file for `net` that takes no room on the disk."""
    header, end = {}, 0
    for name, tensor in net.state_dict().items():
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def host_bytes(kind):
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "quantize"), [(1, "nf4"), (8, None)])
def test_loading_takes_the_host_only_the_largest_tensor_and_a_share_of_it(ranks, quantize, layers=4):
    def job():
        net = frozen_llama(num_hidden_layers=layers)
        write_zeros(net, path := Path("model.safetensors"))
        before, largest = host_bytes("VmRSS"), net.lm_head.weight.nbytes
        dtf.load(dtf.DistributedModel(net, "sharded", precision="bf16", quantize=quantize), path)
        return host_bytes("VmHWM") - before, largest

    grown, largest = as_rank(0, ranks, job)
    print(f"host memory: {grown}")
    assert grown < 1.3 * largest
