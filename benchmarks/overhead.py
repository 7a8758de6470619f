"""One model under dtf, under torchrun with hand-written DDP, under Accelerate and under Lightning.

The jobs are started one after the other and then take short turns, so that a machine whose speed
drifts treats them alike. Each ratio is taken within one launch; the table shows medians and ranges.
"""

import argparse
import importlib.util
import os
from statistics import median

from common import header, row, spread
from turns import OURS, launch

from dtf.cluster.devices import find_gpus

TITLES = {"dtf": "dtf", "ddp": "torchrun + DDP", "accelerate": "Accelerate", "lightning": "Lightning"}
TITLES |= {"lean": "dtf, `--max-restarts 0`", "plain": "A plain loop that sends nothing"}
STEPS_PER_TURN = {"mlp": 50, "tiny": 3, "small": 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny", help="a size of the example GPT, or mlp; default: tiny")
    parser.add_argument("--ranks", type=int, default=len(find_gpus(os.environ)) or 2)
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--turns", type=int, help="default: 40, and 25 for mlp")
    args = parser.parse_args()
    args.turns = args.turns or (25 if args.model == "mlp" else 40)
    args.steps_per_turn = STEPS_PER_TURN.get(args.model, 5)
    is_tiny = args.model == "mlp"
    peers = ["ddp", "accelerate", *["lightning"] * bool(is_tiny and importlib.util.find_spec("lightning"))]
    names = ["dtf", *peers, "plain"] if is_tiny else [*OURS, *peers]

    results = [launch(args, number, names, "contenders.py") for number in range(args.launches)]
    print(f"{args.model}, {args.ranks} rank(s): median (range) of {args.launches} launches")
    if is_tiny:
        header("", "Microseconds a step", "Beyond DDP's", "Peak memory of a rank, MiB")
        for name in names:
            added = (
                spread((1e6 / launch[name].speed - 1e6 / launch["ddp"].speed for launch in results), 0)
                if name != "ddp"
                else ""
            )
            step = spread((1e6 / launch[name].speed for launch in results), 0)
            row(TITLES[name], step, added, spread((launch[name].mib for launch in results), 0))
        return
    best = max(peers, key=lambda peer: median(launch[peer].speed for launch in results))
    header("", "Steps a second", "Beside the best peer", "Peak memory of a rank, MiB")
    for name in names:
        ratio = spread((launch[name].speed / launch[best].speed for launch in results), 3) if name in OURS else ""
        row(
            TITLES[name],
            spread((launch[name].speed for launch in results), 2),
            ratio,
            spread((launch[name].mib for launch in results), 0),
        )


if __name__ == "__main__":
    main()
