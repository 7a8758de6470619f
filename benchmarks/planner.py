"""The planner's step times beside real ones, on two hosts with shaped links. It needs root.

The planner is told the link's rate, and the device's speed as one plain process shows it in the same turns.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from common import header, on_links, row, spread, timed_in_turns

import dtf
from dtf.cluster.device_specs import DEVICES
from dtf.examples.transformer import GPT, Config
from dtf.parallel.planner.choice import rank_layouts
from dtf.parallel.planner.estimate import Cluster

KINDS = ("data", "sharded", "tensor", "pipeline", "context")
MODELS = {"3M": (Config(4, 4, 256, 128), 4, 2), "13M": (Config(4, 8, 512, 64), 2, 1)}


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def plain_steps(config, batch_size, micro_batch_size):
    net = GPT(config)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    while True:
        for tokens in torch.randint(256, (batch_size, config.context)).split(micro_batch_size):
            loss_of(net(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def steps_under(kind, config, batch_size, micro_batch_size, folder):
    model = dtf.DistributedModel(GPT(config), kind)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = {"steps": 10**6, "batch_size": batch_size, "micro_batch_size": micro_batch_size}
    run = dtf.Run(torch.randint(256, (1024, config.context)), model, optimizer, directory=folder, **options)
    run._manager.save_policy.in_memory_at = float("inf")  # The planner's step has no snapshot.
    for step in run:
        step.forward_backward(loss_of)
        optimizer.step()
        optimizer.zero_grad()
        yield


def measure(args):
    found, world = {}, dtf.init()
    for name in args.models:
        for kind in KINDS:
            with tempfile.TemporaryDirectory() as folder:
                loops = {"plain": plain_steps(*MODELS[name]), kind: steps_under(kind, *MODELS[name], folder)}
                found[f"{name} {kind}"] = timed_in_turns(
                    {key: loop.__next__ for key, loop in loops.items()}, args.turns, 0.2
                )
                loops[kind].close()
    if world.rank == 0:
        args.report.write_text(json.dumps(found))


def estimate_s(name, kind, ranks, speed, mbit):
    """`speed` multiplies the figures of the planner's CPU."""
    (config, batch_size, micro_batch_size), cpu = MODELS[name], DEVICES["cpu"]
    device = replace(cpu, tflops_fp32=speed * cpu.tflops_fp32, memory_gb_s=speed * cpu.memory_gb_s)
    example = torch.zeros(micro_batch_size, config.context, dtype=torch.long)
    with torch.device("meta"):
        options, net = dtf.Auto(example=example, batch_size=batch_size, kinds=[kind]), GPT(config)
    ranking = rank_layouts(net, options, None, Cluster(device, ranks, 1, mbit / 8000))
    return next(
        estimate.step_s for estimate in ranking.estimates if not estimate.layout.sharded.activation_checkpointing
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, nargs="+", default=[1000, 300])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.report:
        return measure(args)
    results = on_links(args.mbit)
    header("", "Measured, s", "Estimate, s", "Error")
    for mbit, found in results.items():
        for key, times in found.items():
            name, kind = key.split()
            estimate = estimate_s(name, kind, 2, estimate_s(name, "data", 1, 1, mbit) / median(times["plain"]), mbit)
            error = estimate / median(times[kind]) - 1
            row(f"{mbit:,} Mbit/s, {name}, {kind}", spread(times[kind], 2), f"{estimate:.2f}", f"{error:+.0%}")
    return None


if __name__ == "__main__":
    main()
