"""dtf as users get it: outside the checkout, in an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import services
from tests.lab.commands import script
from tests.lab.hosts import hosts, require
from tests.lab.pretrained import distilgpt2

ROOT = Path(__file__).parents[1]
DTF = "env/bin/dtf"
GPT = ["-m", "dtf.examples.gpt", "--steps", "3", "--batch-size", "4"]
pytestmark = pytest.mark.long

JAX = """
import jax, numpy as np, dtf.jax
dtf.jax.init()
run = dtf.jax.Run(np.ones((8, 1), "float32"), np.zeros((), "float32"), steps=3, batch_size=4)
for step in run:
    run.state = jax.jit(lambda total, batch: total + batch.sum())(run.state, step.batch)
print(run.state)
"""
POOL = """
import json, shutil, subprocess, sys, time, dtf
shutil.rmtree("pool", ignore_errors=True)
with subprocess.Popen([sys.executable, "-m", "dtf", "server", "--port", "0", "--data", "pool"]) as server:
    create = [sys.executable, "-m", "dtf", "room", "create", "r", "--json", "--data", "pool"]
    while (made := subprocess.run(create, capture_output=True)).returncode and server.poll() is None:
        time.sleep(0.5)
    room, address = json.loads(made.stdout), open("pool/address").read().strip()
    lend = [*create[:3], "worker", "--devices=cpu", "--server", address, "-rt", room["worker_token"]]
    with subprocess.Popen(lend) as worker:
        try:
            dtf.Pool(address, room["submit_token"]).submit(sys.argv[1:]).wait(200, follow=True)
        finally:
            worker.terminate()
            server.terminate()
"""


def run(*words, prefix=(), **variables):
    outer = ("PYTHONPATH", "XDG_CONFIG_HOME", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV")
    env = {name: value for name, value in os.environ.items() if name not in outer} | variables
    return subprocess.run([*prefix, *map(str, words)], env=env, capture_output=True, text=True, timeout=900)


def output(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def pip(*words):
    output("env/bin/pip", *words, "--constraint", ROOT / "constraints.txt")


def test_the_base_is_light_and_says_what_is_missing_and_each_extra_works():
    """The extras are added one by one, the lightest first, so that none leans on a heavier one."""
    require("mpiexec", "bwrap")
    Path(".gitignore").write_text("*\n")
    output(sys.executable, "-m", "venv", "env")
    pip("wheel", "--no-deps", f"git+{ROOT.as_uri()}")
    (wheel,) = Path().glob("dtf-*.whl")

    def add(extra):
        pip("install", "--no-compile", f"{wheel}[{extra}]")

    pip("install", f"git+{ROOT.as_uri()}")
    assert run("env/bin/python", "-c", "import torch").returncode == 1
    assert output(DTF, "launch", "-n", 2, "echo", "hello").count("hello") == 2
    meeting = ["launch", "--nnodes", 2, "--rendezvous", "redis://127.0.0.1/job", "echo", "met"]
    missing = {"pool": ["server"], "torch": ["plan", "model.py:build"], "PyTorch": ["test"], "redis": meeting}
    for advice, words in missing.items():
        (line,) = run(DTF, *words).stderr.splitlines()
        assert "pip install" in line and advice in line

    add("redis")
    with hosts("alone") as (host,):
        services.redis(host)
        assert output("sh", "-c", '"$@" & "$@"; wait', "sh", DTF, *meeting, prefix=host.prefix()).count("met\n") == 2
    add("pool")
    assert "in the pool" in output("env/bin/python", script(POOL, "pool.py"), "echo", "in the pool")
    if sys.version_info >= (3, 11):
        add("jax")
        assert output(DTF, "launch", "-n", 2, script(JAX)).count("12.0\n") == 2
    add("torch")
    said = output(DTF, "launch", "-n", 2, *GPT, "--compression", "int8")
    assert "held-out loss" in said and "do not work" not in said
    add("mpi")
    assert "with mpi" in output(DTF, "launch", "-n", 2, *GPT, DTF_BACKEND="mpi")
    add("wandb")
    output(DTF, "launch", "--run-dir", "tracked", *GPT, DTF_TRACKERS="wandb", WANDB_MODE="offline")
    assert list(Path("tracked/wandb").glob("*/*.wandb"))
    add("examples")
    output(
        DTF,
        "launch",
        "-m",
        "dtf.examples.hf_trainer",
        "--model",
        distilgpt2(),
        "--steps",
        1,
        "--context",
        16,
        "pool.py",
    )

    pip("install", "uv")
    output("env/bin/pip", "uninstall", "--yes", "dtf")
    with_dtf = ["env/bin/uv", "run", "--no-project", "--python", "env/bin/python", "--with", f"./{wheel}"]
    assert "held-out loss" in output(*with_dtf, "dtf", "launch", "-n", 2, *GPT)
    assert "held-out loss" in output(*with_dtf, "python", "pool.py", "python", *GPT)
