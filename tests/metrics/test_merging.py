"""Metrics that relays have merged give the record that each rank's own would."""

import json
import math
import random
import statistics

import pytest

from dtf.metrics import merging
from dtf.metrics.merging import StepValues
from dtf.metrics.values import average
from dtf.rpc import tree


def through_relays(parts, draw):
    while len(parts) > 4:
        start = draw.randrange(len(parts) - 1)
        stop = start + draw.randrange(2, 5)
        parts[start:stop] = json.loads(json.dumps(merging.merge_by_step(parts[start:stop])))
    return list(map(StepValues._make, parts))


@pytest.mark.parametrize("seed", range(10))
def test_merged_values_give_the_same_record(seed):
    draw = random.Random(seed)
    losses, waits = [1e6 + draw.random() for _ in range(60)], [draw.random() for _ in range(60)]
    weights, odd = [draw.randrange(1, 9) for _ in range(60)], draw.randrange(60)
    parts = []
    for rank in range(60):
        entries = [("loss", losses[rank], weights[rank]), ("loss", math.nan, 0), ("wait_seconds", waits[rank], 1)]
        entries += [("epoch", 3, 1), ("host", f"host {rank}", 1), ("norm", math.nan if rank == odd else 1.0, 1)]
        entries += [("empty", 1.0, 0)] + ([("rare", 5, 1)] if rank == odd else [])
        parts.append(StepValues(tree.only(rank), 7, entries))
    parts = through_relays(parts, draw)

    assert tree.union(part.ranks for part in parts) == [[0, 60]]
    assert average(merging.entries_in(parts)) == {
        "loss": pytest.approx(statistics.fmean(losses, weights), rel=1e-14),
        "wait_seconds": pytest.approx(statistics.fmean(waits)),
        "epoch": 3,
        "host": "host 0",
        "norm": None,
        "empty": None,
        "rare": 5,
    }
    assert merging.spread(parts) == {
        name: pytest.approx([min(values), max(values), statistics.pstdev(values)], rel=1e-5)
        for name, values in (("loss", losses), ("wait_seconds", waits))
    }
    sample = merging.waits_s(parts)
    assert sample.items() <= dict(enumerate(waits)).items() and min(sample.values()) == min(waits)
    assert len(sample) <= 9 * len(parts)


def test_steps_stay_apart_and_in_order():
    posts = [StepValues(tree.only(rank), step, [("x", step, 1)]) for rank, step in [(1, 5), (2, 4), (2, 5)]]
    assert [(part.step, part.ranks) for part in merging.merge_by_step(posts)] == [(4, [[2, 3]]), (5, [[1, 3]])]
