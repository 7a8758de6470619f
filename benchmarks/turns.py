"""Jobs that stay alive and take turns: the side that gives the turns, and a rank's."""

import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from common import ROOT, rotated

WARM_TURNS = 2
#: By then dtf's warm spare has done its imports, which would else fall into anyone's turns.
SETTLE_S = 17
#: No peer can survive a failure. Without restarts dtf cannot either, and takes no snapshots.
OURS = {"dtf": [], "lean": ["--max-restarts", 0]}


class Result(NamedTuple):
    #: Steps a second.
    speed: float
    #: The peak of the largest rank.
    mib: float


def commands(launcher, ranks):
    """Python's arguments for each process to start, with its variables."""
    if launcher in OURS:
        return [(["-m", "dtf", "launch", "-n", ranks, *OURS[launcher]], {})]
    if launcher == "torchrun":
        return [
            (["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"], {})
        ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "OMP_NUM_THREADS": 1}
    job |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return [([], {**job, "RANK": rank, "LOCAL_RANK": rank}) for rank in range(ranks)]


class Job:
    """It has taken its first step once it is made. `launcher` is one of OURS, "torchrun" or "bare"."""

    def __init__(self, launcher, script, contender, args, stack):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(f"{folder}/turns")
        server.listen()
        server.settimeout(0.5)
        words = [ROOT / "benchmarks" / script, contender, args.model]
        words += [args.turns + WARM_TURNS, args.steps_per_turn, f"{folder}/turns"]
        log = stack.enter_context(Path(folder, "log").open("w"))  # noqa: SIM115
        started, self.processes, self.ranks = time.time(), [], []
        for flags, variables in commands(launcher, args.ranks):
            env = {name: str(value) for name, value in {**os.environ, "PYTHONPATH": ROOT / "src", **variables}.items()}
            command = [sys.executable, *map(str, flags + words)]
            self.processes.append(process := subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
            stack.callback(process.wait)
            stack.callback(process.terminate)
        while len(self.ranks) < args.ranks:
            try:
                self.ranks.append(stack.enter_context(stack.enter_context(server.accept()[0]).makefile("rw")))
            except TimeoutError:
                if any(process.poll() is not None for process in self.processes):
                    raise RuntimeError(f"{contender} failed:\n{Path(log.name).read_text()}") from None
        self.stepped_at = self.read()
        self.start_s = self.stepped_at - started

    def read(self):
        return max(float(rank.readline()) for rank in self.ranks)

    def turn(self):
        for rank in self.ranks:
            print(file=rank, flush=True)
        return self.read()


def launch(args, number, names, script):
    """Each contender's Result."""
    with ExitStack() as stack:
        # `accelerate launch` starts several CPU ranks only through MPI, so all peers get torchrun.
        jobs = {
            name: Job(name, script, "dtf", args, stack) if name in OURS else Job("torchrun", script, name, args, stack)
            for name in rotated(names, number)
        }
        time.sleep(max(0, jobs["dtf"].stepped_at + SETTLE_S - time.time()))
        seconds = dict.fromkeys(names, 0.0)
        for turn in range(-WARM_TURNS, args.turns):
            for name in rotated(names, turn):
                seconds[name] += jobs[name].turn() * (turn >= 0)
        results = {
            name: Result(args.turns * args.steps_per_turn / seconds[name], jobs[name].turn() / 2**20) for name in names
        }
        for job in jobs.values():
            job.processes[0].wait()
        return results


class Turns:
    """In a rank. Its loop takes `steps` steps, and calls `after_step` after each."""

    def __init__(self, turns, steps_per_turn, address):
        self.steps = 1 + int(turns) * int(steps_per_turn)
        self._each, self._address, self._done, self._started = int(steps_per_turn), address, 0, 0.0
        self._cuda = sys.modules["torch"].cuda

    def after_step(self, run=None):
        """A dtf `run` times its snapshots by the clock, which for it stands still between its turns."""
        self._done += 1
        if (self._done - 1) % self._each:
            return
        if self._cuda.is_available():
            self._cuda.synchronize()
        report = time.time() if self._done == 1 else time.perf_counter() - self._started
        if self._done == 1:
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(self._address)
            self._line = connection.makefile("rw")
        print(report, file=self._line, flush=True)
        paused_at = time.perf_counter()
        self._line.readline() or sys.exit()
        self._started = time.perf_counter()
        if run is not None:
            run._manager.save_policy.in_memory_at += self._started - paused_at

    def end(self):
        """After the loop, so that dtf's last checkpoint counts towards its memory."""
        assert self._done == self.steps
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(self._cuda.max_memory_allocated() if self._cuda.is_available() else resident, file=self._line, flush=True)
