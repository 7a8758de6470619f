import json
import random
import re
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch

import dtf
from dtf.metrics import spans
from tests.lab.models import assert_same, mlp, points, train
from tests.lab.ranks import on_ranks, run_ranks
from tests.train.test_equivalence import set_up


def collate_slowly(samples):
    from torch.utils.data import default_collate

    time.sleep(0.1)
    return default_collate(samples)


@pytest.mark.slow
def test_slow_data_is_named_with_its_setting_and_the_model_is_the_same():
    def job(**options):
        return train(*set_up(mlp(), points(), steps=12, batch_size=10, **options))

    ends = run_ranks(2, lambda: job(directory="run", profile=True, collate_fn=collate_slowly))
    assert float(re.search(r"data +([\d.]+) ms", ends[0].stderr)[1]) >= 100
    assert "Most likely to help: Run(num_workers=4)" in ends[0].stderr and "Steps 5 to 9" in ends[0].stderr
    names = [event["name"] for event in json.loads(Path("run/profile/rank-1.json").read_text())["traceEvents"]]
    assert names.count(spans.DATA) == 5 and "aten::addmm" in names
    assert_same([end.value for end in ends], on_ranks(2, job)[0], 0)


def test_waiting_for_a_rank_is_exposed_communication():
    def job():
        run, model, optimizer = set_up(mlp(), points(), steps=4, batch_size=10)
        train(run, model, optimizer, lambda _: time.sleep(0.2 * dtf.init().rank))

    said = run_ranks(2, job, env={"DTF_PROFILE": "1"})[0].stderr
    assert float(re.search(r"exposed communication +([\d.]+) ms", said)[1]) > 50


def test_a_save_is_shared_over_the_steps_between_two():
    def job():
        run, model, optimizer = set_up(mlp(), points(), steps=10, batch_size=10, checkpoint_every=7, profile=True)
        save = run._loop.save
        run._loop.save = lambda *args, **options: time.sleep(0.35) or saves.append(save(*args, **options))
        saves, began = [], time.monotonic()
        train(run, model, optimizer)
        return len(saves), time.monotonic() - began

    (end,) = run_ranks(1, job)
    saves, whole_s = end.value
    assert saves == 2 and 50 <= float(re.search(r"saving +([\d.]+) ms", end.stderr)[1]) < 1000 * (whole_s - 0.35) / 7


@pytest.mark.parametrize("case", ["scheduled", "inside", "stopped"])
def test_where_there_can_be_no_profile_the_run_says_so_and_goes_on(case):
    def job():
        def after(step):
            if case == "scheduled":
                theirs.step()
            elif step.number == 6 and case == "stopped":
                run.stop()
            elif step.number == 6:
                with suppress(RuntimeError), torch.profiler.profile():
                    pass

        run, model, optimizer = set_up(mlp(), points(), steps=14, batch_size=10, profile=True)
        schedule = torch.profiler.schedule(wait=6, warmup=1, active=2)
        with torch.profiler.profile(schedule=schedule) if case == "scheduled" else nullcontext() as theirs:
            train(run, model, optimizer, after)

    (end,) = run_ranks(1, job)
    assert end.code == 0 and "There is no profile" in end.stderr, end.stderr


@pytest.mark.parametrize("seed", range(20))
def test_a_gpus_trace_is_divided_as_a_count_of_its_microseconds_would(seed):
    rng, events, during = random.Random(seed), [], {}
    kinds = [("kernel", "gemm"), ("kernel", "ncclDevKernel"), ("user_annotation", spans.DATA)]
    for category, name in [*kinds, *[("user_annotation", spans.STEP)]]:
        for _ in range(rng.randint(1, 8)):
            events.append({"cat": category, "name": name, "ts": rng.randrange(300), "dur": rng.randrange(1, 60)})
            during.setdefault(name, set()).update(range(events[-1]["ts"], events[-1]["ts"] + events[-1]["dur"]))
    idle = during[spans.STEP] - during["gemm"]
    data, exposed = len(idle & during[spans.DATA]), len(idle & during["ncclDevKernel"] - during[spans.DATA])
    expected = [data, len(during[spans.STEP]) - data - exposed, exposed, 0]
    assert [1e6 * seconds for seconds in spans.divide(events).values()] == pytest.approx(expected, abs=1e-6)
