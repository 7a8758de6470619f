"""The scripts that `dtf submit --dry-run` prints."""

import random
import sys
from pathlib import Path

import pytest

from dtf.errors import UsageError
from dtf.units import parse_time
from tests.lab.commands import dtf, program, script, with_programs

pytestmark = pytest.mark.slow


def directives(*flags, **options):
    done = dtf("submit", "--dry-run", *flags, "--", "true", **options)
    assert done.returncode == 0, done.stderr
    return [line.partition(" ")[2] for line in done.stdout.splitlines() if line.startswith(("#SBATCH", "#PBS"))]


FLAGS = ["-N", 2, "-q", "debug", "-t", "1h30m", "-A", "my lab", "-G", 4, "-c", 8, "-J", "a b/c"]


def test_slurm():
    assert directives("--scheduler", "slurm", *FLAGS, "--directive=--mem=0", "--directive", "#SBATCH -C big") == [
        *["--job-name='a b/c'", "--output=a_b_c-%j.log", "--open-mode=append", "--nodes=2", "--ntasks-per-node=4"],
        *["--cpus-per-task=8", "--gpus-per-node=4", "--partition=debug", "--account='my lab'", "--time=01:30:00"],
        *["--signal=B:USR2@300", "--requeue", "--mem=0", "-C big"],
    ]


def test_pbs():
    assert directives("--scheduler", "pbs", *FLAGS) == [
        *["-N a_b_c", "-l select=2:ncpus=32:ngpus=4", "-l place=scatter", "-l walltime=01:30:00", "-q debug"],
        *["-A 'my lab'", "-j oe"],
    ]


def test_slurm_comes_first_because_it_can_ship_a_qsub():
    program("qsub", "false")
    assert directives(env=with_programs(PATH="bin"))[0].startswith("-N")
    program("sbatch", "false")
    assert directives(env=with_programs(PATH="bin"))[0].startswith("--job-name")
    assert "Neither sbatch nor qsub" in dtf("submit", "true", env=with_programs(PATH="absent")).stderr


@pytest.mark.parametrize(
    ("flags", "nodes", "tasks"), [("-n 16 -G 4", 4, 4), ("-n 5 -ppn 2", 3, 2), ("-n 5 -N 2", 2, 3), ("-n 3", 1, 3)]
)
def test_nodes_follow_from_ranks(flags, nodes, tasks):
    assert {f"--nodes={nodes}", f"--ntasks-per-node={tasks}"} <= set(directives("--scheduler=slurm", *flags.split()))


def test_the_launchers_flags_and_the_runs_directory():
    def last_words(*words):
        text = dtf("submit", "--dry-run", "--scheduler=slurm", *words).stdout
        return next(line for line in text.splitlines() if line.startswith(sys.executable)).partition(" launch ")[2]

    script("", "train.py")
    assert last_words("--run-dir", "my run", "train.py", "-n", "") == "--run-dir 'my run' -- train.py -n '' &"
    assert last_words("-n", 2, "dtf", "launch", "--max-restarts=3", "train.py").endswith(
        "-train --max-restarts=3 train.py &"
    )
    assert " -m dtf test --offline -n 2 &" in dtf("submit", "--dry-run", "-n", 2, "dtf", "test", "--offline").stdout
    assert not Path("runs").exists()
    Path("runs/20260101-000000-train/checkpoints").mkdir(parents=True)
    assert last_words("--resume", "python", "train.py").startswith("--run-dir runs/20260101-000000-train -- ")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-t", "1:30", "true"], "1h30m or 1m30s"),
        (["-t", "soon", "true"], "not a time limit"),
        (["-J", "a\ntouch x", "true"], "not a directive"),
        (["--directive", "mem=4", "true"], "begins with a dash"),
        (["-N", 4, "-n", 2, "true"], "does not fit"),
        (["--site", "mars", "true"], "There is no site 'mars'"),
        (["absent.py"], "no file or command"),
        (["python", "absent.py"], "no file absent.py"),
        (["dtf", "launch", "--max-restart-typo", "true"], "No such option"),
    ],
)
def test_mistakes_are_found_before_the_queue(words, message):
    program("sbatch", "touch submitted")
    done = dtf("submit", *words, env=with_programs())
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
    assert not Path("submitted").exists() and not list(Path().glob("runs/*"))


def test_times():
    for draw in map(random.Random, range(500)):
        d, h, m, s = draw.randrange(3), draw.randrange(24), draw.randrange(60), draw.randrange(1, 60)
        for text in (f"{d}-{h}:{m:02}:{s:02}", f"{24 * d + h:02}:{m:02}:{s:02}", f"{d}d{h}h {m}m{s}s"):
            assert parse_time(text) == ((d * 24 + h) * 60 + m) * 60 + s
    assert [parse_time(text) for text in ("90", "2H", "1-12", "45min")] == [5400, 7200, 129600, 2700]
    for text in ("", "0", "1:99:00", "-5", "1.5h"):
        with pytest.raises(UsageError):
            parse_time(text)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("submit --dry-run -N 2 -- srun hostname", "`srun` would run the program once for each"),
        ("submit --dry-run -- dtf launch --nnodes 2 hostname", "Use submit's -N"),
        ("submit --dry-run --scheduler slurm --directive=--output=mine hostname", "leave out --output"),
        ("launch --dry-run --hosts a,b -n 1 --nnodes 2 hostname", "without a rank"),
    ],
)
def test_habits_from_other_tools_are_refused_before_the_queue(words, message):
    done = dtf(*words.split())
    assert done.returncode == 2 and message in done.stderr


def test_under_pbs_the_users_resources_come_first_since_those_count():
    found = directives("--scheduler", "pbs", "--directive", "-l select=1:mem=9gb", "--directive", "-l place=excl")
    assert found[:2] == ["-l place=excl", "-l select=1:mem=9gb"]


def test_a_job_on_another_of_slurms_clusters_is_looked_for_there():
    program("sbatch", "echo '7;big'")
    program("squeue", 'case "$*" in *--clusters=big*) printf "CLUSTER: big\\n7|RESV_DEL_HOLD||Held\\n";; esac')
    program("scancel", 'echo "$*" > cancelled')
    assert dtf("submit", "true", env=with_programs()).stdout == "7\n"
    assert "queued (Held)" in dtf("jobs", env=with_programs()).stdout
    dtf("cancel", 7, env=with_programs())
    assert Path("cancelled").read_text() == "--clusters=big 7\n"
