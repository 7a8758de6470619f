"""Launchers' variables. Those of PALS and Kubeflow are written from their documentation."""

import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import pytest

from dtf.cluster.allocation import gpus_per_task, task_owns_gpus
from dtf.cluster.placement import find_placement, rank_in, size_of
from dtf.errors import UsageError


def variables(text):
    return dict(word.split("=") for word in text.split())


BATCH = "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=4(x2)"
SRUN = (
    "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 "
    "SLURM_STEP_ID=0"
)
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4 "
    "OMPI_COMM_WORLD_NODE_RANK=3"
)
TORCHRUN = "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a"
POD = "PET_NNODES=3 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8"
PALS = "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", None),
        (BATCH, None),
        (f"{BATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=2", None),
        (f"{SRUN} SLURM_PTY_PORT=5 PMI_RANK=6 PMI_SIZE=7", None),
        (SRUN, ("srun", 6, 7, 0, 1)),
        (f"{SRUN} PMI_RANK=6 PMI_SIZE=7 PALS_RANKID=6", ("srun", 6, 7, 0, 1)),
        (f"{SRUN} RANK=6 WORLD_SIZE=7", ("srun", 6, 7, 0, 1)),
        (f"{SRUN} WORLD_SIZE=7 MASTER_ADDR=a", ("srun", 6, 7, 0, 1)),
        (f"{SRUN} {OPEN_MPI}", ("openmpi", 5, 8, 1, 4)),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", ("mpich", 1, 2, 1, 2)),
        (f"{SRUN} {OPEN_MPI} {TORCHRUN}", ("torchrun", 2, 4, 0, 2)),
        (PALS, ("pals", 5, None, 1, 4)),
        (f"{PALS} PMI_RANK=5 PMI_SIZE=8", ("pals", 5, 8, 1, 4)),
        (f"{POD} RANK=1 WORLD_SIZE=24", ("kubeflow", 1, 3, 0, 1)),
        ("PET_NNODES=3:3 PET_NODE_RANK=1", ("kubeflow", 1, 3, 0, 1)),
        (f"{POD} {TORCHRUN}", ("torchrun", 2, 4, 0, 2)),
    ],
)
def test_what_launchers_say(text, expected):
    place = find_placement(variables(text))
    assert (place and astuple(place)) == expected
    assert rank_in(variables(text)) == (expected[1] if expected else 0)


@pytest.mark.parametrize(("outer", "inner", "winner"), [(TORCHRUN, OPEN_MPI, "openmpi"), (OPEN_MPI, SRUN, "srun")])
def test_the_innermost_launcher_wins_in_unusual_nestings_too(outer, inner, winner):
    show = "import os; from dtf.cluster.placement import *; print(find_placement(os.environ).launcher)"
    command = ["env", *outer.split(), "sh", "-c", '"$@"; exit', "sh", "env", *inner.split(), sys.executable, "-c", show]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{winner}\n"


def test_the_size_under_pals():
    env = variables(PALS)
    with pytest.raises(UsageError, match="Export WORLD_SIZE"):
        size_of(find_placement(env), env)
    Path("nodes").write_text("a\nb\nc\n")
    assert size_of(find_placement(env), {**env, "PBS_NODEFILE": "nodes"}) == 12


@pytest.mark.parametrize("text", ["RANK=x WORLD_SIZE=2", "RANK=2 WORLD_SIZE=2"])
def test_nonsense(text):
    with pytest.raises(UsageError, match="RANK"):
        find_placement(variables(text))


@pytest.mark.parametrize(
    ("variables", "count", "owns"),
    [
        ("SLURM_TRES_PER_TASK=cpu=8", None, False),
        ("SLURM_TRES_PER_TASK=cpu=8,gres/gpu=2", 2, True),
        ("SLURM_TRES_PER_TASK=gres/gpu:a100:2,gres/gpumem=9", 2, True),
        ("SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=verbose,none", 1, False),
        ("SLURM_TRES_PER_TASK=gres/gpu=1 SLURM_TRES_BIND=gres/gpu:none", 1, False),
        ("SLURM_TRES_BIND=gres/gpu:closest", None, True),
    ],
)
def test_slurms_gpus_for_a_task_in_its_old_and_new_spellings(variables, count, owns):
    env = dict(word.split("=", 1) for word in variables.split())
    assert (gpus_per_task(env), task_owns_gpus(env, 4)) == (count, owns)
