"""Trials side by side on this machine, each with its own GPUs or its share of the cores."""

import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from dtf.cluster.allocation import without_pbs_threads
from dtf.cluster.cores import count_cores
from dtf.cluster.devices import find_gpus
from dtf.log import get_logger
from dtf.sweep.runners import guard
from dtf.sweep.runners.base import Ending, JobHandle, Order, Runner
from dtf.sweep.store import try_lock
from dtf.sweep.workdir import Project

#: In a trial's folder: all that it prints, its launcher's exit code, and a file that is locked while it runs.
OUTPUT, _EXIT_CODE, _RUNNING = "output.log", ".exit-code", ".running"
#: Each has its own copy of torch and of the data, so by default no more share the cores.
_MOST_ON_CPU = 16

#: From a trial's command and its run's directory to the arguments of `dtf`.
LaunchWords = Callable[[list[str], Path], list[str]]


class LocalRunner(Runner):
    """Runs `dtf launch` for each trial."""

    place, pause_s = "local", 0.1

    def __init__(self, project: Project, words: LaunchWords, ranks: int, parallel: int | None, total: int) -> None:
        """Each of the `total` trials has that many `ranks`. More `parallel` trials than there are GPUs share them."""
        self._project, self._words, self._env = project, words, without_pbs_threads(os.environ)
        self._devices, cores = _divide_gpus(self._env, ranks), count_cores()
        self.slots = min(total, parallel or len(self._devices) or max(1, min(cores // ranks, _MOST_ON_CPU)))
        # It is the same at every rung, since the number of threads changes how sums are rounded.
        self._env.setdefault("OMP_NUM_THREADS", str(max(1, cores // (self.slots * ranks))))
        #: By trial number: its guard, and its index in `_devices`.
        self._guards: dict[int, subprocess.Popen[bytes]] = {}
        self._uses: dict[int, int] = {}

    def start(self, orders: Sequence[Order]) -> Iterator[dict[int, JobHandle]]:
        for order in orders:
            number, folder = order.trial.number, order.folder
            folder.mkdir(exist_ok=True)
            with _wait_until_stopped(folder) as lock, (folder / OUTPUT).open("ab") as output:
                (folder / _EXIT_CODE).unlink(missing_ok=True)
                place = self._project.mirror(folder, order.command)
                launcher = [sys.executable, "-m", "dtf", *self._words(order.command, folder)]
                self._guards[number] = subprocess.Popen(
                    [sys.executable, "-I", "-S", guard.__file__, folder / _EXIT_CODE, str(lock.fileno()), *launcher],
                    cwd=place,
                    env={**self._env, **self._take_gpus(number), **order.variables, "PWD": str(place)},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
            yield {number: {}}

    def poll(self, running: Sequence[Order]) -> dict[int, Ending]:
        endings = {}
        for order in running:
            number = order.trial.number
            if process := self._guards.get(number):
                if process.poll() is None:
                    continue
                self._guards.pop(number).communicate()
                self._uses.pop(number, None)
            order.folder.mkdir(exist_ok=True)
            with _wait_until_stopped(order.folder):
                self._project.collect(order.folder)
            file = order.folder / _EXIT_CODE
            code = file.read_text() if file.exists() else ""
            endings[number] = (
                Ending.with_code(int(code)) if code.isdecimal() else Ending("lost", reason="it was killed")
            )
        return endings

    def leave(self, running: Sequence[Order]) -> bool:
        get_logger().info("Stopping the trials, which save first.")
        for process in self._guards.values():
            assert process.stdin is not None
            process.stdin.close()
            process.stdin = None
        for process in self._guards.values():
            process.wait()
        return True

    def _take_gpus(self, number: int) -> dict[str, str]:
        """The variable that gives a trial the GPUs with the fewest other trials."""
        if not self._devices:
            return {}
        self._uses[number] = index = min(range(len(self._devices)), key=Counter(self._uses.values()).__getitem__)
        return self._devices[index]


def _divide_gpus(env: dict[str, str], ranks: int) -> list[dict[str, str]]:
    """For each set of `ranks` GPUs, the variable that leaves only those visible."""
    if not (gpus := find_gpus(env, strict=True)):
        return []
    name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in env else "CUDA_VISIBLE_DEVICES"
    name = "ZE_AFFINITY_MASK" if gpus[0].kind == "xpu" else name
    ids = env[name].split(",")[: len(gpus)] if env.get(name) else [str(index) for index in range(len(gpus))]
    return [{name: ",".join(ids[first : first + ranks])} for first in range(0, max(1, len(ids) - ranks + 1), ranks)]


def _wait_until_stopped(folder: Path) -> IO[bytes]:
    """The trial's lock. The trials of a sweep that was killed hold theirs until they have saved."""
    lock = (folder / _RUNNING).open("ab")
    if not try_lock(lock):
        get_logger().info("Waiting for %s to stop.", folder.name)
        while not try_lock(lock):
            time.sleep(0.1)
    return lock
