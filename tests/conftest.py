import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Each test has its own working directory, no outer launcher, and no way to the network."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("DTF_", "TORCHELASTIC_", "MASTER_")) or name in ("RANK", "WORLD_SIZE", "OMP_NUM_THREADS"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("DTF_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "src"), str(ROOT)]))
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setenv("TORCH_DEVICE", "cpu")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that skips, unless it is for a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and item.get_closest_marker("gpu") is None:
        report.outcome = "failed"
    return report
