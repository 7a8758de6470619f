"""Jobs with spare hosts, hosts whose network dies, and saves that outlast --shutdown-timeout."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lab import marks, services, standins
from tests.lab.commands import dtf, script, started, wait_until, with_programs
from tests.lab.hosts import hosts
from tests.lab.machines import TRAINING, machines

pytestmark = pytest.mark.slow

#: Each rank notes where it runs, and waits for a file `enough`.
WAITING = """
    echo "$GROUP_RANK $(hostname) $PPID $DTF_SNAPSHOTS" > "next-$RANK"
    mv "next-$RANK" "attempt-$TORCHELASTIC_RESTART_COUNT-$RANK"
    until [ -e enough ]; do sleep 0.05; done
"""
NAMES = ("alpha", "beta", "gamma", "delta", "epsilon")


def places(attempt, size=2):
    """Once that attempt has started: each rank's node number, host, supervisor and folder for snapshots."""
    files = [Path(f"attempt-{attempt}-{rank}") for rank in range(size)]
    wait_until(lambda: all(file.exists() for file in files))
    return [file.read_text().split() for file in files]


def names(found):
    return [host for _, host, _, _ in found]


def end(launcher):
    Path("enough").touch()
    errors = launcher.communicate(timeout=90)[1]
    assert launcher.returncode == 0, errors
    return errors


@contextmanager
def login_and_hosts(count):
    with hosts("login", *NAMES[:count]) as made:
        services.ssh(made)
        yield made


def planned(*flags, **variables):
    done = dtf("launch", "--dry-run", "--json", *flags, "true", env=os.environ | variables)
    if done.returncode:
        return done.stderr
    plan = json.loads(done.stdout)
    return plan["launcher"], [host["name"] for host in plan["hosts"]], plan["spare_hosts"], plan["world_size"]


