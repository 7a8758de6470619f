"""Codecs on slow links, beside stock DDP and torch's own hooks. It makes two hosts in namespaces, and so needs root.

A slow run is not sat through: its time to a loss is the steps that it takes on a fast link, times its measured step
on the slow one.
"""

import argparse
import functools
import json
import math
import sys
import time
from pathlib import Path
from statistics import median

from common import header, on_links, row, spread
from tasks import GPTS, Trainer, best_rate

import dtf

TITLES = {
    "ddp": "DDP",
    "ddp:fp16": "DDP, fp16 hook",
    "ddp:powersgd:2": "DDP, PowerSGD hook, rank 2",
    "ddp:powersgd:8": "DDP, PowerSGD hook, rank 8",
    "dtf": "dtf, exact",
    "dtf:True": "dtf, True",
    "dtf:bf16": "dtf, bf16",
    "dtf:int8": "dtf, int8",
    "dtf:int4": "dtf, int4",
    "dtf:powersgd": "dtf, powersgd",
    "dtf:sparse": "dtf, sparse",
}
RACERS = ["dtf:sparse", "dtf:int8", "ddp:fp16", "ddp:powersgd:2", "ddp:powersgd:8"]
WARM_STEPS, TURN_S, EVALUATE_EVERY = 3, 0.5, 25


def sent_bytes():
    dtf.barrier()
    return int(Path("/sys/class/net/wire0/statistics/tx_bytes").read_text())


def time_steps(args):
    """On each host. The contenders take turns, so that a machine whose speed drifts treats them alike."""
    trainers = {name: Trainer(name, args.model, args.batch_size, 1e-3) for name in args.contenders}
    found = {name: {"seconds": [], "bytes": []} for name in trainers}
    for name, trainer in trainers.items():
        for _ in range(WARM_STEPS):
            started = time.perf_counter()
            trainer.step()
        found[name]["steps"] = dtf.broadcast(math.ceil(TURN_S / (time.perf_counter() - started)))
        found[name]["codec"] = str(getattr(trainer.wrapped, "gradient_compression", None) or "exact")
    for turn in range(args.turns):
        for name in list(trainers)[:: -1 if turn % 2 else 1]:
            before, started, steps = sent_bytes(), time.perf_counter(), found[name]["steps"]
            for _ in range(steps):
                trainers[name].step()
            found[name]["bytes"].append((sent_bytes() - before) / steps)
            found[name]["seconds"].append((time.perf_counter() - started) / steps)
    if dtf.init().rank == 0:
        args.report.write_text(json.dumps(found))


def curve(args, name, lr, steps, target=0.0):
    """The held-out loss by step, at a constant rate after a warm-up, until it reaches `target`."""
    trainer, losses = Trainer(name, args.model, args.batch_size, lr), {}
    for step in range(1, steps + 1):
        trainer.step(min(step / 100, 1))
        if step % EVALUATE_EVERY == 0:
            losses[step] = trainer.held_out(every=32)[0]
            if losses[step] <= target:
                break
    if trainer.world.rank == 0:
        print(f"{name}, rate {lr}: {losses[max(losses)]:.4f} after {max(losses)} steps", file=sys.stderr)
    return list(losses.items())


