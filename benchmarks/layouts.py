"""Each layout's speed under dtf, beside hand-written FSDP2, DTensor and pipelining code, as overhead.py measures it."""

import argparse
import os

from common import header, row, spread
from turns import OURS, launch

from dtf.cluster.devices import find_gpus

PEERS = {"sharded": "FSDP2", "tensor": "DTensor", "pipeline": "Schedule1F1B"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(PEERS))
    parser.add_argument("--ranks", type=int, default=len(find_gpus(os.environ)) or 2)
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--turns", type=int, default=24)
    args = parser.parse_args()
    args.steps_per_turn = 1
    header("Layout", "Hand-written peer", "Peer's steps a second", "dtf beside it", "With `--max-restarts 0`")
    for kind in args.kinds:
        args.model = kind
        results = [launch(args, number, (*OURS, "peer"), "layout_contenders.py") for number in range(args.launches)]
        ratios = (spread((launch[name].speed / launch["peer"].speed for launch in results), 3) for name in OURS)
        row(kind, PEERS[kind], spread((launch["peer"].speed for launch in results), 2), *ratios)


if __name__ == "__main__":
    main()
