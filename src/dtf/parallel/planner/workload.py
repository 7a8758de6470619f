"""The work of a training step: an example batch, its costs, and which layouts can run it."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dtf.comm import compat
from dtf.comm.batches import count_samples
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.expert.expert_list import ExpertList
from dtf.parallel.options import Auto, Layout, LayoutError
from dtf.parallel.parallel_plan import ParallelPlan
from dtf.parallel.pipeline.auxiliary import ROUTER_LOGITS
from dtf.parallel.planner.costs import Cost, by_use
from dtf.parallel.planner.estimate import Cluster, Workload
from dtf.parallel.planner.profile import profile
from dtf.parallel.planner.stages import Stage, is_encoder_decoder, stages_of
from dtf.parallel.split_checks import collected

_LENGTHS = ("max_position_embeddings", "n_positions", "context", "block_size", "max_seq_len")
_LONGEST_GUESS = 4096
#: T5 has relative positions, so its configuration has no length. This is the one that it was trained on.
_T5_LENGTH = 512


def token_length(module: nn.Module) -> int | None:
    """A language model's sequence length from its configuration, up to 4,096; None if that gives none."""
    lengths = (getattr(getattr(module, "config", None), name, None) for name in _LENGTHS)
    default = _T5_LENGTH if is_encoder_decoder(module) else None
    return next((min(length, _LONGEST_GUESS) for length in lengths if isinstance(length, int)), default)


def token_example(module: nn.Module, rows: int, length: int, target_length: int | None = None) -> Any:
    """A language model's arguments for one micro-batch."""
    tokens = torch.zeros(rows, length, dtype=torch.long, device="cpu")
    if is_encoder_decoder(module):
        return {"input_ids": tokens, "decoder_input_ids": tokens.new_zeros(rows, target_length or length)}
    return tokens


def make_workload(module: nn.Module, options: Auto, dtype: torch.dtype | None, cluster: Cluster) -> Workload:
    """What `options` says of a step. The model is profiled when a layout first needs that."""
    example = options.example
    if example is None and (length := token_length(module)):
        example = token_example(module, 1, length)
    keywords = dict(example) if isinstance(example, Mapping) else {}
    # An encoder-decoder model's blocks seldom pass the check of a split sequence.
    splits_sequences = not is_encoder_decoder(module) and not collected(module, keywords)
    known: dict[tuple[int, ...], list[Stage]] = {}

    @functools.cache
    def measure(*, without_positions: bool, **settings: bool) -> list[Cost]:
        given = {name: keywords[name] for name in keywords if name != "position_ids"} if without_positions else example
        on_gpu = cluster.device.is_gpu
        try:
            if given is not None:
                return profile(module, given, dtype, on_gpu=on_gpu, chunked_loss=options.chunked_loss, **settings)
        except UsageError:
            if options.example is not None or options.chunked_loss:
                raise
        return _without_activations(module, dtype, settings["mixed_precision"])

    def divide(layout: Layout) -> list[Stage]:
        try:
            with compat.DisableTorchFunction():  # dtf records every use of a tensor on the meta device, which is slow.
                plan = ParallelPlan(module, layout)
        except LayoutError:
            return []
        if not _can_train(module, plan, keywords, dtype):
            return []
        has_context = layout.sizes["context"] > 1
        costs = measure(
            without_positions=has_context and "position_ids" in keywords,  # It keeps documents apart without a mask.
            mixed_precision=bool(layout.sharded.mixed_precision),
            divides_experts=plan.experts is not None,
        )
        if has_context and not any(cost.attention for cost in costs):
            return []
        with compat.DisableTorchFunction():
            splits = splits_sequences and plan.sequence is not False
            return stages_of(module, plan, costs, splits_sequences=splits, chunked_loss=options.chunked_loss)

    def stages(layout: Layout) -> list[Stage]:
        sizes = layout.sizes
        key = sizes["tensor"], sizes["pipeline"], sizes["expert"], min(sizes["sharded"], 2), min(sizes["context"], 2)
        if key not in known:
            known[key] = divide(layout)
        return known[key]

    samples = 1 if example is None else count_samples(example) or 1
    micro_batches = math.ceil(options.batch_size / samples) if options.batch_size else cluster.ranks
    return Workload(module, stages, micro_batches, dtype)


def _can_train(module: nn.Module, plan: ParallelPlan, keywords: dict[str, Any], dtype: torch.dtype | None) -> bool:
    """Whether the layout allows a call with these keywords, which would else show only in the first step."""
    sizes = plan.layout.sizes
    if plan.experts is not None:
        # The ranks take turns at the experts of a plain ModuleList, at a cost that depends on the model's own loop.
        is_routed = all(found.is_stacked or isinstance(found.module, ExpertList) for found in plan.experts.sets)
        if not is_routed or dtype == torch.float16:
            return False
    if sizes["context"] > 1 and collected(module, keywords):
        return False
    return sizes["pipeline"] == 1 or not collected(module, keywords | {ROUTER_LOGITS: False})


def _without_activations(module: nn.Module, dtype: torch.dtype | None, mixed_precision: bool) -> list[Cost]:
    """The costs of a model that has not been run: those of its gradients, and of one token."""
    stack = dict(blocks.main_stack(module))
    costs = {name: Cost(name) for name in ("", *stack)}
    for name, parameter in module.named_parameters():
        cost, flops = costs[blocks.enclosing(name, stack) or ""], 2 * parameter.numel()
        cost.flops, cost.backward_flops = cost.flops + flops, cost.backward_flops + 2 * flops
        cost.float32_flops += flops if dtype is None and parameter.element_size() > 2 else 0
        if parameter.requires_grad:
            cost.gradients += 2 * parameter.numel() if mixed_precision else parameter.nbytes
            cost.backward = by_use(gradient=cost.gradients)[None]
    return list(costs.values())
