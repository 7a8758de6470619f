"""Saving and resuming 1 GB of sharded state on four hosts with limited links and disks, beside distributed checkpoint.

It needs root for the hosts, which are namespaces, and a C compiler for their disks. Each host has one rank.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ROOT, header, rotated, row, spread

HOSTS = ("alpha", "beta", "gamma", "delta")
TITLES = {
    "shared": "dtf, on a shared file system",
    "dcp": "`dcp.save` and `dcp.load`, on a shared file system",
    "own": "dtf, on each host's own disk",
}


def measure(disk, contenders, repeats):
    """For each contender and repeat: the seconds of pause, until it is written, and to resume."""
    import torch
    import torch.distributed.checkpoint as dcp

    import dtf

    world = dtf.init()
    net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(80)))
    model = dtf.DistributedModel(net, "sharded")
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 0.1)
    optimizer.step()
    optimizer.zero_grad()
    (own := disk / HOSTS[world.rank]).mkdir(exist_ok=True)
    os.chdir(own)
    directories = {"shared": disk / "shared", "own": "run"}
    checkpointers = {
        name: dtf.Checkpointer(model, optimizer, directory=directories[name], keep=1)
        for name in contenders
        if name != "dcp"
    }

    def timed(action, *arguments, **options):
        dtf.barrier()
        started = time.perf_counter()
        action(*arguments, **options)
        return dtf.all_reduce(time.perf_counter() - started, "max")

    def save_with_dcp(state, step):
        """Like dtf, it then deletes the checkpoint before."""
        dcp.save(state, checkpoint_id=disk / f"dcp-{step}")
        if world.rank == 0:
            shutil.rmtree(disk / f"dcp-{step - 1}", ignore_errors=True)

    def take_turn(name, step):
        if name == "dcp":
            state = {key: {"value": value, **optimizer.state[value]} for key, value in net.named_parameters()}
            save_s = timed(save_with_dcp, state, step)
            return save_s, save_s, timed(dcp.load, state, checkpoint_id=disk / f"dcp-{step}")
        pause_s = timed(checkpointers[name].save, step)
        return pause_s, pause_s + timed(checkpointers[name].wait), timed(checkpointers[name].resume)

    found = {name: [] for name in contenders}
    for checkpointer in checkpointers.values():
        checkpointer.__enter__()  # As in mid-run: the end of the block would gather the shares.
    for step in range(1, 2 + repeats):
        for name in rotated(contenders, step):
            found[name].append(take_turn(name, step))
    ends = {name: timed(checkpointer.__exit__, None, None, None) for name, checkpointer in checkpointers.items()}
    if world.rank == 0:
        (disk.parent / "report.json").write_text(json.dumps([found, ends]))


def on_hosts(args, source, contenders):
    from tests.lab.hosts import hosts

    with hosts(*HOSTS) as made, tempfile.TemporaryDirectory() as folder:
        (disk := Path(folder, "disk").resolve()).mkdir()
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", disk.parent / "slow.so", ROOT / "benchmarks/slow_disk.c"], check=True
        )
        variables = {"LD_PRELOAD": disk.parent / "slow.so", "SLOW_DISK": disk, "SLOW_DISK_MB_S": args.disk_mb_s}
        variables |= {"PYTHONPATH": source, "OMP_NUM_THREADS": 1}
        launches = []
        for number, host in enumerate(made):
            host.shape(args.mbit)
            host.switch.shape(args.mbit, host.name)
            flags = f"--nnodes 4 --node-rank {number} -ppn 1 --master-addr alpha --master-port 29500 --max-restarts 0"
            launch = [
                "env",
                *(f"{key}={value}" for key, value in variables.items()),
                sys.executable,
                "-m",
                "dtf",
                "launch",
            ]
            script = [Path(__file__).absolute(), "--repeats", args.repeats, "--on", disk, *contenders]
            launches.append(subprocess.Popen([*host.prefix(folder), *launch, *flags.split(), *map(str, script)]))
        if any([launch.wait() for launch in launches]):  # noqa: C419
            sys.exit("The job failed.")
        return json.loads((disk.parent / "report.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=1000)
    parser.add_argument("--disk-mb-s", type=int, default=150)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--also", type=Path, metavar="SRC", help="the src folder of another dtf, to run after this one")
    parser.add_argument("--on", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.on:
        measure(Path(args.on[0]), args.on[1:], args.repeats)
        return
    sys.path.insert(0, str(ROOT))
    results = [(TITLES, *on_hosts(args, ROOT / "src", list(TITLES)))]
    if args.also:
        results.append(({"own": f"dtf from {args.also}"}, *on_hosts(args, args.also.absolute(), ["own"])))
    header("", "Pause, s", "Until written, s", "Resume, s", "The loop's end, s")
    for titles, found, ends in results:
        for name, (_, *later) in found.items():
            end = f"{ends[name]:.1f}" if name in ends else ""
            row(titles[name], *(spread(column, 2) for column in zip(*later, strict=True)), end)


if __name__ == "__main__":
    main()
