"""Saves that are killed, that overlap, or that meet a full disk; and loads of many tensors."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import dtf
from dtf.checkpoint.format import replacing
from dtf.checkpoint.weights import folders
from tests.lab.commands import script
from tests.lab.hosts import require
from tests.lab.models import assert_same, mlp, noisy_net
from tests.lab.ranks import alone, on_ranks, run_ranks

pytestmark = pytest.mark.slow


def hidden():
    return [path for path in Path("out").iterdir() if path.name.startswith(".")]


@pytest.mark.parametrize("path", ["out/model.safetensors", "out/"])
def test_the_next_save_removes_what_a_killed_one_has_left(path):
    def killed():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        dtf.save(mlp(2), path)

    dtf.save(mlp(1), path)
    assert run_ranks(1, killed)[0].code == -signal.SIGKILL and hidden()
    dtf.save(mlp(3), "out/another.safetensors")
    assert not hidden()
    dtf.load(model := mlp(4), path)
    assert_same([model.state_dict()], mlp(1).state_dict(), 0)


def test_a_save_in_progress_is_left_alone_here_and_on_another_machine():
    with replacing.staging(Path("out")) as own:
        (other := Path("out/.dtf-partial-other")).mkdir()
        (other / ".lock").write_text("another host")
        alone(lambda: dtf.save(mlp(), "out/model.safetensors"))
        assert own.exists() and other.exists()
    for path in (other / ".lock", other):
        os.utime(path, (time.time() - 3700,) * 2)
    dtf.save(mlp(), "out/model.safetensors")
    assert not hidden()


def test_ranks_that_save_before_init_leave_one_whole_model():
    def job():
        folders._FILE_BYTES = 100
        for _ in range(20):
            dtf.save(mlp(int(os.environ["RANK"])).float(), "out/")

    on_ranks(3, job)
    dtf.load(model := mlp(9), "out")
    candidates = alone(lambda: [mlp(rank).float().state_dict() for rank in range(3)])
    assert any(all(torch.equal(model.state_dict()[name], state[name]) for name in state) for state in candidates)


def test_an_error_while_a_folders_files_are_swapped_leaves_the_old_model(monkeypatch):
    monkeypatch.setattr(folders, "_FILE_BYTES", 100)
    dtf.save(mlp(1), "out/")
    replace = Path.replace

    def interrupted(path, target):
        if path.name.startswith("model-00003"):
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        dtf.save(mlp(2), "out/")
    dtf.load(model := mlp(4), "out")
    assert_same([model.state_dict()], mlp(1).state_dict(), 0)


def test_a_full_disk_under_plain_python_gives_no_logging_errors():
    require("unshare")
    if os.geteuid():
        pytest.skip("needs root, to mount a small disk")
    Path("disk").mkdir()
    program = script("""
        import os, torch, dtf
        model = torch.nn.Linear(100, 100)
        optimizer = torch.optim.SGD(model.parameters())
        for step in dtf.Run(None, model, optimizer, steps=12, checkpoint_every=2, directory="disk/run"):
            if step.number == 3:
                os.system("cat /dev/zero > disk/filler 2>/dev/null")
            step.log(note="x" * 3000)
            dtf.get_logger().info("x" * 3000)
    """)
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m small disk && "$@"', "sh"]
    env = {**os.environ, "DTF_TIMEOUT": "1"}
    done = subprocess.run([*mounted, sys.executable, program], capture_output=True, text=True, timeout=180, env=env)
    assert done.returncode == 1 and "No space left" in done.stderr.splitlines()[-1], done.stderr
    assert "Logging error" not in done.stderr and done.stderr.count("Traceback") == 1, done.stderr


@pytest.mark.long
@pytest.mark.parametrize("parallelism", ["data", "sharded"])
def test_the_work_of_a_resume_and_a_load_grows_in_a_line(parallelism):
    def work_of(action):
        """Function calls, and the bytes of safetensors headers that are parsed, which no call shows."""
        counts = [0, 0]

        def count(frame, event, function):
            counts[0] += 1
            if event == "c_call" and getattr(function, "__name__", "") == "get_tensor":
                counts[1] += len(function.__self__.keys())

        sys.setprofile(count)
        action()
        sys.setprofile(None)
        return sum(counts)

    def job(layers):
        def build():
            model = dtf.DistributedModel(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), parallelism)
            optimizer = torch.optim.AdamW(model.parameters())
            return model, optimizer, dtf.Checkpointer(model, optimizer, directory=f"run-{layers}")

        model, optimizer, checkpointer = build()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        checkpointer.save(1)
        checkpointer.wait()
        dtf.save(model, "model.safetensors")
        return work_of(checkpointer.resume), work_of(lambda: dtf.load(model, "model.safetensors"))

    size = 1 if parallelism == "data" else 2
    for few, many in zip(on_ranks(size, job, 40)[0], on_ranks(size, job, 320)[0], strict=True):
        assert many < 8.5 * few


def test_layers_and_hooks_that_load_themselves_still_do():
    class Counting(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            calls.append(sorted(state))
            super()._load_from_state_dict(state, prefix, *rest)

    calls, model = [], nn.Sequential(noisy_net(), nn.ModuleDict({"last": Counting(3, 1)}))
    model[1].register_load_state_dict_pre_hook(lambda _, state, prefix, *rest: calls.append(prefix))
    model[0][1].register_load_state_dict_post_hook(lambda layer, unmatched: calls.append(unmatched))
    dtf.save(model, "model.safetensors")
    model.load_state_dict(model.state_dict())
    expected = calls.copy()
    calls.clear()
    dtf.load(model, "model.safetensors")
    assert calls == expected and len(calls) == 3
