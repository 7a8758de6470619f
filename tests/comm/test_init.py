import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dtf
from dtf.cluster import builds
from dtf.comm import generators
from dtf.comm.device import choose_backend, choose_device
from tests.lab import commands
from tests.lab.commands import free_port, script
from tests.lab.models import metrics
from tests.lab.ranks import alone, on_ranks, run_ranks


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def draws_after(python, numpy, torch_seed):
    random.seed(python)
    np.random.seed(numpy)
    torch.manual_seed(torch_seed)
    return draws()


@pytest.mark.parametrize(
    ("before", "seed", "expected"),
    [
        (lambda: None, None, (0, 0, 0)),
        (lambda: torch.manual_seed(5), 7, (7, 7, 7)),
        (lambda: torch.manual_seed(5), None, (5, 5, 5)),
        (lambda: torch.manual_seed(2**63 + 5), None, (2**63 + 5, 5, 2**63 + 5)),
        (lambda: (random.seed(3), np.random.seed(4)), None, (3, 4, 0)),
    ],
)
def test_seeds(before, seed, expected):
    def job():
        before()
        world = dtf.init(seed=seed)
        drawn = draws()
        assert dtf.init() is world
        assert draws() != drawn
        return drawn

    assert on_ranks(2, job) == [alone(draws_after, *expected)] * 2


def test_any_python_seed_is_recognised():
    with generators.preserved():
        for seed in [0, 2**32 - 1, *random.Random(0).sample(range(2**32), 200)]:
            random.seed(seed)
            assert generators._python_was_seeded()
        random.seed()
        assert not generators._python_was_seeded()


def test_the_launchers_size_wins():
    ends = run_ranks(2, lambda: dtf.init(backend="gloo", world_size=8))
    assert [(end.value.rank, end.value.size, end.value.local_rank) for end in ends] == [(0, 2, 0), (1, 2, 1)]
    assert ["world_size=8 is ignored" in end.stderr for end in ends] == [True, False]


def test_a_host_with_another_torch_says_so_once():
    def job():
        rank = int(os.environ["RANK"])
        os.environ["LOCAL_RANK"] = str([0, 0, 0, 1][rank])
        torch.__version__ = ["2.97.0", "2.97.0", "2.98.0", "2.98.0"][rank]
        dtf.init()

    ends = run_ranks(4, job)
    assert [end.code for end in ends] == [0] * 4
    assert [end.stderr.count("Install one version") for end in ends] == [0, 0, 1, 0]
    assert "has torch 2.98.0, and rank 0 has 2.97.0" in ends[2].stderr


def test_a_host_with_another_dtf_says_so():
    def job():
        os.environ["LOCAL_RANK"] = "0"
        builds.__version__ = f"0.0.{os.environ['RANK']}"
        dtf.init()

    assert re.search(r"has dtf 0.0.1 \(build \w+\), and rank 0 has 0.0.0 ", run_ranks(2, job)[1].stderr)


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", None])
def test_a_group_that_the_script_made_is_adopted(backend):
    if backend is None and torch.accelerator.current_accelerator() is not None:
        backend = "cpu:gloo,cuda:gloo"  # With none named, a build for GPUs serves only them.

    def job():
        torch.distributed.init_process_group(backend)
        return dtf.all_reduce(torch.tensor(dtf.init().rank + 1)).item(), dtf.init().backend

    assert on_ranks(2, job) == [(3, "gloo")] * 2


@pytest.mark.slow
def test_with_no_launcher():
    code = "import dtf; w = dtf.init(); print(w.rank, w.size, w.device, dtf.all_reduce(2))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0 1 cpu 2\n", "")
    done = subprocess.run([sys.executable, "-c", "import dtf; dtf.init(world_size=4)"], capture_output=True, text=True)
    assert "dtf launch -n 4" in done.stderr


@pytest.mark.long
def test_under_torchrun_with_a_restart_that_resumes():
    path = script("""
        import os, torch, dtf
        model = dtf.DistributedModel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters())
        run = dtf.Run(torch.randn(8, 2), model, optimizer, steps=4, batch_size=4, checkpoint_every=2)
        for step in run:
            step.forward_backward(lambda output, _: output.mean())
            step.log(attempt=int(os.environ["TORCHELASTIC_RESTART_COUNT"]), rank=dtf.init().rank)
            optimizer.step()
            if step.number == 2 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                raise RuntimeError("once")
    """)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = subprocess.run([*command, path], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    (directory,) = Path("runs").iterdir()
    assert [(record["attempt"], record["rank"]) for record in metrics(directory)] == [(0, 0.5)] * 2 + [(1, 0.5)] * 2


@pytest.fixture
def machine(monkeypatch):
    """Pretend that torch sees some devices."""

    def pretend(kind, count):
        monkeypatch.delenv("TORCH_DEVICE")
        for name in ("cuda", "xpu", "mps"):
            monkeypatch.setattr(getattr(torch, name), "is_available", lambda name=name: name == kind)
            monkeypatch.setattr(getattr(torch, name), "device_count", lambda name=name: count * (name == kind))
        for backend in ("nccl", "xccl"):
            monkeypatch.setattr(torch.distributed, f"is_{backend}_available", lambda: True)

    return pretend


@pytest.mark.parametrize(
    ("kind", "count", "local_rank", "size", "expected"),
    [
        ("cuda", 8, 3, 8, ("cuda:3", "nccl")),
        ("cuda", 1, 3, 8, ("cuda:0", "nccl")),
        ("xpu", 12, 11, 12, ("xpu:11", "xccl")),
        ("mps", 1, 0, 1, ("mps:0", "gloo")),
        ("mps", 1, 1, 2, ("cpu", "gloo")),
        (None, 0, 1, 2, ("cpu", "gloo")),
    ],
)
def test_the_choice_of_device(machine, monkeypatch, kind, count, local_rank, size, expected):
    machine(kind, count)
    device = choose_device(None, None, local_rank, size)
    assert (str(device), choose_backend(None, device)) == expected
    monkeypatch.setenv("TORCH_DEVICE", "cpu")
    assert choose_device(None, None, local_rank, size).type == "cpu"


def test_devices_that_cannot_be_had(machine):
    machine("cuda", 2)
    for wanted, local_rank, message in [(None, 2, "2 device"), ("xpu", 0, "no xpu device"), ("gpu", 0, "not a device")]:
        with pytest.raises(dtf.DtfError, match=message):
            choose_device(wanted, None, local_rank, 4)
    with pytest.raises(dtf.DtfError, match="cannot be used on cpu"):
        choose_backend("nccl", torch.device("cpu"))


@pytest.mark.slow
def test_a_group_that_outlives_the_script_does_not_abort_its_exit():
    path = script("""
        import sys, torch, dtf
        dtf.init()
        group, tensor = torch.distributed.group.WORLD, torch.ones(1 << 20)
        sys.setswitchinterval(5)  # Gloo's thread then gets no turn to let go of the tensor.
        torch.distributed.all_reduce(tensor, async_op=True)
        del tensor
        sum(range(10_000_000))
    """)
    assert commands.dtf("launch", "-n", 2, path).returncode == 0
