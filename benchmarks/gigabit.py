"""`gradient_compression=True` between two hosts at 1 Gbit/s, beside stock DDP and torch's fp16 hook. It needs root."""

import argparse
import json
from pathlib import Path

import torch
from common import header, on_links, row, spread, timed_in_turns
from tasks import Trainer

import dtf

PEERS = {"ddp": "DDP", "ddp:fp16": "DDP, fp16 hook"}
WORK = {"mlp": ("MLP, 4.3M parameters, SGD", 8), "3M": ("GPT, 3.3M parameters, AdamW", 2)}


def measure(args):
    found = {}
    for model, (_, batch_size) in WORK.items():
        trainers = {name: Trainer(name, model, batch_size, 1e-3) for name in ("dtf:True", *PEERS, "alone")}
        found[model] = timed_in_turns({name: trainer.step for name, trainer in trainers.items()}, args.turns)
        found[model]["codec"] = str(trainers["dtf:True"].wrapped.gradient_compression or "exact")
    if torch.distributed.get_rank() == 0:
        args.report.write_text(json.dumps(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.report:
        dtf.init()
        return measure(args)
    results = on_links([1000])[1000]
    steps = ["Sending nothing, ms", *(f"{title}, ms" for title in (*PEERS.values(), "dtf"))]
    header("", *steps, "Codec", *(f"Speed beside {peer}" for peer in ("DDP", "the hook")))
    for model, found in results.items():
        times = (spread((1000 * seconds for seconds in found[name]), 0) for name in ("alone", *PEERS, "dtf:True"))
        gains = (spread((a / b for a, b in zip(found[name], found["dtf:True"], strict=True)), 2) for name in PEERS)
        row(WORK[model][0], *times, found["codec"], *gains)
    return None


if __name__ == "__main__":
    main()
