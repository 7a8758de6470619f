"""The driver: `dtf launch` as the front end of a job on several hosts.

It starts a supervisor on each host, sends it the plan, shows its output and passes on signals. The supervisors find
each other and handle failures as if they had been started by hand. In an elastic job the driver does what Redis does
for those: it says which of them coordinates.
"""

import json
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from dtf.cluster import network
from dtf.cluster.builds import build_of
from dtf.cluster.hosts import list_some, short_name
from dtf.errors import DtfError, UsageError
from dtf.launch.agent.output import Console
from dtf.launch.agent.supervisor import Outcome
from dtf.launch.backends.process import StartProcess
from dtf.launch.event_queue import WARNING, EventQueue
from dtf.launch.layout import NodeSpec
from dtf.launch.messages import Event, FromDriver, SupervisorHello, Task, ToDriver
from dtf.launch.plan import LaunchPlan
from dtf.launch.recovery.restarts import Failure
from dtf.launch.rendezvous.discovery import open_listener
from dtf.launch.rendezvous.peers import BEAT, SILENCE, is_link_dead
from dtf.launch.rendezvous.succession import Succession
from dtf.log import get_logger, terminal_columns
from dtf.rpc.connection import Connection, allow_connections

#: Stands in a command for a temporary file that holds `StartCommands.hostfile`.
HOSTFILE = "<hostfile>"
#: The variable that tells supervisors where the driver listens.
DRIVER_ENDPOINT = "DTF_TICKET"
#: A piped supervisor's first bytes. What comes before them is from the shell's start-up files.
MARK = b"\0dtf\0"
#: How long launchers get to end by themselves.
_LINGER_S = 10.0
#: The same once a host is known to be lost. One that has vanished never hangs up.
_LINGER_AFTER_LOSS_S = 2.0
_LONGEST_MESSAGE = 64 << 20
#: What a driver and its supervisors must have alike. Not all of dtf, as thousands of hosts would each read it.
SHARED_CODE = ("launch", "rpc")

log = get_logger()


@dataclass(frozen=True)
class StartCommands:
    """The commands that start a job's supervisors, and what the driver needs in order to run them."""

    #: One command that starts all supervisors or, if `piped`, one for each.
    commands: Sequence[Sequence[str]]
    env: Mapping[str, str]
    #: Whether a command's stdin and stdout are the connection to its supervisor. If not, supervisors connect by TCP.
    piped: bool = False
    hostfile: str = ""
    #: The variables that the command cannot be trusted to pass on, and that are sent with the plan.
    forwarded_env: Mapping[str, str] = field(default_factory=dict)


def match_hosts(hellos: Sequence[SupervisorHello], specs: Sequence[NodeSpec]) -> list[int]:
    """Each supervisor's index in `specs`. Launchers reorder hosts, so names count before a launcher's own order."""
    names = [short_name(spec.host or "") for spec in specs]
    counts = Counter(names)
    free = {name: index for index, name in enumerate(names) if counts[name] == 1}
    nodes = {at: free.pop(name) for at, hello in enumerate(hellos) if (name := short_name(hello["host"])) in free}
    others = sorted(set(range(len(hellos))) - nodes.keys(), key=lambda at: hellos[at]["rank"])
    nodes.update(zip(others, sorted(set(range(len(specs))) - set(nodes.values())), strict=True))
    return [nodes[at] for at in range(len(hellos))]


