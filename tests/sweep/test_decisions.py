"""The pure parts: the state machine, parameters and samplers."""

import json
import math
import random
import statistics
from pathlib import Path

import pytest

from dtf.errors import UsageError
from dtf.loop import pause
from dtf.loop.best import is_often_maximised
from dtf.sweep import store
from dtf.sweep.halving import MOST_LOSSES, Result, SuccessiveHalving, Trial
from dtf.sweep.samplers import make_sampler
from dtf.sweep.space import Range, fill, parse_space


def play(curves, mode, rungs, factor, chaos):
    """A sweep in which trial i has `curves[i][rung]`, or fails there if that is None. Returns it, and what has run."""
    search, ran = SuccessiveHalving([], len(curves), mode, rungs, factor), []
    slots = chaos.randint(1, 6)
    while not search.is_over:
        for _ in range(search.lacking(chaos.choice([slots, len(curves)]))):
            search.add({})
        search.promote()
        for trial in search.to_start(slots):
            search.note_start(trial, {})
        running = search.in_state("running")
        assert 0 < len(running) <= slots
        trial = chaos.choice(running)
        if chaos.random() < 0.2:
            search.note_result(trial, Result("lost" if trial.losses < MOST_LOSSES - 1 else "stopped"))
        else:
            ran.append((trial.number, trial.rung))
            how = "paused" if search.pause_at(trial) else "done"
            value = curves[trial.number][trial.rung]
            search.note_result(trial, Result("failed" if value is None else how, value, trial.rung + 1))
        if chaos.random() < 0.2:  # The sweep is killed, and goes on from its file.
            stored = json.loads(json.dumps([vars(trial) for trial in search.trials]))
            search = SuccessiveHalving([Trial(**fields) for fields in stored], len(curves), mode, rungs, factor)
    return search, ran


@pytest.mark.parametrize("seed", range(3))
def test_properties_of_successive_halving(seed):
    draw = random.Random(seed)
    for _ in range(60):
        mode, rungs, factor = draw.choice(["min", "max"]), ["1", "2", "3"][: draw.randint(0, 3)], draw.randint(2, 4)
        faults, sign = draw.choice([0, 0.1, 0.5]), {"min": 1, "max": -1}[mode]
        curves = [
            [
                draw.choice([None, math.nan, -math.inf]) if draw.random() < faults else draw.randint(-9, 9)
                for _ in "1234"
            ]
            for _ in range(draw.randint(1, 20))
        ]
        search, ran = play(curves, mode, rungs, factor, draw)
        ranked, last = search.ranked(), len(search.rungs)
        assert len(set(ran)) == len(ran), "nothing runs twice"
        again = play(curves, mode, rungs, factor, draw)[0].ranked()
        assert [(t.number, t.state, t.value) for t in again] == [(t.number, t.state, t.value) for t in ranked]

        states = [trial.state for trial in ranked]
        assert states == sorted(states, key=["done", "paused", "failed"].index) and len(states) == len(curves)
        assert states[0] != "paused", "a paused trial takes the place of those that fail"
        for trial in ranked:
            value = curves[trial.number][trial.rung]
            assert trial.value == (value if value is not None and math.isfinite(value) else None)
        finals = [sign * trial.value for trial in search.in_state("done")]
        assert not finals or sign * ranked[0].value == min(finals)
        if not faults:
            alive = list(range(len(curves)))
            for rung in range(last):
                alive.sort(key=lambda number: (sign * curves[number][rung], number))
                alive = alive[: math.ceil(len(alive) / factor)]
            assert sorted(alive) == [trial.number for trial in search.in_state("done")]


def test_a_trial_is_given_up_only_if_its_starts_get_no_further():
    search = SuccessiveHalving([], 1, "min", [], 3)
    search.add({})
    (trial,) = search.trials
    for result in [*(Result("lost", step=step) for step in range(1, 9)), *[Result("stopped")] * 9]:
        search.note_start(trial, {})
        search.note_result(trial, result)
        assert trial.state == "waiting"
    for _ in range(MOST_LOSSES):
        search.note_start(trial, {})
        search.note_result(trial, Result("lost", step=8, reason="its node died"))
    assert trial.state == "failed" and "its node died" in trial.reason and search.is_over


def test_values_stay_text():
    command = ["run", "--a={a}", "{b}{a}", "{other}", '{"json": 1}', "${HOME}"]
    space = parse_space([r"a=1e-3,007,{b},x y;$(id),1\,2,\1", "b=log"], command)
    assert space["a"].values == ("1e-3", "007", "{b}", "x y;$(id)", "1,2", r"\1")
    for value in space["a"].values:
        assert fill(command, {"a": value, "b": "B"}) == ["run", f"--a={value}", f"B{value}", *command[3:]]


@pytest.mark.parametrize(
    "params",
    ["a", "a=", "=1", "a=1,,2", "a=1,1", "b=1", "a=1 a=2", "a=log:0:1", "a=int:1:2.5", "a=uniform:1", "a=log:1:inf"],
)
def test_bad_parameters(params):
    with pytest.raises(UsageError):
        parse_space(params.split(), ["{a}"])


