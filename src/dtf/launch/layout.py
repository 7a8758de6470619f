"""How many ranks go to each of a list of hosts."""

import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dtf.cluster.hosts import Host, short_name
from dtf.errors import UsageError
from dtf.launch.plan import LaunchPlan


@dataclass(frozen=True)
class NodeSpec:
    """A host of a job, and how many ranks it runs."""

    #: None for a machine that is started by hand, until it joins.
    host: str | None
    ranks: int
    #: If not, `ranks` is what is expected, and the host counts its own GPUs when the job starts.
    fixed: bool = True
    #: The ranks that it then runs if it finds no GPU.
    cpu_ranks: int = 1


def lay_out(
    hosts: Sequence[Host], plan: LaunchPlan, *, total: int | None, nodes: int | None, likely_gpus: int
) -> list[NodeSpec]:
    """Divide a job's ranks among `hosts`.

    `total` and `nodes` are -n and --nnodes. `likely_gpus` stands in for hosts whose GPUs nobody has counted.
    """
    if nodes is not None and nodes > len(hosts):
        raise UsageError(f"--nnodes is {nodes}, but there are only {len(hosts)} host(s). Ask for fewer.")
    if nodes is not None and total is not None and total < nodes:
        raise UsageError(f"-n {total} leaves some of {nodes} hosts without a rank. Change -n or --nnodes.")
    hosts = hosts[:nodes]
    if isinstance(plan.per_node, int):
        counts = _by_ppn(len(hosts), plan.per_node, total, exactly=nodes is not None)
    elif total is not None and plan.per_node is not None:
        raise UsageError(f"With -n, -ppn must be a number, not {plan.per_node}.")
    elif total is not None:
        counts = _by_total(hosts, total, plan.oversubscribe, spread=nodes is not None)
    else:
        return [_all_of(host, plan, likely_gpus) for host in hosts]
    specs = [NodeSpec(host.name, count) for host, count in zip(hosts, counts, strict=False) if count]
    for host, spec in zip(hosts, specs, strict=False):
        if 0 < (host.gpus or 0) < spec.ranks and not plan.oversubscribe:
            raise UsageError(
                f"{spec.ranks} ranks were asked for on {host.name}, where the job has {host.gpus} GPU(s). "
                "Ask for fewer, add --oversubscribe to share GPUs, or set TORCH_DEVICE=cpu."
            )
    return specs


def _all_of(host: Host, plan: LaunchPlan, likely_gpus: int) -> NodeSpec:
    if host.slots and plan.per_node is None:
        return NodeSpec(host.name, host.slots)
    cpu_ranks = max(host.tasks or 1, plan.cpu_ranks)
    return NodeSpec(host.name, host.gpus or likely_gpus or cpu_ranks, fixed=False, cpu_ranks=cpu_ranks)


def _by_ppn(hosts: int, per_node: int, total: int | None, *, exactly: bool) -> list[int]:
    if total is None:
        return [per_node] * hosts
    counts = [min(per_node, total - start) for start in range(0, total, per_node)]
    if len(counts) > hosts or (exactly and len(counts) < hosts):
        raise UsageError(
            f"-n {total} with -ppn {per_node} takes {len(counts)} host(s), but there are {hosts}. Change one of them."
        )
    return counts


def _by_total(hosts: Sequence[Host], total: int, oversubscribe: bool, *, spread: bool) -> list[int]:
    room = [host.slots or host.gpus or 0 for host in hosts]
    if all(room) and total > sum(room) and not oversubscribe:
        raise UsageError(
            f"-n is {total}, but the hosts have room for {sum(room)} rank(s). Ask for fewer, or add --oversubscribe."
        )
    if all(room) and total <= sum(room):
        # Ranks on one host talk faster, so the first hosts are filled first, unless all were asked for.
        slots = sorted((slot if spread else 0, index) for index, most in enumerate(room) for slot in range(most))
        taken = Counter(index for _, index in slots[:total])
        return [taken[index] for index in range(len(hosts))]
    if total == sum(host.tasks or 1 for host in hosts):
        return [host.tasks or 1 for host in hosts]
    each, extra = divmod(total, len(hosts))
    return [each + 1] * extra + [each] * (len(hosts) - extra)


def is_here(host: str) -> bool:
    """Whether `host` is this machine, by name alone: a look-up for each of 10,000 hosts would take too long."""
    own = socket.gethostname()
    if "." in host and "." in own and host.lower() != own.lower():
        return host == "127.0.0.1"
    return "@" not in host and short_name(host) in ("localhost", "127.0.0.1", "::1", short_name(own))