def race(args):
    """DDP's best learning rate, and with it each racer's way to the lowest loss that DDP reaches."""
    dense = functools.cache(lambda lr: curve(args, "ddp", lr, args.steps))
    lr, _ = best_rate(lambda lr: min(loss for _, loss in dense(lr)), args.lr)
    target = min(loss for _, loss in dense(lr))
    curves = {name: curve(args, name, lr, 3 * args.steps // 2, target) for name in RACERS}
    for name in (name for name in RACERS if "powersgd" in name):  # Like sparse updates, it may want longer steps.
        other = curve(args, name, 2 * lr, curves[name][-1][0], target)
        curves[name] = min(curves[name], other, key=lambda curve: (curve[-1][1] > target, curve[-1][0], curve[-1][1]))
    return {
        "of": [args.model, args.batch_size, args.steps],
        "lr": lr,
        "target": target,
        "curves": {"ddp": dense(lr), **curves},
    }


def print_speeds(results):
    slowest = results[min(results)]
    header("", "kB a step", *(f"{mbit:,} Mbit/s" for mbit in results))
    for name in slowest:
        cells = []
        for found in results.values():
            seconds, first = median(found[name]["seconds"]), median(next(iter(found.values()))["seconds"])
            cells.append(
                f"{1 / seconds:.2f} ({first / seconds:.2f}x){', ' + found[name]['codec'] if 'True' in name else ''}"
            )
        row(TITLES[name], f"{median(slowest[name]['bytes']) / 1000:,.0f}", *cells)
    print("\nCells are steps a second, the median of the turns, and that beside the first row's.")
    for mbit, found in results.items():
        for name in (peer for peer in ("ddp", "ddp:fp16", "dtf") if {peer, "dtf:True"} <= found.keys()):
            pairs = zip(found[name]["seconds"], found["dtf:True"]["seconds"], strict=True)
            print(f"True / {TITLES[name]}, turn by turn at {mbit:,}: {spread((a / b for a, b in pairs), 3)}")


def print_race(raced, step_s):
    print(f"\nTo a held-out loss of {raced['target']:.4f}, at a learning rate of {raced['lr']}:\n")
    print("| | Steps | Seconds | Sooner than DDP |\n| --- | --- | --- | --- |")
    needed = {
        name: next((n for n, loss in curve if loss <= raced["target"]), None) for name, curve in raced["curves"].items()
    }
    for name, points in raced["curves"].items():
        steps, over, under = (needed[name], "", "") if needed[name] else (points[-1][0], "over ", "under ")
        seconds, gain = steps * step_s[name], needed["ddp"] * step_s["ddp"] / (steps * step_s[name])
        print(f"| {TITLES[name]} | {over}{steps:,} | {over}{seconds:,.0f} | {under}{gain:.1f}x |")


def plot(path, results, raced, step_s):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure((11, 4), layout="constrained")
    speeds, losses = figure.subplots(1, 2)
    for name, points in raced["curves"].items():
        style = {"label": TITLES[name], "linestyle": "-" if name.startswith("dtf") else "--"}
        speeds.plot(
            list(results), [1 / median(result[name]["seconds"]) for result in results.values()], marker="o", **style
        )
        losses.plot([step * step_s[name] for step, _ in points], [loss for _, loss in points], **style)
    speeds.set(xscale="log", yscale="log", xlabel="Mbit/s", ylabel="Steps a second")
    speeds.set_xticks(list(results), [f"{mbit:,}" for mbit in results])
    losses.axhline(raced["target"], color="grey", linewidth=0.5)
    losses.set(xscale="log", xlabel=f"Seconds at {min(results)} Mbit/s", ylabel="Held-out loss")
    speeds.legend(frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=GPTS, default="3M")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--mbit", type=int, nargs="+", default=[1000, 100, 20])
    parser.add_argument("--contenders", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--turns", type=int, default=5, help="0 times nothing")
    parser.add_argument("--steps", type=int, default=800, help="DDP's, which set the loss to reach; 0 for no race")
    parser.add_argument("--lr", type=float, default=0.001, help="where the search for DDP's best rate starts")
    parser.add_argument("--curves", type=Path, help="a file that keeps the race's losses for a later call")
    parser.add_argument("--plot", type=Path, help="an image to write")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.report:
        return time_steps(args)
    if args.steps and not {"ddp", *RACERS} <= set(args.contenders):
        parser.error("The race needs all of its contenders. Add --steps 0.")

    raced = json.loads(args.curves.read_text()) if args.curves and args.curves.exists() else None
    if raced and raced["of"] != [args.model, args.batch_size, args.steps]:
        parser.error(f"{args.curves} is of another model, batch or number of steps. Name another file.")
    raced = args.steps and (raced or dtf.spawn(race, args))
    if raced and args.curves:
        args.curves.write_text(json.dumps(raced))
    if args.turns:
        results = on_links(args.mbit)
        print(f"GPT {args.model}, {args.batch_size} sequences of {GPTS[args.model].context} bytes a step\n")
        print_speeds(results)
        step_s = {name: median(result["seconds"]) for name, result in results[min(results)].items()}
        if raced:
            print_race(raced, step_s)
        if raced and args.plot:
            plot(args.plot, results, raced, step_s)
    return None


if __name__ == "__main__":
    main()
