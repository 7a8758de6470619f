"""`dtf checkpoint`."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

import dtf
from tests.lab import commands, layouts
from tests.lab.ranks import on_ranks

pytestmark = pytest.mark.slow


def checkpoint(*words):
    """In a Python that cannot import torch."""
    Path("blocked/torch").mkdir(parents=True, exist_ok=True)
    Path("blocked/torch/__init__.py").write_text("raise ImportError")
    return commands.dtf("checkpoint", *words, env={**os.environ, "PYTHONPATH": f"blocked:{os.environ['PYTHONPATH']}"})


@pytest.fixture
def run():
    def job():
        net = layouts.build("gpt", layers=2)
        net.register_buffer("odd", torch.ones(3, dtype=torch.uint8))
        net.positions.requires_grad_(False)
        model, average = dtf.DistributedModel(net, "sharded"), torch.nn.BatchNorm1d(2)
        checkpointer = dtf.Checkpointer(model, directory="run", keep=None, state={"average": average})
        for step in (1, 2, 3):
            with torch.no_grad():
                net.norm.weight.add_(1)
            checkpointer.save(step)
            dtf.save(model, f"{step}.safetensors")
        checkpointer.wait()

    on_ranks(2, job)
    return Path("run/checkpoints")


def states(*words):
    done = checkpoint(*words, "--json")
    return done.returncode, [status["state"] for status in json.loads(done.stdout)]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_listing_and_verifying_name_each_fault_and_change_nothing(run):
    (run / "step-00000004").mkdir()
    assert states("verify", "run") == (0, ["whole"] * 3 + ["unfinished"])
    assert checkpoint("list", run).stdout.splitlines()[1].split()[:3] == ["step-00000001", "0.1", "2"]

    flip_a_bit(run / "step-00000003/model-00000.safetensors")
    os.truncate(run / "step-00000002/model-00000.safetensors", 10)
    manifest = run / "step-00000001/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99, "sha256": "0"}))
    before = sorted(run.rglob("*"))
    assert states("list", "run") == (0, ["unreadable", "damaged", "present", "unfinished"])
    assert states("verify", "run") == (1, ["unreadable", "damaged", "damaged", "unfinished"])
    assert states("verify", run / "step-00000004") == (1, ["unfinished"])
    shown = checkpoint("verify", "run").stdout
    assert "format version 99" in shown and "has 10 bytes" in shown and "does not match its checksum" in shown
    assert "format version 99" in checkpoint("export", "run", "-o", "out").stderr
    assert sorted(run.rglob("*")) == before and not Path("out").exists()


def test_exporting_gives_what_save_gave(run):
    def exported(*words):
        done = checkpoint("export", *words, "-o", "new/out.safetensors")
        assert done.returncode == 0, done.stderr
        return safetensors.torch.load_file("new/out.safetensors"), done.stderr

    def assert_step(step, *words):
        weights, said = exported(*words)
        torch.testing.assert_close(weights, safetensors.torch.load_file(f"{step}.safetensors"), rtol=0, atol=0)
        return said

    assert_step(3, "run")
    assert_step(1, run / "step-00000001")
    assert exported("run", "--model", "average")[0].keys() == torch.nn.BatchNorm1d(2).state_dict().keys()
    flip_a_bit(run / "step-00000003/model-00000.safetensors")
    assert "step-00000003 is damaged" in assert_step(2, "run")

    for words, code, message in [
        (["run", "--model", "1", "-o", "out"], 2, "--model takes 0, average"),
        ([run / "step-00000002", "-o", run / "step-00000001/model.safetensors"], 2, "inside a checkpoint"),
        (["absent", "-o", "out"], 2, "There is no folder absent"),
        (["new", "-o", "out"], 1, "There is no checkpoint in new"),
        ([run / "step-00000003", "-o", "out"], 1, "is whole"),
        (["run", "-o", "1.safetensors/out"], 1, "Cannot write 1.safetensors/out"),
    ]:
        done = checkpoint("export", *words)
        assert done.returncode == code and message in done.stderr, done.stderr
