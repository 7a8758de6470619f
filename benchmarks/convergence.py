"""Does a codec keep the loss? Real ranks train one model with each, from the same seeds.

Exact gradients get the learning rate that is best for them, and every codec gets that same rate.
"""

import argparse
import functools
import math
import sys
import tempfile
from statistics import mean

from tasks import Trainer, best_rate

import dtf

CODECS = ["bf16", "int8", "int4", "powersgd", "sparse"]
#: The batch, the steps, and the first rate to try.
RECIPES = {"tiny": (32, 1500, 0.004), "3M": (32, 1500, 0.002), "cnn": (64, 1500, 0.004)}


def train(args, codec, lr, seed):
    """The held-out loss and accuracy, and the bytes that a rank sends in a step."""
    trainer = Trainer(f"dtf:{codec}" if codec else "dtf", args.model, args.batch_size, lr, seed)
    with dtf.History(f"{args.folder}/{codec} {lr} {seed}") as history:
        for step in range(args.steps):
            trainer.step(min((step + 1) / 100, 1) * (0.55 + 0.45 * math.cos(math.pi * step / args.steps)))
            history.log(step, lr=lr)
    loss, accuracy = trainer.held_out()
    if trainer.world.rank == 0:
        print(f"{codec or 'exact'}, rate {lr}, seed {seed}: {loss:.4f}", file=sys.stderr)
    return (
        loss,
        accuracy,
        dtf.broadcast(mean(record["bytes_sent"] for record in history) if trainer.world.rank == 0 else None),
    )


def compare(args):
    dtf.get_logger().setLevel("WARNING")
    result = functools.cache(functools.partial(train, args))
    lr, tried = best_rate(lambda lr: result(None, lr, 0)[0], args.lr)
    return lr, tried, {codec: [result(codec, lr, seed) for seed in range(args.seeds)] for codec in [None, *args.codecs]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=RECIPES, default="tiny", help="a GPT on text, or a CNN on Fashion-MNIST")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--codecs", nargs="+", default=CODECS)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lr", type=float, help="where the search for the best rate starts")
    parser.set_defaults(**dict(zip(("batch_size", "steps", "lr"), RECIPES[parser.parse_args().model], strict=True)))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as args.folder:
        lr, tried, results = dtf.spawn(compare, args, n=args.ranks)

    print(f"{args.model}, {args.ranks} ranks, {args.steps} steps of {args.batch_size} samples, learning rate {lr}")
    print("Exact gradients on seed 0:", ", ".join(f"{loss:.4f} at {rate}" for rate, loss in tried.items()), end="\n\n")
    print("| Codec | Fewer bytes | Held-out loss, by seed | Mean, beside exact | Accuracy |\n" + "| --- " * 5 + "|")
    exact_loss, _, exact_bytes = map(mean, zip(*results[None], strict=True))
    for codec, runs in results.items():
        loss, accuracy, sent = map(mean, zip(*runs, strict=True))
        losses = ", ".join(f"{run[0]:.4f}" for run in runs)
        cells = (
            codec or "exact",
            f"{exact_bytes / sent:.1f}x",
            losses,
            f"{loss / exact_loss - 1:+.2%}",
            f"{accuracy:.1%}",
        )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
