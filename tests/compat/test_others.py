"""Other tools' scripts under `dtf launch`."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from dtf.record import reader
from tests.lab.commands import dtf, program, script, with_programs
from tests.lab.models import metrics

pytestmark = pytest.mark.slow

CASES = [
    pytest.param(
        name, way, marks=[pytest.mark.long] * ((name, way) not in [("trainer", "alone"), ("accelerate", "init")])
    )
    for name in ("trainer", "accelerate", "lightning", "deepspeed")
    for way in ("alone", "init")
]


@pytest.mark.parametrize(("name", "way"), CASES)
def test_another_trainer_takes_the_step_of_plain_pytorch(name, way):
    if name != "trainer" and not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}  # DeepSpeed calls ninja.
    done = dtf("launch", "-n", 2, Path(__file__).with_name("trainers.py"), name, way, env=env, timeout=600)
    assert done.returncode == 0 and done.stdout.count("of 2 agrees") == 2, done.stderr
    if name == "trainer":
        ((record,),) = map(metrics, Path("runs").iterdir())
        assert (record["step"], record["samples"], record["lr"], record["loss"]) == (0, 4, 0.1, pytest.approx(0.140625))


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "true"), ({"ACCELERATE_USE_CPU": "no"}, "no"), ({"ACCELERATE_TORCH_DEVICE": "npu"}, None)],
)
def test_accelerate_is_sent_to_the_cpu_unless_the_user_has_chosen(given, expected):
    code = "import os; print('found', os.environ.get('ACCELERATE_USE_CPU'))"
    done = dtf("launch", "-n", 2, script(code), env={**os.environ, **given})
    assert done.stdout.count(f"found {expected}") == 2, done.stderr


def test_ranks_with_gpus_are_not_sent_to_the_cpu():
    program("nvidia-smi", "echo 'GPU 0: A (UUID: GPU-a)'; echo 'GPU 1: A (UUID: GPU-b)'")
    env = {
        name: value for name, value in with_programs().items() if name not in ("TORCH_DEVICE", "CUDA_VISIBLE_DEVICES")
    }
    done = dtf("launch", "-n", 2, script("import os; print('found', os.environ.get('ACCELERATE_USE_CPU'))"), env=env)
    assert done.stdout.count("found None") == 2, done.stderr


def test_a_script_for_ezpz():
    code = """
    import argparse, torch, dtf.compat.ezpz as ezpz

    rank, device = ezpz.setup_torch(seed=1), ezpz.get_torch_device()
    assert (rank, ezpz.get_local_rank(), ezpz.get_world_size(), device) == (ezpz.get_rank(), rank, 2, "cpu")
    assert ezpz.init_device_mesh_safe(device, (1, 2), mesh_dim_names=("dp", "tp"))["tp"].size() == 2
    model = ezpz.wrap_model(torch.nn.Linear(8, 4).to(device))
    assert model.parallelism["sharded"] == 2 and ezpz.wrap_model(torch.nn.Linear(1, 1), False).parallelism["data"] == 2
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    history = ezpz.History(backends="csv", config=argparse.Namespace(lr=0.05))
    ezpz.History(config={"depth": 2}, outdir="other", backends="csv").close()
    for step in range(20):
        loss = model(torch.randn(32, 8, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ezpz.get_logger(__name__).info(history.update({"iter": step, "loss": loss}))
    history.finalize(outdir="outputs")
    ezpz.cleanup()
    """
    done = dtf("launch", "-n", 2, script(code), env={**os.environ, "EZPZ_TPLOT_MARKER": "%"})
    assert done.returncode == 0 and done.stderr.count("iter=19 loss=0.") == 1 and "%%%" in done.stderr, done.stderr
    assert metrics("outputs")[19]["loss"] < 0.3 * metrics("outputs")[0]["loss"]
    assert len(Path("outputs/metrics.csv").read_text().splitlines()) == 21
    configs = [reader.read(run).setup["config"] for run in (*Path("runs").glob("2*"), Path("other"))]
    assert configs == [{"lr": 0.05}, {"depth": 2}]
