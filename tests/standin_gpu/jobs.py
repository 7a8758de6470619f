"""Real-size language models, and one training recipe for them under dtf and in hand-written torch.

The recipe is bf16, fused AdamW, clipping, and a mean over the labelled tokens of the global batch. Each loop is a
generator that yields before every step.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import dtf
from dtf.benchmarks import models
from dtf.examples.transformer import GPT

LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def llama(**changes):
    import transformers

    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_3_8B | changes, use_cache=False))


@dataclass
class Job:
    #: Returns the model.
    build: object
    #: Of a micro-batch: sequences, and tokens in each.
    shape: tuple[int, int]
    micro_batches: int = 1
    #: Whether the model computes the loss, or the script does.
    has_own_loss: bool = True
    #: For torch.compile, or None.
    compile: dict | None = None

    def inputs(self, net, tokens):
        if self.has_own_loss:
            return models.inputs(net, tokens)
        return {"tokens" if isinstance(net, GPT) else "input_ids": tokens}

    def loss(self, output, tokens):
        if self.has_own_loss:
            return models.loss(output)
        return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1).float(), tokens.flatten())


def labelled(tokens):
    return (tokens >= 0).sum()


def with_dtf(job, parallelism, inner_loop=False, weight=labelled):
    with torch.device("meta"):
        net = job.build()
    given = net if job.compile is None else torch.compile(net, **job.compile)
    model = dtf.DistributedModel(given, parallelism, precision="bf16")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    sequences, length = job.shape
    batch_size = sequences * job.micro_batches * model.data_size
    data = [torch.zeros(length, dtype=torch.long)] * batch_size
    run = dtf.Run(data, model, optimizer, steps=99, batch_size=batch_size, micro_batch_size=sequences, clip_norm=1.0)
    for step in run:
        yield
        if inner_loop:
            for tokens in step:
                output = model(**job.inputs(net, tokens))
                step.backward(job.loss(output, tokens), labelled(tokens))
                del output
        else:
            step.forward_backward(job.loss, inputs=lambda tokens: job.inputs(net, tokens), weight=weight)
        optimizer.step()
        optimizer.zero_grad()


def with_ddp(job):
    with torch.device("cuda"):
        net = job.build()
    # Comparing the models and reordering the buckets both read what other ranks sent, which is zeros here.
    dist.Reducer._rebuild_buckets = lambda _: False
    ddp = DistributedDataParallel(net, gradient_as_bucket_view=True, init_sync=False)

    def loss_of(tokens, is_last):
        ddp.require_backward_grad_sync = is_last
        with torch.autocast("cuda", torch.bfloat16):
            return job.loss(ddp(**job.inputs(net, tokens)), tokens)

    return _by_hand(job, net, loss_of)


def with_fsdp2(job, replicas=1, checkpointing=False):
    with torch.device("meta"):
        net = job.build()
    if checkpointing:
        net.gradient_checkpointing_enable({"use_reentrant": False})
    shards = dist.get_world_size() // replicas
    mesh = init_device_mesh("cuda", (replicas, shards), mesh_dim_names=("replicate", "shard"))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for unit in (*net.model.layers, net):
        fully_shard(unit, mesh=mesh if replicas > 1 else mesh["shard"], mp_policy=policy)
    net.to_empty(device="cuda")

    def loss_of(tokens, is_last):
        net.set_requires_all_reduce(is_last)
        return job.loss(net(**job.inputs(net, tokens)), tokens)

    return _by_hand(job, net, loss_of)


def _by_hand(job, net, loss_of):
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    while True:
        yield
        on_host = [torch.zeros(job.shape, dtype=torch.long).pin_memory() for _ in range(job.micro_batches)]
        batches = [tokens.to("cuda", non_blocking=True) for tokens in on_host]
        counts = torch.stack([labelled(tokens) for tokens in batches])
        total = counts.sum()
        dist.all_reduce(total)
        shares = counts * dist.get_world_size() / total  # DDP and FSDP2 divide by the ranks.
        for tokens, share in zip(batches, shares, strict=True):
            (loss_of(tokens, tokens is batches[-1]) * share).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
