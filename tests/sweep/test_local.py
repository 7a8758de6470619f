"""`dtf sweep` on this machine."""

import json
import shlex
import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from dtf.cli.sweep import sweep
from dtf.record import reader
from tests.lab.commands import dtf, is_running, program, started, wait_until, with_programs
from tests.sweep import trials


def test_a_grid_on_two_gpus(monkeypatch):
    monkeypatch.delenv("TORCH_DEVICE")
    program("nvidia-smi", "echo 'GPU 0: T (UUID: GPU-a)'; echo 'GPU 1: T (UUID: GPU-b)'")
    words = ["--param", trials.PARAM, "--", *trials.plain(), "--api-key", "hunter2"]
    trials.assert_plain_ranking(dtf("sweep", "--json", *words, env=with_programs()))
    assert len(trials.starts()) == 5 and {start[2] for start in trials.starts()} == {"0", "1"}
    (path,) = Path().glob("runs/*/sweep.json")
    record = json.loads(path.read_text())
    assert [record[key] for key in ("format", "version", "metric", "mode")] == ["dtf-sweep", 1, "loss", "min"]
    assert record["command"] == ["python", "train.py", "{x}", "--api-key", "***"]

    text = dtf("sweep", "--run-dir", path.parent, *words).stdout
    assert len(trials.starts()) == 5
    assert [line.split()[0] for line in text.splitlines()[1:6]] == [f"trial-00{number}" for number in "43201"]
    assert "Command: python train.py 'a b;$(id)" in text
    assert text.endswith(f"Model:   {path.parent}/trial-004/work/model.safetensors\n")
    assert "other settings (metric" in dtf("sweep", "--run-dir", path.parent, "--metric", "other", *words).stderr


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, marks=pytest.mark.long),
        pytest.param(signal.SIGTERM, marks=pytest.mark.long),
    ],
)
def test_an_interrupted_sweep_goes_on(number):
    words = ["sweep", "--param", "x=a,bb,ccc", "--parallel", 1, "--metric", "accuracy", "--json", *trials.plain()]
    Path("hold-2").touch()
    with started(*words) as first:
        wait_until(lambda: len(trials.starts()) == 2)
        assert "Another `dtf sweep` is running" in dtf(*words).stderr
        first.send_signal(number)
        first.wait()
    wait_until(lambda: not is_running(trials.starts()[1][1]))
    second = "running" if number == signal.SIGKILL else "waiting"
    assert [trial["state"] for trial in trials.stored()] == ["done", second, "waiting"]
    Path("hold-2").unlink()
    assert [trial["params"]["x"] for trial in trials.ranking(dtf(*words))] == ["ccc", "bb", "a"]
    assert [start[0] for start in trials.starts()] == ["a", "bb", "bb", "ccc"] and len(trials.stored()) == 3


@pytest.mark.long
def test_a_sweep_whose_code_has_changed_goes_on_only_if_asked():
    words = ["--param", "x=a,bb", "--parallel", 1, "--json", *trials.plain()]
    Path("hold-2").touch()
    with started("sweep", *words):
        wait_until(lambda: len(trials.starts()) == 2)
    Path("train.py").write_text(Path("train.py").read_text() + "\n")
    with started("sweep", *words) as second:
        assert "The code has changed" in second.stderr.readline()
        wait_until(lambda: len(trials.starts()) == 4)
    Path("train.py").write_text(Path("train.py").read_text() + "\n")
    Path("hold-2").unlink()
    trials.ranking(dtf("sweep", "--resume", *words))
    assert [start[0] for start in trials.starts()].count("a") == 2 and len(trials.stored()) == 4