def test_drawn_numbers_are_short_and_in_range():
    draw = random.Random(0)
    for _ in range(300):
        low = 10 ** draw.uniform(-8, 3)
        span = Range(draw.choice(["log", "uniform"]), low, low * (1 + 10 ** draw.uniform(-6, 6)))
        assert span.low <= float(span.draw(draw)) <= span.high
        assert span.low <= float(span.format(span.low)) and float(span.format(span.high)) <= span.high
    assert Range("log", 1e-4, 1).format(0.00123456) == "0.001235"


def chosen(name, params, total=None, seed=0):
    sampler = make_sampler(name, parse_space(params, ["{a}{b}"]), total, seed)
    return [tuple(sampler.choose([None] * number).values()) for number in range(sampler.total)]


def test_the_grid_and_random_search():
    grid = chosen(None, ["a=1,2", "b=x,y,z"])
    assert grid == [(a, b) for a in "12" for b in "xyz"]
    assert sorted(chosen(None, ["a=1,2", "b=x,y,z"], 50)) == grid
    drawn = chosen(None, ["a=log:1e-6:1", "b=int:1:3"], 200)
    assert drawn == chosen("random", ["a=log:1e-6:1", "b=int:1:3"], 200) != chosen(None, ["a=log:1e-6:1"], 200, 1)
    assert len(set(drawn)) == 200 and {b for _, b in drawn} == set("123")
    assert 70 < len([a for a, _ in drawn if float(a) < 1e-3]) < 130
    for name, total in (("grid", 3), (None, None), ("tpe", None)):
        with pytest.raises(UsageError, match="--trials"):
            chosen(name, ["a=int:1:9"], total)


@pytest.mark.parametrize("name", ["tpe", *(pytest.param(name, marks=pytest.mark.long) for name in ("gp", "qmc"))])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_optuna_learns_and_goes_on_after_a_break(name, mode):
    """The value is the exponent of `a`, from -6 to 0. The third trial fails."""
    space, search = parse_space(["a=log:1e-6:1"], ["{a}"]), SuccessiveHalving([], 20, mode, [], 3)
    for number in range(search.total):
        if number in (0, 4, 15):
            sampler = make_sampler(name, space, search.total, 0)
            sampler.open(Path(), mode, search.trials)
        search.add(sampler.choose(search.trials))
        exponent = math.log10(float(search.trials[-1].params["a"]))
        search.note_result(search.trials[-1], Result("failed" if number == 2 else "done", exponent))
    assert len({trial.params["a"] for trial in search.trials[:10]}) == 10
    values = [trial.value for trial in search.trials]
    values[2] = max(values[:2]) if mode == "min" else min(values[:2])
    assert [known.value for known in sampler._study.trials] == [*values[:-1], None]
    if name != "qmc":  # That one only spreads its trials evenly.
        assert abs(statistics.median(values[10:]) - {"min": -6, "max": 0}[mode]) < 2


@pytest.mark.parametrize("name", ["grid", "tpe"])
def test_secret_values_are_not_stored_and_the_sweep_still_goes_on(name):
    params = ["url=https://me:hunter2@a/set,local", "api_key=hunter2,hunter3", "t=hunter4,hunter5", "lr=0.1"]
    command = ["train", "{url}", "{api_key}", "--token", "{t}", "{lr}"]
    settings = store.Settings(command, params, "loss", "min", name, 8, 0, [], 3, "https://me:hunter2@pool")
    sampler = make_sampler(name, parse_space(params, command), None if name == "grid" else 8, 0)
    sweep = store.Sweep(Path(), settings, "")
    sampler.open(Path(), "min", [])
    for _ in range(8):
        sweep.search.add(sampler.choose(sweep.search.trials))
    sweep.save()
    assert not [path for path in Path().iterdir() if path.is_file() and b"hunter" in path.read_bytes()]
    stored = [trial["params"] for trial in json.loads(Path(store.NAME).read_text())["trials"]]
    assert {trial["url"] for trial in stored} <= {"***1", "local"} and {trial["lr"] for trial in stored} == {"0.1"}
    assert store.Sweep(Path(), settings, "").search.trials == sweep.search.trials
    assert {trial.params["t"] for trial in sweep.search.trials} == {"hunter4", "hunter5"}


def test_which_metrics_are_maximised_by_default():
    higher = "val_acc accuracy acc1 eval/mAP mAP50 mIoU dice psnr top1 val/top_5 ndcg@10 r2 episode_return exact_match"
    lower = "loss dice_loss top1_error top5_err perplexity mape rmse wer layer2_norm accumulated_time seconds"
    assert [name for name in f"{higher} {lower}".split() if is_often_maximised(name)] == higher.split()


def test_where_a_run_pauses(monkeypatch):
    assert pause.step_to_pause_at(10) is None
    cases = [("20%", 700, 140), ("7%", 100, 7), ("0.1%", 10, 1), ("99%", 10, None), ("5", None, 5), ("5", 5, None)]
    for text, steps, expected in cases:
        monkeypatch.setenv(pause.PAUSE_AT, text)
        assert pause.step_to_pause_at(steps) == expected
    for text in ("0", "0%", "100%", "0.5", "-1", "20%"):
        monkeypatch.setenv(pause.PAUSE_AT, text)
        with pytest.raises(UsageError):
            pause.step_to_pause_at(None)
