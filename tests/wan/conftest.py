import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.lab.hosts import require
from tests.lab.pool import SOURCE, server


@pytest.fixture(scope="module")
def trio():
    """A room with three islands: ada, of two ranks, and bo and cy."""
    require("bwrap")
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("PYTHONPATH", SOURCE)
        room = stack.enter_context(server("--worker-timeout", 6)).room()
        for name, ranks in ("ada", 2), ("bo", 1), ("cy", 1):
            stack.enter_context(room.worker(name, "--cpu-ranks", ranks, "--env", "OMP_NUM_THREADS=1"))
        yield room


def submit(room, *names, n=4, **env):
    Path("job").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("scenarios.py"), "job")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("job")
        return room.pool.submit(["python", "scenarios.py", *names], n=n, env=env)


def results(job):
    """What its scenarios returned, and its log."""
    try:
        info = job.wait(int(os.environ.get("WAIT_S", 400)))
    finally:
        print(log := "".join(job.logs()))
        job.cancel()
    assert info.state == "done", info.error
    return {path.name: torch.load(path) for path in job.fetch("out", only="found/*")}, log


def alone(*names, **env):
    Path("alone").mkdir()
    command = [sys.executable, Path(__file__).with_name("scenarios.py"), *names]
    subprocess.run(command, cwd="alone", env={**os.environ, **env}, check=True)
    return {path.name: torch.load(path) for path in Path("alone/found").iterdir()}
