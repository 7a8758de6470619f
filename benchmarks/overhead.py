"""One model under dtf, under torchrun with hand-written DDP, and under Accelerate.

The three jobs are started one after the other and then take short turns, so that a machine whose speed
drifts treats them alike. Each ratio is taken within one launch; the table shows medians and ranges.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from dtf.cluster.devices import find_gpus

CONTENDERS = {"dtf": "dtf", "ddp": "torchrun + DDP", "accelerate": "Accelerate"}
STEPS_PER_TURN = {"mlp": 50, "tiny": 3, "small": 1}
WARM_TURNS = 2


def command(contender, ranks):
    if contender == "dtf":
        return ["-m", "dtf", "launch", "-n", str(ranks)]
    # `accelerate launch` starts several CPU ranks only through MPI, so Accelerate gets torchrun too.
    return ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


class Job:
    def __init__(self, contender, args, stack, script="contenders.py"):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(f"{folder}/turns")
        server.listen()
        server.settimeout(0.5)
        script = Path(__file__).absolute().with_name(script)
        words = [script, contender, args.model, args.turns + WARM_TURNS, args.steps_per_turn, f"{folder}/turns"]
        log = stack.enter_context(Path(folder, "log").open("w"))  # noqa: SIM115
        env = {**os.environ, "PYTHONPATH": str(script.parents[1] / "src")}
        started = time.time()
        self.process = subprocess.Popen(
            [sys.executable, *command(contender, args.ranks), *map(str, words)], cwd=folder, env=env, stderr=log
        )
        stack.callback(self.process.wait)
        stack.callback(self.process.terminate)
        self.ranks = []
        while len(self.ranks) < args.ranks:
            try:
                self.ranks.append(stack.enter_context(server.accept()[0]).makefile("rw"))
            except TimeoutError:
                if self.process.poll() is not None:
                    sys.exit(f"{contender} failed:\n{Path(log.name).read_text()}")
        self.start_s = self.read() - started

    def read(self):
        return max(float(rank.readline()) for rank in self.ranks)

    def turn(self):
        for rank in self.ranks:
            print(file=rank, flush=True)
        return self.read()


def launch(args, number, names=tuple(CONTENDERS), script="contenders.py"):
    """For each contender: steps a second, peak MiB of its largest rank, and seconds to the first step."""

    def rotated(turn):
        return names[turn % len(names) :] + names[: turn % len(names)]

    with ExitStack() as stack:
        jobs = {name: Job(name, args, stack, script) for name in rotated(number)}
        seconds = dict.fromkeys(names, 0.0)
        for turn in range(-WARM_TURNS, args.turns):
            for name in rotated(turn):
                seconds[name] += jobs[name].turn() * (turn >= 0)
        results = {}
        for name, job in jobs.items():
            results[name] = args.turns * args.steps_per_turn / seconds[name], job.turn() / 2**20, job.start_s
            job.process.wait()
        return results


def spread(values, digits):
    values = list(values)
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def help_seconds():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dtf", "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny", help="a size of the example GPT, or mlp; default: tiny")
    parser.add_argument("--ranks", type=int, default=len(find_gpus(os.environ)) or 2)
    parser.add_argument("--launches", type=int, default=6)
    parser.add_argument("--turns", type=int, default=60)
    args = parser.parse_args()
    args.steps_per_turn = STEPS_PER_TURN.get(args.model, 5)

    results = [launch(args, number) for number in range(args.launches)]
    print(f"{args.model}, {args.ranks} ranks: median (range) of {args.launches} launches\n")
    print("| | Steps a second | Peak memory of a rank, MiB | Command to first step, s |\n| --- | --- | --- | --- |")
    for name, title in CONTENDERS.items():
        columns = (
            spread((result[name][index] for result in results), digits) for index, digits in enumerate((2, 0, 2))
        )
        print(f"| {title} | {' | '.join(columns)} |")
    ratios = []
    for index, pick in enumerate((max, min, min)):
        best = pick(("ddp", "accelerate"), key=lambda peer, index=index: median(r[peer][index] for r in results))
        ratios.append([result["dtf"][index] / result[best][index] for result in results])
    print(f"| dtf / best peer | {' | '.join(spread(column, 3) for column in ratios)} |")
    print(f"\ndtf --help: {spread((help_seconds() for _ in range(10)), 3)} s")


if __name__ == "__main__":
    main()
