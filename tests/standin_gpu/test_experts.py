"""Expert parallelism at the sizes of Mixtral 8x7B and 8x22B, beside hand-written torch.

The stand-in routes nothing, so both get the same made-up counts of tokens in place of the zeros that they read.
"""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from dtf.parallel.expert import routed
from tests.lab.marks import long
from tests.standin_gpu.by_hand import _checkpointed, _loss
from tests.standin_gpu.counts import steady_step
from tests.standin_gpu.solo import as_rank
from tests.standin_gpu.test_split_layers import dtf_steps, first_and_steady

pytestmark = pytest.mark.standin

LENGTH, EXPERTS = 4096, 8
#: Of each rank's tokens, how many go to each expert. The rank that is measured holds the second.
COUNTS = {
    "balanced": [1024] * 8,
    "skewed": [2048, 4096, 1024, 512, 512, 0, 0, 0],
    "idle": [4096, 0, 2048, 1024, 1024, 0, 0, 0],
}
#: Each model's differences from Transformers' default, which is 8x7B.
MODELS = {
    "two blocks": {"num_hidden_layers": 2},
    "small": {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4096},
    "8x7B": {"num_hidden_layers": 32},
    "8x22B": {
        "num_hidden_layers": 56,
        "hidden_size": 6144,
        "intermediate_size": 16_384,
        "num_attention_heads": 48,
        "vocab_size": 32_768,
    },
}


def mixtral(model):
    import transformers

    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**MODELS[model], use_cache=False))


def with_dtf(model, shards, counts):
    layers = MODELS[model]["num_hidden_layers"]
    gather, calls = routed._gather_counts, iter(range(10**9))

    class Messages:
        def __init__(self, *args):
            self._gathered = gather(*args)

        def tolist(self):
            return [[next(calls) % layers, *counts]] * len(self._gathered.tolist())

    routed._gather_counts = Messages
    return dtf_steps(lambda: mixtral(model), LENGTH, {"sharded": shards, "expert": EXPERTS})


def by_hand(model, shards, counts):
    """As in torchtitan: FSDP2 over all ranks for the blocks, and over those that hold the same for the experts."""
    with torch.device("meta"):
        net = mixtral(model)
    everyone = init_device_mesh("cuda", (shards * EXPERTS,))
    mesh = init_device_mesh("cuda", (shards, EXPERTS), mesh_dim_names=("shard", "expert"))
    group, policy = mesh["expert"].get_group(), MixedPrecisionPolicy(torch.bfloat16, torch.float32, None, False)

    def dispatching(experts):
        def forward(hidden, index, weights):
            flat = index.flatten()
            order, mine = flat.argsort(), flat.new_zeros(EXPERTS).scatter_add_(0, flat, torch.ones_like(flat))
            dist.all_to_all_single(theirs := torch.empty_like(mine), mine, group=group)
            torch.stack([mine, theirs]).tolist()
            sent, received = counts, [counts[group.rank()]] * EXPERTS
            rows = all_to_all_single_autograd(hidden[order // index.shape[1]], received, sent, group)
            gate, up = F.linear(rows, experts.gate_up_proj.squeeze(0)).chunk(2, -1)
            rows = F.linear(F.silu(gate) * up, experts.down_proj.squeeze(0))
            rows = all_to_all_single_autograd(rows, sent, received, group)[order.argsort()]
            return (rows.view(*index.shape, -1) * weights[..., None]).sum(1).to(hidden.dtype)

        return forward

    for layer in net.model.layers:
        experts = layer.mlp.experts
        for name, stack in list(experts.named_parameters()):
            setattr(experts, name, torch.nn.Parameter(stack[:1].clone()))
        experts.forward = dispatching(experts)
        fully_shard(experts, mesh=mesh["shard"], mp_policy=policy, shard_placement_fn=lambda _: Shard(1))
        fully_shard(layer, mesh=everyone, mp_policy=policy)
        layer.forward = _checkpointed(layer.forward)
    net.forward = lambda tokens: _loss(net, tokens, False)
    fully_shard(net, mesh=everyone, mp_policy=policy)
    net.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    while True:
        yield
        net(torch.zeros(1, LENGTH, dtype=torch.long).pin_memory().to("cuda", non_blocking=True)).backward()
        gradients = [parameter.grad.to_local() for parameter in net.parameters()]
        dist.all_reduce(square := torch.nn.utils.get_total_norm(gradients).square())
        torch._foreach_mul_(gradients, square.rsqrt().clamp(max=1.0))
        del gradients  # Or they would stay in memory through the next step.
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("model", "shards", "routing"),
    [
        ("two blocks", 2, "skewed"),
        *long(("two blocks", 2, "idle"), ("8x7B", 2, "balanced"), ("8x7B", 2, "skewed"), ("8x22B", 64, "balanced")),
    ],
    ids=str,
)
def test_mixtral_costs_what_the_hand_written_form_does(model, shards, routing):
    ranks, counts, layers = shards * EXPERTS, COUNTS[routing], MODELS[model]["num_hidden_layers"]
    first, ours = as_rank(1, ranks, lambda: first_and_steady(with_dtf(model, shards, counts)))
    theirs = as_rank(1, ranks, lambda: steady_step(by_hand(model, shards, counts), warm_up=1))
    print(f"first: {first.peak_bytes}\ndtf: {ours}\nhand-written: {theirs}")  # The figures of docs/benchmarks.md.
    # These two peak earlier in the backward pass, when dtf still holds the routes of the blocks that will run again.
    kept = LENGTH * 8 * layers if routing == "idle" or model == "8x22B" else 0
    assert first.peak_bytes <= ours.peak_bytes <= min(theirs.peak_bytes + kept, 80e9)
    assert 0 < ours.bytes_sent <= 1.05 * theirs.bytes_sent
    # One for each layer, even with activation checkpointing, and Transformers' own for its mask.
    assert ours.syncs == layers + 1 and theirs.syncs == 2 * layers


@pytest.mark.long
def test_all_ranks_issue_the_same_collectives_in_the_same_order():
    """Rank 1 holds the busiest expert, and rank 15 one that gets no token. So only the all-to-alls differ in size."""

    def calls():
        step = steady_step(with_dtf("small", 2, COUNTS["skewed"]))
        assert step.syncs == 4 + 1, step  # Rank 0 logs the load, and does not wait for that.
        return step.collectives

    first, busy, idle = ([(call.kind, call.dtype, call.ranks) for call in as_rank(at, 16, calls)] for at in (0, 1, 15))
    assert first == busy == idle and len(first) > 50
