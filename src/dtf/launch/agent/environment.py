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
from dtf.launch.plan import Fit, Plan
from dtf.launch.seats import Seat
from dtf.link.channel import PROFILE
from dtf.link.rounds import ISLAND_RANK, IslandSetup, numbering
from dtf.log import terminal_columns

# These were for this launch or an outer one, and would mislead our ranks or a launch that they make.
_SPENT = (
    *("TORCHELASTIC_ERROR_FILE", "DTF_TERMINAL", "DTF_RUN_DIR", "PET_", "DTF_RENDEZVOUS", "DTF_HOSTS", "DTF_HOSTFILE"),
    *("DTF_LAUNCHER", "DTF_MPI", "DTF_NNODES", "DTF_NODE_RANK", "DTF_ELASTIC", "DTF_LAUNCHED_AT", "DTF_SNAPSHOTS"),
)
# Signs of devices that the launcher does not count: torch's plug-ins, and NVIDIA's driver without nvidia-smi.
_PLUGINS = ("habana_frameworks", "torch_mlu", "torch_musa", "torch_neuronx", "torch_npu", "torch_sdaa", "torch_xla")
_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")


def rank_environments(plan: Plan, fit: Fit, seat: Seat, attempt: int, own: dict[str, str]) -> list[dict[str, str]]:
    """One environment for each of this supervisor's ranks. `own` holds its `DTF_*` variables."""
    inherited = _inherit(plan.env, keep_mpi=fit.is_mpi_process and seat.world_size == plan.nodes)
    defaults = {
        "OMP_NUM_THREADS": max(1, count_cores() // fit.local_size),
        "PYTHONUNBUFFERED": 1,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        "NCCL_SOCKET_IFNAME": "lo" if fit.shares_gpus and plan.nodes == 1 else None,
        # Intel's oneCCL otherwise looks for MPI's variables.
        "CCL_PROCESS_LAUNCHER": "torchrun" if fit.gpus and not fit.is_mpi_process else None,
        # Without it, Accelerate and Transformers' Trainer train each rank alone where there is no GPU.
        "ACCELERATE_USE_CPU": "true" if not fit.gpus and _is_for_cpus(inherited, seat) else None,
        **(rdma.nccl_variables() if fit.gpus and plan.nodes > 1 else {}),
    }
    job = {
        **interface_variables(plan.local_addr or seat.address, inherited),
        "WORLD_SIZE": seat.world_size,
        "LOCAL_WORLD_SIZE": fit.local_size,
        "GROUP_RANK": seat.node // fit.supervisors,
        "GROUP_WORLD_SIZE": -(-seat.nodes // fit.supervisors),
        "ROLE_NAME": plan.role,
        "ROLE_WORLD_SIZE": seat.world_size,
        "MASTER_ADDR": plan.master_addr or seat.master,
        "MASTER_PORT": seat.port,
        "TORCHELASTIC_RUN_ID": seat.job_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": plan.max_restarts or 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "DTF_TERMINAL": terminal_columns(),
        PROFILE: 1 if plan.profile else None,
        "DTF_SHARES_GPUS": 1 if fit.shares_gpus else None,
    }
    if plan.require_rdma:
        job["DTF_REQUIRE_RDMA"] = 1
    environments = []
    for rank, local_rank in enumerate(fit.local_ranks, seat.first_rank):
        mine: dict[str, object] = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local_rank}
        # Supervisors know only their island, but a script must see the whole job. A launch inside a rank has no rounds.
        if ISLAND_RANK not in os.environ and (setup := IslandSetup.find()):
            first, size = numbering(setup.seat, setup.founders)
            mine |= {ISLAND_RANK: rank, "RANK": first + rank, "ROLE_RANK": first + rank}
            mine |= {"WORLD_SIZE": size, "ROLE_WORLD_SIZE": size}
        if fit.shares_gpus:  # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
            mine["NCCL_HOSTID"] = f"{socket.gethostname()}-{rank}"
        added = {**{name: it for name, it in defaults.items() if name not in inherited}, **job, **mine, **own}
        environments.append(with_added(inherited, {name: str(it) for name, it in added.items() if it is not None}))
    return environments


def _is_for_cpus(env: Mapping[str, str], seat: Seat) -> bool:
    """Whether ranks for which the launcher has found no GPU are several, and sure to train on the CPU."""
    is_alone = seat.world_size == 1 and not IslandSetup.find()  # It may use a Mac's GPU.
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
