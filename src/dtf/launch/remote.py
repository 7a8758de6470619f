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
from typing import Any

from dtf.cluster import network
from dtf.cluster.builds import build_of
from dtf.cluster.placement import Placement, find_placement
from dtf.cluster.programs import ask
from dtf.errors import DtfError, UsageError
from dtf.launch.boards import RelayBoard
from dtf.launch.driver import MARK, SHARED_CODE
from dtf.launch.inbox import WARNING
from dtf.launch.output import Console
from dtf.launch.plan import Plan, fit
from dtf.launch.starters import TICKET
from dtf.launch.supervisor import Outcome, supervise
from dtf.link.door import Invitation, keep_knocking
from dtf.link.wire import Connection
from dtf.log import get_logger, speak_as_launcher

#: Every host has started by the time that they look for each other, so a long wait would only hide a firewall.
_REACH_S = 60.0


class _Driver(Console):
    """The line to the driver, which is this supervisor's console too."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._invitations: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._all_ready = threading.Event()

    def write(self, stream: str, lines: bytes, speaker: object = None) -> None:
        if stream == "stderr":
            self.last_speaker = speaker
        self.tell("output", lines, stream=stream, speaker=speaker)

    def show_status(self, text: bytes) -> None:
        self.tell("status", text)

    def tell(self, kind: str, blob: bytes = b"", **fields: Any) -> None:
        with self._lock, suppress(OSError):
            self._connection.send({"kind": kind, **fields}, blob)

    def await_others(self) -> None:
        """Counting GPUs takes some hosts minutes, which must not come out of the time to reach each other."""
        self.tell("ready")
        self._all_ready.wait()

    def broadcast(self, invitation: Any) -> Any:
        if invitation is None:
            return self._invitations.get()
        self.tell("invitation", invitation=invitation)
        return invitation

    def obey(self) -> None:
        main = threading.main_thread().ident or 0
        with suppress(OSError):
            while True:
                message, _ = self._connection.receive()
                if message["kind"] == "invitation":
                    self._invitations.put(message["invitation"])
                elif message["kind"] == "ready":
                    self._all_ready.set()
                else:
                    signal.pthread_kill(main, message["signal"])
        signal.pthread_kill(main, signal.SIGTERM)


class _Stderr(io.TextIOBase):
    def __init__(self, console: Console) -> None:
        self._console = console

    def write(self, text: str) -> int:
        self._console.write("stderr", text.encode(errors="backslashreplace"))
        return len(text)


def _over_stdio(hello: dict[str, Any]) -> tuple[Connection, threading.Thread]:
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


def _call_back(hello: dict[str, Any]) -> Connection:
    invitation = Invitation(**json.loads(os.environ.pop(TICKET)))
    try:
        connection = keep_knocking(invitation, hello, _REACH_S / 2)
    except OSError as error:
        sys.exit(f"{socket.gethostname()} cannot reach `dtf launch` at {invitation}: {error}")
    network.keep_alive(connection.socket)
    return connection


def _serve(orders: dict[str, Any], place: Placement | None, driver: _Driver) -> Outcome:
    plan = Plan(**orders["plan"])
    try:
        os.chdir(orders["directory"])
    except OSError as error:
        raise DtfError(
            f"{socket.gethostname()} cannot enter {orders['directory']}: {error.strerror}. "
            "Start from a directory that every host has."
        ) from None
    os.environ.update(plan.env, PWD=orders["directory"])
    # Machine 0 waits longer, since a machine that cannot reach it can say more about why.
    timeout_s = min(plan.join_timeout_s, _REACH_S) + 10 * (plan.node_rank == 0)
    plan = replace(plan, env=dict(os.environ), join_timeout_s=timeout_s)
    if plan.node_rank:
        get_logger().setLevel(logging.ERROR)  # Machine 0 says the same.
    board = RelayBoard(driver.broadcast, plan.env, plan.master_port)
    if plan.nodes > 1:
        network.allowed_interfaces(plan.env)  # Now, or a host that lacks them would only wait for the others in vain.
    here = fit(plan, place)
    driver.await_others()
    return supervise(plan, here, board, console=driver)


def _requeue_if_headless(driver: tuple[str, int]) -> None:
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


def _leave(number: int, _: object) -> None:
    raise SystemExit(0)


def main() -> None:
    piped = "--piped" in sys.argv
    place = None if piped else find_placement(os.environ)
    hello = {"version": build_of(*SHARED_CODE), "host": socket.gethostname(), "rank": place.rank if place else 0}
    if place and place.launcher == "srun":
        hello["host"] = os.environ.get("SLURMD_NODENAME", hello["host"])
    connection, writer = _over_stdio(hello) if piped else (_call_back(hello), None)
    connection.limit = None
    driver = _Driver(connection)
    # The driver reports whatever goes wrong. Any other exit code would only make mpiexec or srun add to that.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT):
        signal.signal(number, _leave)
    signal.signal(WARNING, signal.SIG_IGN)  # Until there are ranks.
    try:
        orders, _ = connection.receive()
        is_elastic_step = place and place.launcher == "srun" and orders["plan"]["fewest_nodes"]
        caller = connection.socket.getpeername()[:2] if is_elastic_step else None
    except OSError:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # While Python ends, it would only print a traceback.
        return
    speak_as_launcher()
    try:
        sys.stderr = _Stderr(driver)
        threading.Thread(target=driver.obey, daemon=True).start()
        driver.tell("ended", outcome=asdict(_serve(orders, place, driver)))
    except DtfError as error:
        driver.tell("error", message=str(error), usage=isinstance(error, UsageError))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.stderr = sys.__stderr__
        connection.close()
        if writer:
            writer.join(10)
    if caller:
        _requeue_if_headless(caller)


if __name__ == "__main__":
    main()
