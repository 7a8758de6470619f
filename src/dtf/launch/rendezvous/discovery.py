"""How the machines of a job learn the address of its coordinator, machine 0."""

import errno
import hashlib
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from dtf.cluster import network, pmi
from dtf.cluster.allocation import find_allocation, in_step
from dtf.cluster.hosts import expand
from dtf.cluster.mpi import has_mpi4py, mpi_world
from dtf.cluster.placement import Placement, launcher_process, size_of, whole_number
from dtf.errors import UsageError
from dtf.launch.rendezvous.secret import RANK_SECRET, JobSecret, users_secret
from dtf.rpc.connection import Connection
from dtf.rpc.listener import Endpoint, Listener, connect_once

#: Random values that Open MPI's mpirun and Cray PALS give to all processes of one launch.
_LAUNCHER_SECRETS = {"openmpi": "OMPI_MCA_orte_precondition_transports", "pals": "PMI_SHARED_SECRET"}
#: A client may wait at each address, and PMI carries little.
_MOST_ADDRESSES = 12

#: A host's name and its --node-rank.
SeenNode = tuple[str, int | None]


class DiscoveryBackend:
    """Chooses a job's coordinator, and tells the other members where it listens."""

    #: What to do when members do not come.
    advice = "Check that the hosts' firewalls let each other in on all ports."
    #: Whether somebody starts each member, and wants to see that it is waiting.
    by_hand = False
    #: Whether another member can take the coordinator's place.
    is_shared = False
    #: Whether it is a mistake, and no reason to go on looking, if something else answers at the endpoint.
    has_fixed_endpoint = False
    #: Whether all members are known to be running, so that even a short wait means trouble.
    is_prompt = False

    def claim(self, node: int | None) -> Listener | None:
        """A listener, made known to the others, if this member is to coordinate. Called until a job is found."""
        raise NotImplementedError

    def read(self) -> Endpoint | None:
        """The coordinator's endpoint, or None if there is no coordinator yet."""
        raise NotImplementedError

    def connect(self, endpoint: Endpoint, hello: Any, patience_s: float) -> Connection:
        """Try once to reach the coordinator."""
        return connect_once(endpoint, hello, patience_s)

    def seen_nodes(self) -> list[SeenNode]:
        """The members that have looked for the job, if this backend can tell."""
        return []

    def is_held(self) -> bool:
        """After a claim: whether it is certain that no other member has become the coordinator since."""
        return True

    def resign(self) -> None:
        """Give up a claim."""

    def note_role(self, *, has_ranks: bool) -> None:
        """In an elastic job: record that this member has been given ranks, or stands by."""

    def post_end(self, launch: float) -> None:
        """Record that a launch has ended, for members that are cut off and would else go on with it later."""

    def has_ended(self, launch: float) -> bool:
        """Whether `post_end` has been called for this launch."""
        return False

    def close(self, *, gathered: bool) -> None:
        """Release what this member holds. `gathered` says whether the job has formed."""


class StaticDiscovery(DiscoveryBackend):
    """Every member knows the coordinator's host, and the ports that it will try."""

    def __init__(
        self,
        host: str,
        ports: Sequence[int],
        secret: str | None = None,
        *,
        job: str = "",
        slurm_step: str | None = None,
        advice: str | None = None,
        places: Sequence[Path] = (),
    ) -> None:
        """`secret` is one that a launcher gave all members. `job` tells it from others that may have its ports."""
        self.advice, self.by_hand = advice or self.advice, advice is not None
        self.has_fixed_endpoint = not (job or secret)
        self._endpoint, self._secret = Endpoint([host], ports, ""), JobSecret(job, secret, slurm_step, places)
        self._tried = False

    def claim(self, node: int | None) -> Listener | None:
        tried, self._tried = self._tried, True
        if tried or node or (node is None and not network.is_this_machine(self._endpoint.addresses[0])):
            return None
        host = self._endpoint.addresses[0]
        # Each machine that is started by hand may name another of this one's addresses.
        addresses = [host, network.EVERY_INTERFACE] if self.by_hand else [host]
        try:
            return self._secret.listen(addresses, self._endpoint.ports)
        except OSError as error:
            if node is None and error.errno == errno.EADDRINUSE:
                return None  # Another launcher on this machine came first.
            raise UsageError(
                f"Port {self._endpoint.ports[0]} cannot be used on {socket.gethostname()}: {error.strerror}. "
                "Give every machine another --master-port, or MASTER_PORT."
            ) from None

    def read(self) -> Endpoint:
        return self._endpoint

    def connect(self, endpoint: Endpoint, hello: Any, patience_s: float) -> Connection:
        return self._secret.connect(endpoint, hello, patience_s)

    def close(self, *, gathered: bool) -> None:
        self._secret.close()


