import json
from pathlib import Path

import pytest
import torch

from dtf.benchmarks import models, scaling
from tests.lab.commands import DTF, dtf, script


def test_sizes_double_from_one_rank_or_one_host():
    assert scaling.sizes(None, 8, 64) == [1, 8, 16, 32, 64]
    assert scaling.sizes(None, 4, 12) == [1, 4, 8, 12]
    assert scaling.sizes(None, 6, 6) == [1, 2, 4, 6]
    assert scaling.sizes(None, 1, 1) == [1]
    assert scaling.sizes("64, 8,8", 8, 64) == [8, 64]


def test_efficiency_is_beside_the_smallest_job_that_ran():
    rest = {"tokens_per_second": 1.0, "mfu": 0.4, "memory_bytes": 10**9, "parallelism": '"sharded"'}
    results = [{"model": "a", "ranks": 1, "problem": "too large"}]
    results += [
        {"model": m, "ranks": n, "samples_per_second": speed, **rest}
        for m, n, speed in (("a", 8, 10), ("a", 64, 72), ("b", 1, 5))
    ]
    assert [scaling.row(result)[4] for result in scaling.with_efficiency(results)] == [
        "-",
        "100% of 8",
        "90% of 8",
        "100%",
    ]


def test_the_models_have_their_published_sizes():
    with torch.device("meta"):
        counts = [sum(p.numel() for p in build().parameters()) for build in (models.gpt2, models.gpt2_xl)]
    assert counts == [124_439_808 + 47 * 768, 1_557_611_200 + 47 * 1600]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gpt3", "There are tiny"),
        ("--sizes 1,3", "from 1 to this job's 2"),
        ("--nnodes 2 --master-addr a", "Run it once"),
        ("--hosts 127.0.0.1,127.0.0.2", "with -ppn"),
    ],
)
def test_mistakes_start_nothing(words, message):
    done = dtf("benchmark", "scaling", *words.split())
    assert done.returncode == 2 and message in done.stderr and not Path("runs").exists()


@pytest.mark.long
def test_a_table_for_a_slurm_allocation(cluster):
    command = " ".join([*map(str, DTF), "benchmark scaling tiny --steps 2 -ppn 2 -o table.json"])
    done = cluster[0].run("salloc", "-N2", "sh", script(command, "job.sh"))
    assert done.returncode == 0, done.stderr
    results = json.loads(Path("table.json").read_text())["results"]
    assert [result["ranks"] for result in results] == [1, 2, 4] and len(done.stdout.splitlines()) == 4
    for result in results:
        records = [
            json.loads(line) for line in next(Path("runs").glob(f"*/tiny-{result['ranks']}/metrics.jsonl")).open()
        ]
        assert [record["samples"] for record in records] == [16 * result["ranks"]] * 6
        assert result["efficiency"] == pytest.approx(
            result["samples_per_second"] / results[0]["samples_per_second"] / result["ranks"]
        )