def test_the_last_hosts_stand_by_and_in_an_allocation_the_launchers_own_does():
    assert planned("--hosts", "a,b,c,d", "-n", 4, "-ppn", 2, "--spare-hosts", 1) == ("ssh", ["a", "b"], ["c"], 4)
    slurm = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-3]", "SLURMD_NODENAME": "n1"}
    assert planned("--spare-hosts", 1, **slurm) == ("srun", ["n2", "n3"], ["n1"], 2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs 1 host(s) and 1 more for --spare-hosts, but has 1"),
        ("--hosts a,b --nnodes 2", "needs 2 host(s) and 1 more"),
        ("--hosts a,b,c -n 3", "a would run 2 and b 1"),
        ("--hosts a,b --launcher mpiexec.mpich", "use srun or ssh"),
        ("--nnodes 2 --master-addr a", "give --nnodes M:M"),
        ("--hosts a,b --at-time-limit stop", "only inside a Slurm or PBS job"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    assert message in planned("--spare-hosts", 1, *flags.split())


@pytest.mark.parametrize("victim", [0, *marks.long(1)])
def test_a_spare_takes_a_lost_hosts_place_and_the_other_keeps_its_own(cluster, victim):
    flags = ["--hosts", "alpha,beta,gamma", "--spare-hosts", 1]
    with started("launch", *flags, "sh", "-c", WAITING, prefix=cluster[2].prefix()) as launcher:
        before = places(0)
        assert names(before) == ["alpha", "beta"]
        cluster[victim].sh('kill -9 "$1"', before[victim][2])
        after = places(1)
        assert after[victim][:2] == [str(victim), "gamma"] and after[1 - victim] == before[1 - victim]
        errors = end(launcher)
    assert errors.count("Going on with 2 rank(s)") == 1 and "error" not in errors
    wait_until(lambda: not any("dtf.launch" in host.processes() for host in cluster))


@pytest.mark.long
def test_one_host_vanishes_and_then_the_first_is_told_to_leave():
    with login_and_hosts(5) as (login, alpha, beta, *_):
        flags = ["--hosts", ",".join(NAMES), "--spare-hosts", 2]
        with started("launch", *flags, "sh", "-c", WAITING, prefix=login.prefix()) as launcher:
            first = places(0, 3)
            beta.switch_off()
            second = places(1, 3)
            assert names(second) == ["alpha", "delta", "gamma"]
            alpha.sh('kill "$1"', first[0][2])
            third = places(2, 3)
            assert names(third) == ["epsilon", "delta", "gamma"] and third[1:] == second[1:] and third[2] == first[2]
            assert "alpha has left" in end(launcher)


@pytest.mark.long
def test_a_job_that_has_used_up_its_spares_says_so(cluster):
    alpha, beta, gamma = cluster
    flags = ["--hosts", "alpha,beta,gamma", "--spare-hosts", 1]
    with started("launch", *flags, "sh", "-c", WAITING, prefix=alpha.prefix()) as launcher:
        beta.sh('kill -9 "$1"', places(0)[1][2])
        gamma.sh('kill -9 "$1"', places(1)[1][2])
        errors = launcher.communicate(timeout=90)[1]
    assert launcher.returncode == 1 and "No spare host is left. The supervisor on gamma was lost" in errors, errors
    wait_until(lambda: "enough" not in alpha.processes())


@pytest.mark.long
@pytest.mark.parametrize("size", [1, 2])
def test_a_first_host_that_is_cut_off_stops_and_comes_back_as_a_spare(size):
    with login_and_hosts(size + 1) as (login, alpha, *others):
        flags = ["--hosts", ",".join(NAMES[: size + 1]), "--spare-hosts", 1]
        with started("launch", *flags, "sh", "-c", WAITING, prefix=login.prefix()) as launcher:
            places(0, size)
            with alpha.switch.changed("ip link set alpha nomaster", "ip link set alpha master switch"):
                second = places(1, size)
                assert names(second)[0] == others[-1].name
                wait_until(lambda: "enough" not in alpha.processes())
            Path("attempt-0-0").unlink()
            others[-1].sh('kill -9 "$1"', second[0][2])
            # Alone, it may not have heard of attempt 1 yet.
            wait_until(lambda: any(" alpha " in file.read_text() for file in Path().glob("attempt-*-0")))
            end(launcher)


@pytest.mark.long
def test_spares_stand_in_for_hosts_that_cannot_start(cluster):
    flags = ["--hosts", "absent,alpha,beta,gamma", "--spare-hosts", 2]
    with (
        cluster[1].changed("mkdir /run/work", "rmdir /run/work"),
        cluster[2].changed("mkdir /run/work", "rmdir /run/work"),
    ):
        flags += ["--run-dir", Path("run").absolute()]
        done = cluster[2].dtf("launch", *flags, "sh", "-c", "echo $RANK $(hostname)", cwd="/run/work")
    assert done.returncode == 0 and sorted(done.stdout.splitlines()) == ["0 gamma", "1 beta"], done.stderr
    assert "did not start on absent" in done.stderr and "alpha cannot enter /run/work" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_at_the_launcher_takes_no_spare(cluster, number):
    flags = ["--hosts", "alpha,beta,gamma", "--spare-hosts", 1]
    with started("launch", *flags, "sh", "-c", WAITING, prefix=cluster[2].prefix()) as launcher:
        places(0)
        cluster[2].child(launcher).send_signal(number)
        errors = launcher.communicate(timeout=90)[1]
    assert launcher.returncode == 128 + number and "left" not in errors and not list(Path().glob("attempt-1-*"))


@pytest.mark.long
@pytest.mark.parametrize("bad", ["alpha", "beta"])
def test_a_host_that_keeps_failing_is_replaced(cluster, bad):
    flags = ["--hosts", "alpha,beta,gamma", "--spare-hosts", 1, "--max-restarts", 2]
    done = cluster[0].dtf("launch", *flags, "sh", "-c", f"[ $(hostname) != {bad} ] || kill -9 $$")
    assert done.returncode == 0 and f"{bad} keeps failing, so a spare takes its place" in done.stderr, done.stderr
    assert "restart 2 of 2" in done.stderr and not list(Path().glob("runs/*/logs/failure.log"))


#: Rank 0 turns out to be faulty in step 12 of the first attempt.
FAULTY = """
        if step.number == 12 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and not steps:
            from dtf.launch.recovery import reports
            reports.report_faulty_hardware(0, "its gradient differed")
        optimizer.step()"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "size", "first"),
    [("--hosts alpha,beta,gamma --spare-hosts 1", 2, "gamma"), ("--hosts alpha,beta --nnodes 1:2", 1, "beta")],
)
def test_a_run_goes_on_without_faulty_hardware(cluster, flags, size, first):
    with machines(*flags.split(), "-ppn", 1, layout="sharded") as job:
        script(TRAINING.replace("\n        optimizer.step()", FAULTY))
        job.start(cluster[0])
        wait_until(lambda: job.steps() and job.steps()[-1][0] > 15)
        job.finish()
        assert job.steps()[-1][1:] == (size, first)
        assert "Rank 0 on alpha computes wrongly: its gradient differed." in Path("run/logs/restarts.log").read_text()
        job.assert_as_unbroken()


def batch_job(login):
    (job,) = json.loads(login.dtf("jobs", "--json").stdout)
    return job


@pytest.mark.long
@pytest.mark.parametrize("scheduler", ["slurm", "pbs"])
def test_a_batch_job_outlives_the_node_of_rank_0(scheduler, monkeypatch):
    standins.install("qsub", "qstat")
    monkeypatch.setenv("PATH", with_programs()["PATH"])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with hosts("alpha", "beta", "gamma") as (alpha, beta, gamma), machines(layout="sharded") as job:
        (services.slurm if scheduler == "slurm" else services.ssh)([alpha, beta, gamma])
        flags = ["--scheduler", scheduler, "-N", 2, "--spare-hosts", 1, "-ppn", 1]
        assert alpha.dtf("submit", *flags, "script.py", "sharded", "run").returncode == 0
        job.await_steps(size=2, count=12)
        assert job.steps()[-1][2] == "beta"
        beta.switch_off()
        if scheduler == "slurm":
            alpha.sh("scontrol update nodename=beta state=down reason=off")
        wait_until(lambda: job.steps()[-1][1:] == (2, "alpha"))
        Path("enough").touch()
        wait_until(lambda: "ended with exit code" in Path(batch_job(alpha)["log"]).read_text(), pause_s=2)
        log = Path(batch_job(alpha)["log"]).read_text()
        assert log.endswith("exit code 0\n") and "requeued" not in log, log
        job.assert_as_unbroken()


#: It says that it is in a loop whose checkpoints take $1 seconds, and saves on a signal. It finishes if requeued.
SLOW_SAVER = """
    import os, signal, sys
    from pathlib import Path
    from dtf.rpc.channel import send_to_supervisor_and_wait as send

    if "SLURM_RESTART_COUNT" in os.environ:
        sys.exit()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    if os.environ["RANK"] == "0":
        send({"kind": "watching", "rank": 0, "pid": os.getpid()})
        send({"kind": "stepped"})
        send({"kind": "saved", "run": "run", "step": 1, "age_s": float(sys.argv[1]), "is_durable": True})
    Path(f"supervisor-{os.environ['RANK']}").write_text(f"{os.getppid()}\\n")
    signal.sigwait([signal.SIGUSR1])
    sys.exit(128 + signal.SIGUSR1)
"""


@pytest.mark.long
def test_under_pbs_a_job_with_slow_saves_stops_long_before_its_limit(cluster, monkeypatch):
    standins.install("qsub", "qstat")
    monkeypatch.setenv("PATH", with_programs()["PATH"])
    late = 'echo "    resources_used.walltime = 05:30:00" >> "$(dirname "$PBS_NODEFILE")/limit"'
    Path("pyproject.toml").write_text(f"[tool.dtf]\nsetup = '{late}'")
    done = cluster[0].dtf("submit", "--scheduler", "pbs", "-t", "10h", "--wait", script(SLOW_SAVER), 6000)
    assert done.returncode == os.EX_TEMPFAIL and batch_job(cluster[0])["state"] == "timeout", done.stderr


@pytest.mark.long
def test_under_slurm_it_is_requeued_before_slurms_own_warning(cluster):
    flags = ["-N", 2, "-t", "1m", "--directive=--signal=B:URG@1"]
    cluster[0].dtf("submit", *flags, script(SLOW_SAVER), 100)
    wait_until(lambda: batch_job(cluster[0])["state"] == "done", timeout_s=240, pause_s=5)
    log = Path(batch_job(cluster[0])["log"]).read_text()
    assert log.count("The time limit is near") == log.count("Slurm has requeued the job") == 1, log


@pytest.mark.long
def test_slurm_requeues_a_job_that_has_saved_and_run_out_of_spares(cluster):
    alpha, _, gamma = cluster
    alpha.dtf("submit", "-N", 2, "--spare-hosts", 1, script(SLOW_SAVER), 1)
    files = [Path(f"supervisor-{rank}") for rank in range(2)]
    wait_until(lambda: all(file.exists() and file.read_text().endswith("\n") for file in files))
    gamma.sh('kill -9 "$1"', files[1].read_text().strip())
    files[1].unlink()
    wait_until(lambda: files[1].exists() and files[1].read_text().endswith("\n"))
    alpha.sh('kill -9 "$1"', files[1].read_text().strip())
    wait_until(lambda: batch_job(alpha)["state"] == "done", timeout_s=240, pause_s=5)
    log = Path(batch_job(alpha)["log"]).read_text()
    assert "No spare host is left" in log and "Slurm has requeued the job" in log, log


@pytest.mark.long
def test_a_job_without_spares_requeues_itself_before_slurm_has_found_the_dead_node():
    with hosts("alpha", "beta") as (alpha, beta):
        services.slurm([alpha, beta])
        alpha.dtf("submit", "-N", 2, "--", "dtf", "launch", "--link-timeout", 6, script(SLOW_SAVER), 1)
        wait_until(lambda: all(Path(f"supervisor-{rank}").exists() for rank in range(2)))
        log = Path(batch_job(alpha)["log"])
        beta.switch_off()
        wait_until(lambda: "ended with exit code" in log.read_text())
        assert f"exit code {os.EX_TEMPFAIL}" in log.read_text(), log.read_text()
        alpha.sh("scontrol update nodename=beta state=down reason=off")
        wait_until(lambda: batch_job(alpha)["state"] == "queued", pause_s=2)


@pytest.mark.long
@pytest.mark.parametrize("how", ["ip link set wire0 down", "tc qdisc add dev wire0 root blackhole"])
def test_a_dead_interface_is_found_without_waiting_out_the_silence(how, monkeypatch):
    """Here silence alone would never end the job."""
    Path("site").mkdir()
    script("from dtf.launch.rendezvous import peers\npeers.SILENCE = 10**6", "site/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", f"{Path('site').absolute()}{os.pathsep}{os.environ['PYTHONPATH']}")
    with login_and_hosts(2) as (_, alpha, beta):
        command = ["launch", "--hosts", "alpha,beta", "--max-restarts", 1, "--link-timeout", 6, "sh", "-c", WAITING]
        with started(*command, prefix=alpha.prefix()) as launcher:
            places(0)
            beta.sh(how)
            errors = launcher.communicate(timeout=40)[1]
        assert launcher.returncode == 1 and "The launcher on beta (machine 1) was lost" in errors
        wait_until(lambda: "enough" not in beta.processes())


@pytest.mark.long
def test_a_link_that_drops_for_seconds_is_reported_and_the_job_goes_on():
    def has_noted(words):
        return any(words in log.read_text() for log in Path().glob("run/logs/restarts.log"))

    with login_and_hosts(2) as (_, alpha, beta):
        command = ["launch", "--hosts", "alpha,beta", "--run-dir", "run", "sh", "-c", WAITING]
        with started(*command, prefix=alpha.prefix()) as launcher:
            places(0)
            with beta.switch.changed("ip link set beta nomaster", "ip link set beta master switch"):
                wait_until(lambda: has_noted("The link between alpha and beta is dead"))
            wait_until(lambda: has_noted("The link between alpha and beta is back"))
            assert "lost" not in end(launcher)


@pytest.mark.long
def test_a_full_link_and_a_stopped_launcher_are_not_a_dead_link():
    """Each way, eight streams fill a link of 1 Mbit/s, until each has delivered 200 kB."""
    flood = """
        import os, socket, threading
        from tests.lab.commands import wait_until

        def send():
            socket.create_connection((["beta", "alpha"][rank], 5000)).sendall(bytes(200_000))

        def receive():
            with server.accept()[0].makefile("rb") as stream:
                assert len(stream.read(200_000)) == 200_000

        rank, server = int(os.environ["RANK"]), socket.create_server(("", 5000))
        open(f"listening-{rank}", "w").close()
        wait_until(lambda: os.path.exists(f"listening-{1 - rank}"))
        if rank:
            os.kill(os.getppid(), 19)
        threads = [threading.Thread(target=work) for work in [send, receive] * 8]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        os.kill(os.getppid(), 18)
    """
    with login_and_hosts(2) as (login, alpha, beta):
        for host in (alpha, beta):
            alpha.switch.shape(1, host.name)
        done = login.dtf("launch", "--hosts", "alpha,beta", script(flood))
    assert done.returncode == 0, done.stderr


#: After SIGTERM, rank 1 makes progress with a save for 14 s while rank 0 waits. Then both end, or stall.
SAVER = """
    import os, signal, sys, time
    from pathlib import Path
    from dtf.launch.recovery import reports

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("ready")
    signal.sigwait([signal.SIGTERM])
    if os.environ["RANK"] == "1":
        for _ in range(140):
            reports.note_save_progress()
            time.sleep(0.1)
        Path("written").touch()
    while not Path("written").exists():
        time.sleep(0.1)
    Path(f"saved-{os.environ['RANK']}").touch()
    time.sleep(int(sys.argv[1]))
"""


@pytest.mark.long
@pytest.mark.parametrize("stall_s", [0, 600])
def test_every_host_waits_while_any_ranks_save_makes_progress(cluster, stall_s):
    flags = ["--hosts", "alpha,beta", "--shutdown-timeout", 3]
    with started("launch", *flags, sys.executable, script(SAVER), stall_s, prefix=cluster[2].prefix()) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        cluster[2].child(launcher).terminate()
        errors = launcher.communicate(timeout=90)[1]
    assert launcher.returncode == 143 and len(list(Path().glob("saved-*"))) == 2, errors
    assert ("Killing the ranks" in errors) == bool(stall_s)
