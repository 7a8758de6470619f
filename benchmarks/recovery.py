"""What `kill -9` of a rank costs: dtf, beside torchrun with a hand-written resume.

First both save after every step, so that only the restart shows. Then they are killed once a minute: dtf with its
defaults, and the peer saving every 50 steps, which is about as often.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from common import spread
from turns import SETTLE_S

HERE = Path(__file__).absolute()
LAUNCHERS = {
    "dtf": "dtf launch -n 2 --max-restarts 1000",
    "dtf --no-warm": "dtf launch -n 2 --max-restarts 1000 --no-warm",
    "torchrun": "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=1000",
}


class Step(NamedTuple):
    number: int
    pid: int
    at: float
    #: The step of the newest snapshot.
    snapshot: int


def report(step):
    if os.environ["RANK"] == "1":
        folders = Path(os.environ.get("DTF_SNAPSHOTS", "none")).glob("*/step-*")
        snapshot = max((int(folder.name[5:]) for folder in folders), default=0)
        print(json.dumps([step, os.getpid(), time.monotonic(), snapshot]), flush=True)


def set_up():
    import torch

    from dtf.examples.transformer import GPT, SIZES

    torch.manual_seed(0)
    net, tokens = GPT(SIZES["tiny"]), torch.randint(256, (4096, 65))
    return net, torch.optim.AdamW(net.parameters()), torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])


def under_dtf(every):
    import dtf

    net, optimizer, data = set_up()
    for step in dtf.Run(data, dtf.DistributedModel(net), optimizer, steps=10**6, batch_size=8, checkpoint_every=every):
        step.forward_backward(lambda loss, _: loss, inputs=lambda batch: batch)
        optimizer.step()
        optimizer.zero_grad()
        report(step.number)


def by_hand(every):
    import torch
    import torch.distributed as dist

    # Without a prefix, a restart meets the addresses of the attempt before.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    (net, optimizer, data), first = set_up(), 0
    if Path("state.pt").exists():
        weights, moments, first = torch.load("state.pt")
        net.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    model = torch.nn.parallel.DistributedDataParallel(net)
    for step in range(first, 10**6):
        start = (8 * step + 4 * rank) % len(data)
        model(*data[start : start + 4]).backward()
        optimizer.step()
        optimizer.zero_grad()
        report(step)
        if rank == 0 and (step + 1) % every == 0:
            torch.save([net.state_dict(), optimizer.state_dict(), step + 1], "state.new")
            Path("state.new").replace("state.pt")


@contextmanager
def job(name, *words):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        command = [sys.executable, "-m", *LAUNCHERS[name].split(), HERE, "--as", name, *words]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                yield (Step(*json.loads(line)) for line in process.stdout)
            finally:
                process.terminate()


def recoveries(name, kills):
    """The seconds from each kill to the end of a step that had not been taken before."""
    found, victim, killed_at, due, furthest = [], None, None, None, -1
    with job(name, "--every", "1") as steps:
        for step, pid, at, _ in steps:
            if killed_at is not None and pid != victim and step > furthest:
                found.append(at - killed_at)
                killed_at, due = None, at + 1
            due, furthest = due or at + SETTLE_S, max(furthest, step)
            if len(found) == kills:
                return found
            if killed_at is None and at > due:
                victim, killed_at = pid, time.monotonic()
                os.kill(victim, signal.SIGKILL)
    sys.exit(f"{name} ended by itself.")


def kill_each_minute(name, minutes):
    """The steps of those minutes, each of which has a kill in its middle."""
    taken, kills = [], 0
    with job(name) as steps:
        began_at = next(steps).at + SETTLE_S
        for step in (step for step in steps if step.at > began_at):
            taken.append(step)
            if step.at > began_at + 60 * minutes:
                return taken
            if step.at > began_at + 60 * kills + 30:
                os.kill(step.pid, signal.SIGKILL)
                kills += 1
    sys.exit(f"{name} ended by itself.")


def throughput(steps):
    """Beside the same job's speed between the kills, which a drift in the machine's speed changes alike."""
    unbroken_s = mean(after.at - before.at for before, after in pairwise(steps) if before.pid == after.pid)
    return (steps[-1].number - steps[0].number) * unbroken_s / (steps[-1].at - steps[0].at)


def snapshot_costs(steps):
    """For each snapshot, how much longer the five steps around it took than the ten beside those."""
    costs = []
    for index in range(8, len(steps) - 8):
        if steps[index].snapshot > steps[index - 1].snapshot and steps[index - 8].pid == steps[index + 7].pid:
            first, start, end, last = (steps[index + offset].at for offset in (-8, -3, 2, 7))
            costs.append(end - start - (start - first + last - end) / 2)
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5, help="for the time of a restart")
    parser.add_argument("--minutes", type=int, default=2, help="for the throughput")
    parser.add_argument("--as", dest="role", help=argparse.SUPPRESS)
    parser.add_argument("--every", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        return by_hand(args.every or 50) if args.role == "torchrun" else under_dtf(args.every)
    if args.kills:
        results = {name: recoveries(name, args.kills) for name in LAUNCHERS}
        print("| | Seconds to the next new step | Beside torchrun |\n| --- | --- | --- |")
        for name, seconds in results.items():
            print(f"| {name} | {spread(seconds, 2)} | {median(seconds) / median(results['torchrun']):.2f} |")
    for name in ("dtf", "torchrun") if args.minutes else ():
        steps = kill_each_minute(name, args.minutes)
        span_s = steps[-1].at - steps[0].at
        speed = (steps[-1].number - steps[0].number) / span_s
        print(f"{name}, one kill a minute: {throughput(steps):.1%} of its unbroken speed; {speed:.1f} steps a second.")
        if costs := snapshot_costs(steps):
            print(
                f"{len(costs)} snapshots cost {mean(costs) * 1000:.0f} ms each: {sum(costs) / span_s:.2%} of the time."
            )
    return None


if __name__ == "__main__":
    main()
