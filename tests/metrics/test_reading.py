"""Summaries, exports and plots."""

import copy
import csv
import os
import pickle
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import dtf
from dtf.errors import UsageError
from dtf.metrics import history
from tests.lab import commands
from tests.lab.models import metrics
from tests.lab.ranks import alone, on_ranks
from tests.metrics.test_curves import write


def test_a_summary_has_the_spread_across_ranks():
    def job():
        rank = dtf.init().rank
        with dtf.History("run") as history:
            for step in range(4):
                history.log(step, a=step + 2 * rank, same=1, **{"a/std": 7})

    on_ranks(2, job)
    run = dtf.History.open("run")
    assert run.summary()["a"] == {"mean": 2.5, "min": 1, "max": 4, "last": 4, "spread": 1}
    assert run.summary(last=2)["a"]["mean"] == 3.5 and run.summary()["same"]["spread"] == 0
    assert run.summary()["a/std"]["mean"] == 7
    frame = run.to_dataframe()
    assert (
        frame.loc[3, ["a", "across_ranks/a/min", "across_ranks/a/max"]].tolist() == [4, 3, 5]
        and (frame["memory_bytes"] > 1e7).all()
    )


def test_a_cell_that_starts_like_a_formula_stays_text():
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", "\r=1", " =1"]

    def job():
        history = dtf.History("run")
        for step, text in enumerate([*texts, 'a,"b"\n']):
            history.log(step, **{"note": text, "=name": -1.5})
        history.to_csv("out.csv")  # Before it is closed.

    alone(job)
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["note"] for row in rows] == [*(f"'{text}" for text in texts), 'a,"b"\n']
    assert {row["'=name"] for row in rows} == {"-1.5"}


@pytest.mark.parametrize("is_copy", [False, True])
def test_tokens_and_mfu_agree_with_torchs_own_count(is_copy):
    def make():
        return nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 50))

    def job():
        model = copy.deepcopy(dtf.DistributedModel(make())) if is_copy else dtf.DistributedModel(make())
        optimizer, tokens = torch.optim.SGD(model.parameters()), torch.ones(12, 7, dtype=torch.long)
        run = dtf.Run(tokens, model, optimizer, steps=2, batch_size=6, directory="run")
        for step in run:
            for x in step:
                step.backward(model(x).mean())

    on_ranks(2, job, env={"DTF_PEAK_TFLOPS": "0.001"})
    with FlopCounterMode(display=False) as counter:
        make()(torch.ones(6, 7, dtype=torch.long)).mean().backward()
    last = metrics("run")[-1]
    assert last["tokens_per_second"] == pytest.approx(42 / last["seconds"], rel=1e-4)
    assert last["mfu"] == pytest.approx(counter.get_total_flops() / last["seconds"] / 2e9, rel=1e-4)


@pytest.fixture
def runs():
    for name, scale in (("first", 1), ("$second$ <b>", 2)):
        write(
            Path("runs", name, "metrics.jsonl"),
            ({"step": step, "loss": scale / (step + 1), "lr": 3e-4} for step in range(100)),
        )


def test_markers_in_the_terminal(runs, monkeypatch, capsys):
    drawn = {}
    for marker in ("braille", "fhd", "hd", "dot", "x"):
        monkeypatch.setenv("DTF_PLOT_MARKER", marker)
        dtf.History.open("runs/first").plot("loss", "lr", log=True)
        drawn[marker] = capsys.readouterr().out
    assert len(set(drawn.values())) == 5 and "xxx" in drawn["x"] and "\x1b" not in "".join(drawn.values())
    monkeypatch.setenv("DTF_PLOT_MARKER", "smudge")
    with pytest.raises(UsageError, match="braille, fhd, hd"):
        dtf.History.open("runs/first").plot()


@pytest.mark.slow
def test_dtf_plot_compares_runs(runs):
    shown = commands.dtf("plot", "runs", env={**os.environ, "COLUMNS": "80"}).stdout
    assert "•• runs/$second$ <b>" in shown and "xx runs/first" in shown
    assert shown.split()[-5:] == ["runs/first", "loss", "99", "0.01", "0.01"]
    assert commands.dtf("plot", *Path("runs").iterdir(), "-o", "both.svg").returncode == 0
    assert ElementTree.parse("both.svg").getroot().tag.endswith("svg") and "runs/first" in Path("both.svg").read_text()
    dtf.History.open("runs/first").plot(path="one.png")
    assert Path("one.png").read_bytes().startswith(b"\x89PNG")
    for words, error in [
        (["runs", "-m", "lose"], "so far: loss"),
        (["none"], "no metrics"),
        (["runs", "-o", "a.gif"], ".png"),
    ]:
        done = commands.dtf("plot", *words)
        assert done.returncode == 2 and error in done.stderr


@pytest.mark.parametrize("size", [1, 2])
def test_a_run_of_quick_steps_reads_its_own_history_without_delay(size):
    def job():
        model = torch.nn.Linear(2, 1)
        run, seen = dtf.Run(None, model, torch.optim.SGD(model.parameters()), steps=30), []
        for step in run:
            step.backward(model(torch.ones(2)).sum())
            seen.append(len(list(run.history)) if step.number % 3 else step.number)
        return seen

    assert on_ranks(size, job)[0] == list(range(30))


def test_a_history_can_be_read_and_pickled_after_a_rank_was_late_to_close_it():
    def job():
        history._CLOSE_TIMEOUT_S, model = 0, torch.nn.Linear(2, 1)
        run = dtf.Run(None, model, torch.optim.SGD(model.parameters()), steps=9)
        for step in run:
            step.backward(model(torch.ones(2)).sum())
            if step.number == 3:
                time.sleep(0.3 * dtf.init().rank)
                break
        dtf.barrier()
        return [
            [record["step"] for record in reader] for reader in (run.history, pickle.loads(pickle.dumps(run.history)))
        ]

    assert on_ranks(2, job)[0] == [[0, 1, 2, 3]] * 2
