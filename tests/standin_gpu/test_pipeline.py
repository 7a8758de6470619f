"""A steady step under pipeline x sharded, beside torch's own pipeline schedule on FSDP2, set up as torchtitan does."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import dtf
from dtf.parallel.pipeline.plan import make_plan
from tests.standin_gpu.counts import steady_step
from tests.standin_gpu.jobs import Job, llama, with_dtf
from tests.standin_gpu.solo import among_stages, as_rank

pytestmark = pytest.mark.standin

LLAMA_3_70B = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64}
FEW_LAYERS = {"num_hidden_layers": 6}


class Stage(nn.Module):
    """A Llama without the layers of the other stages."""

    def __init__(self, net, start, stop):
        super().__init__()
        self.body, is_last = net.model, stop == len(net.model.layers)
        self.tokens, self.body.embed_tokens = None if start else self.body.embed_tokens, None
        self.head = nn.Sequential(self.body.norm, net.lm_head) if is_last else None
        self.body.layers, self.body.norm = self.body.layers[start:stop], nn.Identity()

    def forward(self, x):
        x = self.body(inputs_embeds=x if self.tokens is None else self.tokens(x)).last_hidden_state
        return x if self.head is None else self.head(x)


def with_torch_pipelining(job, stages):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    mesh = init_device_mesh("cuda", (stages, dist.get_world_size() // stages), mesh_dim_names=("pipeline", "shard"))
    number, device = mesh["pipeline"].get_local_rank(), torch.device("cuda", torch.cuda.current_device())
    with torch.device("meta"):
        net = job.build()
        net.gradient_checkpointing_enable({"use_reentrant": False})
        part = Stage(net, *make_plan(net, dtf.Pipeline(), stages).bounds[number : number + 2])
        hidden = torch.empty(*job.shape, net.config.hidden_size, dtype=torch.bfloat16)
        given = hidden if number else torch.empty(job.shape, dtype=torch.long)
        made = hidden if part.head is None else hidden.new_empty(*job.shape, net.config.vocab_size)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for unit in (part.tokens, *part.body.layers, part.head, part):
        if unit is not None:
            fully_shard(unit, mesh=mesh["shard"], mp_policy=policy, reshard_after_forward=False)
    part.to_empty(device="cuda")
    stage = PipelineStage(part, number, stages, device, given, made, mesh["pipeline"].get_group())
    schedule = Schedule1F1B(stage, job.micro_batches, job.loss, scale_grads=False)
    optimizer = torch.optim.AdamW(part.parameters(), fused=True)
    while True:
        yield
        on_host = torch.zeros(job.shape[0] * job.micro_batches, job.shape[1], dtype=torch.long).pin_memory()
        tokens = on_host.to("cuda", non_blocking=True)
        schedule.step(*() if number else (tokens,), target=tokens, return_outputs=False)
        square = torch.nn.utils.get_total_norm([parameter.grad for parameter in part.parameters()]).full_tensor() ** 2
        dist.all_reduce(square, group=mesh["pipeline"].get_group())
        torch.nn.utils.clip_grads_with_norm_(part.parameters(), 1.0, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()


def with_dtf_pipeline(job, stages, width):
    among_stages(stages, (*job.shape, width), torch.bfloat16)
    return with_dtf(job, [dtf.Pipeline(stages), dtf.Sharded(activation_checkpointing=True)])


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("sizes", "stages", "rank", "ranks", "micro_batches"),
    [
        (FEW_LAYERS, 2, 0, 8, 4),
        (FEW_LAYERS, 2, 7, 8, 4),
        *(long({}, 2, rank, 8, 8) for rank in (0, 7)),
        *(long(LLAMA_3_70B, 8, rank, 512, 8) for rank in (0, 256, 511)),
    ],
)
def test_llama_3_under_pipeline_x_sharded(sizes, stages, rank, ranks, micro_batches):
    job = Job(partial(llama, **sizes), (1, 8192), micro_batches, has_own_loss=False)
    width = sizes.get("hidden_size", 4096)
    ours = as_rank(rank, ranks, lambda: steady_step(with_dtf_pipeline(job, stages, width), warm_up=2))
    theirs = as_rank(rank, ranks, lambda: steady_step(with_torch_pipelining(job, stages), warm_up=2))
    print(f"dtf: {ours}\nhand-written: {theirs}")  # The figures of docs/benchmarks.md.
    assert ours.peak_bytes <= theirs.peak_bytes
    assert ours.bytes_sent == pytest.approx(theirs.bytes_sent, rel=0.05)
    assert ours.syncs <= theirs.syncs
