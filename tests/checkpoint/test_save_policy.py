import random
import time
from collections import Counter
from pathlib import Path

import pytest

import dtf
from dtf.checkpoint import save_policy
from dtf.checkpoint.save_policy import SavePolicy
from dtf.cluster.memory import free_memory
from tests.lab.models import mlp
from tests.lab.ranks import alone


def test_saving_takes_a_bounded_share_of_any_run():
    for seed in range(30):
        draw = random.Random(seed)
        step_s, costs = (
            10 ** draw.uniform(0, 1.5),
            {"memory": 10 ** draw.uniform(-3, 1), "disk": 10 ** draw.uniform(-1, 2)},
        )
        table, now, known, counts = SavePolicy(None, 0, 0), 0.0, {"memory": 0.0, "disk": 0.0}, Counter()
        for step in range(1, 20_000):
            now += step_s
            if place := table.due(step, now, known["disk"], known["memory"]):
                now, known[place] = now + costs[place], costs[place]
                table.in_memory_at, table.on_disk_at = now, now if place == "disk" else table.on_disk_at
                counts[place] += 1
        for place in costs:
            assert counts[place] and (counts[place] - 1) * costs[place] < 0.02 * now
        assert now / counts.total() < 2 * (max(2, min(costs["memory"] / 0.01, max(600, 50 * costs["disk"]))) + step_s)


def test_a_number_of_steps_decides_for_the_disk_alone():
    table = SavePolicy(4, 0, 0)
    assert [table.due(step, 9999, 0, cost) for step, cost in [(4, 0), (5, 0), (5, None)]] == ["disk", "memory", None]


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon 300\nfile 650\nshmem 100\n"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 300\ntotal_shmem 100\n"),
    ],
)
def test_a_jobs_memory_limit_counts(tmp_path, line, folder, limit, stat):
    for inner, value in ((folder, "1000\n"), (f"{folder}/step", "max\n")):
        (tmp_path / inner).mkdir(parents=True)
        (tmp_path / inner / limit).write_text(value)
        (tmp_path / inner / "memory.stat").write_text(stat)
    (tmp_path / "own").write_text(f"1:cpu:/other\n{line}\n")
    assert free_memory(tmp_path, tmp_path / "own") == 600


def test_neither_a_restart_nor_a_new_block_puts_the_disk_off_and_no_snapshot_outlives_its_use():
    def job():
        save_policy._FIRST_SNAPSHOT_S = 0
        checkpointer = dtf.Checkpointer(mlp(), directory="run")
        if step := checkpointer.resume():
            checkpointer.wait()
            checkpointer._manager.save_policy.every_s, save_policy._DISK_SHARE = 0.5, float("inf")
            time.sleep(0.5)
        with checkpointer:
            checkpointer.after_step(step + 1)
        return [sorted(path.name[-1] for path in Path(place).glob("*/step-*")) for place in ("run", "memory")]

    Path("memory").mkdir()
    env = {"DTF_SNAPSHOTS": "memory"}
    assert alone(job, env=env) == [[], ["1"]] and alone(job, env=env) == [["1", "2"], []]
