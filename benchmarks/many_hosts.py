"""How the launcher copes with many hosts: planning for 10,000, and gathering 1,000 beside torchrun's store.

Simulated supervisors are threads of one process. They run the real rendezvous over loopback, and start no rank.
"""

import argparse
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path
from statistics import median

from dtf.launch.rendezvous.assignment import NodeInfo
from dtf.launch.rendezvous.discovery import StaticDiscovery
from dtf.launch.rendezvous.static import rendezvous
from dtf.rpc.connection import allow_connections

RANKS = 8
#: Torch looks up the name of each address. It maps 127.0.0.1 to IPv6 first, which no /etc/hosts has.
HERE = "::1"


def time_plan(kind, hosts, folder):
    names = [f"x{number:05}c0s0b0n0.hsn.example.org" for number in range(hosts)]
    Path(folder, "hosts").write_text("".join(f"{name}\n" for name in names))
    variables = {
        "Slurm": {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": f"nid[000001-{hosts:06}]"},
        "PBS": {"PBS_JOBID": "1", "PBS_NODEFILE": "hosts", "DTF_LAUNCHER": "mpiexec"},
        "ssh": {"DTF_HOSTFILE": "hosts"},
    }[kind]
    command = [sys.executable, "-m", "dtf", "launch", "--dry-run", "--json", "-ppn", str(RANKS), "true"]
    started = time.perf_counter()
    output = subprocess.check_output(command, cwd=folder, env=os.environ | variables)
    seconds = time.perf_counter() - started
    assert json.loads(output)["world_size"] == hosts * RANKS
    return seconds


def join_dtf(node, nodes, port, listening, done):
    discovery = StaticDiscovery(HERE, [port])
    if node == 0:
        listener = discovery.claim(0)
        discovery.claim = lambda _: listener
        listening.set()
    with rendezvous(NodeInfo(nodes, node, RANKS, 300), discovery) as assignment:
        done(assignment.first_rank)


def join_torch(node, nodes, port, listening, done):
    """What torchrun's agents do under its static rendezvous: connect to a store, and get their ranks through it."""
    from torch.distributed import TCPStore

    store = TCPStore(HERE, port, nodes, node == 0, timedelta(seconds=300), wait_for_workers=False)
    listening.set()
    store.set(f"role/{node}", str(RANKS))
    if node == 0:
        sizes = [int(size) for size in store.multi_get([f"role/{other}" for other in range(nodes)])]
        store.multi_set([f"ranks/{other}" for other in range(nodes)], [str(sum(sizes[:n])) for n in range(nodes)])
    done(int(store.get(f"ranks/{node}")))


def coordinate(join, nodes, port, listening):
    allow_connections(nodes)
    join(0, nodes, port, listening, lambda _: time.sleep(600))


def time_gathering(join, nodes):
    """From the moment that all supervisors set out until the last knows its ranks."""
    with socket.create_server((HERE, 0), family=socket.AF_INET6) as probe:
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("spawn")
    listening = context.Event()
    coordinator = context.Process(target=coordinate, args=(join, nodes, port, listening), daemon=True)
    coordinator.start()
    go, seated = threading.Event(), {}

    def supervisor(node):
        go.wait()
        join(node, nodes, port, go, lambda first_rank: seated.update({first_rank: time.perf_counter()}))

    threads = [threading.Thread(target=supervisor, args=(node,), daemon=True) for node in range(1, nodes)]
    try:
        for thread in threads:
            thread.start()
        assert listening.wait(120)
        started = time.perf_counter()
        go.set()
        for thread in threads:
            thread.join()
    finally:
        coordinator.kill()
    assert sorted(seated) == list(range(RANKS, nodes * RANKS, RANKS))
    return max(seated.values()) - started


def show(name, seconds):
    print(f"| {name} | {median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f}) |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--supervisors", type=int, default=1_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if HERE not in Path("/etc/hosts").read_text().split():
        parser.error(f"/etc/hosts has no name for {HERE}, so torch's store would wait for the DNS")
    import torch.distributed  # noqa: F401  Not on the clock.

    sys.setswitchinterval(1)  # Else a thousand threads, asking for the GIL every 5 ms, are all that is measured.
    allow_connections(2 * args.supervisors)
    print("| | Seconds |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("Slurm", "PBS", "ssh"):
            show(
                f"A plan for {args.hosts:,} hosts, {kind}",
                [time_plan(kind, args.hosts, folder) for _ in range(args.repeats)],
            )
    pairs = [[time_gathering(join, args.supervisors) for join in (join_dtf, join_torch)] for _ in range(args.repeats)]
    for name, seconds in zip(("dtf", "torch's TCPStore"), zip(*pairs, strict=True), strict=True):
        show(f"Gathering {args.supervisors:,} supervisors, {name}", seconds)


if __name__ == "__main__":
    main()
