"""What a run records of itself, and of how each start ended."""

import subprocess
import sys
from pathlib import Path

import pytest

import dtf
from dtf.record import reader
from tests.lab.commands import script
from tests.lab.ranks import on_ranks, run_ranks


def python(text, *words):
    head = "import dtf, os, sys\nhistory = dtf.History('run', steps=100, config={'lr': 0.1, 'token': 'hunter2'})\n"
    subprocess.run([sys.executable, script(head + text), *words], capture_output=True, check=False)
    return reader.read(Path("run"))


def git(*words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    return subprocess.run(["git", *identity, *words], capture_output=True, text=True, check=True).stdout.strip()


def test_the_command_config_commit_and_versions(monkeypatch):
    monkeypatch.setenv("SOME_VARIABLE", "hunter2")
    git("init"), git("add", script("")), git("commit", "-m", "First")
    setup = python("", "a.txt", "--depth", "3", "--fast", "--out=run", "--hf-token", "hunter2", "model.width=8").setup
    assert " ".join(setup["command"][1:]) == "script.py a.txt --depth 3 --fast --out=run --hf-token *** model.width=8"
    arguments = {"arguments": "a.txt", "--depth": "3", "--fast": True, "--hf-token": "***", "model.width": "8"}
    assert setup["arguments"] == arguments and setup["config"] == {"lr": 0.1, "token": "***"}
    assert setup["git"] == {"commit": git("rev-parse", "HEAD"), "is_dirty": True}
    assert setup["versions"]["dtf"] == dtf.__version__ and setup["settings"] == {"ranks": 1, "steps": 100}
    assert "hunter2" not in Path("run/run.jsonl").read_text()


def test_each_start_has_its_ending_and_each_restart_its_cause():
    crashed = python("history.log(0, loss=1)\nraise ValueError('a fault\\nat https://me:hunter2@host')", "--depth=1")
    assert crashed.has_failed and crashed.ending.text.endswith("ValueError: a fault\nat https://***@host\n")
    with Path("run/run.jsonl").open("a") as file:
        file.write('{"event": "cut sho')
    killed = python("os.kill(os.getpid(), 9)", "--depth=2")
    assert killed.ending is None and killed.setup["arguments"] == {"--depth": "1"}  # It has taken no step.
    assert python("with history:\n  history.log(5, loss=1)\n  raise KeyboardInterrupt").ending.how == "stopped"
    finished = python("history.log(90, loss=1)", "--depth=4")
    assert finished.ending.how == "finished" and finished.setup["arguments"] == {"--depth": "4"}
    assert [restart.step for restart in finished.restarts] == [None, 5, 90]
    for restart, cause in zip(finished.restarts, ["failed: ValueError: a fault", "killed", "SIGINT"], strict=True):
        assert cause in restart.cause
    again = python("history.close()\nsys.exit(3)")
    assert again.has_failed and again.restarts == finished.restarts


def test_a_traceback_does_not_repeat_the_secrets_of_the_command():
    words = ["--hf-token", "hunter2-first", "hub.password=hunter2-second", "--name", "ordinary-name"]
    text = python("raise ValueError(sys.argv[2], sys.argv[3][13:], sys.argv[5])", *words).ending.text
    assert text.endswith("ValueError: ('***', '***', 'ordinary-name')\n")


def train(config):
    import torch

    model = dtf.DistributedModel(torch.nn.Linear(4, 2), "sharded")
    groups = [{"params": [model.weight], "weight_decay": 0.1}, {"params": [model.bias], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.02)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 10)
    run = dtf.Run(torch.ones(8, 4), model, optimizer, scheduler, steps=2, batch_size=4, directory="run", config=config)
    for step in run:
        for x in step:
            step.backward(model(x).mean())
        optimizer.step()
        scheduler.step()


def test_a_run_records_its_layout_and_its_optimizer():
    on_ranks(2, train, {"data": {"name": "ones"}})
    record = reader.read(Path("run"))
    wanted = {"ranks": 2, "batch_size": 4, "model": "Linear", "layout": "sharded=2", "optimizer": "AdamW"}
    wanted |= {"optimizer.lr": 0.02, "optimizer.weight_decay": [0.1, 0.0], "optimizer.betas": [0.9, 0.999]}
    assert {name: record.setup["settings"][name] for name in wanted} == wanted
    assert record.setup["config"] == {"data": {"name": "ones"}} and "torch" in record.setup["versions"]
    assert record.ending.how == "finished" and not record.restarts
    assert "config must be a dict" in run_ranks(1, train, ["lr"])[0].error


def plain_loop():
    import torch

    model = dtf.DistributedModel(torch.nn.Linear(4, 2))
    with dtf.History("run", config={"depth": 2}) as history:
        dtf.Checkpointer(model, torch.optim.SGD(model.parameters(), lr=0.02), directory="run").resume()
        history.log(0, loss=1.0)


def test_a_checkpointer_records_them_too():
    on_ranks(1, plain_loop)
    setup = reader.read(Path("run")).setup
    wanted = {"model": "Linear", "layout": "data=1", "optimizer": "SGD", "optimizer.lr": 0.02}
    assert {name: setup["settings"][name] for name in wanted} == wanted and setup["config"] == {"depth": 2}


@pytest.mark.long
def test_a_run_of_jax_records_them_too():
    text = """
    import optax, jax.numpy as jnp, dtf.jax
    state = optax.inject_hyperparams(optax.sgd)(learning_rate=0.5).init(jnp.ones(2))
    run = dtf.jax.Run(None, state, steps=1, directory="run", config={"depth": 2})
    for step in run:
        run.state = run.state
    """
    subprocess.run([sys.executable, script(text)], check=True)
    record = reader.read(Path("run"))
    assert (record.setup["config"], record.ending.how) == ({"depth": 2}, "finished")
    assert (record.setup["settings"]["optimizer.learning_rate"], record.setup["settings"]["layout"]) == (0.5, "data=1")
