"""`dtf launch` across test hosts, by real Slurm, Open MPI, MPICH and ssh, and by a stand-in for PALS."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from dtf.launch import plan as launch_plan
from tests.lab import marks, services, standins
from tests.lab.commands import DTF, program, script, started, wait_until, with_programs
from tests.lab.hosts import hosts, require
from tests.lab.training import TRAIN, assert_trained

pytestmark = pytest.mark.slow

LAUNCHERS = {
    "srun": (["salloc", "-Q", "-N2", "-n3", "-w", "alpha,beta"], []),
    "openmpi": ([], ["--hosts", "alpha:2,beta", "--launcher", "mpirun.openmpi"]),
    "mpich": ([], ["--hosts", "alpha:2,beta", "--launcher", "mpiexec.mpich"]),
    "pals": (["env", "PBS_JOBID=1", "PBS_NODEFILE=nodes"], ["--launcher", "bin/mpiexec"]),
    "ssh": ([], ["--hostfile", "nodes"]),
}


@pytest.fixture(params=LAUNCHERS)
def launch(request):
    """What goes before a command to run it on alpha, alpha and beta."""
    require("mpirun.openmpi", "mpiexec.mpich")
    Path("nodes").write_text("alpha\nalpha\nbeta\n")
    standins.install("mpiexec")
    around, flags = LAUNCHERS[request.param]
    return [*around, *DTF, "launch", *flags]


def nothing_is_left(cluster):
    wait_until(lambda: not any(word in host.processes() for host in cluster for word in ("sleep 600", "dtf.launch")))


def test_training(cluster, launch):
    assert_trained(cluster[2].run(*launch, *TRAIN), ["alpha", "alpha", "beta"])
    assert len(list(Path("runs").glob("*/checkpoints/*/manifest.json"))) == 1


def test_arguments_directory_and_variables_follow_the_job_and_lines_stay_whole(cluster, launch):
    arguments = ["-n", "4", ":", "", "a b", "$HOME", "`id`", "'\"\\", '{"a": [1]}', "*", "é\n", "\udcff"]
    show = """
        import json, os, sys
        mpi = [name for name in os.environ if name.startswith(("PMI", "OMPI_COMM_", "PALS", "DTF_TICKET"))]
        mpi = mpi if os.environ["LOCAL_WORLD_SIZE"] == "2" else []
        print(json.dumps([sys.argv[1:], os.getcwd(), sys.executable, os.environ["MINE"], mpi, "x" * 200_000]))
    """
    done = cluster[0].run(*launch, script(show), *arguments, env={**os.environ, "MINE": "it's $x\n"})
    expected = [arguments, str(Path.cwd()), sys.executable, "it's $x\n", [], "x" * 200_000]
    assert [json.loads(line) for line in done.stdout.splitlines()] == [expected] * 3, done.stderr


def test_a_failure_is_shown_last_and_once(cluster, launch):
    path = script("""
        import os, sys, time
        if os.environ["RANK"] == "2":
            sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(7))
            raise ValueError("the " + "cause")
        os.execvp("sleep", ["sleep", "600"])
    """)
    done = cluster[0].run(*launch, path)
    assert done.returncode == 7 and done.stderr.endswith("ValueError: the cause\n")
    assert done.stderr.count("the cause") == 1 and "Rank 2 on beta" in done.stderr
    nothing_is_left(cluster)


@pytest.mark.parametrize("number", [signal.SIGTERM, *marks.long(signal.SIGINT, signal.SIGKILL)])
def test_a_signal_gives_every_rank_time_to_save_and_leaves_nothing(cluster, launch, number):
    saving = 'trap "sleep 1.5; touch saved-$RANK; exit" INT TERM; sleep 600 & echo ready; wait'
    at = launch.index(DTF[0])
    with started(*launch[at + len(DTF) :], "sh", "-c", saving, prefix=[*cluster[0].prefix(), *launch[:at]]) as outer:
        assert [outer.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
        driver = cluster[0].child(outer)
        (driver.children()[0] if driver.name() == "salloc" else driver).send_signal(number)
        code = outer.wait(90)
    nothing_is_left(cluster)
    if number != signal.SIGKILL:
        assert code == 128 + number and len(list(Path().glob("saved-*"))) == 3


def test_a_lost_supervisor_ends_the_job_and_is_named(cluster, launch):
    done = cluster[0].run(*launch, "sh", "-c", '[ "$RANK" = 2 ] && sleep 1 && kill -9 $PPID; exec sleep 600')
    assert done.returncode == 1 and "on beta" in done.stderr.splitlines()[-1], done.stderr
    nothing_is_left(cluster)


@pytest.mark.parametrize("launcher", ["ssh", "mpirun.openmpi", "mpiexec.mpich"])
def test_what_the_scheduler_set_for_one_host_stays_there(cluster, launcher):
    Path("nodes").write_text("alpha\nbeta\n")
    job = ["env", "PBS_JOBID=1", "PBS_NODEFILE=nodes", "NCPUS=64", "OMP_NUM_THREADS=64", "CUDA_VISIBLE_DEVICES=3"]
    show = ["sh", "-c", "echo $(hostname) ${CUDA_VISIBLE_DEVICES-none} $((OMP_NUM_THREADS == 64))"]
    done = cluster[0].run(*job, *DTF, "launch", "--launcher", launcher, *show)
    assert sorted(done.stdout.splitlines()) == ["alpha 3 0", "beta none 0"], done.stderr


@pytest.mark.long
def test_a_host_that_is_slow_to_count_its_gpus_is_waited_for(cluster):
    program("nvidia-smi", "[ $(hostname) = gamma ] && sleep 17")
    flags = ["--hosts", "beta,gamma", "--join-timeout", 6]
    assert cluster[0].dtf("launch", *flags, "true", env=with_programs(TORCH_DEVICE="")).returncode == 0


def test_restarts_are_announced_once(cluster):
    fails_once = ["sh", "-c", "[ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ]"]
    done = cluster[0].dtf("launch", "--hosts", "beta,gamma", "--max-restarts", 1, *fails_once)
    assert done.returncode == 0 and done.stderr.count("Starting again") == 1


def test_hosts_keep_their_own_counts_when_open_mpi_reorders_them(cluster):
    flags = ["--hosts", "beta:2,alpha", "--launcher", "mpirun.openmpi"]
    done = cluster[0].dtf("launch", *flags, "sh", "-c", "echo $RANK $(hostname)")
    assert sorted(done.stdout.splitlines()) == ["0 beta", "1 beta", "2 alpha"]


@pytest.mark.parametrize(
    ("request_", "flags", "expected"),
    [
        ("-N2 --gres=gpu:2 -c4", "", ["alpha 0,1 4"] * 2 + ["beta 0,1 4"] * 2),
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1 -c2", "", ["alpha 0,1 4"] * 2 + ["beta 0,1 4"] * 2),
        ("-N3 --gpus=6 -c4", "-n 3", ["alpha 0,1 4"] * 2 + ["beta 0,1 4"]),
        ("-N3 --gpus-per-node=1", "--hosts gamma,beta", ["beta 0 1", "gamma 0 1"]),
    ],
)
def test_supervisors_get_all_of_the_jobs_gpus_and_cores(cluster, request_, flags, expected):
    program("nvidia-smi", "echo 'GPU 0: A (UUID: GPU-a)'; echo 'GPU 1: A (UUID: GPU-b)'")
    show = ["sh", "-c", "echo $(hostname) $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE"]
    command = ["salloc", "-Q", *request_.split(), *DTF, "launch", *flags.split(), *show]
    done = cluster[0].run(*command, env=with_programs(TORCH_DEVICE=""))
    assert sorted(done.stdout.splitlines()) == expected, done.stderr


@pytest.mark.parametrize(
    ("outer", "flags", "expected"),
    [
        ("srun -N2", "-ppn 2", ["alpha 0 0 4", "alpha 1 1 4", "beta 2 0 4", "beta 3 1 4"]),
        ("srun -N2 -n3", "", ["alpha 0 0 3", "alpha 1 1 3", "beta 2 0 3"]),
        ("salloc -Q -N2 srun -N1 -n1 -w beta", "-n 2", ["beta 0 0 2", "beta 1 1 2"]),
        ("mpiexec.mpich -hosts alpha,beta", "-n 4", ["alpha 0 0 4", "alpha 1 1 4", "beta 2 0 4", "beta 3 1 4"]),
    ],
)
def test_a_launch_that_was_itself_launched_joins_its_twins(cluster, outer, flags, expected):
    show = ["sh", "-c", "echo $(hostname) $RANK $LOCAL_RANK $WORLD_SIZE"]
    done = cluster[0].run(*outer.split(), *DTF, "launch", *flags.split(), *show)
    assert sorted(set(done.stdout.splitlines()) - {"Welcome"}) == expected, done.stderr


def test_hosts_that_cannot_run_the_job_are_named_at_once(cluster):
    def complaint(*flags, **options):
        done = cluster[0].dtf("launch", *flags, "sleep", 600, timeout=120, **options)
        assert done.returncode in (1, 2) and "Traceback" not in done.stderr
        nothing_is_left(cluster)
        return done.stderr.splitlines()[-1]

    assert "did not start on delta" in complaint("--hosts", "beta,delta")
    assert "delta" in complaint("--hosts", "beta,delta", "--launcher", "mpirun.openmpi")
    assert "Cannot start /no/mpiexec" in complaint("--hosts", "beta", "--launcher", "/no/mpiexec")
    with cluster[0].changed("mkdir /run/mine", "rm -r /run/mine"):
        assert "beta cannot enter /run/mine" in complaint("--hosts", "alpha,beta", cwd="/run/mine")
    with cluster[1].changed(f"mount -t tmpfs tmpfs {sys.prefix}", f"umount {sys.prefix}"):
        assert f"Each host needs {sys.executable}" in complaint("--hosts", "alpha,beta")
    source = Path(launch_plan.__file__)
    Path("other.py").write_text(f"{source.read_text()}# Of another commit.\n")
    with cluster[1].changed(f"mount --bind {Path('other.py').absolute()} {source}", f"umount {source}"):
        assert re.search(r"beta has dtf .*build.*, not .*build", complaint("--hosts", "alpha,beta"))
    program("nvidia-smi", "[ $(hostname) = beta ] || echo 'GPU 0: A (UUID: GPU-a)'")
    env = with_programs(TORCH_DEVICE="")
    assert "alpha has GPUs but beta has none" in complaint("--hosts", "alpha,beta", env=env)
    assert "2 ranks were asked for, but gamma has 1" in complaint("--hosts", "alpha,gamma:2", env=env)


@pytest.mark.parametrize(("ipv6", "variables"), [(False, {"GLOO_SOCKET_IFNAME": "^docker0"}), (True, {})])
@pytest.mark.long
def test_hosts_whose_names_do_not_resolve(ipv6, variables):
    with hosts("alpha", "beta", ipv6=ipv6, names_resolve=False) as (alpha, beta):
        services.ssh([alpha, beta])
        done = alpha.dtf("launch", "--hosts", f"{beta.address},{alpha.address}", *TRAIN, env=os.environ | variables)
        assert_trained(done, ["beta", "alpha"])
