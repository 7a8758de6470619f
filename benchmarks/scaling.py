"""For clusters that are not at hand: the planner's predictions, and one rank's memory in a simulated job of 64."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from common import ROOT, header, row

sys.path.insert(0, str(ROOT))
import dtf
from dtf.benchmarks import models
from dtf.benchmarks.scaling import MODELS
from dtf.cluster.device_specs import DEVICES
from dtf.parallel.planner.choice import rank_layouts, spelled
from dtf.parallel.planner.estimate import Cluster
from dtf.parallel.planner.workload import token_length
from tests.lab import simulated

#: With the ranks that the efficiency is beside.
ROWS = [("gpt2-xl", 8, 1), ("gpt2-xl", 64, 1), ("llama-7b", 64, 8)]


def ranking(name, ranks, device, gbit):
    """As `dtf benchmark scaling` would train it, on machines of eight."""
    with torch.device("meta"):
        net = getattr(models, name.replace("-", "_"))()
    tokens = torch.zeros(MODELS[name].micro_batch_size, token_length(net), dtype=torch.long)
    options = dtf.Auto(
        example=models.inputs(net, tokens), batch_size=2 * len(tokens) * ranks, kinds=("data", "sharded")
    )
    return rank_layouts(net, options, torch.bfloat16, Cluster(DEVICES[device], ranks, min(ranks, 8), gbit / 64))


def predictions(args):
    header("Prediction", "Samples a second", "Efficiency", "Layout")
    for device in args.devices:
        for name, ranks, fewer in ROWS:
            best, base = (ranking(name, size, device, args.network).best for size in (ranks, fewer))
            speed = 2 * MODELS[name].micro_batch_size * ranks / best.step_s
            efficiency = f"{base.step_s / best.step_s:.0%}" + f" of {fewer}" * (fewer > 1)
            row(f"{name}, {ranks} {device.upper()}", f"{speed:,.0f}", efficiency, f"`{spelled(best.layout)}`")


def memory():
    header(
        "LLaMA-7B, one of 64 ranks", "Building, GB", "Between steps, GB", "Training, GB", "The planner's estimate, GB"
    )
    estimates = ranking("llama-7b", 64, "h100", 400).estimates
    for data, shards, again in ((1, 64, False), (8, 8, False), (1, 64, True)):
        layout = [dtf.Data(data), dtf.Sharded(shards, mixed_precision=True, activation_checkpointing=again)]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            report = pool.submit(
                simulated.train, models.llama_7b, 64, layout, MODELS["llama-7b"].micro_batch_size
            ).result()
        (chosen,) = (
            estimate
            for estimate in estimates
            if (estimate.layout.sharded.size, estimate.layout.sharded.activation_checkpointing) == (shards, again)
        )
        sizes = report.building, report.resting, report.training, chosen.peak
        row(f"`{spelled(chosen.layout)}`", *(f"{size / 1e9:.1f}" for size in sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="*", choices=DEVICES, default=["a100", "h100"])
    parser.add_argument("--network", type=float, default=400, help="of each machine, in Gbit/s")
    predictions(parser.parse_args())
    memory()


if __name__ == "__main__":
    main()
