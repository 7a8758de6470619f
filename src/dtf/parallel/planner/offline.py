"""`dtf plan`: a ranking for a model and a cluster that are only described."""

import importlib
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf.cluster.device_specs import DEVICES
from dtf.comm.batches import tensors_in
from dtf.errors import UsageError
from dtf.parallel.blocks import count_parameters, is_transformers
from dtf.parallel.options import Auto
from dtf.parallel.planner.choice import rank_layouts, spelled
from dtf.parallel.planner.estimate import Cluster
from dtf.parallel.planner.stages import is_encoder_decoder
from dtf.parallel.planner.workload import token_example, token_length


def plan(flags: Any) -> dict[str, Any]:
    """Build the model that the command's `flags` name on the meta device, and rank its layouts."""
    if flags.device.lower() not in DEVICES:
        raise UsageError(f"--device takes {', '.join(DEVICES)}. For another, name a similar one and give --memory.")
    dtype = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[flags.precision]
    with torch.device("meta"):
        module = _build(flags.model, dtype if flags.lora else None)
        if flags.lora:
            module = _with_lora(module, flags.lora_rank)
    example = _example(module, flags)
    device = DEVICES[flags.device.lower()]
    device = replace(device, memory_gib=flags.memory or device.memory_gib)
    cluster = Cluster(device, flags.nodes * flags.gpus, flags.gpus, flags.network / 8 / flags.gpus)
    options = Auto(example=example, batch_size=flags.batch_size, chunked_loss=flags.chunked_loss)
    ranking = rank_layouts(module, options, dtype, cluster)
    layouts = [
        {
            "parallelism": spelled(estimate.layout),
            "sizes": estimate.layout.sizes,
            "activation_checkpointing": estimate.layout.sharded.activation_checkpointing,
            "fits": estimate.peak <= ranking.room,
            "state_bytes": round(estimate.state),
            "peak_bytes": round(estimate.peak),
            "step_s": estimate.step_s,
            "waiting_s": estimate.waiting_s,
        }
        for estimate in ranking.estimates
    ]
    return {
        "parameters": count_parameters(module),
        "trained_parameters": sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad),
        "sample": list(tensors_in(example)[0].shape[1:]),
        "layouts": layouts,
        "reason": ranking.reason(),
    }


def _example(module: nn.Module, flags: Any) -> Any:
    if flags.target_length and not is_encoder_decoder(module):
        raise UsageError("--target-length is for an encoder-decoder model, such as T5. Use --length alone.")
    if flags.packed and (flags.input_shape or is_encoder_decoder(module) or not is_transformers(module)):
        raise UsageError("--packed is for a causal language model of Transformers.")
    if flags.input_shape:
        return torch.empty(flags.micro_batch_size, *flags.input_shape, device="meta")
    if not (length := flags.length or token_length(module)):
        raise UsageError("Say what a sample is: --length for tokens, or --input-shape such as 3x224x224.")
    example = token_example(module, flags.micro_batch_size, length, flags.target_length)
    if flags.packed:  # Two documents need the same mask as any other number.
        return {"input_ids": example, "position_ids": (torch.arange(length) % max(1, length // 2)).expand_as(example)}
    return example


def _with_lora(module: nn.Module, rank: int) -> nn.Module:
    try:
        peft = importlib.import_module("peft")
    except ImportError:
        raise UsageError("--lora needs PEFT. Install it with: pip install peft") from None
    try:
        adapted: nn.Module = peft.get_peft_model(module, peft.LoraConfig(r=rank, target_modules="all-linear"))
    except ValueError as error:
        raise UsageError(f"PEFT cannot add LoRA to this model: {error} Add it in a FILE.py:FUNCTION.") from None
    return adapted


def _build(name: str, frozen_dtype: torch.dtype | None) -> nn.Module:
    """A Transformers model is in float32, unless it is to be frozen and has a `frozen_dtype`."""
    source, _, function = name.rpartition(":")
    if not source:
        return _from_transformers(name).to(frozen_dtype or torch.float32)
    sys.path.insert(0, str(Path(source).absolute().parent))
    try:
        names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
        module = names[function]() if function in names else None
    except (OSError, ImportError, TypeError) as error:
        raise UsageError(f"Cannot build {name}: {error}. It must be callable with no arguments.") from None
    if not isinstance(module, nn.Module):
        raise UsageError(f"{source} has no function or class {function} that returns a torch module.")
    return module


def _from_transformers(name: str) -> nn.Module:
    try:
        transformers = importlib.import_module("transformers")
        config = transformers.AutoConfig.from_pretrained(name)
        config.use_cache = False
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        module: nn.Module = kind(config) if kind else auto.from_config(config)
    except (OSError, ImportError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f"{name} is neither FILE.py:FUNCTION nor a model that Transformers finds: {reason}.") from None
    return module
