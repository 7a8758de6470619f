"""How many ranks go to each of a list of hosts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dtf.cluster.hosts import Host
from dtf.errors import UsageError
from dtf.launch.plan import Plan


@dataclass(frozen=True)
class Share:
    #: None for a machine that is started by hand, until it joins.
    host: str | None
    ranks: int
    #: If not, `ranks` is what is expected, and the host counts its own GPUs when the job starts.
    fixed: bool = True
    #: The ranks that it then runs if it finds no GPU.
    cpu_ranks: int = 1


def lay_out(
    hosts: Sequence[Host], plan: Plan, *, total: int | None, nodes: int | None, likely_gpus: int
) -> list[Share]:
    """`total` and `nodes` are -n and --nnodes. `likely_gpus` stands in for hosts whose GPUs nobody has counted."""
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
    shares = [Share(host.name, count) for host, count in zip(hosts, counts, strict=False) if count]
    for host, share in zip(hosts, shares, strict=False):
        if 0 < (host.gpus or 0) < share.ranks and not plan.oversubscribe:
            raise UsageError(
                f"{share.ranks} ranks were asked for on {host.name}, where the job has {host.gpus} GPU(s). "
                "Ask for fewer, add --oversubscribe to share GPUs, or set TORCH_DEVICE=cpu."
            )
    return shares


def _all_of(host: Host, plan: Plan, likely_gpus: int) -> Share:
    if host.slots and plan.per_node is None:
        return Share(host.name, host.slots)
    cpu_ranks = max(host.tasks or 1, plan.cpu_ranks)
    return Share(host.name, host.gpus or likely_gpus or cpu_ranks, fixed=False, cpu_ranks=cpu_ranks)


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
        seats = sorted((seat * spread, index) for index, most in enumerate(room) for seat in range(most))
        taken = Counter(index for _, index in seats[:total])
        return [taken[index] for index in range(len(hosts))]
    if total == sum(host.tasks or 1 for host in hosts):
        return [host.tasks or 1 for host in hosts]
    return [total // len(hosts) + (index < total % len(hosts)) for index in range(len(hosts))]
