"""From `kill -9` of a rank to the job's next new step: dtf, beside torchrun with a hand-written resume.

Both save after every step, so that no step is taken twice and only the restart shows.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from overhead import spread

HERE = Path(__file__).absolute()
LAUNCHERS = {
    "dtf": "dtf launch -n 2 --max-restarts 1000",
    "dtf --no-warm": "dtf launch -n 2 --max-restarts 1000 --no-warm",
    "torchrun": "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=1000",
}


def report(step):
    if os.environ["RANK"] == "1":
        print(step, os.getpid(), time.monotonic(), flush=True)


def set_up():
    import torch

    from dtf.examples.transformer import GPT, SIZES

    torch.manual_seed(0)
    net, tokens = GPT(SIZES["tiny"]), torch.randint(256, (4096, 65))
    return net, torch.optim.AdamW(net.parameters()), torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])


def under_dtf():
    import dtf

    net, optimizer, data = set_up()
    for step in dtf.Run(data, dtf.DistributedModel(net), optimizer, steps=10**6, batch_size=8, checkpoint_every=1):
        step.forward_backward(lambda loss, _: loss, inputs=lambda batch: batch)
        optimizer.step()
        optimizer.zero_grad()
        report(step.number)


def by_hand():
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
        if rank == 0:
            torch.save([net.state_dict(), optimizer.state_dict(), step + 1], "state.new")
            Path("state.new").replace("state.pt")


@contextmanager
def job(name):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        command = [sys.executable, "-m", *LAUNCHERS[name].split(), HERE, "--as", name]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                yield ((int(step), int(pid), float(at)) for step, pid, at in map(str.split, process.stdout))
            finally:
                process.terminate()


def recoveries(name, args):
    """The seconds from each kill to the end of a step that had not been taken before."""
    found, victim, killed_at, due, furthest = [], None, None, None, -1
    with job(name) as steps:
        for step, pid, at in steps:
            if killed_at is not None and pid != victim and step > furthest:
                found.append(at - killed_at)
                killed_at, due = None, at + args.pause
            due, furthest = due or at + args.settle, max(furthest, step)
            if len(found) == args.kills:
                return found
            if killed_at is None and at > due:
                victim, killed_at = pid, time.monotonic()
                os.kill(victim, signal.SIGKILL)
    sys.exit(f"{name} ended by itself.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--settle", type=float, default=17, help="seconds of training before the first kill")
    parser.add_argument("--pause", type=float, default=1, help="and before each later one")
    parser.add_argument("--as", dest="role", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        return by_hand() if args.role == "torchrun" else under_dtf()
    results = {name: recoveries(name, args) for name in LAUNCHERS}
    print("| | Seconds | Beside torchrun |\n| --- | --- | --- |")
    for name, seconds in results.items():
        print(f"| {name} | {spread(seconds, 2)} | {median(seconds) / median(results['torchrun']):.2f} |")
    return None


if __name__ == "__main__":
    main()