@pytest.mark.long
def test_a_wrong_metric_ends_the_sweep_soon_and_optuna_chooses_trials():
    command = trials.plain()
    done = dtf("sweep", "--param", "x=int:1:999", "--trials", 9, "--parallel", 1, "--metric", "los", *command)
    assert done.returncode == 2 and "logged no los, only loss, accuracy" in done.stderr and len(trials.starts()) == 3
    ranked = trials.ranking(
        dtf("sweep", "--param", "x=int:1:20", "--sampler", "tpe", "--trials", 3, "--json", *command)
    )
    assert [trial["state"] for trial in ranked] == ["done"] * 3
    done = dtf("sweep", "--param", "x=crash", *command)
    assert done.returncode == 1 and "No trial has finished" in done.stdout


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--rungs 50%,20% true {x}", "rising"),
        ("--param y=loguniform:1e-4:0.1 --trials 2 true {x} {y}", "names no range"),
        ("--rungs 5,20% true {x}", "rising"),
        ("--reduction-factor 2 true {x}", "--early-stopping"),
        ("--memory 1GB true {x}", "is for a pool"),
        ("--local -q debug true {x}", "--local is given"),
        ("--local dtf launch --run-dir a true {x}", "takes no --run-dir"),
        ("--local python absent.py {x}", "no file absent.py"),
        ("--local absent {x}", "no file or command"),
        ("--local --data absent true {x}", "no file or folder absent"),
        ("--local --resume true {x}", "There is no sweep"),
        ("--local --run-dir full true {x}", "holds files, and no sweep"),
    ],
)
def test_mistakes_are_named_before_anything_starts(words, error, monkeypatch):
    monkeypatch.setattr("dtf.log._is_launcher", False)
    Path("full/file").mkdir(parents=True)
    done = CliRunner().invoke(sweep, ["--param", "x=1,2", *words.split()])
    assert done.exit_code == 2 and error in done.output and not Path("runs").exists()


_PAUSES = """python -c 'import pathlib, dtf.loop.pause as pause; pause.exit_paused(pathlib.Path(), 1)' && touch next"""


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (_PAUSES, 0),
        ("exit 76", 76),
        pytest.param(f"{_PAUSES} || exit 2", 0, marks=pytest.mark.long),
        pytest.param(f"python -m dtf launch sh -c {shlex.quote(_PAUSES)} && touch next", 76, marks=pytest.mark.long),
    ],
    ids=["paused", "not paused", "another code", "launcher within"],
)
def test_the_pause_of_a_wrapped_script_is_no_failure(line, code, monkeypatch):
    monkeypatch.setenv("DTF_PAUSE_AT", "1")
    done = dtf("launch", "sh", "-c", line.replace("python", sys.executable))
    assert (done.returncode, "failed" in done.stderr) == (code, code != 0), done.stderr
    assert not Path("next").exists()


@pytest.mark.long
@pytest.mark.parametrize("case", ["plain", "two ranks and directory=", "wrapped", "jax"])
def test_a_promoted_trial_ends_with_the_bits_of_a_full_run(case, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command, flags = trials.training(), ["--parallel", 2, "--json"]
    if case == "wrapped":
        command = ["sh", "-c", '"$0" train.py "$1" && touch next', sys.executable, "{lr}"]
    elif case == "jax":
        pytest.importorskip("jax")
        command = trials.jax_training()
    elif case != "plain":
        command, flags = [*command, "out"], [*flags, "-n", 2]
    stopping = ["--rungs", "7,15", "--reduction-factor", 2] if case == "plain" else ["--rungs", "20%"]
    values = "lr=1e-3,0.1,1e-2,1e30" if case == "plain" else "lr=1e-3,0.1"
    best, *others = trials.ranking(dtf("sweep", "--param", values, *stopping, *flags, "--", *command))
    (full,) = trials.ranking(dtf("sweep", "--param", "lr=0.1", *flags, "--", *command))

    def written(trial):
        folder = Path(trial["directory"].partition("/work/")[0], "work")
        return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}

    assert (best["state"], best["step"], best["value"]) == ("done", 30, full["value"])
    assert written(best) == written(full) and "model.safetensors" in written(best)
    expected = [("paused", 15), ("paused", 7), ("failed", others[-1]["step"])] if case == "plain" else [("paused", 6)]
    assert [(trial["state"], trial["step"]) for trial in others] == expected
    for trial in others:
        assert written(trial) == {} and reader.read(Path(trial["directory"])).ending.how == trial["state"]
        assert Path(trial["directory"], "logs/failure.log").exists() == (trial["state"] == "failed")
