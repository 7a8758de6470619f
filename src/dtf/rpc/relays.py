"""Connects the ranks of a large job as a tree. They arrange that over their first connections, which go to rank 0."""

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from dtf.cluster import network
from dtf.cluster.hosts import list_some
from dtf.errors import DtfError
from dtf.rpc import tree
from dtf.rpc.connection import Connection
from dtf.rpc.listener import Endpoint, Listener, connect_with_retries, derive

#: The most children that a rank has on its own machine, and the most on others.
FAN_OUT = "DTF_CONTROL_FAN_OUT"
START = "the start of the control plane"
_ADVICE = (
    f"Allow connections between the job's machines on all ports, or set {FAN_OUT} to the number of ranks, so that "
    "all talk to rank 0."
)

#: `Control.gather_and_broadcast`.
Gather = Callable[[str, Any, Callable[[list[Any]], Any]], Any]


def connect_tree(
    rank: int, first: Connection, gather: Gather, fan_out: int, timeout_s: float
) -> tuple[dict[int, int], dict[int, Connection]]:
    """On all ranks together: returns each rank's parent, and this rank's new connections by peer.

    `first` is a connection between this rank and rank 0, or on rank 0 any of those. Rank 0's children keep theirs.
    """
    assert first.secret is not None
    secret = derive(first.secret, "control tree")
    machines = gather(START, machine_of(rank, first), list)
    parents = tree.parents_of(machines, fan_out)
    children = [child for child, parent in parents.items() if parent == rank != 0]
    is_local = all(machines[child] == machines[rank] for child in children)
    address = network.LOOPBACK if is_local else network.local_address(first.socket)
    parent = (parents[rank], None) if parents.get(rank) else None
    return parents, connect_again(rank, parent, dict.fromkeys(children, address), gather, secret, timeout_s)


def connect_again(
    rank: int,
    parent: tuple[int, str | None] | None,
    children: dict[int, str],
    gather: Gather,
    secret: str,
    timeout_s: float,
) -> dict[int, Connection]:
    """On all ranks together: new connections to this rank's parent and children, by peer.

    `parent` is its rank, with its address if that is known. `children` has the address at which each reaches this rank.
    """
    peers: dict[int, Connection] = {}
    with ExitStack() as stack:
        listener, own, unreachable, unheard = None, None, None, None
        if children:
            addresses = sorted(set(children.values()), key=network.is_loopback)
            listener = stack.enter_context(closing(Listener(addresses, secret=secret)))
            own = [addresses[0], listener.port]
        listening = gather(START, own, list)
        if parent:
            above, known = parent
            address, port = listening[above]
            endpoint = Endpoint([known or address], [port], secret)
            try:
                peers[above] = connect_with_retries(endpoint, rank, timeout_s)
            except OSError as error:
                unreachable = f"Rank {rank} cannot reach rank {above} at {endpoint} ({error})."
        deadline = time.monotonic() + timeout_s
        while listener and not (unreachable or unheard) and children.keys() - peers.keys():
            peers.update(listener.arrivals(0.5))
            if (missing := children.keys() - peers.keys()) and time.monotonic() > deadline:
                unheard = f"Rank(s) {list_some(sorted(missing))} did not reach rank {rank} at {listener.endpoint}."
    gather(START, [unreachable, unheard], _raise_first)
    return peers


def machine_of(rank: int, first: Connection) -> str:
    """A name that the ranks of one machine share. Host names alone may repeat, as containers' do."""
    if rank == 0:
        return "rank 0's"
    address = network.local_address(first.socket)
    if network.is_loopback(address) or address == network.peer_address(first.socket):
        return "rank 0's"
    return f"{socket.gethostname()} {address}"


def _raise_first(sent: list[Any]) -> None:
    unreachable, unheard = zip(*sent, strict=True)
    if problem := next(filter(None, unreachable + unheard), None):  # A rank that could not connect knows why.
        raise DtfError(f"{problem} {_ADVICE}")
