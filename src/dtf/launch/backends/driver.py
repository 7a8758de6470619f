"""`dtf launch` as the front of a job on several hosts.

The driver starts a supervisor on each host, sends it the plan, shows its output and passes on signals. It takes no
decision about the job: the supervisors meet and referee exactly as if they had been started by hand.
"""

import json
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dtf.cluster.builds import build_of
from dtf.cluster.hosts import list_some, short_name
from dtf.errors import DtfError, UsageError
from dtf.launch.boards import open_door
from dtf.launch.inbox import Event, Inbox
from dtf.launch.layout import Share
from dtf.launch.output import Console
from dtf.launch.plan import Plan
from dtf.launch.restarts import Failure
from dtf.launch.starters import HOSTFILE, TICKET, Starter
from dtf.launch.starting import Starting
from dtf.launch.supervisor import Outcome
from dtf.link.wire import Connection, allow_connections
from dtf.log import terminal_columns

#: A piped supervisor's first bytes. What comes before them is from the shell's start-up files.
MARK = b"\0dtf\0"
#: How long launchers get to end by themselves.
_LINGER_S = 10.0
_LONGEST_MESSAGE = 64 << 20
#: What a driver and its supervisors must have alike. Not all of dtf, as thousands of hosts would each read it.
SHARED_CODE = ("launch", "link")


def drive(plan: Plan, shares: Sequence[Share], starter: Starter, *, one_each: bool) -> Outcome:
    """Run a job to its end. With `one_each`, every rank has a supervisor of its own."""
    with ExitStack() as stack:
        return _Driver(plan, shares, starter, one_each, stack).run()


def assign(hellos: Sequence[dict[str, Any]], shares: Sequence[Share]) -> list[int]:
    """Each supervisor's index in `shares`. Launchers reorder hosts, so names count before a launcher's own order."""
    names = [short_name(share.host or "") for share in shares]
    counts = Counter(names)
    free = {name: index for index, name in enumerate(names) if counts[name] == 1}
    nodes = {at: free.pop(name) for at, it in enumerate(hellos) if (name := short_name(it["host"])) in free}
    others = sorted(set(range(len(hellos))) - nodes.keys(), key=lambda at: hellos[at]["rank"])
    nodes.update(zip(others, sorted(set(range(len(shares))) - set(nodes.values())), strict=True))
    return [nodes[at] for at in range(len(hellos))]


