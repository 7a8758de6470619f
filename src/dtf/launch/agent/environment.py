"""The variables that a rank starts with: torchrun's contract, and a few of dtf's own."""

import importlib.util
import os
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path

from dtf.cluster import rdma
from dtf.cluster.allocation import without_pbs_threads
from dtf.cluster.cores import count_cores
from dtf.cluster.network import interface_variables
from dtf.cluster.placement import MPI_PREFIXES
from dtf.cluster.variables import is_on, with_added, without_added
from dtf.launch.plan import LaunchPlan, LocalResources
from dtf.launch.rendezvous.assignment import RankAssignment
from dtf.launch.rendezvous.secret import RANK_SECRET
from dtf.log import terminal_columns
from dtf.rpc.channel import HAS_SPARES, ISLAND_RANK, PROFILE, RESUME_FROM
from dtf.rpc.island import IslandSetup, first_rank_and_size

# These were for this launch or an outer one, and would mislead our ranks or a launch that they make.
_SPENT = (
    *("TORCHELASTIC_ERROR_FILE", "DTF_TERMINAL", "DTF_RUN_DIR", "PET_", "DTF_RENDEZVOUS", "DTF_HOSTS", "DTF_HOSTFILE"),
    *("DTF_LAUNCHER", "DTF_MPI", "DTF_NNODES", "DTF_NODE_RANK", "DTF_ELASTIC", "DTF_LAUNCHED_AT", "DTF_SNAPSHOTS"),
    *("DTF_SPARE_HOSTS", HAS_SPARES, "DTF_AT_TIME_LIMIT", RESUME_FROM),
)
# Signs of devices that the launcher does not count: torch's plug-ins, and NVIDIA's driver without nvidia-smi.
_PLUGINS = ("habana_frameworks", "torch_mlu", "torch_musa", "torch_neuronx", "torch_npu", "torch_sdaa", "torch_xla")
_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")
#: Through it, a script's own `init_process_group` binds torch's store to MASTER_ADDR too.
_TORCH_PLUGIN = str(Path(__file__).parents[2] / "comm" / "plugin")


def rank_environments(
    plan: LaunchPlan, resources: LocalResources, assignment: RankAssignment, attempt: int, own: dict[str, str]
) -> list[dict[str, str]]:
    """One environment for each of this supervisor's ranks. `own` holds its `DTF_*` variables."""
    inherited = _inherit(plan.env, keep_mpi=resources.is_mpi_process and assignment.world_size == plan.nodes)
    if _TORCH_PLUGIN not in (paths := inherited.get("PYTHONPATH", "")):
        inherited["PYTHONPATH"] = os.pathsep.join(filter(None, [paths, _TORCH_PLUGIN]))
    defaults = {
        "OMP_NUM_THREADS": max(1, count_cores() // resources.local_size),
        "PYTHONUNBUFFERED": 1,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        # Intel's oneCCL otherwise looks for MPI's variables.
        "CCL_PROCESS_LAUNCHER": "torchrun" if resources.gpus and not resources.is_mpi_process else None,
        # Without it, Accelerate and Transformers' Trainer train each rank alone where there is no GPU.
        "ACCELERATE_USE_CPU": "true" if not resources.gpus and _is_for_cpus(inherited, assignment) else None,
        **(rdma.nccl_variables() if resources.gpus and plan.nodes > 1 else {}),
    }
    job = {
        **interface_variables(plan.local_addr or assignment.address, inherited),
        "WORLD_SIZE": assignment.world_size,
        "LOCAL_WORLD_SIZE": resources.local_size,
        "GROUP_RANK": assignment.node // resources.supervisors,
        "GROUP_WORLD_SIZE": -(-assignment.nodes // resources.supervisors),
        "ROLE_NAME": plan.role,
        "ROLE_WORLD_SIZE": assignment.world_size,
        "MASTER_ADDR": assignment.master,
        "MASTER_PORT": assignment.port,
        RANK_SECRET: assignment.secret,
        "TORCHELASTIC_RUN_ID": assignment.job_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": plan.max_restarts or 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "DTF_TERMINAL": terminal_columns(),
        PROFILE: 1 if plan.profile else None,
        HAS_SPARES: 1 if plan.spare_hosts else None,
        "DTF_SHARES_GPUS": 1 if resources.shares_gpus else None,
        "DTF_REQUIRE_RDMA": 1 if plan.require_rdma else None,
    }
    environments = []
    for rank, local_rank in enumerate(resources.local_ranks, assignment.first_rank):
        mine: dict[str, object] = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local_rank}
        # Supervisors know only their island, but a script must see the whole job. A launch inside a rank has no rounds.
        if ISLAND_RANK not in os.environ and (setup := IslandSetup.find()):
            first, size = first_rank_and_size(setup.seat, setup.founders)
            mine |= {ISLAND_RANK: rank, "RANK": first + rank, "ROLE_RANK": first + rank}
            mine |= {"WORLD_SIZE": size, "ROLE_WORLD_SIZE": size}
        if resources.shares_gpus:  # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
            mine["NCCL_HOSTID"] = f"{socket.gethostname()}-{rank}"
        added = {**{name: value for name, value in defaults.items() if name not in inherited}, **job, **mine, **own}
        texts = {name: str(value) for name, value in added.items() if value is not None}
        environments.append(with_added(inherited, texts))
    return environments


def _is_for_cpus(env: Mapping[str, str], assignment: RankAssignment) -> bool:
    """Whether ranks for which the launcher has found no GPU are several, and sure to train on the CPU."""
    is_alone = assignment.world_size == 1 and not IslandSetup.find()  # It may use a Mac's GPU.
    if is_alone or is_on("ACCELERATE_USE_DEEPSPEED", env):
        return False
    if named := env.get("ACCELERATE_TORCH_DEVICE") or env.get("TORCH_DEVICE"):
        return named.partition(":")[0] == "cpu"
    has_driver = any(Path(path).exists() for path in _DRIVERS) and not shutil.which("nvidia-smi", path=env.get("PATH"))
    is_masked = env.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return (is_masked or not has_driver) and not any(map(importlib.util.find_spec, _PLUGINS))


def _inherit(env: Mapping[str, str], *, keep_mpi: bool) -> dict[str, str]:
    # With the supervisor's MPI variables, several ranks would each claim its place in MPI_Init.
    dropped = _SPENT if keep_mpi else (*_SPENT, *MPI_PREFIXES)
    own = without_pbs_threads(without_added(env))
    return {name: value for name, value in own.items() if not name.startswith(dropped)}
