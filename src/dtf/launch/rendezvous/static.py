"""The rendezvous of a job of fixed size. Machine 0 coordinates; the others look up its address, and connect."""

import math
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace

from dtf.cluster import network
from dtf.cluster.hosts import list_some
from dtf.cluster.placement import Placement
from dtf.errors import DtfError
from dtf.launch.messages import Hello, JobFields
from dtf.launch.rendezvous.assignment import (
    NodeInfo,
    RankAssignment,
    accept_admission,
    admit_all,
    is_hello,
    number_nodes,
    refuse,
    why_incompatible,
)
from dtf.launch.rendezvous.discovery import DiscoveryBackend, SeenNode, discovery_under_launcher
from dtf.launch.rendezvous.secret import RANK_SECRET, job_folders
from dtf.log import get_logger
from dtf.rpc.connection import Connection, allow_connections
from dtf.rpc.listener import Listener, WrongListener, retry

#: Where all machines are known to be running, a wait this long earns a warning.
_PROMPT_S = 10
#: The longest that ranks without a supervisor wait for each other.
_JOIN_S = 600

log = get_logger()


@contextmanager
def rendezvous(
    member: NodeInfo, discovery: DiscoveryBackend, run_dir: Callable[[], str | None] = lambda: None
) -> Iterator[RankAssignment]:
    """Wait for all machines. `run_dir` is called on the coordinator once they are there."""
    assignment = None
    try:
        found = _find_job(member, discovery)
        if isinstance(found, Listener):
            assignment = _coordinate(member, discovery, found, run_dir)
        else:
            assignment = _await_admission(member, found)
    finally:
        discovery.close(gathered=assignment is not None)
    with ExitStack() as stack:
        for peer in assignment.peers.values():
            stack.callback(peer.close)
        yield assignment


def rendezvous_among_ranks(place: Placement, timeout_s: float) -> AbstractContextManager[RankAssignment]:
    """Hold a rendezvous in which each rank counts as a machine.

    It is for ranks without a supervisor: those that srun, mpiexec or Kubeflow started directly, and JAX's.
    """
    folders = job_folders(sys.argv[:1], os.environ.get("DTF_RUN_DIR"))
    discovery, size = discovery_under_launcher(place, os.environ, folders)
    return rendezvous(NodeInfo(size, place.rank, 1, min(timeout_s, _JOIN_S), noun="rank"), discovery)


def rendezvous_variables(place: Placement, timeout_s: float) -> dict[str, str]:
    """Hold a rendezvous, and return the variables that a supervisor would have given this rank."""
    with rendezvous_among_ranks(place, timeout_s) as assignment:
        return {
            "WORLD_SIZE": str(assignment.nodes),
            "MASTER_ADDR": assignment.master,
            "MASTER_PORT": str(assignment.port),
            RANK_SECRET: assignment.secret,
            **network.interface_variables(assignment.address, os.environ),
        }


def _describe_arrivals(member: NodeInfo, came: Sequence[SeenNode]) -> str:
    """Who came and, if they all have numbers, who did not."""
    text = f"Only {len(came)} of {member.nodes} {member.noun}s came within {member.timeout_s:g} s: "
    text += list_some(host if node is None else f"{host} ({node})" for host, node in came)
    numbers = {node for _, node in came}
    missing = [] if None in numbers else [node for node in range(member.nodes) if node not in numbers]
    if not missing:
        return f"{text}."
    noun = member.noun if len(missing) == 1 else f"{member.noun}s"
    return f"{text}. Never came: {noun} {list_some(missing, 32)}."


