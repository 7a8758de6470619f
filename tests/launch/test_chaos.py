"""Seeded faults at random moments, after which the model must be that of an unbroken run."""

import random
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from dtf.launch.rendezvous.peers import ELASTIC_SILENCE
from tests.lab import services
from tests.lab.commands import wait_until
from tests.lab.hosts import hosts
from tests.lab.machines import machines


def kill_rank(job, host, _):
    return job.signal_rank(host, "KILL")


def stop_rank(job, host, _):
    return job.signal_rank(host, "STOP")


def kill_launcher(job, host, lasts_s):
    job.launcher(host).kill()
    job.await_end(host)
    time.sleep(lasts_s)
    job.start(host)
    return True


def stop_launcher(job, host, lasts_s):
    with job.frozen(host):
        time.sleep(lasts_s)
    return True


def partition(job, host, lasts_s):
    with job.cut_off(host):
        time.sleep(lasts_s)
    return True


def kill_host(job, host, lasts_s):
    with job.switched_off(host):
        time.sleep(lasts_s)
    job.start(host)
    return True


def wipe_host(job, host, lasts_s):
    """A run survives the loss of one disk at a time, so the next fault waits for a new checkpoint."""
    with job.switched_off(host):
        host.sh(f"rm -rf {OWN_DISK}")
        time.sleep(lasts_s)
    job.start(host)
    job.await_steps(count=12)
    return True


#: Each host has its own /run.
OWN_DISK = "/run/training"
FAULTS = [kill_rank, stop_rank, kill_launcher, stop_launcher, partition, kill_host]


def in_a_step(job, draw, _):
    job.await_steps(count=draw.randint(1, 12))


def in_a_save(job, _, checkpoints):
    """Once a checkpoint has been begun. The disk is fast, so the fault may come just after."""
    job.await_steps(count=1)
    newest = max(checkpoints.glob("step-*"), default=checkpoints)
    wait_until(lambda: any(path > newest for path in checkpoints.glob("step-*")), pause_s=0.001)


def in_a_restart(job, draw, _):
    time.sleep(draw.uniform(0, 2))


def shuffled(items, draw):
    while True:
        yield from draw.sample(items, len(items))


@pytest.mark.parametrize(
    ("layout", "size", "directory", "faults", "seed"),
    [
        ("data", "1:3", "run", 6, 1),
        ("sharded", "2:2", "run", 6, 2),
        ("sharded", "3:3", OWN_DISK, 7, 7),
        ("data", "3:3", OWN_DISK, 50, 3),
        ("data", "1:3", "run", 50, 4),
        ("sharded", "3:3", OWN_DISK, 50, 5),
        ("sharded", "1:3", "run", 50, 6),
    ],
)
@pytest.mark.long
def test_whatever_happens_the_model_is_that_of_an_unbroken_run(layout, size, directory, faults, seed):
    draw, done, (fewest, most) = random.Random(seed), Counter(), map(int, size.split(":"))
    is_shared = directory != OWN_DISK
    kinds = shuffled(FAULTS if is_shared else [*FAULTS, wipe_host], draw)
    moments = shuffled([in_a_step, in_a_save, in_a_restart], draw)
    flags = ["--nnodes", size, "-ppn", 1, "--rendezvous", "redis://board/chaos", "--max-restarts", 10 * faults]
    with (
        hosts("board", *["alpha", "beta", "gamma"][:most]) as (discovery, *workers),
        machines(*flags, layout=layout, directory=directory) as job,
    ):
        services.redis(discovery)
        job.start(*workers)
        job.await_steps(size=most)
        for _ in range(faults):
            fault, moment, host = next(kinds), next(moments), draw.choice(workers)
            lasts_s = draw.uniform(0, 1) + draw.choice([0, ELASTIC_SILENCE])
            print(time.strftime("%X"), fault.__name__, host.name, moment.__name__, f"{lasts_s:.1f}")
            moment(job, draw, Path("run" if is_shared else f"/proc/{host.pid}/root{OWN_DISK}", "checkpoints"))
            wait_until(partial(fault, job, host, lasts_s))
            done.update([fault.__name__, moment.__name__])
        job.await_steps(size=most, count=20)
        job.finish()
        tolerance, losses_in = 0 if fewest == most else 1e-9, "run" if is_shared else None
        difference = job.assert_as_unbroken(on=workers, tolerance=tolerance, losses_in=losses_in)
        sizes = Counter(ranks for _, ranks, _ in job.steps())
        print(f"{dict(done)}; {job.steps()[-1][0] + 1} steps; taken by size {dict(sizes)}; difference {difference}")
        wait_until(lambda: not any(host.sh("ls /dev/shm") for host in workers))
