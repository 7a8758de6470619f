"""Jobs on real Slurm, and on a stand-in for PBS that runs them through real MPICH."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dtf.launch.batch.base import Status
from dtf.launch.batch.pbs import Pbs
from dtf.launch.batch.slurm import Slurm
from tests.lab import services, standins
from tests.lab.commands import DTF, dtf, program, script, started, wait_until, with_programs
from tests.lab.hosts import hosts, require
from tests.lab.models import metrics
from tests.lab.training import TRAIN, assert_trained

pytestmark = pytest.mark.slow


@pytest.fixture(params=["slurm", "pbs"])
def login(request, cluster, monkeypatch):
    require("mpiexec.mpich")
    standins.install("qsub", "qstat", "qdel")
    program("mpiexec", 'exec mpiexec.mpich "$@"')
    monkeypatch.setenv("PATH", with_programs()["PATH"])
    monkeypatch.setenv("DTF_SCHEDULER", request.param)
    return cluster[0]


def states(login):
    return [(job["state"], job["exit_code"]) for job in json.loads(login.dtf("jobs", "--json").stdout)]


def test_training(login):
    done = login.dtf("submit", "-N", 2, "-q", "debug", "-t", "10m", "--wait", "--", *TRAIN)
    assert_trained(done, ["alpha", "beta"])
    (job,) = json.loads(login.dtf("jobs", "--json").stdout)
    assert (done.stdout, job["state"], job["name"]) == (job["id"] + "\n", "done", "training")
    assert Path(job["run_dir"], "metrics.jsonl").exists()
    assert "2 ranks on cpu" in login.dtf("logs", job["id"]).stdout
    assert login.dtf("fetch", job["id"]).stdout == job["run_dir"] + "\n"
    assert login.dtf("fetch", job["id"], "-o", "copy").returncode == 0 and Path("copy/metrics.jsonl").exists()


def test_text_stays_text_and_a_failure_gives_its_code(login):
    folder = Path("it's $here, 100%")
    folder.mkdir()
    arguments = ["", "a b", "$HOME", "`id`", "'\"\\", '{"a": [1]}', "*", "é\n#SBATCH --hold", ":"]
    show = (
        "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), os.environ['OMP_NUM_THREADS']])); exit(7)"
    )
    done = login.dtf("submit", "-N", 2, "-J", "it's #1\\", "--wait", "python", "-c", show, *arguments, cwd=folder)
    assert done.returncode == 7 and "failed (exit code 7)" in done.stderr
    shown = json.loads(
        next(line for line in login.dtf("logs", done.stdout.strip()).stdout.splitlines() if "[[" in line)
    )
    assert shown[:2] == [arguments, str(folder.absolute())] and shown[2] != "64"
    assert "it's #1\\" in login.dtf("jobs").stdout


def test_following_and_cancelling(login):
    saving = 'trap "sleep 1; echo saved; exit" TERM; sleep 600 & echo ready; wait'
    job = login.dtf("submit", "-N", 2, "sh", "-c", saving).stdout.strip()
    with started("logs", "-f", job.partition(".")[0], prefix=login.prefix()) as follower:
        for _ in range(2):
            wait_until(lambda: follower.stdout.readline() == "ready\n")
        assert states(login) == [("running", None)]
        assert login.dtf("cancel", job).returncode == 0
        rest, notes = follower.stdout.read(), follower.stderr.read()
    assert rest.count("saved") == 2 and notes.endswith("cancelled.\n"), rest
    assert "ended already" in login.dtf("cancel", job).stderr


def test_modules_are_loaded_and_one_that_fails_ends_the_job(login):
    require("tclsh")
    Path("modules").mkdir()
    Path("modules/tool").write_text("#%Module\nsetenv TOOL loaded\n")
    Path("pyproject.toml").write_text('[tool.dtf]\nsetup = "source /usr/share/modules/init/bash; module use modules"')
    done = login.dtf("submit", "--module", "tool", "--wait", "sh", "-c", "echo $TOOL; command -v python")
    assert f"loaded\n{Path(sys.executable).with_name('python')}\n" in login.dtf("logs", done.stdout.strip()).stdout
    done = login.dtf("submit", "--module", "absent", "--wait", "touch", "ran")
    assert done.returncode == 1 and not Path("ran").exists()


def test_a_refusal_is_passed_on(login):
    done = login.dtf("submit", "-q", "absent", "true")
    assert (done.returncode, done.stdout) == (1, "") and ("invalid partition" in done.stderr or "queue" in done.stderr)
    assert states(login) == [] and not list(Path().glob("runs/*"))
    assert login.dtf("logs", 12345).returncode == login.dtf("cancel", "--", "-u").returncode == 2


@pytest.mark.long
def test_slurm_requeues_a_run_at_its_time_limit_and_it_finishes(cluster):
    """It is too slow to finish in its first minute."""
    path = script("""
        import os, time, torch, dtf
        model = dtf.DistributedModel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters())
        for step in dtf.Run(torch.ones(8, 2), model, optimizer, steps=300, batch_size=4):
            step.forward_backward(lambda output, _: output.square().mean())
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 1)
        print("finished")
    """)
    done = cluster[0].dtf("submit", "-N", 2, "-t", "1m", "--wait", path, timeout=400)
    (job,) = json.loads(cluster[0].dtf("jobs", "--json").stdout)
    log = Path(job["log"]).read_text()
    assert done.returncode == 0 and log.count("finished") == 2, log
    assert log.count("Stopped by SIGUSR1") == log.count("Resuming") == 1
    assert [record["step"] for record in metrics(job["run_dir"])] == list(range(300))


def test_a_job_that_saves_nothing_goes_on_after_the_warning(cluster):
    job = cluster[0].dtf("submit", "sh", "-c", "touch ready; until [ -e go ]; do sleep 0.1; done").stdout.strip()
    wait_until(Path("ready").exists)
    assert cluster[0].run("scancel", "--batch", "--signal=USR2", job).returncode == 0
    Path("go").touch()
    assert cluster[0].dtf("logs", "-f", job).stderr.endswith("done.\n")


def test_a_job_that_waits_says_why(cluster):
    job = cluster[0].dtf("submit", "--directive=--hold", "true").stdout.strip()
    assert "queued (JobHeld" in cluster[0].dtf("jobs").stdout
    assert "no output yet" in cluster[0].dtf("logs", job).stderr
    cluster[0].dtf("cancel", job)
    assert states(cluster[0]) == [("cancelled", None)]


def test_the_users_variables_for_slurm_change_nothing_that_was_asked_for(cluster):
    env = {**os.environ, "SBATCH_PARTITION": "absent", "SBATCH_OUTPUT": "elsewhere", "SQUEUE_USERS": "nobody"}
    show = ["sh", "-c", "echo $SLURM_MPI_TYPE"]
    done = cluster[0].dtf("submit", "-q", "debug", "--wait", *show, env={**env, "SLURM_MPI_TYPE": "pmi2"})
    assert done.returncode == 0 and "pmi2" in cluster[0].dtf("logs", done.stdout.strip()).stdout


def test_the_outer_job_does_not_leak_into_one_that_it_submits(cluster):
    show = "echo inner $WORLD_SIZE ${SLURM_CPUS_PER_TASK-none} ${SLURM_MEM_PER_CPU-none} ${CUDA_VISIBLE_DEVICES-none}"
    outer = ["salloc", "-Q", "-N1", "-c2", "--gres=gpu:1", "--mem-per-cpu=0", "srun", "-n1", *DTF, "launch"]
    done = cluster[0].run(*outer, *DTF, "submit", "-N", 2, "--wait", "sh", "-c", show)
    assert cluster[0].dtf("logs", done.stdout.strip()).stdout.count("inner 2 none none none") == 2, done.stderr


@pytest.mark.parametrize("code", [0, 3])
def test_the_exit_code_outlives_the_schedulers_memory(code):
    standins.install("qsub", "qstat")
    env = with_programs(DTF_SCHEDULER="pbs", DTF_LAUNCHER="local", NO_HISTORY="1")
    assert dtf("submit", "--wait", script(f"exit({code})"), env=env).returncode == code


def test_a_job_of_unknown_end_is_no_success_and_a_bad_record_is_passed_over():
    program("qsub", "echo Have a nice day; echo 7.server")
    program("qstat", "echo qstat: Unknown Job Id 7.server >&2; exit 153")
    env = with_programs(DTF_SCHEDULER="pbs")
    done = dtf("submit", "--wait", "true", env=env)
    assert (done.returncode, done.stdout) == (1, "7.server\n") and "unknown" in done.stderr
    Path(os.environ["XDG_STATE_HOME"], "dtf/jobs/later.json").write_text('{"format": 2}')
    done = dtf("jobs", env=env)
    assert "7.server" in done.stdout and "newer dtf" in done.stderr


def test_slurms_accounts():
    rows = "1|CANCELLED by 500|0:0|None;2|OUT_OF_MEMORY|0:9|None;3|TIMEOUT|0:0|None;4|PENDING||Resources;5|COMPLETING||"
    table = rows.replace(";", "\n")
    assert list(Slurm._parse(table).values()) == [
        *[Status("cancelled", 0), Status("failed", 137, "out_of_memory"), Status("timeout", 0)],
        *[Status("queued", None, "Resources"), Status("running", None, "completing")],
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            "job_state = Q\n    comment = Not Running: Insuffi\n\tcient",
            Status("queued", None, "Not Running: Insufficient"),
        ),
        ("job_state = E\n    Exit_status = 0", Status("running")),
        ("job_state = F\n    Exit_status = -29", Status("timeout")),
        ("job_state = F\n    Exit_status = 265", Status("failed", 137)),
        ("job_state = F\n    Exit_status = -27\n    comment = mem", Status("failed", None, "mem")),
        ("job_state = F", Status("cancelled")),
    ],
)
def test_pbs_states(fields, expected):
    assert (
        Pbs._parse(f"Job Id: 5.server\n    Job_Name = a\n    {fields}\n\nJob Id: 6.server\n    job_state = R\n")["5"]
        == expected
    )


@pytest.mark.long
def test_an_elastic_job_that_loses_the_node_of_its_batch_script_is_requeued():
    path = script("""
        import os, pathlib, time, torch, dtf
        model = dtf.DistributedModel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters())
        for step in dtf.Run(torch.ones(8, 2), model, optimizer, steps=300, batch_size=4, checkpoint_every=2):
            step.forward_backward(lambda output, _: output.square().mean())
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 1)
    """)
    with hosts("alpha", "beta", "gamma") as (alpha, beta, gamma):
        services.slurm([alpha, beta, gamma])
        alpha.sh("scontrol update nodename=alpha state=drain reason=spare")
        alpha.dtf("submit", "-N", 2, "--directive=--no-kill", "--", "dtf", "launch", "--nnodes", "1:2", path)
        wait_until(lambda: list(Path().glob("runs/*/checkpoints/*/manifest.json")))
        beta.switch_off()
        alpha.sh("scontrol update nodename=beta state=down reason=off; scontrol update nodename=alpha state=resume")
        wait_until(lambda: states(alpha) == [("done", 0)], timeout_s=400, pause_s=3)
        (job,) = json.loads(alpha.dtf("jobs", "--json").stdout)
    assert "Resuming" in Path(job["log"]).read_text()
    assert [record["step"] for record in metrics(job["run_dir"])] == list(range(300))


def test_a_full_disk_is_named_though_the_log_cannot_say_so(cluster):
    Path("small").mkdir()
    alpha, small = cluster[0], Path("small").absolute()
    with alpha.changed(f"mount -t tmpfs -o size=64k tmpfs {small}", f"umount -l {small}"):
        fill = ["--directive=--nodelist=alpha", "--", "sh", "-c", "cat /dev/zero > big; sleep 600"]
        job = alpha.dtf("submit", *fill, cwd=small).stdout.strip()
        wait_until(lambda: "running (the disk that holds its log is full)" in alpha.dtf("jobs").stdout)
        refused = alpha.dtf("submit", "true", cwd=small)
        alpha.dtf("cancel", job)
        wait_until(lambda: states(alpha)[0][0] == "cancelled")
    assert refused.returncode == 2 and "No space left on device. Free some space" in refused.stderr


def test_a_job_whose_node_cannot_write_its_log_says_so(cluster):
    folder = Path("unshared").absolute()
    folder.mkdir()
    with cluster[1].changed(f"mount -t tmpfs -o ro tmpfs {folder}", f"umount -l {folder}"):
        done = cluster[0].dtf("submit", "--directive=--nodelist=beta", "--wait", "true", cwd=folder)
    assert done.returncode == 1 and "it left no log, so its nodes may lack that folder" in done.stderr
    assert "do not share that folder" in cluster[0].dtf("logs", done.stdout.strip()).stderr


def environment_files():
    return list(Path(os.environ["XDG_STATE_HOME"], "dtf/jobs/environments").iterdir())


def test_under_pbs_the_environment_travels_in_a_private_file():
    standins.install("qsub", "qstat")
    sent = {"KEY": "hunter2 'a' \"b\" $(touch ran)\n\n", "odd.name-1": "hunter2\n", "EMPTY": "", "BYTES": "é\udcff"}
    env = with_programs(DTF_SCHEDULER="pbs", DTF_LAUNCHER="local", PBS_NODEFILE="absent", **sent)
    env |= {"BASH_FUNC_module%%": "() {  echo loaded $2\n}", "UID": "1"}
    Path("pyproject.toml").write_text('[tool.dtf]\nsetup = "type -t module; echo $PBS_NODEFILE"')
    path = script("""
        import json, os, pathlib
        (file,) = pathlib.Path(os.environ["XDG_STATE_HOME"], "dtf/jobs/environments").iterdir()
        modes = [path.stat().st_mode & 0o777 for path in (file, file.parent)]
        pathlib.Path("next").write_text(json.dumps([dict(os.environ), modes, file.name]))
        os.rename("next", "seen")
    """)
    job = dtf("submit", path, env=env).stdout.strip()
    wait_until(Path("pbs", job, "code").exists)
    log = Path("script-100.log").read_text()
    assert Path("seen").exists(), log
    seen, modes, name = json.loads(Path("seen").read_text())
    assert {name: seen.get(name) for name in sent} == sent and modes == [0o600, 0o700] and name.startswith(".env.")
    assert f"function\n{Path('pbs', job, 'nodes').absolute()}\n" in log and not Path("ran").exists()
    assert "#PBS -V" not in Path("pbs", job, "script").read_text()
    Path("seen").unlink()
    assert not [file for file in Path().rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_the_environments_file_is_kept_only_while_pbs_may_run_the_job():
    standins.install("qsub", "qstat", "qdel")
    env = with_programs(DTF_SCHEDULER="pbs", DTF_LAUNCHER="local")
    assert dtf("submit", "-q", "absent", "true", env=env).returncode == 1 and not environment_files()
    job = dtf("submit", "sh", "-c", "touch ready; exec sleep 60", env=env).stdout.strip()
    wait_until(Path("ready").exists)
    subprocess.run(["qdel", job], env=env, check=True)
    wait_until(Path("pbs", job, "code").exists)
    assert len(environment_files()) == 1
    assert "cancelled" in dtf("jobs", env=env).stdout and not environment_files()


def test_a_dry_runs_script_works_with_qsub_by_hand_while_its_file_is_there():
    standins.install("qsub")
    env = with_programs(DTF_SCHEDULER="pbs", DTF_LAUNCHER="local")
    printed = dtf("submit", "--dry-run", "-J", "a", "sh", "-c", "echo $KEY", env={**env, "KEY": "hunter2"})
    (file,) = environment_files()
    assert str(file) in printed.stderr and "hunter2" not in printed.stdout
    for expected in ("hunter2", "cannot read that file"):
        job = subprocess.check_output(["qsub"], input=printed.stdout, text=True, env=env).strip()
        wait_until(Path("pbs", job, "code").exists)
        assert expected in Path(f"a-{job[:3]}.log").read_text()
        file.unlink(missing_ok=expected != "hunter2")


def test_a_password_for_redis_stays_out_of_the_script():
    program("sbatch", 'cat > script; echo "$DTF_REDIS_PASSWORD" > password; echo 7')
    ours, programs = "redis://me:hunter%402@localhost/job", "--rendezvous=redis://:its@localhost"
    done = dtf("submit", "dtf", "launch", "--rendezvous", ours, "true", programs, env=with_programs())
    assert f"--rendezvous redis://me@localhost/job true {programs}" in Path("script").read_text(), done.stderr
    assert Path("password").read_text() == "hunter@2\n"


@pytest.mark.parametrize(
    ("scheduler", "body", "reason"),
    [
        (Slurm, "echo Slurmctld at a is UP", None),
        (Slurm, "echo Slurmctld at a is DOWN; echo more", "Slurmctld at a is DOWN"),
        (Pbs, "true", None),
        (Pbs, "echo cannot connect >&2; exit 1", "cannot connect"),
    ],
)
def test_a_scheduler_that_is_down_says_why(scheduler, body, reason):
    program(scheduler.ping_command[0], body)
    assert scheduler(with_programs()).why_unreachable() == reason