def _find_job(member: NodeInfo, discovery: DiscoveryBackend) -> Listener | Connection:
    """This machine's listener if it coordinates, and else its connection to the machine that does."""
    endpoint, announced = None, False

    def attempt(patience_s: float) -> Listener | Connection:
        nonlocal endpoint, announced
        if listener := discovery.claim(member.node):
            return listener
        endpoint = discovery.read()
        if not announced and discovery.by_hand:
            log.info("Joining the job at %s.", endpoint or "the rendezvous")
        announced = True
        if endpoint is None:
            raise ConnectionError
        try:
            return discovery.connect(endpoint, member.join_request(), patience_s)
        except WrongListener:
            if not discovery.has_fixed_endpoint:
                raise
            raise DtfError(
                f"What answers at {endpoint} is not a job that is gathering. That job is full, or has another "
                "version of dtf, or another program has the port: then give every machine another --master-port."
            ) from None

    try:
        return retry(attempt, member.timeout_s)
    except OSError as error:
        if endpoint is None:
            raise DtfError(f"{_describe_arrivals(member, discovery.seen_nodes())} {discovery.advice}") from None
        raise DtfError(
            f"Nothing answered at {endpoint}, the address of {member.noun} 0, when {socket.gethostname()} called "
            f"for {member.timeout_s:g} s ({error}). {discovery.advice}"
        ) from None


def _coordinate(
    member: NodeInfo, discovery: DiscoveryBackend, listener: Listener, run_dir: Callable[[], str | None]
) -> RankAssignment:
    first = replace(member, node=0).join_request()
    if discovery.by_hand:
        log.info("Waiting on port %d for %d more machine(s).", listener.port, member.nodes - 1)
    with closing(listener):  # Before the ranks start, so that rank 0 can have the port.
        joined = _gather(member, discovery, listener, first)
    numbers = dict(zip(joined, number_nodes([first, *joined.values()])[1:], strict=True))
    job = JobFields(job_id=member.job_id or secrets.token_hex(8), run_dir=run_dir(), port=listener.port)
    return admit_all(first, {peer: joined[peer] for peer in sorted(joined, key=numbers.__getitem__)}, job)


def _gather(member: NodeInfo, discovery: DiscoveryBackend, listener: Listener, first: Hello) -> dict[Connection, Hello]:
    """On the coordinator: accept machines until the job is full, and refuse those that do not fit."""
    allow_connections(member.nodes)
    joined: dict[Connection, Hello] = {}
    holders: dict[int | None, Connection] = {}
    deadline = time.monotonic() + member.timeout_s
    warn_at = time.monotonic() + _PROMPT_S if discovery.is_prompt else math.inf

    def drop_disconnected() -> None:  # They may try again.
        for peer in [peer for peer in joined if peer.is_closed()]:
            holders.pop(joined.pop(peer)["node"], None)
            peer.close()

    while len(joined) < member.nodes - 1:
        for hello, peer in listener.arrivals(0.2):
            if not is_hello(hello):
                peer.close()
                continue
            if hello["node"] in holders or len(joined) == member.nodes - 1:
                drop_disconnected()
            reason = why_incompatible(hello, first)
            if not reason and (hello["node"] == 0 or hello["node"] in holders):
                holder = joined[holders[hello["node"]]] if hello["node"] else first
                reason = f"{holder['host']} has --node-rank {hello['node']} already"
            if reason or len(joined) == member.nodes - 1:
                log.warning("Turned a machine away: %s.", reason or "the job is full")
                refuse(peer, f"{hello['host']} cannot join the job: {reason or 'it is full'}.")
                continue
            joined[peer] = hello
            if hello["node"] is not None:
                holders[hello["node"]] = peer
        if len(joined) == member.nodes - 1:
            drop_disconnected()
        elif time.monotonic() > deadline:
            came = [(hello["host"], hello["node"]) for hello in (first, *joined.values())]
            stuck = {host for host, _ in discovery.seen_nodes()} - {host for host, _ in came}
            unheard = f" {list_some(sorted(stuck))} found the job, but left or could not connect." if stuck else ""
            problem = f"{_describe_arrivals(member, came)}{unheard} {discovery.advice}"
            for peer in joined:
                refuse(peer, problem)
            raise DtfError(problem)
        elif time.monotonic() > warn_at:
            warn_at, late = math.inf, member.nodes - 1 - len(joined)
            log.warning("Still waiting for %d %s(s) to connect. %s", late, member.noun, discovery.advice)
    return joined


def _await_admission(member: NodeInfo, peer: Connection) -> RankAssignment:
    where = network.peer_address(peer.socket)
    try:
        answer, _ = peer.receive(member.timeout_s + 15)
    except OSError as error:
        raise DtfError(
            f"The {member.noun} at {where}, which was gathering the job, has stopped ({error}). See its own error."
        ) from None
    return accept_admission(answer, peer)
