import json

import pytest
import torch.distributed as dist

from dtf import init
from dtf.benchmarks import collectives
from tests.lab.commands import dtf, started
from tests.lab.ranks import run_ranks

pytestmark = pytest.mark.slow

FACTORS = {"all_reduce": 4 / 3, "all_gather": 2 / 3, "broadcast": 1, "reduce_scatter": 2 / 3}


def test_sizes_values_and_bandwidths():
    done = dtf(
        "benchmark",
        "collectives",
        "-n",
        3,
        "--min-size=1",
        "--max-size=64K",
        "--factor=256",
        "--dtype=bfloat16",
        "--json",
    )
    report = json.loads(done.stdout)
    assert (report["world_size"], report["backend"], report["transport"]) == (3, "gloo", ["sockets"])
    assert [(row["op"], row["bytes"], row["wrong"]) for row in report["results"]] == [
        (op, size, 0) for op in FACTORS for size in (6, 252, 65532)
    ]
    for row in report["results"]:
        assert row["algbw_gb_s"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3)
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * FACTORS[row["op"]])


@pytest.mark.parametrize("op", FACTORS)
def test_a_collective_that_loses_a_rank_is_caught(op):
    def job():
        def faulty(real):
            def call(*arguments):
                if dist.get_rank() == 0:
                    arguments[op in ("all_gather", "reduce_scatter")].zero_()
                return real(*arguments)

            return call

        init()  # Which broadcasts too.
        place, name = (dist, op) if op in ("all_reduce", "broadcast") else (collectives.compat, f"{op}_into")
        setattr(place, name, faulty(getattr(place, name)))
        sizes = {"min_bytes": 64, "max_bytes": 64, "factor": 2, "iterations": 1, "dtype": "float32"}
        collectives.main({"ops": [op], "backend": None, "json": False, "every_host": False, **sizes})

    assert all("values came out wrong" in end.error for end in run_ranks(2, job))


def test_two_machines_and_a_redis(cluster):
    words = ["benchmark", "collectives", "--max-size", "4K", "--rendezvous", "redis://gamma:6379", "--nnodes", 2]
    with started(*words, "--node-rank", 1, prefix=cluster[1].prefix()) as other:
        done = cluster[0].dtf(*words, "--node-rank", 0)
        assert other.communicate(timeout=120)[0] == done.stdout and done.returncode == 0
    assert "2 ranks on 2 host(s)" in done.stdout and "Transport: sockets" in done.stdout
    refused = cluster[0].dtf(*words[:4], "--hosts", "alpha,beta", "--require-rdma")
    assert (refused.returncode, refused.stdout) == (1, "") and "RDMA is required" in refused.stderr


@pytest.mark.parametrize("flags", ["--ops gather", "--max-size 1X", "--min-size 2M --max-size 1M", "-n 1"])
def test_wrong_calls(flags):
    done = dtf("benchmark", "collectives", *flags.split())
    assert (done.returncode, done.stdout) == (2, "") and "Traceback" not in done.stderr
