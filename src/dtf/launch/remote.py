"""A supervisor that a driver has started on one host: `python -m dtf.launch.remote`."""

import io
import json
import logging
import os
import queue
import signal
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from dtf.cluster import network
from dtf.cluster.builds import build_of
from dtf.cluster.placement import Placement, find_placement
from dtf.cluster.programs import ask
from dtf.errors import DtfError, UsageError
from dtf.launch.agent.output import Console
from dtf.launch.agent.supervisor import Outcome, supervise
from dtf.launch.backends.driver import DRIVER_ENDPOINT, MARK, SHARED_CODE
from dtf.launch.backends.driver_discovery import DriverDiscovery
from dtf.launch.event_queue import WARNING
from dtf.launch.messages import FromDriver, SupervisorHello, Task, ToDriver
from dtf.launch.plan import LaunchPlan, local_resources
from dtf.launch.recovery.restarts import JobState, RestartPolicy
from dtf.launch.rendezvous.discovery import RelayDiscovery
from dtf.launch.rendezvous.peers import SILENCE, is_link_dead
from dtf.log import get_logger, speak_as_launcher
from dtf.rpc.connection import Connection
from dtf.rpc.listener import Endpoint, connect_with_retries

#: Every host has started by the time that they look for each other, so a long wait would only hide a firewall.
_REACH_S = 60.0


class _DriverConnection(Console):
    """The connection to the driver, which is this supervisor's console too."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._endpoints: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._all_ready = threading.Event()
        #: Set in an elastic job.
        self.discovery: DriverDiscovery | None = None
        self._log_level = get_logger().level

    def write(self, stream: str, lines: bytes, speaker: object = None) -> None:
        if stream == "stderr":
            self.last_speaker = speaker
        self.send({"kind": "output", "stream": stream, "speaker": speaker}, lines)

    def show_status(self, text: bytes) -> None:
        self.send({"kind": "output", "stream": "status", "speaker": None}, text)

    def send(self, message: ToDriver, blob: bytes = b"") -> None:
        with self._lock, suppress(OSError):
            self._connection.send(message, blob)

    def log_if(self, is_coordinator: bool) -> None:
        """Log only errors unless this is the coordinator, which says the same as the others would."""
        get_logger().setLevel(self._log_level if is_coordinator else logging.ERROR)

    def await_others(self, node: int) -> None:
        """Wait until all supervisors are ready for the rendezvous.

        Counting GPUs takes some hosts minutes, which must not come out of the time to reach each other.
        """
        self.send({"kind": "ready", "node": node})
        self._all_ready.wait()

    def broadcast(self, endpoint: Any) -> Any:
        """Send machine 0's endpoint to the other supervisors or, given None, wait for it."""
        if endpoint is None:
            return self._endpoints.get()
        self.send({"kind": "endpoint", "node": 0, "endpoint": endpoint})
        return endpoint

    def read_messages(self) -> None:
        """Handle the driver's messages. When it hangs up, stop the ranks as on SIGTERM."""
        main = threading.main_thread().ident or 0
        with suppress(OSError):
            while True:
                message = self._receive()
                if self.discovery:
                    self.discovery.handle(message)
                    self.log_if(self.discovery.is_appointed)
                if message is None:
                    continue
                if message["kind"] == "endpoint":
                    self._endpoints.put(message["endpoint"])
                elif message["kind"] == "ready":
                    self._all_ready.set()
                elif message["kind"] == "signal":
                    self._raise(main, message["signal"])
        self._raise(main, signal.SIGTERM)

    def _receive(self) -> FromDriver | None:
        """The driver's next message, or None after a second without one."""
        try:
            message: FromDriver = self._connection.receive(1.0)[0]
        except TimeoutError:
            # Keep-alives wait while output is on its way, and TCP would try to deliver that for a quarter of an hour.
            if is_link_dead(self._connection.socket, SILENCE):
                self._connection.socket.shutdown(socket.SHUT_RDWR)
            return None
        return message

    def _raise(self, thread: int, number: int) -> None:
        if self.discovery and number != WARNING:  # It is meant for the whole job, so no host takes this one's place.
            self.discovery.is_shared = False
        signal.pthread_kill(thread, number)


