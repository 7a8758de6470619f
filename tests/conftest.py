import os
import sys
from pathlib import Path

import pytest

from tests.lab import hosts, services

ROOT = Path(__file__).parents[1]
_OUTER_PATH = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
_OUTER = ("DTF_", "TORCHELASTIC_", "MASTER_", "SLURM", "PBS_", "OMPI_", "PMI", "PET_", "NCCL_SOCKET", "GLOO_", "WANDB_")


@pytest.fixture(scope="module")
def shared_cluster():
    with hosts.hosts("alpha", "beta", "gamma") as made:
        services.ssh(made)
        services.slurm(made)
        services.redis(made[2])
        yield made


@pytest.fixture
def cluster(shared_cluster):
    """alpha, beta and gamma, with ssh between them, an idle Slurm on all, and Redis on gamma."""
    services.end_slurm_jobs(shared_cluster[0])
    return shared_cluster


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Each test has its own working directory and settings, no outer launcher, and no way to the network."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(_OUTER) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / ".share"))
    monkeypatch.setenv("DTF_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if hub := sys.modules.get("huggingface_hub.constants"):  # It has read that variable already.
        monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "src"), str(ROOT), *_OUTER_PATH]))
    if not request.path.is_relative_to(ROOT / "tests/launch"):  # A fork server would import torch once more each time.
        monkeypatch.setenv("DTF_WARM", "0")
    if not any(map(request.node.get_closest_marker, ("gpu", "standin"))):
        monkeypatch.setenv("TORCH_DEVICE", "cpu")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports no other tests, whose packages a GPU machine may lack."""
    if config.option.markexpr == "gpu" and collection_path.parent == ROOT / "tests" and collection_path.name != "gpu":
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    hosts.is_quick_test = not any(map(item.get_closest_marker, ("slow", "long", "gpu", "standin")))


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that skips, unless it is for a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and item.get_closest_marker("gpu") is None:
        report.outcome = "failed"
    return report
