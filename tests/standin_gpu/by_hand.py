"""Transformers' Llama under tensor and context parallelism, in hand-written torch.

Tensor parallelism is torch's DTensor styles with a split sequence and `loss_parallel`, with activations cast to bf16
before they travel. Context parallelism is Ulysses' all-to-all, with the same chunked head as dtf has. FSDP2 shards over
the other ranks.
"""

from contextlib import ExitStack

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.utils.checkpoint import checkpoint

from dtf.train.chunked_loss import ChunkedHead, LogitTransform


def llama_steps(build, length, *, sharded=1, context=1, tensor=1, whole_logits=False):
    """Yields before each step of one row, with activation checkpointing."""
    with torch.device("meta"):
        net = build()
    size = dist.get_world_size()
    mesh = init_device_mesh("cuda", (size // tensor, tensor), mesh_dim_names=("shard", "tensor"))
    if tensor > 1:
        _split_matrices(net, mesh["tensor"], whole_logits)
    if context > 1:
        grid = init_device_mesh("cuda", (sharded, context, tensor), mesh_dim_names=("shard", "context", "tensor"))
        _attend_by_heads(net, grid["context"].get_group())
    net.forward = lambda tokens: _loss(net, tokens, tensor > 1)
    if size > tensor:
        for unit in (*net.model.layers, net):
            fully_shard(unit, mesh=mesh["shard"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for layer in net.model.layers:
        layer.forward = _checkpointed(layer.forward)
    net.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    while True:
        yield
        tokens = torch.zeros(1, length // context, dtype=torch.long).pin_memory().to("cuda", non_blocking=True)
        with ExitStack() as stack:
            if tensor > 1 and not whole_logits:
                stack.enter_context(parallel.loss_parallel())
            with torch.autocast("cuda", torch.bfloat16, enabled=size == tensor):
                loss = net(tokens)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _checkpointed(forward):
    return lambda x, **kwargs: checkpoint(forward, x, use_reentrant=False, **kwargs)


def _loss(net, tokens, is_vocabulary_split):
    x = net.model.embed_tokens(tokens)
    angles = net.model.rotary_emb(x, torch.arange(tokens.shape[1], device="cuda")[None])
    for layer in net.model.layers:
        x = layer(x, position_embeddings=angles)
    x, labels = net.model.norm(x), tokens.flatten()
    if is_vocabulary_split:
        return F.cross_entropy(net.lm_head(x).flatten(0, 1).float(), labels)
    return ChunkedHead(net.lm_head, LogitTransform(), 1024, None, 1.0, len(labels)).mean_loss(x.flatten(0, 1), labels)


def _split_matrices(net, mesh, whole_logits):
    def norm():
        return parallel.SequenceParallel(use_local_output=True)

    logits = Replicate() if whole_logits else Shard(-1)
    outer = {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "model.norm": norm(),
        "lm_head": parallel.ColwiseParallel(
            input_layouts=Shard(1), output_layouts=logits, use_local_output=whole_logits
        ),
    }
    parallel.parallelize_module(net, mesh, outer)
    for layer in net.model.layers:
        plan = {
            "input_layernorm": norm(),
            "post_attention_layernorm": norm(),
            "self_attn": parallel.PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": Shard(1)},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            "mlp": parallel.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        }
        for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
            plan[name] = parallel.ColwiseParallel()
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            plan[name] = parallel.RowwiseParallel(output_layouts=Shard(1))
        parallel.parallelize_module(layer, mesh, plan)
    for name, layer in net.named_modules():
        if name.endswith("norm"):
            layer.register_forward_hook(lambda _, __, output: output.bfloat16())


def _attend_by_heads(net, group):
    import transformers

    ranks = group.size()

    def swap(x):
        return all_to_all_single_autograd(x.contiguous(), None, None, group)

    def attention(_, query, key, value, *__, **___):
        """For one row."""
        key, value = (x.repeat_interleave(ranks // x.shape[1], 1) if x.shape[1] < ranks else x for x in (key, value))
        inputs = [swap(x[0].unflatten(0, (ranks, -1)).transpose(1, 2)).flatten(0, 1) for x in (query, key, value)]
        heads = F.scaled_dot_product_attention(
            *(x.transpose(0, 1)[None] for x in inputs), is_causal=True, enable_gqa=True
        )
        return swap(heads[0].transpose(0, 1).unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)[None], None

    transformers.AttentionInterface.register("ulysses", attention)
    net.config._attn_implementation = "ulysses"
