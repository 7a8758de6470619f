"""Jobs whose machines come and go."""

import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.lab import services
from tests.lab.commands import dtf, free_port, script, started, wait_until
from tests.lab.machines import machines

pytestmark = pytest.mark.slow


def by_redis(size):
    return ["--nnodes", size, "-ppn", 1, "--rendezvous", f"redis://gamma/{Path.cwd().name}"]


def by_address(size):
    return ["--nnodes", size, "-ppn", 1, "--master-addr", "alpha"]


@pytest.fixture
def own_disks(cluster):
    """Each host has a `local` folder that the others cannot see."""
    Path("local").mkdir()
    with ExitStack() as stack:
        for host in cluster:
            folder = Path("local").absolute()
            stack.enter_context(host.changed(f"mount -t tmpfs tmpfs '{folder}'", f"umount -l '{folder}'"))
        yield


def test_a_machine_arrives_and_leaves_and_no_step_is_taken_twice(cluster):
    alpha, beta, gamma = cluster
    with machines(*by_address("1:2"), layout="sharded") as job:
        job.start(alpha)
        job.await_steps(size=1)
        job.start(beta)
        job.await_steps(size=2)
        job.start(gamma)
        wait_until(lambda: "stands by" in job.said(gamma))
        job.launcher(beta).terminate()
        assert job.await_end(beta) == 143
        wait_until(lambda: "Going on with 2 rank(s) on alpha, gamma" in job.said(alpha))
        job.await_steps(size=2)
        job.start(beta)
        wait_until(lambda: "stands by" in job.said(beta))
        job.finish()
        assert "without needing this machine" in job.said(beta)
        assert [step for step, _, _ in job.steps()] == list(range(len(job.steps())))
        log = Path("run/logs/restarts.log").read_text()
        assert "Taking in beta." in log and "beta has left." in log and log.count("s were lost") == 2
        job.assert_as_unbroken()
    assert [host.sh("ls /dev/shm") for host in cluster] == [""] * 3


@pytest.mark.long
def test_without_a_shared_disk_a_replica_outlives_the_first_machine(cluster, own_disks):
    with machines(*by_redis("1:2"), directory="local/run") as job:
        job.start(*cluster[:2])
        job.await_steps(size=2, count=12)
        with job.switched_off(job.first()):
            assert job.await_steps(size=1) >= 10
        (survivor,) = job.launchers
        job.finish()
        assert "was lost or cut off. Going on with 1" in survivor.sh('cat "$1"/local/run/logs/restarts.log', Path.cwd())
        job.assert_as_unbroken(losses_in=None)


@pytest.mark.long
def test_a_newcomer_that_takes_over_gets_the_state_from_a_replica(cluster, own_disks):
    with machines(*by_redis("2:2"), directory="local/run") as job:
        job.start(*cluster[:2])
        job.await_steps(size=2, count=12)
        first = job.first()
        (survivor,) = set(cluster[:2]) - {first}
        with ExitStack() as outage:
            with job.frozen(survivor):
                outage.enter_context(job.switched_off(first))
                job.start(cluster[2])
                wait_until(lambda: "Waiting on port" in job.said(cluster[2]))
            assert job.await_steps(size=2) >= 10
        job.finish()
        assert f", from {survivor.name}" in job.said(cluster[2])
        job.assert_as_unbroken(ranks=2, tolerance=0, losses_in=None)


@pytest.mark.long
def test_sharded_state_outlives_the_first_machine_without_shared_storage(cluster, own_disks):
    with machines(*by_redis("1:2"), layout="sharded", directory="local/run") as job:
        job.start(*cluster[:2])
        job.await_steps(size=2, count=12)
        with job.switched_off(job.first()):
            assert job.await_steps(size=1) >= 5
        job.finish()
        job.assert_as_unbroken(losses_in=None)


