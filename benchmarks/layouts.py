"""Each layout's speed under dtf, beside hand-written FSDP2, DTensor and pipelining code, as overhead.py measures it."""

import argparse
import os

from common import header, row, spread
from turns import launch

from dtf.cluster.devices import find_gpus

PEERS = {"sharded": "FSDP2", "tensor": "DTensor", "pipeline": "Schedule1F1B"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(PEERS))
    parser.add_argument("--ranks", type=int, default=len(find_gpus(os.environ)) or 2)
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--turns", type=int, default=30)
    args = parser.parse_args()
    args.steps_per_turn = 1
    header("Layout", "Hand-written peer", "dtf, steps a second", "Peer, steps a second", "dtf / peer")
    for kind in args.kinds:
        args.model = kind
        results = [launch(args, number, ("dtf", "peer"), "layout_contenders.py") for number in range(args.launches)]
        ours, theirs = ([result[name].speed for result in results] for name in ("dtf", "peer"))
        ratios = spread((mine / other for mine, other in zip(ours, theirs, strict=True)), 3)
        row(kind, PEERS[kind], spread(ours, 2), spread(theirs, 2), ratios)


if __name__ == "__main__":
    main()