class RelayDiscovery(DiscoveryBackend):
    """Member 0 tells the others its endpoint through the launcher: the driver, PMI or MPI.

    `broadcast` takes the endpoint on member 0 and None on the others, and returns the endpoint on all.
    """

    is_prompt = True

    def __init__(self, broadcast: Callable[[Any], Any], env: Mapping[str, str], port: int | None = None) -> None:
        self._broadcast, self._env, self._port = broadcast, env, port
        self._endpoint: Endpoint | None = None
        self.advice = advice_on_interfaces(env) or self.advice

    def claim(self, node: int | None) -> Listener | None:
        if node != 0:
            return None
        listener = open_listener(self._env, self._port)
        self._broadcast(asdict(listener.endpoint))
        return listener

    def read(self) -> Endpoint:
        if self._endpoint is None:
            self._endpoint = Endpoint(**self._broadcast(None))
        return self._endpoint


def advice_on_interfaces(env: Mapping[str, str]) -> str | None:
    """What to do when members do not come, if the user has chosen their network interfaces."""
    if variable := network.choosing_variable(env):
        return (
            f"{variable} limits the job to {env[variable]}, which may not lead from host to host. Unset it or name "
            "another interface, and else check the firewalls."
        )
    return None


def open_listener(env: Mapping[str, str], port: int | None = None, secret: JobSecret | None = None) -> Listener:
    """A listener whose endpoint lists every address that this machine may use."""
    addresses, ports = network.own_addresses(env)[:_MOST_ADDRESSES], [port or 0]
    try:
        return secret.listen(addresses, ports) if secret else Listener(addresses, ports)
    except OSError as error:
        raise UsageError(
            f"Port {port} cannot be used on {socket.gethostname()}: {error.strerror}. Leave out --master-port."
        ) from None


def discovery_under_launcher(
    place: Placement, env: Mapping[str, str], places: Sequence[Path] = ()
) -> tuple[DiscoveryBackend, int]:
    """For processes that torchrun, Kubeflow, srun or mpiexec has started: their backend, and how many they are."""
    prefix = "PET_" if place.launcher == "kubeflow" and "PET_MASTER_ADDR" in env else ""
    host, port = env.get(f"{prefix}MASTER_ADDR"), whole_number(env, f"{prefix}MASTER_PORT")
    if place.launcher == "kubeflow":
        if not host:
            raise UsageError("PET_NNODES is set, but neither PET_MASTER_ADDR nor MASTER_ADDR. Set one of them.")
        return StaticDiscovery(host, [port or 29500], places=places), size_of(place, env)
    if place.launcher == "torchrun":
        if not host or port is None:
            missing = "MASTER_PORT" if host else "MASTER_ADDR"
            raise UsageError(f"WORLD_SIZE is {place.size}, but {missing} is not set. Set it, or use `dtf launch`.")
        job, is_taken = f"{env.get('TORCHELASTIC_RUN_ID')} {port}", env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        ports = _ports_of(job) if is_taken else [port]
        host = network.LOOPBACK if place.local_size == place.size else host
        return StaticDiscovery(host, ports, env.get(RANK_SECRET), job=job, places=places), size_of(place, env)
    names = ["SLURM_JOB_ID", "SLURM_RESTART_COUNT", "PBS_JOBID", "PALS_APID", "PMIX_NAMESPACE"]
    if place.launcher == "srun":
        names.append("SLURM_STEP_ID")
    job = " ".join(env.get(name, "") for name in names)
    offered, slurm_step = env.get(_LAUNCHER_SECRETS.get(place.launcher, ""), ""), None
    secret = offered if len(offered) >= 16 else None  # Some sites overwrite it with a constant.
    if place.size is not None and place.local_size == place.size:
        job += "" if host or in_step(env) else f" {launcher_process(place.launcher, env)}"
        host = network.LOOPBACK
    elif place.launcher == "srun" and env.get("SLURM_STEP_NODELIST"):
        host = host or expand(env["SLURM_STEP_NODELIST"])[0]
        slurm_step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    elif place.launcher == "mpich" and (descriptor := pmi.find_socket(env)) is not None:
        if not host:
            return RelayDiscovery(partial(pmi.broadcast, descriptor), env, port), size_of(place, env)
        secret = users_secret(env) or pmi.broadcast(descriptor, None if place.rank else secrets.token_hex(32))
    elif (not host or place.size is None) and has_mpi4py():
        world = mpi_world(place)
        return RelayDiscovery(world.bcast, env, port), world.size
    elif not host:
        allocation = find_allocation(env)
        if allocation is None:
            raise UsageError(
                "Ranks that mpiexec started on several hosts need mpi4py to find each other: pip install mpi4py. "
                "Or export MASTER_ADDR, the host of rank 0, or use `dtf launch --launcher mpiexec`."
            )
        host = allocation.hosts[0].name
    ports = [port] if port else _ports_of(job)
    return StaticDiscovery(host, ports, secret, job=job, slurm_step=slurm_step, places=places), size_of(place, env)


def _ports_of(job: str) -> list[int]:
    """A few ports that every member can work out, below those that the system hands out."""
    digest = hashlib.sha256(job.encode()).digest()
    return [15000 + int.from_bytes(digest[at : at + 4], "big") % 14000 for at in range(0, 16, 4)]
