"""A worker's view of its GPUs. nvidia-smi is a stand-in, with the real one's formats."""

from pathlib import Path

import pytest

from dtf import Pool
from dtf.cluster.programs import NO_ANSWER
from dtf.pool.worker import devices
from dtf.pool.worker.devices import Cpus, Gpus
from tests.lab.commands import program, wait_until, with_programs
from tests.lab.pool import cuda_driver, server


@pytest.fixture
def uses(monkeypatch):
    """The file that holds the processes on four GPUs."""
    path = Path("uses").absolute()
    path.touch()
    program(
        "nvidia-smi",
        f"""case $1 in
        -L) for n in 0 1 2 3; do echo "GPU $n: Big One (UUID: GPU-$n)"; done;;
        pmon) echo '# gpu pid type sm mem fb command'; cat {path};;
        *) for n in 0 1 2 3; do echo "$n, GPU-$n, Big One, 24576, 20000, 0"; done;;
        esac""",
    )
    monkeypatch.setenv("PATH", with_programs()["PATH"])
    return path


def test_a_job_that_is_still_dying_is_not_taken_for_the_owner(uses, monkeypatch):
    monkeypatch.setattr(devices, "_LAG_S", 600)
    gpus = Gpus(["GPU-0"], None, 120)
    uses.write_text("0 77 C 90 40 4000 python\n")
    for ours in ({"GPU-0": {77}}, {"GPU-0": set()}, {}):
        gpus.refresh(ours.copy)
        assert not gpus.devices[0].withheld
    uses.write_text("0 78 C 90 40 4000 python\n")
    gpus.refresh(dict)
    assert gpus.devices[0].withheld


@pytest.mark.parametrize(("code", "left"), [(NO_ANSWER, ["GPU-1"]), (15, [])])
def test_a_gpu_is_withdrawn_when_its_driver_fails_but_not_when_it_is_slow(uses, code, left):
    gpus = Gpus(["GPU-1"], None, None)
    gpus.refresh(dict)
    program("nvidia-smi", f"exit {code}")
    gpus.refresh(dict)
    assert [device.id for device in gpus.devices] == left


def test_ranks_share_the_memory_of_the_host_and_not_that_of_a_gpu():
    assert (Cpus(4, 800).allowed_bytes(2), Gpus(["GPU-0", "GPU-1"], 800, None).allowed_bytes(2)) == (400, 800)


@pytest.mark.slow
def test_a_trial_pool_lends_only_the_visible_gpus(uses, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", cuda_driver())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.delenv("TORCH_DEVICE", raising=False)
    with server("--with-workers", 2, "--isolation", "none") as made:
        wait_until(lambda: made.output.count("Ctrl-C takes it back") == 2)
        token = (made.home / "local.env").read_text().rpartition("=")[2].strip()
        assert [[device.id for device in worker.devices] for worker in Pool(made.url, token).workers()] == [
            ["GPU-2"],
            ["GPU-3"],
        ]