class _Driver:
    def __init__(self, plan: Plan, shares: Sequence[Share], starter: Starter, one_each: bool, stack: ExitStack) -> None:
        self.plan, self.shares, self.starter, self.one_each, self.stack = plan, shares, starter, one_each, stack
        self.count = sum(share.ranks for share in shares) if one_each else len(shares)
        self.unready = self.count
        self.console, self.inbox = Console(), Inbox()
        self.commands: list[Starting] = []
        self.peers: list[Connection] = []
        self.hosts: list[str] = []
        self.signal: int | None = None
        #: When to stop waiting for supervisors that have been told to end.
        self.deadline: float | None = None
        self.problem: DtfError | None = None
        self.outcomes: dict[int, Outcome] = {}
        #: The machines whose line has closed without a word.
        self.dropped: set[int] = set()

    def run(self) -> Outcome:
        allow_connections(4 * self.count)
        self.stack.enter_context(self.inbox.signals())
        self.stack.callback(self._end_commands)
        hellos = self._gather()
        if hellos is None:
            return Outcome(None, self.signal, False, None)
        self._send_plans(hellos)
        self._watch()
        self.console.show_status(b"")
        outcomes = [self.outcomes[node] for node in sorted(self.outcomes)]
        if self.problem is not None and self.signal is None:
            raise self.problem
        if not outcomes:
            return Outcome(None, self.signal, False, None)
        failure = outcomes[0].failure
        shown = failure is not None and self.console.last_speaker == failure.rank and any(it.shown for it in outcomes)
        return replace(outcomes[0], signal=outcomes[0].signal or self.signal, shown=shown)

    def _gather(self) -> list[dict[str, Any]] | None:
        """Start the supervisors and wait for each one's first message. None if a signal comes first."""
        env, door = dict(self.starter.env), None
        if not self.starter.piped:
            # The user's choice of interfaces is for the job's hosts, and this may be a login node.
            door = self.stack.enter_context(closing(open_door({})))
            # First, since MPICH's -genvlist overlooks the last variable.
            env = {TICKET: "", **env} | {TICKET: json.dumps(asdict(door.invitation))}
        hostfile = self.stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="dtf-hosts-"))  # noqa: SIM115
        print(self.starter.hostfile, end="", file=hostfile, flush=True)
        for index, words in enumerate(self.starter.commands):
            near, far = socket.socketpair() if self.starter.piped else (None, None)
            self.commands.append(Starting([w.replace(HOSTFILE, hostfile.name) for w in words], env, far, self.console))
            if near and far:
                far.close()
                self.stack.callback(near.close)
                threading.Thread(target=self._await_hello, args=(index, near), daemon=True).start()
        hellos: list[dict[str, Any]] = []
        deadline, build = time.monotonic() + self.plan.join_timeout_s, build_of(*SHARED_CODE)
        while len(hellos) < self.count:
            arrivals = door.arrivals(0.05) if door else []
            if event := self.inbox.get(0 if door else 0.05):
                if event["kind"] == "signal":
                    self.signal = event["signal"]
                    return None
                if event["kind"] == "silent":
                    raise self._not_started(self.commands[event["index"]], [self.shares[event["index"]].host])
                if event["kind"] == "hello":
                    arrivals.append((event["hello"], event["peer"]))
            for hello, peer in arrivals:
                self.stack.callback(peer.close)
                if hello["version"] != build:
                    raise DtfError(f"{hello['host']} has dtf {hello['version']}, not {build}. Install the same on all.")
                hellos.append(hello)
                self.peers.append(peer)
            ended = door is not None and self.commands[0].ends_within(0)
            if len(hellos) < self.count and (ended or time.monotonic() > deadline):
                came = {short_name(hello["host"]) for hello in hellos}
                missing = [share.host for share in self.shares if short_name(share.host or "") not in came]
                raise self._not_started(self.commands[-1], missing)
        return hellos

    def _await_hello(self, index: int, line: socket.socket) -> None:
        seen = b""
        with suppress(OSError, ValueError):  # The second if the launch has been given up, and the socket closed.
            while not seen.endswith(MARK) and (byte := line.recv(1)):
                seen = seen[-len(MARK) :] + byte
            peer = Connection(line)
            self.inbox.put({"kind": "hello", "hello": {**peer.receive()[0], "rank": index}, "peer": peer})
            return
        self.inbox.put({"kind": "silent", "index": index})

    def _not_started(self, command: Starting, hosts: Sequence[str | None]) -> DtfError:
        how = f"nothing came within {self.plan.join_timeout_s:g} s"
        if command.ends_within(1):
            said = f" ({command.last_words.rstrip('.')})" if command.last_words else ""
            how = f"{command.name} ended{f' with {command.code}' if command.code else ''}{said}"
        if command.name == "ssh" and command.code == 255:
            fix = f"Check that `ssh {hosts[0]} true` works and asks nothing."
        elif command.name == "srun" and "MPI type" in command.last_words:
            fix = "Set SLURM_MPI_TYPE to a plugin that this Slurm can load, or use --launcher mpiexec."
        else:
            fix = f"Each host needs {sys.executable}, with dtf installed"
            fix += "." if self.starter.piped else f", and must be able to connect to {socket.gethostname()}."
        return DtfError(f"The job did not start on {list_some(hosts) or 'every host'}: {how}. {fix}")

    def _send_plans(self, hellos: list[dict[str, Any]]) -> None:
        by_name = not self.one_each and not self.starter.piped
        nodes = assign(hellos, self.shares) if by_name else [hello["rank"] for hello in hellos]
        order = sorted(range(self.count), key=nodes.__getitem__)
        self.peers, self.hosts = [self.peers[at] for at in order], [hellos[at]["host"] for at in order]
        env = {**self.starter.carried, "DTF_TERMINAL": str(terminal_columns() or "")}
        common, directory = asdict(replace(self.plan, nodes=self.count, env=env)), str(Path.cwd())
        for node, peer in enumerate(self.peers):
            share = Share(None, 1) if self.one_each else self.shares[node]
            size = {"per_node": share.ranks} if share.fixed else {"cpu_ranks": share.cpu_ranks}
            peer.limit = _LONGEST_MESSAGE
            self._tell(node, {"plan": {**common, **size, "node_rank": node}, "directory": directory})
        for node in range(self.count):  # Only now, since each must have its plan before machine 0's invitation.
            threading.Thread(target=self._listen, args=(node,), daemon=True).start()

    def _listen(self, node: int) -> None:
        has_ended = False
        with suppress(OSError):
            while True:
                message, blob = self.peers[node].receive()
                has_ended |= message["kind"] in ("ended", "error")
                if message["kind"] == "output":
                    self.console.write(message["stream"], blob, message["speaker"])
                elif message["kind"] == "status":
                    self.console.show_status(blob)
                else:
                    self.inbox.put({**message, "node": node})
        if not has_ended:
            self.dropped.add(node)
        self.inbox.put({"kind": "gone", "node": node})

    def _watch(self) -> None:
        left = self.count
        while left and (self.deadline is None or time.monotonic() < self.deadline):
            event = self.inbox.get(0.2) or {"kind": "nothing"}
            left -= event["kind"] == "gone"
            self._handle(event)

    def _handle(self, event: Event) -> None:
        match event["kind"]:
            case "ready":
                self.unready -= 1
                for node in range(0 if self.unready else self.count):
                    self._tell(node, event)
            case "invitation":
                for node in range(1, self.count):
                    self._tell(node, event)
            case "signal":
                # Machine 0 passes a first signal on. A second Ctrl-C is for every supervisor itself.
                again = self.signal is not None and event["signal"] == signal.SIGINT
                for node in range(self.count if again or self.unready else 1):
                    self._tell(node, event)
                self.signal = self.signal or event["signal"]
                self._expect_end(0 if again else self.plan.shutdown_timeout_s)
            case "warned":
                self._tell(0, event)
            case "error" | "gone" if event["node"] and self.plan.fewest_nodes and not self.unready:
                pass  # Machine 0 goes on without it, or says why not.
            case "ended":
                failure = event["outcome"].pop("failure")
                self.outcomes[event["node"]] = Outcome(failure and Failure(**failure), **event["outcome"])
                if event["node"] == 0 or not self.plan.fewest_nodes:  # A host that has vanished never hangs up.
                    self._expect_end(0 if self.plan.fewest_nodes else self.plan.shutdown_timeout_s)
            case "error":
                self._abandon((UsageError if event["usage"] else DtfError)(event["message"]))
            case "gone" if event["node"] not in self.outcomes:
                self._abandon(self.problem or self._lost(event["node"]))

    def _lost(self, node: int) -> DtfError:
        """mpiexec ends the others with it, so fast that the order in which we hear of them tells nothing."""
        time.sleep(0.05)
        others = [self.hosts[it] for it in sorted(self.dropped.copy() - {node})]
        also = f", and at once that on {list_some(others)}" * bool(others)
        whether = "those hosts are" if others else "that host is"
        return DtfError(f"The supervisor on {self.hosts[node]} was lost{also}. Check whether {whether} up.")

    def _abandon(self, problem: DtfError) -> None:
        if self.problem is None:
            self.problem = problem
            self._expect_end(self.plan.shutdown_timeout_s)
            for peer in self.peers:  # They stop their ranks when we hang up, and we still hear them out.
                with suppress(OSError):
                    peer.socket.shutdown(socket.SHUT_WR)

    def _expect_end(self, within_s: float) -> None:
        deadline = time.monotonic() + within_s + _LINGER_S
        self.deadline = min(self.deadline or deadline, deadline)

    def _tell(self, node: int, message: Event) -> None:
        with suppress(OSError):  # Its reader reports it as gone.
            self.peers[node].send(message)

    def _end_commands(self) -> None:
        for number, patience_s in ((0, _LINGER_S if self.hosts else 0), (signal.SIGTERM, 3), (signal.SIGKILL, 3)):
            deadline = time.monotonic() + patience_s
            for command in self.commands:
                command.signal(number)
            for command in self.commands:
                command.ends_within(deadline - time.monotonic())
