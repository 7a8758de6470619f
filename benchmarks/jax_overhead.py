"""dtf's Run for JAX beside a hand-written loop: the same jitted step, on two processes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dtf.examples import text
from dtf.examples.jax_gpt import loss_of, make_params

BATCH, CONTEXT, WARM_UP = 32, 64, 10
OPTIMIZER = optax.adamw(1e-3)


def make_state():
    params = make_params(2, 4, CONTEXT)
    return params, OPTIMIZER.init(params)


@partial(jax.jit, donate_argnums=0)
def update(state, rows):
    loss, grads = jax.value_and_grad(loss_of)(state[0], rows)
    changes, moments = OPTIMIZER.update(grads, state[1], state[0])
    return (optax.apply_updates(state[0], changes), moments), loss


def by_hand(rows, steps):
    """It logs nothing, and saves nothing."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    jax.distributed.initialize(f"127.0.0.1:{os.environ['MASTER_PORT']}", size, rank)
    mesh, order = Mesh(jax.devices(), ("data",)), np.random.default_rng(0).permutation(len(rows))
    state = jax.jit(make_state, out_shardings=NamedSharding(mesh, PartitionSpec()))()
    for step in range(steps):
        mine = rows[order[step * BATCH : (step + 1) * BATCH][rank::size]]
        state, loss = update(
            state, jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("data")), mine)
        )
        yield loss


def with_dtf(rows, steps):
    import dtf.jax

    for step in (run := dtf.jax.Run(rows, dtf.jax.shard(make_state, dtf.jax.mesh()), steps=steps, batch_size=BATCH)):
        run.state, loss = update(run.state, step.batch)
        step.log(loss=loss)
        yield loss


def rank_main(name, steps):
    times = []
    for number, loss in enumerate(globals()[name](text.rows(text.read([]), CONTEXT)[0], WARM_UP + steps), 1):
        if number in (WARM_UP, WARM_UP + steps):
            loss.block_until_ready()
            times.append(time.perf_counter())
    if jax.process_index() == 0:
        print("result:", steps / (times[1] - times[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        return rank_main(args.rank_of, args.steps)
    from common import spread

    speeds = {"by_hand": [], "with_dtf": []}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(args.runs):
            for name in sorted(speeds, reverse=turn % 2):
                command = [
                    sys.executable,
                    "-m",
                    "dtf",
                    "launch",
                    "-n",
                    "2",
                    __file__,
                    "--rank-of",
                    name,
                    "--steps",
                    str(args.steps),
                ]
                said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
                speeds[name].append(float(said.rpartition("result:")[2].split()[0]))
    print("| | Steps a second |\n| --- | --- |")
    print(f"| By hand | {spread(speeds['by_hand'], 2)} |\n| `dtf.jax.Run` | {spread(speeds['with_dtf'], 2)} |")
    ratios = [ours / theirs for theirs, ours in zip(*speeds.values(), strict=True)]
    print(f"| Ratio, launch by launch | {spread(ratios, 3)} |")
    return None


if __name__ == "__main__":
    main()
