"""The columns beside metrics.jsonl, and thinning."""

import math
import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from dtf.metrics import jsonl
from dtf.metrics.plot import thin


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(jsonl.Writer(path)) as writer:
        for record in records:
            writer.write(record)


def assert_agree(path):
    table, records = jsonl.table(path), list(jsonl.read(path))
    for name in ("loss", "rare"):
        expected = [
            (record["step"], math.inf if record[name] is None else record[name]) for record in records if name in record
        ]
        assert list(zip(*table.curve(name), strict=True)) == expected


@pytest.mark.parametrize("seed", range(4))
def test_columns_say_what_the_lines_say_after_any_restart_or_damage(seed):
    rng, path, end = random.Random(seed), Path("metrics.jsonl"), 0
    for _ in range(10):
        first = rng.choice([end, end, rng.randint(0, end)])
        end = first + rng.randint(1, 2500)
        rare = [{}] * 50 + [{"rare": None}, {"rare": 3}]
        write(path, ({"step": step, "loss": rng.random(), **rng.choice(rare)} for step in range(first, end)))
        assert_agree(path)
        if (hurt := rng.choice([path, path.with_suffix(".columns"), Path("none")])).exists():
            hurt.write_bytes(hurt.read_bytes()[: rng.randint(hurt.stat().st_size // 2, hurt.stat().st_size)])
            assert_agree(path)


def test_columns_of_another_run_are_not_used():
    for name, loss in (("a", 1.0), ("b", 2.0)):
        write(Path(name, "metrics.jsonl"), ({"step": step, "loss": loss} for step in range(3000)))
    Path("a/metrics.columns").replace("b/metrics.columns")
    assert set(jsonl.table(Path("b/metrics.jsonl")).curve("loss")[1]) == {2.0}


@pytest.mark.parametrize("seed", range(30))
def test_thinning_keeps_real_points_and_hides_no_spike(seed):
    rng = np.random.default_rng(seed)
    count, stretches = int(10 ** rng.uniform(0.5, 5)), int(rng.integers(1, 300))
    steps, values = np.cumsum(rng.integers(1, 4, count)).astype(float), rng.normal(size=count)
    values[fault := rng.integers(count)] = math.inf
    found, real = thin(steps, values, stretches), dict(zip(steps, values, strict=True))
    assert len(found.steps) <= 2 * stretches + 2 and found.steps == sorted(set(found.steps))
    assert found.values == [real[step] for step in found.steps] and found.faults == [steps[fault]]
    kept_steps, kept, reach = np.array(found.steps), np.array(found.values), 3 * (count / stretches + 2)
    for at in {*rng.integers(count, size=50), *np.argsort(values)[[0, -2]]} - {fault}:
        near = kept[abs(kept_steps - steps[at]) <= reach]
        assert near.min() <= values[at] <= near.max()
