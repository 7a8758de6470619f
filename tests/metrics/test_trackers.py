"""The real clients of W&B, offline, and of TensorBoard."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import dtf
from dtf.metrics.trackers import choose
from tests.lab import commands
from tests.lab.models import metrics, mlp
from tests.lab.ranks import on_ranks, run_ranks

pytestmark = pytest.mark.slow

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}


def launch(trackers, steps, value):
    dtf.init()
    with dtf.History("run", trackers=trackers) as history:
        for step in steps:
            history.log(step, loss=value, note="text")


def wandb_records(path):
    """Its file is a LevelDB log, after seven bytes of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while (at := at + (-at % 32768) * (-at % 32768 < 7)) < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def in_wandb(directory, name="loss"):
    """The ids of its runs, and each step with its value of that name."""
    records = [
        record for path in sorted(directory.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(path)
    ]
    rows = (
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    )
    return {record.run.run_id for record in records if record.HasField("run")}, [
        (record["_step"], record.get(name)) for record in rows if record
    ]


def test_each_holds_one_run_across_a_restart():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    on_ranks(2, launch, ["wandb", "tensorboard"], range(5), 1.0, env=OFFLINE)
    on_ranks(1, launch, None, range(3, 8), 2.0, env={**OFFLINE, "DTF_TRACKERS": "wandb, TensorBoard"})
    ids, losses = in_wandb(Path("run"))
    assert len(ids) == 1 and losses == [(step, 1.0 if step < 5 else 2.0) for step in range(8)]
    scalars = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [(item.step, item.value) for item in scalars] == [(item["step"], item["loss"]) for item in metrics("run")]


def test_values_that_are_logged_after_a_checkpoint_reach_both():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def job():
        dtf.init()
        checkpointer = dtf.Checkpointer(mlp(), directory="run")
        with dtf.History("run", trackers="wandb,tensorboard") as history:
            for step in range(3):
                history.log(step, loss=1.0)
                checkpointer.save(step + 1)
                for kind in ("wandb", "tensorboard") if step == 1 else ():
                    path = Path("run", kind, "mirror.jsonl")
                    while not (path.exists() and len(path.read_text().splitlines()) > 1):  # It has read the file.
                        time.sleep(0.05)
                history.log(step, accuracy=step / 2)
            checkpointer.wait()

    on_ranks(1, job, env=OFFLINE)
    scalars = EventAccumulator("run/tensorboard").Reload().Scalars("accuracy")
    assert in_wandb(Path("run"), "accuracy")[1] == [(0, 0), (1, 0.5), (2, 1)]
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(0, 0), (1, 0.5), (2, 1)]


def test_a_tracker_that_fails_does_not_stop_training():
    Path("run").mkdir()
    Path("run/tensorboard").write_text("in the way")
    (end,) = run_ranks(1, launch, "wandb,tensorboard", range(50), 1.0, env={**OFFLINE, "WANDB_MODE": "nonsense"})
    assert end.code == 0 and len(metrics("run")) == 50
    assert "mirror in wandb has stopped" in end.stderr and "mirror in tensorboard has stopped" in end.stderr


@pytest.mark.long
def test_dtf_test_uses_wandb_once_it_is_set_up_and_takes_a_profile(monkeypatch):
    monkeypatch.setenv("NETRC", "netrc")
    assert choose("auto") == []
    Path("netrc").write_text("machine api.wandb.ai login user password secret\n")
    assert choose("auto") == ["wandb"] and choose(None) == []
    Path("netrc").unlink()
    done = commands.dtf("test", "--steps", 40, "--profile", env={**os.environ, **OFFLINE})
    assert done.returncode == 0 and "Most likely to help" in done.stderr, done.stderr
    (run,) = Path("runs").iterdir()
    assert in_wandb(run)[1] == [(record["step"], record["loss"]) for record in metrics(run)]
    assert sorted(file.name for file in (run / "profile").iterdir()) == ["rank-0.json", "rank-1.json"]


def test_an_exception_in_the_loop_fails_the_wandb_run():
    code = """
    import torch, dtf
    model = dtf.DistributedModel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters())
    for step in dtf.Run(None, model, optimizer, steps=5, batch_size=1, directory="run", trackers="wandb"):
        assert step.number < 3
    """
    done = subprocess.run([sys.executable, commands.script(code)], env={**os.environ, **OFFLINE}, capture_output=True)
    (path,) = Path("run").glob("wandb/offline-run-*/*.wandb")
    assert b"AssertionError" in done.stderr
    assert [record.exit.exit_code for record in wandb_records(path) if record.HasField("exit")] == [1]
