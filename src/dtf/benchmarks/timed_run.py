"""One model's speed at this job's size, on random tokens. `dtf benchmark scaling` launches this."""

import json
import sys
import time
from functools import partial
from typing import Any

import torch

import dtf
from dtf.benchmarks import models
from dtf.benchmarks.scaling import RESULT
from dtf.metrics import gauges
from dtf.parallel.flops import token_cost
from dtf.parallel.planner.choice import spelled
from dtf.parallel.planner.workload import token_length

#: These steps are not timed: they compile, connect and fill the allocator's cache.
_WARM_STEPS = 4


def main(settings: dict[str, Any]) -> None:
    """On every rank: trains for some steps, and leaves the speed, MFU and memory in the run's directory."""
    world = dtf.init()
    on_gpu = world.device.type != "cpu"
    with torch.device("meta"):
        net = getattr(models, settings["model"].replace("-", "_"))()
    length, cost, micro_batch_size = token_length(net), token_cost(net), settings["micro_batch_size"]
    assert length and cost
    batch_size = micro_batch_size * settings["micro_batches"] * world.size
    tokens = torch.randint(models.vocabulary(net), (batch_size, length))
    inputs = partial(models.inputs, net)
    auto = dtf.Auto(example=inputs(tokens[:micro_batch_size]), batch_size=batch_size, kinds=("data", "sharded"))
    half = "bf16" if world.device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    model = dtf.DistributedModel(
        net, settings["parallelism"] or auto, settings["compression"], half if on_gpu else None, compile=on_gpu
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    options = {"batch_size": batch_size, "micro_batch_size": micro_batch_size, "clip_norm": 1.0}
    steps = _WARM_STEPS + settings["steps"]
    run = dtf.Run(tokens, model, optimizer, steps=steps, checkpoint_every=steps + 1, **options)
    times = []
    for step in run:
        step.forward_backward(models.loss, inputs=inputs)
        optimizer.step()
        optimizer.zero_grad()
        if step.number + 1 in (_WARM_STEPS, steps):
            torch.get_device_module(world.device).synchronize()
            times.append(time.perf_counter())
        if len(times) == 2:
            break  # A loop that is left early saves no checkpoint.
    speed = settings["steps"] * batch_size / dtf.all_reduce(times[1] - times[0], "max")
    peak_flops, memory_bytes = gauges.peak_flops(), gauges.peak_memory_bytes()
    result = {
        "parallelism": spelled(model._parallel_state.layout),
        "samples_per_second": speed,
        "tokens_per_second": speed * length,
        "mfu": peak_flops and speed * length * (cost.flops + cost.pair_flops * length) / peak_flops / world.size,
        "memory_bytes": dtf.all_reduce(memory_bytes, "max"),
    }
    if world.rank == 0:
        (run.directory / RESULT).write_text(json.dumps(result))


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except dtf.DtfError as failure:
        sys.exit(str(failure))
