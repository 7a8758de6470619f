"""From the command to the end of a small GPT's first step, under each launcher and under none."""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack

from common import header, rotated, row, spread
from turns import Job

TITLES = {
    ("dtf", "dtf"): "`dtf launch`",
    ("bare", "dtf"): "The same ranks, started bare",
    ("torchrun", "dtf"): "The same ranks, under torchrun",
    ("bare", "ddp"): "Hand-written DDP, started bare",
    ("torchrun", "ddp"): "Hand-written DDP, under torchrun",
}


def help_seconds():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dtf", "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--launches", type=int, default=7)
    args = parser.parse_args()
    args.model, args.turns, args.steps_per_turn = "tiny", 0, 1
    seconds = {key: [] for key in TITLES}
    for number in range(args.launches):
        for launcher, contender in rotated(TITLES, number):
            with ExitStack() as stack:
                seconds[launcher, contender].append(Job(launcher, "contenders.py", contender, args, stack).start_s)
    header("", "Seconds", "`dtf launch` takes longer by, s", "`dtf launch` beside it")
    for key, theirs in seconds.items():
        pairs = list(zip(seconds["dtf", "dtf"], theirs, strict=True))
        beside = spread((a - b for a, b in pairs), 2), spread((a / b for a, b in pairs), 2)
        row(TITLES[key], spread(theirs, 2), *(cell * (key[0] != "dtf") for cell in beside))
    print(f"\ndtf --help: {spread((help_seconds() for _ in range(10)), 3)} s")


if __name__ == "__main__":
    main()