class _Stderr(io.TextIOBase):
    """Sends this process's own stderr to the driver."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def write(self, text: str) -> int:
        self._console.write("stderr", text.encode(errors="backslashreplace"))
        return len(text)


def _over_stdio(hello: SupervisorHello) -> tuple[Connection, threading.Thread]:
    """A connection whose bytes travel on stdin and stdout, and the thread that writes them."""
    near, far = socket.socketpair()
    source, sink = os.dup(0), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def inward() -> None:
        with suppress(OSError):
            while chunk := os.read(source, 1 << 16):
                far.sendall(chunk)
        far.shutdown(socket.SHUT_WR)

    def outward() -> None:
        while chunk := far.recv(1 << 16):  # Drained even when nobody listens, so that no rank blocks.
            with suppress(OSError):
                sink.write(chunk)
                sink.flush()

    writer = threading.Thread(target=outward, daemon=True)
    writer.start()
    threading.Thread(target=inward, daemon=True).start()
    near.sendall(MARK)
    connection = Connection(near)
    connection.send(hello)
    return connection, writer


def _over_tcp(hello: SupervisorHello) -> Connection:
    endpoint = Endpoint(**json.loads(os.environ.pop(DRIVER_ENDPOINT)))
    try:
        connection = connect_with_retries(endpoint, hello, _REACH_S / 2)
    except OSError as error:
        sys.exit(f"{socket.gethostname()} cannot reach `dtf launch` at {endpoint}: {error}")
    network.keep_alive(connection.socket)
    return connection


def _adopt_plan(task: Task) -> LaunchPlan:
    """The driver's plan for this host, whose variables become this process's too."""
    plan = LaunchPlan(**task["plan"])
    os.environ.update(plan.env, PWD=task["directory"])
    # Machine 0 waits longer, since a machine that cannot reach it can say more about why.
    timeout_s = min(plan.join_timeout_s, _REACH_S) + (10 if plan.node_rank == 0 else 0)
    return replace(plan, env=dict(os.environ), join_timeout_s=timeout_s)


def _serve(
    plan: LaunchPlan, directory: str, place: Placement | None, driver: _DriverConnection, state: JobState
) -> Outcome:
    try:
        os.chdir(directory)
    except OSError as error:
        raise DtfError(
            f"{socket.gethostname()} cannot enter {directory}: {error.strerror}. "
            "Start from a directory that every host has."
        ) from None
    driver.log_if(not plan.node_rank)
    discovery = driver.discovery or RelayDiscovery(driver.broadcast, plan.env, plan.master_port)
    if plan.nodes + plan.spare_hosts > 1:
        network.allowed_interfaces(plan.env)  # Now, or a host that lacks them would only wait for the others in vain.
    resources = local_resources(plan, place)
    driver.await_others(plan.node_rank or 0)
    keep_waiting = partial(driver.send, {"kind": "keep_waiting"})
    return supervise(plan, resources, discovery, console=driver, state=state, keep_waiting=keep_waiting)


def _requeue_if_driver_is_gone(driver: tuple[str, int]) -> None:
    """With --no-kill, Slurm lets a job that has lost the node of its batch script sit idle until its time is up."""

    def is_gone() -> bool:
        try:
            network.connect(*driver, _REACH_S / 6).close()
        except OSError as error:
            return not isinstance(error, ConnectionError)  # A refusal comes from a machine that is up.
        return False

    # Twice, as it may have been this host that was cut off.
    if is_gone() and ask(["scontrol", "ping"]).returncode == 0 and is_gone():
        ask(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])


def _exit_quietly(number: int, _: object) -> None:
    raise SystemExit(0)


def main() -> None:
    """Connect to the driver, get the plan, supervise this host's ranks, and report the outcome."""
    piped = "--piped" in sys.argv
    place = None if piped else find_placement(os.environ)
    hello = SupervisorHello(version=build_of(*SHARED_CODE), host=socket.gethostname(), rank=place.rank if place else 0)
    if place and place.launcher == "srun":
        hello["host"] = os.environ.get("SLURMD_NODENAME", hello["host"])
    connection, writer = _over_stdio(hello) if piped else (_over_tcp(hello), None)
    connection.limit = None
    driver = _DriverConnection(connection)
    # The driver reports whatever goes wrong. Any other exit code would only make mpiexec or srun add to that.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT):
        signal.signal(number, _exit_quietly)
    signal.signal(WARNING, signal.SIG_IGN)  # Until there are ranks.
    try:
        task: Task = connection.receive()[0]
        is_elastic_step = place and place.launcher == "srun" and task["plan"]["fewest_nodes"]
        caller = connection.socket.getpeername()[:2] if is_elastic_step else None
    except OSError:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # While Python ends, it would only print a traceback.
        return
    speak_as_launcher()
    plan = _adopt_plan(task)
    driver.discovery = DriverDiscovery(plan, driver.send) if plan.is_elastic else None
    node, state = plan.node_rank or 0, JobState(RestartPolicy(plan.max_restarts))
    try:
        sys.stderr = _Stderr(driver)
        threading.Thread(target=driver.read_messages, daemon=True).start()
        outcome = asdict(_serve(plan, task["directory"], place, driver, state))
        driver.send({"kind": "done", "node": node, "outcome": outcome, "has_saved": state.restarts.has_saved})
    except DtfError as error:
        usage, has_saved = isinstance(error, UsageError), state.restarts.has_saved
        driver.send({"kind": "error", "node": node, "message": str(error), "usage": usage, "has_saved": has_saved})
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.stderr = sys.__stderr__
        connection.close()
        if writer:
            writer.join(10)
    if caller:
        _requeue_if_driver_is_gone(caller)


if __name__ == "__main__":
    main()
