"""Workers that come and go."""

import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.lab.commands import script, wait_until
from tests.lab.homes import homes
from tests.lab.hosts import require
from tests.lab.pool import server
from tests.pool.test_hosts import ZWDX, fashion, listed  # noqa: F401
from tests.wan.conftest import alone, results, submit

pytestmark = pytest.mark.slow

GPT = """
import os, pathlib, time, torch
from dtf.examples import gpt, transformer

def pause(*_):
    time.sleep(float(os.environ.get("PAUSE_S", 0)) * torch.is_grad_enabled())

torch.set_default_dtype(torch.float64)
torch.nn.modules.module.register_module_forward_hook(
    lambda module, *_: pause() if type(module) is transformer.GPT else None
)
transformer.SIZES["tiny"] = transformer.Config(layers=2, heads=2, width=32, context=16)
gpt.main()
"""
STEPS = 240


@pytest.mark.long
def test_three_homes_train_the_gpt_through_a_kill_a_late_join_and_a_restart():
    require("bwrap")
    Path("text.txt").write_text(Path(json.decoder.__file__).read_text())
    words = [script(GPT), "text.txt", "--steps", STEPS, "--batch-size", 12, "--micro-batch-size", 2]
    words += ["--dropout", 0.1, "--lr", 0.001, "--checkpoint-every", 10, "--directory", "run"]
    with ExitStack() as stack:
        hub, machines = stack.enter_context(homes("ada", "bo", "cy"))
        made = stack.enter_context(server("--host", hub.address, "--worker-timeout", 4, host=hub))
        room, workers = made.room(), {}

        def lend(host):
            flags = "--listen", host.address, "--env", "PAUSE_S=0.04", "--env", "OMP_NUM_THREADS=1"
            workers[host.name] = stack.enter_context(room.worker(host.name, *flags, host=host))

        def log():
            return hub.dtf("logs", *room.flags, job_id).stdout

        lend(machines[0]), lend(machines[1])
        job_id = hub.dtf("submit", *room.flags, "-n", "2:3", "python", *words).stdout.strip()
        wait_until(lambda: any((listed(hub, room, "jobs")[0]["outputs"] or [None])[:1]), pause_s=1)
        lend(machines[2])
        wait_until(lambda: "cy has caught up and joins" in log(), pause_s=1)
        made.kill()
        made.up()
        workers[listed(hub, room, "jobs")[0]["workers"][0]].kill()
        said = hub.dtf("logs", "-f", *room.flags, job_id).stdout
        (job,) = listed(hub, room, "jobs")
        assert (job["state"], job["attempts"], job["steps"]) == ("done", 1, STEPS), said
        assert room.url.startswith("https") and "was lost. Going on with 2 rank(s)" in said
        assert hub.dtf("fetch", *room.flags, job_id, "-o", "out").returncode == 0
    one = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, check=True)
    assert re.findall("held-out loss.*", said) == re.findall("held-out loss.*", one.stdout)
    (saved,) = Path("out").rglob("run/model.safetensors")
    ours, theirs = map(safetensors.torch.load_file, (saved, "run/model.safetensors"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
    records = [json.loads(line) for line in saved.with_name("metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == [*range(STEPS)]
    assert re.search("cy joined.*(ada|bo) left", " ".join(record.get("_event", "") for record in records))
    assert records[-1]["islands/cy/compute_seconds"] > 0 and records[-1]["islands/cy/wait_seconds"] > 0


@pytest.mark.long
@pytest.mark.parametrize("way", [signal.SIGINT, signal.SIGKILL])
def test_with_every_island_gone_a_job_waits_and_then_goes_on_with_whoever_comes(way):
    with server("--worker-timeout", 4) as made:
        room, pause = made.room(), ("--env", "PAUSE_S=0.05")
        with room.worker("dee", *pause) as first, room.worker("eve", *pause) as second:
            job = submit(room, "steady", n=2, STEPS="200")
            wait_until(lambda: job.status().outputs and job.status().outputs[0] and job.status().steps > 30)
            held = [int(path.name.split("-")[0]) for path in made.home.glob("rooms/*/rounds/*/*")]
            assert len(set(held)) < max(held), "rounds that a checkpoint covers are dropped"
            for worker in first, second:
                worker.process.send_signal(way)
            first.process.wait(60), second.process.wait(60)
        wait_until(lambda: job.status().reason)
        with room.worker("fay"):
            found, log = results(job)
    torch.testing.assert_close(found, alone("steady", STEPS="200"), rtol=0, atol=1e-9)
    assert "Resuming" in log


@pytest.mark.long
@pytest.mark.parametrize("scenario", ["steady_sparse", "steady_local", "steady_sharded"])
def test_a_newcomer_takes_the_place_of_the_first_island(scenario):
    with server("--worker-timeout", 4) as made, ExitStack() as stack:
        room, pause = made.room(), ("--env", "PAUSE_S=0.05")
        workers = {name: stack.enter_context(room.worker(name, "--cpu-ranks", 2, *pause)) for name in ("dee", "eve")}
        job = submit(room, scenario, STEPS="240")
        wait_until(lambda: job.status().outputs and job.status().outputs[0])
        wait_until(lambda: job.fetch("early", only="early.txt"), pause_s=0.5)
        workers[first := job.status().workers[0]].kill()
        stack.enter_context(room.worker("fay", *pause))
        found, log = results(job)
        assert "was lost" in log and "fay has caught up" in log and "drifted" not in log and "left out" not in log
        assert job.status().attempts == 1 and job.fetch("late", only="early.txt")[0].read_text() == first
    assert found[scenario]["losses"][-10:].mean() < 0.4


@pytest.mark.long
def test_a_plain_loop_starts_again_when_it_loses_an_island():
    with server("--worker-timeout", 4) as made, ExitStack() as stack:
        room, pause = made.room(), ("--env", "PAUSE_S=0.05")
        workers = {name: stack.enter_context(room.worker(name, *pause)) for name in ("dee", "eve")}
        job = submit(room, "saved_plain_loop", n=2)
        wait_until(lambda: job.status().outputs and job.status().outputs[0])
        wait_until(lambda: job.fetch("early", only="*/manifest.json"), pause_s=0.5)
        assert len(list(made.home.glob("rooms/*/rounds/*/*"))) < 100
        workers[job.status().workers[1]].kill()
        stack.enter_context(room.worker("fay"))
        found, log = results(job)
        assert job.status().attempts == 2 and "Resuming" in log
    torch.testing.assert_close(found, alone("saved_plain_loop"), rtol=0, atol=1e-9)


@pytest.mark.parametrize("parallelism", ["DDP", "FSDP"])
@pytest.mark.long
def test_a_zwdx_program_trains_across_islands(trio, fashion, parallelism):  # noqa: F811
    text = ZWDX.replace("memory_required=1_000_000", "n=4")
    words = [sys.executable, script(text), trio.url, parallelism, "-rt", trio.submitter, "--data", "fashion"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "rank 3 of 4" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("scenario", "error"),
    [
        pytest.param("always_bad_size", None, marks=pytest.mark.long),
        ("mistake", "ZeroDivisionError"),
        pytest.param("skipped_collective", "out of step", marks=pytest.mark.long),
        pytest.param("early_end", "has ended on cy", marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_a_job_fails_only_for_what_no_island_can_get_past(trio, scenario, error):
    job = submit(trio, scenario)
    info = job.wait(200)
    assert (info.state, info.attempts) == ("failed" if error else "done", 1)
    assert (error or "cy has sent three bad blobs") in info.error
