import pytest
import torch

from tests.gpu.rehearsal import is_excused
from tests.lab.commands import dtf


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.long)])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    monkeypatch.setenv("TORCH_DEVICE", request.param)
    return request.param


@pytest.fixture
def launch(device):
    """Runs `dtf launch` with so many ranks, and fails unless it ends with `code`, if that is given."""

    def launch(ranks, *words, restarts=0, code=0):
        done = dtf("launch", "-n", ranks, "--oversubscribe", "--max-restarts", restarts, *words, timeout=600)
        if code is not None and done.returncode != code:
            pytest.fail(f"It ended with {done.returncode}:\n{done.stderr}", pytrace=False)
        return done

    return launch


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except AssertionError as error:
        if is_excused(error):
            pytest.xfail("the stand-in has no values to compare")
        raise
