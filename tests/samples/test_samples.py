"""What earlier versions stored opens whole."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch

import dtf
from tests.lab.models import assert_same, metrics
from tests.lab.pool import server
from tests.lab.ranks import alone, on_ranks
from tests.samples.make import train


def each_version_of(part):
    samples = sorted(path.parent for path in Path(__file__).parent.glob(f"v*/{part}"))
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: sample.name)


@each_version_of("run")
def test_a_run_is_read_and_goes_on_as_if_unbroken(sample):
    shutil.copytree(sample / "run", "run")
    assert dtf.History.open("run").summary()["samples"]["mean"] == 7
    assert_same([safetensors.torch.load_file("run/model.safetensors")], dict(alone(train, "short", 4)[0]), 1e-9)
    stored = metrics("run")
    (state, seen), _ = on_ranks(2, train, "run", 7)
    assert_same([state], alone(train, "unbroken", 7)[0], 1e-9)
    assert seen == list(range(7)) and metrics("run")[:4] == stored


@each_version_of("pool")
def test_a_pool_has_its_rooms_tokens_jobs_and_files(sample):
    known = json.loads((sample / "pool.json").read_text())
    with server(home=shutil.copytree(sample / "pool", Path("pool").absolute())) as made:
        job = dtf.Pool(made.url, known["token"]).job(known["job"])
        assert (job.status().name, job.status().state) == ("finished", "done")
        assert "a line of the log" in "".join(job.logs())
        assert [record["loss"] for record in job.metrics()] == [1, 1 / 2, 1 / 3]
        assert [path.read_bytes() for path in job.fetch("out")] == [b"a result"]
