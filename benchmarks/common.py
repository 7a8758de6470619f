"""What the benchmarks share: their tables, and a job on two hosts with a slow link."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).absolute().parents[1]


def spread(values, digits):
    values = list(values)
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    print("|" + "".join(f" {cell} |" if cell != "" else " |" for cell in cells), flush=True)


def rotated(names, turn):
    """Contenders take turns in a changing order, so that a machine whose speed drifts treats them alike."""
    names = list(names)
    return names[turn % len(names) :] + names[: turn % len(names)]


def timed_in_turns(steps, turns, turn_s=0.5):
    """On every rank. For each of the named functions: the seconds that a call took, in each turn."""
    import dtf

    def timed(step, calls):
        dtf.barrier()
        started = time.perf_counter()
        for _ in range(calls):
            step()
        return dtf.all_reduce((time.perf_counter() - started) / calls, "max")

    calls = {name: math.ceil(turn_s / [timed(step, 1) for _ in range(3)][-1]) for name, step in steps.items()}
    found = {name: [] for name in steps}
    for turn in range(turns):
        for name in rotated(steps, turn):
            found[name].append(timed(steps[name], calls[name]))
    return found


def on_links(rates_mbit):
    """Run this very command on two hosts in namespaces, with `--report FILE`. For each rate: the JSON written there."""
    sys.path.insert(0, str(ROOT))
    from tests.lab.hosts import hosts

    results = {}
    with hosts("alpha", "beta") as pair, tempfile.TemporaryDirectory() as folder:
        for mbit in rates_mbit:
            report, launches = Path(folder, f"{mbit}.json"), []
            for number, host in enumerate(pair):
                host.shape(mbit)
                flags = f"--nnodes 2 --node-rank {number} -ppn 1 --master-addr alpha --master-port 29500".split()
                launch = ["env", "OMP_NUM_THREADS=1", sys.executable, "-m", "dtf", "launch", "--no-warm", *flags]
                script = [Path(sys.argv[0]).absolute(), *sys.argv[1:], "--report", report]
                launches.append(subprocess.Popen([*host.prefix(folder), *launch, *script]))
            if any([launch.wait() for launch in launches]):  # noqa: C419
                sys.exit(f"The job on {mbit} Mbit/s failed.")
            results[mbit] = json.loads(report.read_text())
    return results
