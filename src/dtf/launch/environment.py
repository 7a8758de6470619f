"""The variables that a rank starts with: torchrun's contract, and a few of dtf's own."""

import socket

from dtf.cluster.devices import count_cores
from dtf.cluster.network import interface_of
from dtf.launch.plan import Plan
from dtf.launch.rendezvous import Seat
from dtf.log import terminal_columns

# An outer launcher's values for these would mislead our ranks.
_INHERITED = ("TORCHELASTIC_ERROR_FILE", "DTF_TERMINAL", "DTF_RUN_DIR", "DTF_CHANNEL", "DTF_SHARES_GPUS")


def rank_environments(plan: Plan, seat: Seat, attempt: int, own: dict[str, str]) -> list[dict[str, str]]:
    """One environment for each of this machine's ranks. `own` holds the supervisor's `DTF_*` variables."""
    defaults = {
        "OMP_NUM_THREADS": max(1, count_cores() // plan.ranks),
        "PYTHONUNBUFFERED": 1,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        # Left to itself, Gloo uses whatever the host name resolves to, which is often 127.0.1.1 or nothing.
        "GLOO_SOCKET_IFNAME": interface_of(plan.local_addr or seat.address),
        "NCCL_SOCKET_IFNAME": "lo" if plan.shares_gpus and plan.nodes == 1 else None,
    }
    job = {
        "WORLD_SIZE": seat.world_size,
        "LOCAL_WORLD_SIZE": plan.ranks,
        "GROUP_RANK": seat.node,
        "GROUP_WORLD_SIZE": plan.nodes,
        "ROLE_NAME": plan.role,
        "ROLE_WORLD_SIZE": seat.world_size,
        "MASTER_ADDR": plan.master_addr,
        "MASTER_PORT": seat.port,
        "TORCHELASTIC_RUN_ID": seat.job_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": plan.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "DTF_TERMINAL": terminal_columns(),
        "DTF_SHARES_GPUS": 1 if plan.shares_gpus else None,
    }
    inherited = {name: value for name, value in plan.env.items() if name not in _INHERITED}
    environments = []
    for local_rank in range(plan.ranks):
        rank = seat.first_rank + local_rank
        mine: dict[str, object] = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local_rank}
        if plan.shares_gpus:  # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
            mine["NCCL_HOSTID"] = f"{socket.gethostname()}-{rank}"
        merged = {**defaults, **inherited, **job, **mine, **own}
        environments.append({name: str(value) for name, value in merged.items() if value is not None})
    return environments
