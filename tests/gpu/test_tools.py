"""Triton's kernels, JAX, the doctor, and the two ways of starting that need further packages."""

import json
import os
import re
import subprocess
from contextlib import ExitStack

import pytest
import torch

from tests.compress import agreement
from tests.lab.commands import dtf, free_port, started
from tests.lab.hosts import require

EXAMPLE = ["-m", "dtf.examples.gpt", "--steps", "60", "--no-compile"]


def held_out_loss(output):
    return float(re.search(r"held-out loss: (\S+)", output)[1])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_the_triton_kernels_agree_with_their_references():
    agreement.main("fused", torch.device("cuda"))


def test_two_jax_processes_train_the_model_of_plain_pytorch(launch, device):
    pytest.importorskip("jax")
    pytest.importorskip("optax")
    from tests.jax_side.reference import assert_like_torch, weights, words

    said = launch(2, *words("run", layout="sharded")).stderr
    assert_like_torch(weights("run"))
    assert f"with 2 {'gpu' if device == 'cuda' else 'cpu'} device(s)" in said, said


def test_the_doctor_and_the_collectives_benchmark(device, monkeypatch):
    monkeypatch.setenv("DTF_SCHEDULER", "pbs")  # Slurm's commands would look for a cluster in the DNS.
    findings = json.loads(dtf("doctor", "--json", timeout=600).stdout)["findings"]
    done = dtf("benchmark", "collectives", "-n", 2, "--oversubscribe", "--max-size", "4M", "--json", timeout=600)
    messages = {finding["check"]: finding["message"] for finding in findings}
    assert messages.get("backend", "").startswith("nccl" if device == "cuda" else "gloo"), messages
    assert done.returncode == 0, done.stderr
    used = json.loads(done.stdout)["transport"]
    assert used == ["sockets"] if device == "cpu" or torch.cuda.device_count() == 1 else used


def test_two_launchers_meet_through_redis(device):
    pytest.importorskip("redis")
    require("redis-server")
    port = free_port()
    server = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with ExitStack() as stack:
        redis = stack.enter_context(subprocess.Popen(server, stdout=subprocess.PIPE, text=True))
        stack.callback(redis.kill)
        next(line for line in redis.stdout if "Ready to accept" in line)
        launchers = []
        for node in range(2):
            flags = ["--rendezvous", f"redis://127.0.0.1:{port}/job", "--nnodes", 2, "--node-rank", node, "-ppn", 1]
            # NCCL lets two ranks share a GPU only if it takes them for two machines.
            env = {**os.environ, "NCCL_HOSTID": f"node-{node}", "NCCL_SOCKET_IFNAME": "lo"}
            launchers.append(stack.enter_context(started("launch", *flags, *EXAMPLE, "--directory", "run", env=env)))
        outputs = ["".join(launcher.communicate(timeout=600)) for launcher in launchers]
    if any(launcher.returncode for launcher in launchers) or f"2 ranks on {device}" not in outputs[0]:
        pytest.fail("\n".join(outputs), pytrace=False)
    assert 1.0 < held_out_loss(outputs[0]) < 3.3


def test_a_job_runs_on_a_pools_worker(device):
    for package in ("alembic", "cryptography", "fastapi", "httpx", "plotly", "sqlalchemy", "uvicorn"):
        pytest.importorskip(package)
    from tests.lab.pool import server

    devices = "0" if device == "cuda" else "cpu"
    with server() as made, (room := made.room()).worker("lender", "--isolation", "none", devices=devices):
        job = room.pool.submit(["python", *EXAMPLE])
        state, output = job.wait(600).state, "".join(job.logs())
        kind = room.pool.workers()[0].kind
    if state != "done":
        pytest.fail(output, pytrace=False)
    assert kind == ("gpu" if device == "cuda" else "cpu") and 1.0 < held_out_loss(output) < 3.3