class Driver:
    """Starts the supervisors with `start`, and follows them to the job's end. The last of `specs` are the spares."""

    def __init__(
        self, plan: LaunchPlan, specs: Sequence[NodeSpec], start: StartCommands, *, supervisor_per_rank: bool
    ) -> None:
        self.plan, self.specs, self.start, self.supervisor_per_rank = plan, specs, start, supervisor_per_rank
        self.stack = ExitStack()
        self.count = sum(spec.ranks for spec in specs) if supervisor_per_rank else len(specs)
        self.unready: set[int] = set()
        self.console, self.events = Console(), EventQueue()
        self.commands: list[StartProcess] = []
        self.peers: list[Connection] = []
        self.hosts: list[str] = []
        self.signal: int | None = None
        #: When to stop waiting for supervisors that have been told to end.
        self.deadline: float | None = None
        self.problem: DtfError | None = None
        #: In an elastic job, once the supervisors have their plans.
        self.succession: Succession | None = None
        self.is_warned = self.has_saved = False
        #: Whether the job has ended by itself, or because its spare hosts were used up.
        self.is_over = self.is_out_of_hosts = False
        self.linger_s = _LINGER_S
        self.outcomes: dict[int, Outcome] = {}
        #: The machines whose connection closed before they had reported an outcome.
        self.dropped: set[int] = set()

    def run(self) -> Outcome:
        """Run the job to its end."""
        allow_connections(4 * self.count)
        with self.events.signals(), self.stack:
            self.stack.callback(self._end_commands)
            if hellos := self._gather():
                self._send_plans(hellos)
                self._watch()
                self.console.show_status(b"")
            return self._outcome()

    def _outcome(self) -> Outcome:
        nodes = sorted(self.outcomes, key=lambda node: (node != self._coordinator, node))
        outcomes = [self.outcomes[node] for node in nodes]
        if self.problem is not None and self.signal is None:
            if self.is_out_of_hosts and self.has_saved:
                return Outcome(Failure(str(self.problem).rstrip("."), 1), unfinished=True)
            raise self.problem
        if not outcomes:
            return Outcome(signal=self.signal)
        failure = outcomes[0].failure
        is_last_speaker = failure is not None and self.console.last_speaker == failure.rank
        shown = is_last_speaker and any(outcome.shown for outcome in outcomes)
        unfinished = outcomes[0].unfinished and self.signal is None
        return replace(outcomes[0], signal=outcomes[0].signal or self.signal, shown=shown, unfinished=unfinished)

    @property
    def _coordinator(self) -> int:
        return self.succession.coordinator if self.succession else 0

    def _gather(self) -> list[SupervisorHello] | None:
        """Start the supervisors and wait for each one's first message. None if a signal comes first."""
        env, listener = dict(self.start.env), None
        if not self.start.piped:
            # The user's choice of interfaces is for the job's hosts, and this may be a login node.
            listener = self.stack.enter_context(closing(open_listener({})))
            # First, since MPICH's -genvlist overlooks the last variable.
            env = {DRIVER_ENDPOINT: "", **env} | {DRIVER_ENDPOINT: json.dumps(asdict(listener.endpoint))}
        hostfile = self.stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="dtf-hosts-"))  # noqa: SIM115
        print(self.start.hostfile, end="", file=hostfile, flush=True)
        for index, words in enumerate(self.start.commands):
            near, far = socket.socketpair() if self.start.piped else (None, None)
            command = [word.replace(HOSTFILE, hostfile.name) for word in words]
            self.commands.append(StartProcess(command, env, far, self.console))
            if near and far:
                far.close()
                self.stack.callback(near.close)
                threading.Thread(target=self._await_hello, args=(index, near), daemon=True).start()
        hellos: list[SupervisorHello] = []
        deadline, build = time.monotonic() + self.plan.join_timeout_s, build_of(*SHARED_CODE)
        while len(hellos) < self.count:
            arrivals = listener.arrivals(0.05) if listener else []
            if event := self.events.get(0 if listener else 0.05):
                if event["kind"] == "signal":
                    self.signal = event["signal"]
                    return None
                if event["kind"] == "piped":
                    if event["arrival"] is None:
                        self._do_without(
                            self._not_started(self.commands[event["index"]], [self.specs[event["index"]].host])
                        )
                    else:
                        arrivals.append(event["arrival"])
            for hello, peer in arrivals:
                self.stack.callback(peer.close)
                if hello["version"] != build:
                    raise DtfError(f"{hello['host']} has dtf {hello['version']}, not {build}. Install the same on all.")
                if listener:
                    network.keep_alive(peer.socket)
                hellos.append(hello)
                self.peers.append(peer)
            ended = listener is not None and self.commands[0].ends_within(0)
            if len(hellos) < self.count and (ended or time.monotonic() > deadline):
                came = {short_name(hello["host"]) for hello in hellos}
                missing = [spec.host for spec in self.specs if short_name(spec.host or "") not in came]
                raise self._not_started(self.commands[-1], missing)
        if listener is not None:
            listener.close()
        return hellos

    def _do_without(self, problem: DtfError) -> None:
        """Use up a spare for a host that has not started."""
        if not self.plan.spare_hosts:
            raise problem
        self.plan, self.count = replace(self.plan, spare_hosts=self.plan.spare_hosts - 1), self.count - 1
        log.warning("%s Going on without it, with %d spare host(s).", problem, self.plan.spare_hosts)

    def _await_hello(self, index: int, pipe: socket.socket) -> None:
        seen = b""
        with suppress(OSError, ValueError):  # The second if the launch has been given up, and the socket closed.
            while not seen.endswith(MARK) and (byte := pipe.recv(1)):
                seen = seen[-len(MARK) :] + byte
            peer = Connection(pipe)
            hello: SupervisorHello = peer.receive()[0]
            hello["rank"] = index
            self.events.put({"kind": "piped", "index": index, "arrival": (hello, peer)})
            return
        self.events.put({"kind": "piped", "index": index, "arrival": None})

    def _not_started(self, command: StartProcess, hosts: Sequence[str | None]) -> DtfError:
        how = f"nothing came within {self.plan.join_timeout_s:g} s"
        if command.ends_within(1):
            said = f" ({command.last_line.rstrip('.')})" if command.last_line else ""
            how = f"{command.name} ended{f' with {command.code}' if command.code else ''}{said}"
        if command.name == "ssh" and command.code == 255:
            fix = f"Check that `ssh {hosts[0]} true` works and asks nothing."
        elif command.name == "srun" and "MPI type" in command.last_line:
            fix = "Set SLURM_MPI_TYPE to a plugin that this Slurm can load, or use --launcher mpiexec."
        else:
            fix = f"Each host needs {sys.executable}, with dtf installed"
            fix += "." if self.start.piped else f", and must be able to connect to {socket.gethostname()}."
        return DtfError(f"The job did not start on {list_some(hosts) or 'every host'}: {how}. {fix}")

    def _send_plans(self, hellos: list[SupervisorHello]) -> None:
        by_name = not self.supervisor_per_rank and not self.start.piped
        nodes = match_hosts(hellos, self.specs) if by_name else [hello["rank"] for hello in hellos]
        order = sorted(range(self.count), key=nodes.__getitem__)
        self.peers, self.hosts = [self.peers[at] for at in order], [hellos[at]["host"] for at in order]
        env = {**self.start.forwarded_env, "DTF_TERMINAL": str(terminal_columns() or "")}
        plan = replace(self.plan, nodes=self.count - self.plan.spare_hosts, env=env)
        common, directory, self.unready = asdict(plan), str(Path.cwd()), set(range(self.count))
        if plan.is_elastic:
            self.succession = Succession(plan.nodes, plan.fewest_nodes or plan.nodes, plan.spare_hosts)
        for node, peer in enumerate(self.peers):
            spec = NodeSpec(None, 1) if self.supervisor_per_rank else self.specs[node]
            size = {"per_node": spec.ranks} if spec.fixed else {"cpu_ranks": spec.cpu_ranks}
            peer.limit = _LONGEST_MESSAGE
            self._send([node], Task(plan={**common, **size, "node_rank": node}, directory=directory))
        for node in range(self.count):  # Only now, since each must have its plan before machine 0's endpoint.
            threading.Thread(target=self._read_supervisor, args=(node,), daemon=True).start()

    def _read_supervisor(self, node: int) -> None:
        has_ended = False
        with suppress(OSError):
            while True:
                message: ToDriver
                try:
                    message, blob = self.peers[node].receive(SILENCE / 6)
                except TimeoutError:
                    if is_link_dead(self.peers[node].socket, SILENCE):
                        break
                    continue
                has_ended |= message["kind"] in ("done", "error")
                if message["kind"] != "output":
                    self.events.put(message)
                elif message["stream"] == "status":
                    self.console.show_status(blob)
                else:
                    self.console.write(message["stream"], blob, message["speaker"])
        if not has_ended:
            self.dropped.add(node)
        self.events.put({"kind": "lost", "node": node})

    def _watch(self) -> None:
        left, beaten_at = self.count, 0.0
        while left and (self.deadline is None or time.monotonic() < self.deadline):
            if event := self.events.get(0.2):
                if event["kind"] == "lost":
                    left -= 1
                coordinator = self._coordinator
                self._handle(event)
                if self._coordinator != coordinator:
                    self._announce_coordinator()
            if self.plan.spare_hosts and time.monotonic() - beaten_at >= 1:  # They renew the coordinator's lease.
                beaten_at = time.monotonic()
                self._send([self._coordinator], BEAT)
        if left:
            self.linger_s = 0

    def _handle(self, event: Event) -> None:
        match event["kind"]:
            case "ready":
                self._note_ready(event["node"])
            case "endpoint" if event["node"] == self._coordinator:
                self._send([node for node in range(self.count) if node != event["node"]], event)
            case "role" if self.succession:
                self.succession.note_role(event["node"], has_ranks=event["has_ranks"])
            case "reach" if self.succession and self.plan.spare_hosts and not (self.is_over or self.deadline):
                self.succession.note_reach(event["node"], event["coordinator"], is_reachable=event["is_reachable"])
            case "signal":
                # Machine 0 passes a first signal on. A second Ctrl-C is for every supervisor itself.
                again = self.signal is not None and event["signal"] == signal.SIGINT
                self._send(range(self.count) if again or self.unready else [self._coordinator], event)
                self.signal = self.signal or event["signal"]
                self._expect_end(0 if again else self.plan.shutdown_timeout_s)
            case "keep_waiting" if self.deadline is not None:
                self.deadline = max(self.deadline, time.monotonic() + self.plan.shutdown_timeout_s + _LINGER_S)
            case "warned":
                self.is_warned = True
                self._send([self._coordinator], {"kind": "signal", "signal": WARNING})
            case "done":
                failure = event["outcome"].pop("failure")
                self.has_saved |= event["has_saved"]
                self._on_done(event["node"], Outcome(failure and Failure(**failure), **event["outcome"]))
            case "error":
                self.has_saved |= event["has_saved"]
                self._on_error(event["node"], (UsageError if event["usage"] else DtfError)(event["message"]))
            case "lost" if event["node"] not in self.outcomes:
                self._on_lost(event["node"])

    def _note_ready(self, node: int) -> None:
        if node in self.unready:
            self.unready.remove(node)
            if not self.unready:
                self._send(range(self.count), {"kind": "ready", "node": node})

    def _announce_coordinator(self) -> None:
        self._send(range(self.count), {"kind": "appointed", "node": self._coordinator})
        if self.is_warned:
            self._send([self._coordinator], {"kind": "signal", "signal": WARNING})

    def _on_done(self, node: int, outcome: Outcome) -> None:
        if outcome.has_left:
            self._remove(node, DtfError(f"{self.hosts[node]} has left the job."), outcome.signal)
            return
        self.outcomes[node], self.is_over = outcome, True
        if node == self._coordinator and outcome.failure and outcome.failure.rank is None:
            self.linger_s = _LINGER_AFTER_LOSS_S
            self._expect_end(0)
        elif node == self._coordinator or not self.succession:
            self._expect_end(0 if self.succession else self.plan.shutdown_timeout_s)

    def _on_error(self, node: int, error: DtfError) -> None:
        if self._can_lose(node) and (node != self._coordinator or self.unready):
            self._remove(node, error, is_news=True)
            return
        # Once a job has started, its coordinator fails in this way when too few hosts have come to a rendezvous.
        self.is_out_of_hosts |= self.plan.spare_hosts > 0 and self.problem is None and not isinstance(error, UsageError)
        self._abandon(error)

    def _on_lost(self, node: int) -> None:
        if self.succession and self._can_lose(node):
            problem = DtfError(f"The supervisor on {self.hosts[node]} was lost. Check whether that host is up.")
            self._remove(node, problem, is_news=bool(self.unready) or node in self.succession.standing_by)
        else:
            self._abandon(self.problem or self._lost(node))

    def _can_lose(self, node: int) -> bool:
        """Whether the job may go on after that supervisor has failed."""
        if not self.succession or (self.is_over and node == self._coordinator):
            return False
        # Without spares the coordinator holds no lease, so it might still be training somewhere.
        return self.plan.spare_hosts > 0 or (node != self._coordinator and not self.unready)

    def _remove(self, node: int, cause: DtfError, number: int | None = None, *, is_news: bool = False) -> None:
        """Go on without a supervisor of an elastic job, if there are enough others. `number` is its signal."""
        if not self.succession or node not in self.succession.present or self.is_over or self.problem:
            return
        if self.signal is not None and node == self._coordinator:  # It has not lived to end the others.
            self._abandon(cause)
            return
        self.succession.remove(node)
        if self.succession.has_enough_hosts:
            if is_news and self.signal is None:
                log.warning("%s The job goes on without %s.", cause, self.hosts[node])
            self._note_ready(node)
            return
        self.signal = self.signal or number
        self.is_out_of_hosts = self.plan.spare_hosts > 0 and not isinstance(cause, UsageError)
        lack = "No spare host is left" if self.plan.spare_hosts else "Too few hosts are left for --nnodes"
        self._abandon(type(cause)(f"{lack}. {cause}"))

    def _lost(self, node: int) -> DtfError:
        """The error for a lost supervisor. mpiexec ends the others with it so fast that their order tells nothing."""
        time.sleep(0.05)
        problem = f"The supervisor on {self.hosts[node]} was lost"
        if others := [self.hosts[other] for other in sorted(self.dropped.copy() - {node})]:
            return DtfError(f"{problem}, and at once that on {list_some(others)}. Check whether those hosts are up.")
        return DtfError(f"{problem}. Check whether that host is up.")

    def _abandon(self, problem: DtfError) -> None:
        if self.problem is None:
            self.problem = problem
            self._expect_end(self.plan.shutdown_timeout_s)
            for peer in self.peers:  # They stop their ranks when we hang up, and we still read their output.
                with suppress(OSError):
                    peer.socket.shutdown(socket.SHUT_WR)

    def _expect_end(self, within_s: float) -> None:
        deadline = time.monotonic() + within_s + self.linger_s
        self.deadline = min(self.deadline or deadline, deadline)

    def _send(self, nodes: Sequence[int], message: Task | FromDriver) -> None:
        for node in nodes:
            with suppress(OSError):  # Its reader reports it as lost.
                self.peers[node].send(message)

    def _end_commands(self) -> None:
        for number, grace_s in ((0, self.linger_s if self.hosts else 0), (signal.SIGTERM, 3), (signal.SIGKILL, 3)):
            deadline = time.monotonic() + grace_s
            for command in self.commands:
                command.signal(number)
            for command in self.commands:
                command.ends_within(deadline - time.monotonic())
