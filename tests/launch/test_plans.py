"""What `dtf launch --dry-run` makes of flags, allocations and host files."""

import json
import os
import random
import socket
from pathlib import Path

import pytest

from dtf.cluster.hosts import Host
from dtf.errors import UsageError
from dtf.launch.backends.driver import match_hosts
from dtf.launch.layout import NodeSpec, lay_out
from dtf.launch.plan import LaunchPlan
from tests.lab.commands import dtf, program, with_programs

pytestmark = pytest.mark.slow

SLURM = "SLURM_JOB_ID=9 SLURM_JOB_NODELIST=n[1-4] SLURM_PROCID=0"
GPUS = f"{SLURM} SLURM_TASKS_PER_NODE=1(x4) SLURM_GPUS_ON_NODE=8"
PBS = "PBS_JOBID=9.server PBS_NODEFILE=nodes"
POD = "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=3 PET_MASTER_ADDR=n0 WORLD_SIZE=2 RANK=1"


def plan(variables, flags):
    Path("nodes").write_text("b\nb\nb\na\nb\n")
    env = with_programs(**{"TORCH_DEVICE": "", **dict(word.split("=") for word in variables.split())})
    return dtf("launch", "--dry-run", "--json", *flags.split(), "echo", "a b", env=env)


@pytest.mark.parametrize(
    ("variables", "flags", "launcher", "hosts"),
    [
        (SLURM, "", "srun", "n1:1 n2:1 n3:1 n4:1"),
        (f"{SLURM} SLURM_TASKS_PER_NODE=2(x3),1", "", "srun", "n1:2 n2:2 n3:2 n4:1"),
        (f"{SLURM} SLURM_TASKS_PER_NODE=2(x3),1 SLURM_GPUS_PER_TASK=2", "", "srun", "n1:4 n2:4 n3:4 n4:2"),
        (f"{SLURM} SLURM_TASKS_PER_NODE=2(x4) SLURM_TRES_PER_TASK=gres/gpu:2", "", "srun", "n1:4 n2:4 n3:4 n4:4"),
        (f"{SLURM} SLURM_GPUS_PER_NODE=a100:2", "", "srun", "n1:2 n2:2 n3:2 n4:2"),
        (f"{SLURM} SLURM_GPUS=12", "", "srun", "n1:3 n2:3 n3:3 n4:3"),
        (f"{SLURM} {PBS}", "-n 6", "srun", "n1:2 n2:2 n3:1 n4:1"),
        (GPUS, "", "srun", "n1:8 n2:8 n3:8 n4:8"),
        (GPUS, "-n 16 -ppn 8", "srun", "n1:8 n2:8"),
        (GPUS, "-n 10", "srun", "n1:8 n2:2"),
        (GPUS, "-n 10 --nnodes 2", "srun", "n1:5 n2:5"),
        (GPUS, "--nnodes 1 --launcher ssh", "ssh", "n1:8"),
        (GPUS, "--hosts n3:2", "srun", "n3:2"),
        (f"{GPUS} TORCH_DEVICE=cpu", "", "srun", "n1:1 n2:1 n3:1 n4:1"),
        (GPUS, "--standalone -n 2", "local", "HERE:2"),
        (f"{GPUS} TORCHELASTIC_RUN_ID=outer", "", "local", "HERE:1"),
        (f"{SLURM} SLURM_STEP_NUM_TASKS=1 SLURM_STEP_ID=3", "-n 2", "srun", "HERE:2"),
        (PBS, "", "mpiexec", "b:4 a:1"),
        (PBS, "-ppn 2", "mpiexec", "b:2 a:2"),
        ("", "--hosts a:4,b:2 -n 5", "ssh", "a:4 b:1"),
        ("DTF_HOSTS=x", "--hostfile nodes -n 4 --launcher mpirun", "mpirun", "b:2 a:2"),
        (POD, "", "static", "n0:3 HERE:3"),
        (POD, "-ppn 1", "static", "n0:1 HERE:1"),
        ("DTF_RENDEZVOUS=redis://r/j", "--nnodes 2 -ppn 2", "redis", "None:2 None:2"),
    ],
)
def test_plans(variables, flags, launcher, hosts):
    program("mpiexec", "echo HYDRA build details")
    program("ssh", "exit 255")
    done = plan(variables, flags)
    assert done.returncode == 0, done.stderr
    shown = json.loads(done.stdout)
    listed = " ".join(f"{host['name']}:{host['processes']}" for host in shown["hosts"])
    assert (shown["launcher"], listed) == (launcher, hosts.replace("HERE", socket.gethostname()))
    assert (shown["world_size"], shown["command"]) == (
        sum(host["processes"] for host in shown["hosts"]),
        ["echo", "a b"],
    )


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        (GPUS, "-n 33", "room for 32"),
        (GPUS, "-ppn 9", "where the job has 8 GPU"),
        (GPUS, "-n 40 -ppn 8", "takes 5 host(s), but there are 4"),
        (GPUS, "--nnodes 5", "only 4 host"),
        (GPUS, "--hosts n9", "n9 is not in this Slurm job"),
        ("SLURM_JOB_NODELIST=n[1-", "", "not closed"),
        ("PBS_NODEFILE=absent", "", "absent cannot be read"),
        ("", "--hostfile absent", "absent cannot be read"),
        ("", "--hostfile /dev/null", "names no host"),
        ("", "--hosts a --hostfile nodes", "Leave one out"),
        ("", "--hosts a --launcher srun", "needs a Slurm allocation"),
        ("", "--hosts a --launcher pdsh", "--launcher takes"),
        ("", "--hosts a --launcher ssh --mpi", "With --mpi"),
        ("", "--rendezvous redis://r", "needs --nnodes"),
        ("", "--rendezvous r:6379 --nnodes 2", "takes redis://"),
        ("", "--rendezvous redis://:se/cret@r --nnodes 2", "percent-encode"),
    ],
)
def test_wrong_plans(variables, flags, message):
    done = plan(variables, flags)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr and "cret" not in done.stderr


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        ("mpiexec (OpenRTE) 4.1.4", "--bind-to none"),
        ("mpiexec (Open MPI) 5.0.8", "--map-by ppr:1:node"),
        ("Intel(R) MPI Library for Linux* OS, Version 2021.8", "-ppn 1 -genvlist"),
        ("mpiexec version 1.8.0 revision 1", "--ppn 1 --cpu-bind none --envall --no-transfer"),
    ],
)
def test_each_mpiexec_gets_its_own_flags(version, flags):
    program("mpiexec", f"echo '{version}'")
    (command,) = json.loads(plan(PBS, "").stdout)["start"]
    assert command[:3] == ["mpiexec", "-n", "2"] and flags in " ".join(command) and "echo" not in command


