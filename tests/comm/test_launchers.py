"""`dtf.init()` under other launchers than dtf, and on MPI."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import marks, standins
from tests.lab.commands import DTF, dtf, script, with_programs
from tests.lab.hosts import require
from tests.lab.marks import long
from tests.lab.training import TRAIN, assert_trained

pytestmark = pytest.mark.slow

HOSTS = ["alpha", "alpha", "beta"]
OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none", "-x", "PYTHONPATH", "--host", "alpha:2,beta"]
MPICH = ["mpiexec.mpich", "-hosts", "alpha:2,beta:1", "-n", "3"]


@pytest.fixture(autouse=True)
def mpi(monkeypatch):
    require("mpirun.openmpi", "mpiexec.mpich")
    monkeypatch.setenv("OMPI_MCA_btl_tcp_if_include", "wire0")
    monkeypatch.setenv("UCX_NET_DEVICES", "wire0")


def without_mpi4py():
    Path("sitecustomize.py").write_text("import sys; sys.modules['mpi4py'] = None")
    return with_programs(PYTHONPATH=f"{Path.cwd()}{os.pathsep}{os.environ['PYTHONPATH']}")


@pytest.mark.parametrize("launcher", [["srun", "-N2", "-n3"], OPEN_MPI, *long(MPICH)], ids=["srun", "openmpi", "mpich"])
def test_bare_launchers(cluster, launcher):
    done = cluster[0].run(*launcher, *TRAIN, env=None if launcher is OPEN_MPI else without_mpi4py())
    assert_trained(done, HOSTS)
    assert done.stderr.count("3 ranks on cpu") == 1


@pytest.mark.long
def test_bare_pals(cluster):
    standins.install("mpiexec")
    Path("nodes").write_text("alpha\nbeta\n")
    env = {**without_mpi4py(), "PBS_NODEFILE": "nodes"}
    assert_trained(cluster[0].run("mpiexec", "-n", 2, "--ppn", 1, *TRAIN, env=env), ["alpha", "beta"])


@pytest.mark.parametrize(
    ("variables", "before"),
    [
        ("PET_NNODES=2 PET_NODE_RANK={} PET_MASTER_ADDR=alpha PET_MASTER_PORT=23456 WORLD_SIZE=16 RANK={}", []),
        ("PET_NNODES=2 PET_NODE_RANK={} PET_MASTER_ADDR=alpha PET_NPROC_PER_NODE=1 WORLD_SIZE=2", [*DTF, "launch"]),
        ("RANK={} WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=alpha MASTER_PORT=23457", []),
    ],
    ids=["kubeflow", "kubeflow-launch", "by-hand"],
)
@pytest.mark.long
def test_pods_and_variables_set_by_hand(cluster, variables, before):
    commands = [["env", *variables.format(rank, rank).split(), *before, *TRAIN] for rank in (0, 1)]
    with subprocess.Popen([*cluster[1].prefix(), *commands[1]]):
        done = cluster[0].run(*commands[0])
    assert_trained(done, ["alpha", "beta"])


@pytest.mark.long
def test_a_batch_script_is_one_process_and_its_steps_do_not_mix(cluster):
    add = script("import sys, dtf; print(dtf.init().size, dtf.all_reduce(int(sys.argv[1])))")
    run = f"{sys.executable} {add}"
    text = f"#!/bin/sh\n{run} 1\nsrun -N1 -n2 -w beta {run} 10 & srun --overlap -N1 -n2 -w beta {run} 100 & wait\n"
    assert (
        cluster[0].run("sbatch", "--wait", "-N2", "-n4", "--ntasks-per-node=2", "-o", "out", input=text).returncode == 0
    )
    lines = [line for line in Path("out").read_text().splitlines() if line[:1].isdecimal()]
    assert sorted(lines) == ["1 1", "2 20", "2 20", "2 200", "2 200"]


@pytest.mark.long
def test_an_interactive_shell_is_one_process_and_the_steps_that_it_starts_are_not(cluster):
    path = script("import dtf; print(dtf.init().size, file=open('sizes', 'a'))")
    run = f"{sys.executable} {path}; true"
    script(f"[ -t 0 ] || exit 0\n{run}\nsrun --overlap -N2 -n2 sh -c '{run}'", "typed.sh")
    command = ["srun", "-N2", "-n2", "--pty", "sh", "typed.sh"]
    done = cluster[0].run(sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", *command, input="")
    assert Path("sizes").read_text().split() == ["1", "2", "2"], done.stdout


def test_srun_inside_a_rank_is_the_innermost_launcher(cluster):
    path = script("import os; from dtf.cluster.placement import *; print(find_placement(os.environ).size)")
    assert cluster[0].dtf("launch", "srun", "-N2", sys.executable, path).stdout == "2\n2\n"


@pytest.mark.long
def test_two_mpiexecs_on_one_host_need_no_mpi4py_and_do_not_mix(cluster):
    add = script("import sys, dtf; sys.stdout.write(f'{dtf.all_reduce(int(sys.argv[1]))} ')")
    both = f"for n in 1 10; do mpiexec.mpich -n 2 {sys.executable} {add} $n & done; wait"
    assert sorted(cluster[0].run("sh", "-c", both, env=without_mpi4py()).stdout.split()) == ["2", "2", "20", "20"]


def test_open_mpi_on_several_hosts_asks_for_mpi4py(cluster):
    done = cluster[0].run(*OPEN_MPI[:-1], "alpha,beta", *TRAIN, env=without_mpi4py())
    assert done.returncode and "pip install mpi4py" in done.stderr


def mpich_for_mpi4py():
    """Debian gives MPICH's library another name than mpi4py's wheel looks for."""
    library = next(Path("/usr/lib").glob(f"*/{ctypes.util.find_library('mpich')}"))
    Path("libmpi.so.12").symlink_to(library)
    return {**os.environ, "LD_LIBRARY_PATH": str(Path.cwd()), "MPI4PY_MPIABI": "mpich"}


@pytest.mark.parametrize("how", ["dtf and mpich", *marks.long("openmpi", "dtf and openmpi", "dtf and srun")])
def test_training_on_the_mpi_backend(cluster, how):
    launch = [*DTF, "launch", "--mpi", "--hosts", "alpha:2,beta", "--launcher"]
    command = {
        "openmpi": OPEN_MPI,
        "dtf and openmpi": [*launch, OPEN_MPI[0]],
        "dtf and mpich": [*launch, MPICH[0]],
        "dtf and srun": ["salloc", "-Q", "-N2", "-n3", "env", "SLURM_MPI_TYPE=pmi2", *DTF, "launch", "--mpi"],
    }[how]
    env = None if "openmpi" in how else mpich_for_mpi4py()
    assert_trained(cluster[0].run(*command, *TRAIN, "mpi", env=env), HOSTS, "mpi")


@pytest.mark.long
def test_every_operation_of_the_mpi_backend(cluster):
    path = script("""
        import torch, torch.distributed as dist, dtf
        rank, size = dtf.init("mpi").rank, 3

        def of(rank, dtype=torch.float32):
            return (torch.arange(12).reshape(6, 2) % 5 + rank).to(dtype)

        for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool):
            mine, everyone = of(rank, dtype), torch.stack([of(r, dtype) for r in range(size)])
            assert torch.equal(dtf.all_reduce(mine), everyone.sum(0).to(torch.int64 if dtype == torch.bool else dtype))
            assert torch.equal(dtf.all_reduce(mine, "max"), everyone.amax(0))
            assert torch.equal(dtf.reduce_scatter(mine, "min"), everyone.amin(0)[2 * rank : 2 * rank + 2])
            assert torch.equal(dtf.all_gather(mine[:rank]), torch.cat([everyone[r, :r] for r in range(size)]))
            assert torch.equal(dtf.broadcast(mine, 2), everyone[2])
        strided = of(rank).t()
        dist.all_reduce(strided, dist.ReduceOp.AVG, async_op=True).get_future().wait()
        assert torch.equal(strided, of(1).t())
        reduced = of(rank)
        dist.reduce(reduced, 1)
        assert torch.equal(reduced, 3 * of(1) if rank == 1 else of(rank))
        gathered, part = [torch.empty(6, 2) for _ in range(size)], torch.empty(6, 2)
        dist.gather(of(rank), gathered if rank == 2 else None, 2)
        dist.scatter(part, gathered[::-1] if rank == 2 else None, 2)
        assert torch.equal(part, of(2 - rank))
        dist.reduce_scatter(part, [of(rank) * r for r in range(size)])
        assert torch.equal(part, 3 * of(1) * rank)
        swapped = torch.empty(3 * (rank + 1), 2)
        dist.all_to_all_single(swapped, of(rank), [rank + 1] * 3, [1, 2, 3])
        assert torch.equal(swapped, torch.cat([of(r).split([1, 2, 3])[rank] for r in range(size)]))
        for work in [dist.isend(of(rank), (rank + 1) % size), dist.irecv(part, (rank - 1) % size)]:
            work.wait()
        assert torch.equal(part, of((rank - 1) % size))
        ends = dist.new_group([0, 2])
        if rank != 1:
            assert dtf.all_reduce({"a": torch.tensor(rank + 1)}, group=ends)["a"] == 4
            assert dtf.broadcast(torch.tensor(rank), 2, group=ends) == 2
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        model(of(rank)).sum().backward()
        assert torch.equal(model.module.weight.grad[0], of(1).sum(0))
        dist.barrier()
        print("fine")
    """)
    done = cluster[0].dtf("launch", "--mpi", "-n", 3, "--launcher", OPEN_MPI[0], path)
    assert (done.returncode, done.stdout) == (0, "fine\n" * 3), done.stderr


@pytest.mark.parametrize("failure", ["sys.exit(7)", *marks.long("raise ValueError")])
def test_a_rank_that_fails_inside_mpi_does_not_hang_the_job(cluster, failure):
    path = script(f"""
        import sys, torch, dtf
        if dtf.init("mpi").rank == 1:
            {failure}
        torch.distributed.all_reduce(torch.ones(1))
    """)
    done = cluster[0].dtf("launch", "--mpi", "--hosts", "alpha,beta", "--launcher", OPEN_MPI[0], path)
    assert done.returncode == (7 if "7" in failure else 1) and "Rank 1 on beta" in done.stderr


@pytest.mark.long
def test_mpi_without_its_launcher_or_with_anothers(cluster):
    path = script("import dtf; dtf.init('mpi')")
    assert "dtf launch --mpi" in dtf("launch", "-n", 2, path).stderr
    done = cluster[0].run(MPICH[0], "-n", 2, sys.executable, path, env={**os.environ, "MPI4PY_MPIABI": "openmpi"})
    assert done.returncode and "but to Open MPI it is 0 of 1" in done.stderr
