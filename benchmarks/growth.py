"""Time and memory at the usual size and at ten times that, in each way in which a job or a pool can grow.

A second table counts the control messages of a step at several numbers of ranks.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median

import psutil
import torch
from common import ROOT, header, row
from pool import add_past, peak_mb, pool

sys.path.insert(0, str(ROOT))
import dtf
from dtf.examples.transformer import GPT, Config
from tests.lab import control_traffic, simulated
from tests.lab.soak import soak

MB = 1e6


class Timer(dict):
    def __init__(self):
        super().__init__()
        self._at = time.perf_counter()

    def lap(self, name):
        self[name], self._at = time.perf_counter() - self._at, time.perf_counter()


def train(net, data, parallelism, steps, folder, timer):
    model = dtf.DistributedModel(net, parallelism)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in dtf.Run(data, model, optimizer, steps=steps, batch_size=2, directory=folder):
        if step.number == 0:
            timer.lap("to start, s")
        step.forward_backward(lambda output, _: output.square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if step.number in (0, steps - 1):
            timer.lap(f"{steps - 1} more steps, s" if step.number else "the first step, s")
    timer.lap("to save, s")


def parameters(layers, parallelism, folder):
    tokens = torch.zeros(8, 16, dtype=torch.long)
    train(GPT(Config(1, 4, 256, 16)), tokens, parallelism, 1, f"{folder}/warm", Timer())
    before, timer = peak_mb(psutil.Process()), Timer()
    with torch.device("meta"):
        net = GPT(Config(layers, 4, 256, 16))
    train(net, tokens, parallelism, 3, f"{folder}/run", timer)
    return {**timer, "memory, MB": peak_mb(psutil.Process()) - before}


class Samples:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.randn(8)


def samples(count, folder):
    train(torch.nn.Linear(8, 1), Samples(count), "data", 1000, folder, timer := Timer())
    return {
        "1,000 steps, s": timer["the first step, s"] + timer["999 more steps, s"],
        "memory, MB": peak_mb(psutil.Process()),
    }


def on_two_ranks(fn, *args):
    with tempfile.TemporaryDirectory() as folder:
        return dtf.spawn(fn, *args, folder)


def steps():
    with tempfile.TemporaryDirectory() as folder:
        seen = dtf.spawn(soak, folder, 100_000, (10_000, 100_000))
    return [
        {"in all, s": seconds, "memory, MB": size / MB, "open files": files} for seconds, size, files in seen.values()
    ]


def small_gpt():
    return GPT(Config(2, 4, 32, 16))


def host_work(ranks):
    report = simulated.train(small_gpt, ranks, "data", 1, has_data=True)
    return {
        "to start, s": report.build_s,
        "memory, MB": peak_mb(psutil.Process()),
    }


def ranks(count):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        return processes.submit(host_work, count).result()


def jobs(count):
    def milliseconds(call):
        return 1000 * median(timeit.repeat(call, number=1, repeat=21))

    with pool() as (made, room):
        (first := room.pool.submit("true")).cancel()
        made.kill()
        add_past(made, first.id, count)
        timer = Timer()
        made.up()
        timer.lap("to start the server, s")
        timer["to list jobs, ms"] = milliseconds(room.pool.jobs)
        timer["to submit and cancel, ms"] = milliseconds(lambda: room.pool.submit("true").cancel())
        return {**timer, "memory, MB": peak_mb(made.process)}


def tenfold(measure, usual):
    return [measure(usual), measure(10 * usual)]


WAYS = {
    "data": ("9.5M parameters, data", lambda: tenfold(lambda size: on_two_ranks(parameters, size, "data"), 12)),
    "sharded": (
        "9.5M parameters, sharded",
        lambda: tenfold(lambda size: on_two_ranks(parameters, size, "sharded"), 12),
    ),
    "samples": ("100M samples", partial(tenfold, partial(on_two_ranks, samples), 10**8)),
    "steps": ("10,000 steps", steps),
    "ranks": ("64 ranks", partial(tenfold, ranks, 64)),
    "jobs": ("1,000 stored jobs", partial(tenfold, jobs, 1000)),
}


def control_messages(sizes):
    header("Ranks", "Messages", "Bytes", "Messages with no relays", "Bytes with no relays")
    for size in sizes:
        counts = [*control_traffic.busiest(size), *control_traffic.busiest(size, fan_out=size)]
        row(f"{size:,}", *(f"{count:,.0f}" for count in counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WAYS, "control"], default=[*WAYS, "control"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 32, 128, 512], help="for the control messages")
    options = parser.parse_args()
    if names := [name for name in options.only if name in WAYS]:
        header("", "Usual", "At ten times", "Growth")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for title, measure in map(WAYS.get, names):
            usual, large = measure()
            for what, value in usual.items():
                digits = 2 if value < 10 and isinstance(value, float) else 0
                row(
                    f"{title}: {what}",
                    f"{value:,.{digits}f}",
                    f"{large[what]:,.{digits}f}",
                    f"{large[what] / value:.1f}x",
                )
        if "control" in options.only:
            control_messages(options.ranks)


if __name__ == "__main__":
    main()