def test_pbs_hosts_are_taken_to_have_the_gpus_of_the_first():
    program("nvidia-smi", "echo 'GPU 0: A (UUID: GPU-a)'; echo 'GPU 1: A (UUID: GPU-b)'")
    assert [host["processes"] for host in json.loads(plan(PBS, "").stdout)["hosts"]] == [2, 2]


def test_a_flag_beats_a_variable_which_beats_dotenv():
    Path(".env").write_bytes(b"\xef\xbb\xbfDTF_NNODES='2'  # ours\r\n\r\nSLURM_JOB_NODELIST=n1\r\n")
    calls = [("", ""), ("DTF_NNODES=3", ""), ("DTF_NNODES=3", "--nnodes 4")]
    shown = [json.loads(plan(variables, f"--hosts a,b,c,d {flags}").stdout) for variables, flags in calls]
    assert [len(described["hosts"]) for described in shown] == [2, 3, 4]
    assert shown[0]["launcher"] == "ssh"


def test_ten_thousand_hosts_fit_a_command_line_and_a_screen():
    env = {**os.environ, "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "nid[00001-10001]"}
    text = dtf("launch", "--dry-run", "--nnodes", 10000, "-ppn", 4, "true", env=env).stdout
    assert "40000 on 10000 host(s)" in text and "--nodes=10000" in text and len(text) < 2000


def test_any_layout_has_the_ranks_asked_for_within_the_room_there_is():
    refused = 0
    for draw in map(random.Random, range(3000)):
        kind = draw.choice(["slots", "gpus", "tasks"])
        hosts = [Host(f"h{number}", **{kind: draw.randint(1, 4)}) for number in range(draw.randint(1, 5))]
        total, per_node, nodes = draw.randint(1, 12), draw.choice([None, None, 1, 3]), draw.choice([None, None, 2])
        try:
            shares = lay_out(hosts, LaunchPlan([], "", per_node), total=total, nodes=nodes, likely_gpus=0)
        except UsageError:
            refused += 1
            assert per_node or nodes or (kind != "tasks" and total > sum(getattr(host, kind) for host in hosts))
            continue
        assert sum(spec.ranks for spec in shares) == total
        for host, spec in zip(hosts, shares, strict=False):
            most = min(host.gpus or total, per_node or host.slots or total)
            assert spec.host == host.name and 1 <= spec.ranks <= most
    assert 300 < refused < 2000


def test_supervisors_are_known_by_name_before_the_launchers_order():
    shares = [NodeSpec(name, 1) for name in ("b.example.org", "alias", "a", "10.0.0.9")]
    hellos = [{"host": host, "rank": rank} for host, rank in [("a", 0), ("y", 3), ("x", 2), ("B", 1)]]
    assert match_hosts(hellos, shares) == [2, 3, 1, 0]


TASKS = "SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=4"


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ("", "-ppn 2", "8 ranks were asked for"),
        ("CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_ON_NODE=1", "", "4 ranks were asked for"),
        ("CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_ON_NODE=1 SLURM_GPUS_PER_TASK=1", "", ""),
    ],
)
def test_copies_of_the_launcher_on_one_host_do_not_share_gpus_unawares(variables, flags, message):
    program("nvidia-smi", "echo 'GPU 0: A (UUID: GPU-a)'; echo 'GPU 1: A (UUID: GPU-b)'")
    done = plan(f"{SLURM} SLURM_STEP_NODELIST=n1 {TASKS} {variables}", flags)
    assert done.returncode == (2 if message else 0) and message in done.stderr


def test_a_guess_at_the_number_of_mpi_ranks_is_announced():
    assert "give -ppn" in plan(SLURM, "--mpi").stderr
    assert not plan(GPUS, "--mpi").stderr


def test_namesakes_in_two_domains_are_not_both_this_machine():
    name = socket.gethostname().partition(".")[0]
    assert plan("", f"--hosts {name}.rack1,{name}.rack2").stdout.count('"ssh", "-T"') == 2
