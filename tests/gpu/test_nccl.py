"""Several real NCCL ranks, on one GPU if there is no more. `make test-long` runs the same jobs on the CPU."""

import json
import re

import pytest
import safetensors.torch
import torch

from tests.lab.commands import dtf

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=[pytest.mark.gpu, NEEDS_GPU]), pytest.param("cpu", marks=pytest.mark.long)]
)


@pytest.fixture
def launch(device, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE", device)

    def launch(size, *words, module="tests.gpu.job", code=0):
        done = dtf("launch", "-n", size, "--oversubscribe", "--max-restarts", 0, "-m", module, *words, timeout=600)
        assert done.returncode == code, done.stderr
        return done

    return launch


@pytest.mark.parametrize(
    ("size", "check"),
    [(3, "collectives"), (1, "equivalence"), (3, "equivalence"), (2, "overflow"), (1, "tuned bf16"), (2, "tuned fp16")],
)
def test_checks_on_every_rank(launch, size, check):
    launch(size, *check.split())


@pytest.mark.parametrize(
    ("size", "check"),
    [
        *[(2, "compressed"), (3, "compressed"), (4, "compressed 0 0 1 2"), (3, "sparse"), (4, "compressed_layouts")],
        *[(3, "tuned fp16 int8"), (2, "tuned bf16 sparse"), (2, "tuned bf16 powersgd")],
    ],
)
def test_compression(launch, size, check):
    launch(size, *check.split())


def test_resuming_and_resizing_with_dropout_and_batchnorm(launch):
    launch(3, "dropout", "unbroken")
    launch(3, "dropout", "broken", 4, code=137)
    assert "at step 3" in launch(3, "dropout", "broken").stderr
    launch(1, "dropout", "alone")
    unbroken, broken, alone = (safetensors.torch.load_file(f"{n}.safetensors") for n in ("unbroken", "broken", "alone"))
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(alone, unbroken, rtol=0, atol=1e-10)


def test_the_gpt_example(launch):
    done = launch(2, "--steps", 100, module="dtf.examples.gpt")
    assert float(re.search(r"held-out loss: (\S+)", done.stdout)[1]) < 3.0


@pytest.mark.parametrize(
    "kinds",
    [
        *["sharded", "tensor", "pipeline", "context", "sharded:offload", "tensor:sequence", "pipeline:interleaved"],
        *["data sharded", "data pipeline", "sharded context", "sharded tensor pipeline"],
    ],
)
def test_layouts(launch, kinds):
    launch(2 ** len(kinds.split()), "layout", *kinds.split())


def test_a_pipeline_with_middle_stages(launch):
    launch(4, "layout", "pipeline")


@pytest.mark.parametrize("kind", ["sharded", "tensor", "pipeline", "context", "auto"])
def test_the_gpt_example_under_each_kind(launch, kind):
    """On a GPU, this is compiled and in bf16."""
    done = launch(2, "--steps", 100, "--parallelism", kind, module="dtf.examples.gpt")
    assert float(re.search(r"held-out loss: (\S+)", done.stdout)[1]) < 3.0


def test_the_doctor_and_the_collectives_benchmark(device, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE", device)
    monkeypatch.setenv("DTF_SCHEDULER", "pbs")  # Slurm's commands would look for a cluster in the DNS.
    found = {it["check"]: it["message"] for it in json.loads(dtf("doctor", "--json", timeout=600).stdout)["findings"]}
    assert found["backend"].startswith("nccl" if device == "cuda" else "gloo")
    done = dtf("benchmark", "collectives", "-n", 2, "--oversubscribe", "--max-size", "4M", "--json", timeout=600)
    assert done.returncode == 0, done.stderr
    used = json.loads(done.stdout)["transport"]
    assert used == ["sockets"] if device == "cpu" or torch.cuda.device_count() == 1 else used