@pytest.mark.long
def test_sharded_state_that_was_lost_comes_from_object_storage(cluster, own_disks, monkeypatch):
    cluster[2].serve(sys.executable, "-m", "moto.server", "--host", cluster[2].address, port=5000)
    for name, value in services.s3_variables("http://gamma:5000").items():
        monkeypatch.setenv(name, value)
    assert cluster[0].run(sys.executable, "-c", "import s3fs; s3fs.S3FileSystem().mkdir('lab')").returncode == 0
    with machines(*by_redis("1:2"), "--run-dir", "local/run", layout="sharded", directory="s3://lab/run") as job:
        job.start(*cluster[:2])
        job.await_steps(size=2, count=17)
        with job.switched_off(job.first()):
            assert job.await_steps(size=1) >= 10
        (survivor,) = job.launchers
        job.finish()
        survivor.sh('cd "$1"; cp -r local/run copy', Path.cwd())
        job.assert_as_unbroken(losses_in="copy")


@pytest.mark.long
def test_of_two_sides_of_a_partition_one_trains(cluster):
    with machines(*by_redis("1:2")) as job:
        job.start(*cluster[:2])
        job.await_steps(size=2)
        first = job.first()
        with job.cut_off(first):
            job.await_steps(size=1, count=60)
            assert first.name not in {host for _, size, host in job.steps() if size == 1}
        job.await_steps(size=2)
        job.finish()
        job.assert_as_unbroken()


@pytest.mark.long
def test_a_machine_that_comes_back_takes_no_other_s_place(cluster):
    alpha, _, gamma = cluster
    with machines(*by_address("1:3")) as job:
        job.start(*cluster)
        job.await_steps(size=3)
        with job.cut_off(gamma):
            job.await_steps(size=2)
        job.await_steps(size=3)
        job.finish()
        assert job.said(alpha).count("Going on with") == 2


def test_a_script_that_answers_sigterm_with_0_has_not_finished():
    text = """
        import os, pathlib, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        pathlib.Path(f"size-{os.environ['WORLD_SIZE']}").touch()
        time.sleep(60 * (os.environ["WORLD_SIZE"] == "1"))
    """
    words = ["launch", "--nnodes", "1:2", "--master-addr", "127.0.0.1", "--master-port", free_port(), script(text)]
    with started(*words) as first:
        wait_until(Path("size-1").exists)
        assert "the program is other on" in dtf(*words[:-1], script("", "other.py")).stderr
        assert dtf(*words).returncode == first.wait(60) == 0 and Path("size-2").exists()


@pytest.mark.long
def test_a_job_below_its_least_size_says_who_is_left(cluster):
    with machines(*by_address("2:3"), "--join-timeout", 8) as job:
        job.start(*cluster[:2])
        job.await_steps(size=2)
        with job.switched_off(cluster[1]):
            assert job.await_end(cluster[0]) == 1
        assert "needs 2 machines, but for 8 s it has had only alpha" in job.said(cluster[0])


@pytest.mark.long
def test_ctrl_c_at_any_machine_saves_and_ends_all(cluster):
    with machines(*by_redis("1:2")) as job:
        job.start(*cluster[:2])
        job.await_steps(size=2)
        job.launcher(next(host for host in cluster if host is not job.first())).send_signal(signal.SIGINT)
        assert [job.await_end(host) for host in cluster[:2]] == [130, 130]
        assert max(Path("run/checkpoints").iterdir()).name == f"step-{len(job.steps()):08}"


@pytest.mark.long
@pytest.mark.parametrize("starter", ["ssh", "srun"])
def test_a_job_that_dtf_has_started_goes_on_without_a_host(cluster, starter):
    alpha, beta, _ = cluster
    with machines("--nnodes", "1:2", "-ppn", 1, *["--hosts", "alpha,beta"] * (starter == "ssh")) as job:
        job.start(alpha, under=["salloc", "-N", "2", "--no-kill"] * (starter == "srun"))
        job.await_steps(size=2)
        beta.sh('kill -9 "$(cut -d " " -f 4 "/proc/$1/stat")"', Path("pid-beta").read_text())  # The rank's parent.
        job.await_steps(size=1)
        job.finish()
        job.assert_as_unbroken()
