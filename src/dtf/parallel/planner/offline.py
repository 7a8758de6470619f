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
from dtf.errors import UsageError
from dtf.parallel.blocks import count_parameters
from dtf.parallel.options import Auto
from dtf.parallel.planner.choice import rank_layouts, spelled, token_length
from dtf.parallel.planner.estimate import Cluster


def plan(flags: Any) -> dict[str, Any]:
    """Build the model that the command's `flags` name on the meta device, and rank its layouts."""
    if flags.device.lower() not in DEVICES:
        raise UsageError(f"--device takes {', '.join(DEVICES)}. For another, name a similar one and give --memory.")
    with torch.device("meta"):
        module = _build(flags.model)
    if flags.input_shape:
        example = torch.empty(flags.micro_batch_size, *flags.input_shape, device="meta")
    elif length := flags.length or token_length(module):
        example = torch.empty(flags.micro_batch_size, length, dtype=torch.long, device="meta")
    else:
        raise UsageError("Say what a sample is: --length for tokens, or --input-shape such as 3x224x224.")
    device = DEVICES[flags.device.lower()]
    device = replace(device, memory_gib=flags.memory or device.memory_gib)
    cluster = Cluster(device, flags.nodes * flags.gpus, flags.gpus, flags.network / 8 / flags.gpus)
    dtype = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[flags.precision]
    ranking = rank_layouts(module, Auto(example=example, batch_size=flags.batch_size), dtype, cluster)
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
    parameters = count_parameters(module)
    return {"parameters": parameters, "sample": list(example.shape[1:]), "layouts": layouts, "reason": ranking.reason()}


def _build(name: str) -> nn.Module:
    source, _, function = name.rpartition(":")
    if not source:
        return _from_transformers(name)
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
        module: nn.Module = kind(config) if kind else transformers.AutoModelForCausalLM.from_config(config)
    except (OSError, ImportError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f"{name} is neither FILE.py:FUNCTION nor a model that Transformers finds: {reason}.") from None
    return module.float()
