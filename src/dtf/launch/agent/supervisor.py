"""The supervisor: it starts this machine's ranks, watches them, and carries out the job controller's commands."""

import json
import math
import signal
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from dtf import rundir
from dtf.cluster import rdma
from dtf.cluster.hosts import list_some
from dtf.launch.agent.output import Console
from dtf.launch.agent.time_left import watching_time_limit
from dtf.launch.agent.worker_group import WorkerGroup
from dtf.launch.event_queue import EventQueue, Interrupted
from dtf.launch.messages import Command, Event, Verdict
from dtf.launch.plan import LaunchPlan, LocalResources
from dtf.launch.recovery.controller import JobController, verdict
from dtf.launch.recovery.hangs import HangDetector
from dtf.launch.recovery.restarts import Failure, JobState, RestartPolicy
from dtf.launch.rendezvous.assignment import NodeInfo, RankAssignment, single_node
from dtf.launch.rendezvous.discovery import DiscoveryBackend
from dtf.launch.rendezvous.elastic import ElasticRendezvous, NotNeeded
from dtf.launch.rendezvous.peers import ELASTIC_SILENCE, SILENCE, PeerConnections, beat_s
from dtf.launch.rendezvous.static import rendezvous
from dtf.log import get_logger
from dtf.rpc.channel import ELASTIC, LAUNCHED_AT, RESUME_FROM

#: After a failure the other ranks have nothing to save, and may be stuck in a collective.
_STOP_S = 3.0
#: News of a save's progress takes up to this many beats to reach every machine.
_PROGRESS_BEATS = 5
#: The event loop turns ten times a second, so after a gap this long the job must have been suspended.
_SUSPENDED_S = 30.0
_END_THE_JOB = (signal.SIGINT, signal.SIGUSR1)
#: The events that a supervisor only passes on to the controller.
_FOR_CONTROLLER = {"failed", "ended", "lost", "interrupted", "departs", "warned", "statuses"}
_FOR_CONTROLLER |= {"resumed", "stepped", "saving", "saved", "faulty"}

log = get_logger()


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    failure: Failure | None = None
    #: The signal that interrupted the job, if one did.
    signal: int | None = None
    #: Whether the failure's own error is what stderr shows last already.
    shown: bool = False
    logs: str | None = None
    #: Whether it saved and left ahead of its time limit, or ran out of hosts, and should be run again.
    unfinished: bool = False
    #: Whether only this machine's part has ended, and an elastic job may go on without it.
    has_left: bool = False

    def report(self) -> str:
        """The error message for a job that has failed."""
        assert self.failure is not None
        where = f" Logs: {self.logs}" if self.logs else ""
        where += self.failure.advice
        return f"{self.failure.summary}.{where}\n{'' if self.shown else self.failure.error}".rstrip()


def supervise(
    plan: LaunchPlan,
    resources: LocalResources,
    discovery: DiscoveryBackend | None = None,
    *,
    console: Console | None = None,
    state: JobState | None = None,
    keep_waiting: Callable[[], None] = lambda: None,
) -> Outcome:
    """Run this machine's part of a job to its end.

    `state` is for a caller that wants to read it. Machine 0 calls `keep_waiting` while a stopping job's save goes on.
    """

    def find_last() -> Path | None:
        return rundir.last(plan.program, plan.command) if plan.resume and not plan.run_dir else None

    last = None if plan.node_rank else find_last()  # Now, so that an error comes before the wait for other machines.
    if plan.run_dir:
        rundir.require_run_directory(Path(plan.run_dir))
    if plan.require_rdma and plan.nodes > resources.supervisors:
        rdma.require_usable_port()

    def choose_run_dir() -> str | None:
        try:
            return str(plan.run_dir or last or find_last() or rundir.create(plan.program)) if plan.keeps_logs else None
        except OSError as error:
            log.warning("Cannot make the run's directory: %s. Name one with --run-dir to keep logs.", error)
            return None

    ranks, events = len(resources.local_ranks), EventQueue()
    state = state or JobState(RestartPolicy(plan.max_restarts))
    member = NodeInfo(
        plan.nodes, plan.node_rank, ranks, plan.join_timeout_s, plan.job_id, resources.gpus > 0, plan.fewest_nodes
    )
    member = replace(member, program=plan.program, spares=plan.spare_hosts) if plan.is_elastic else member
    elastic = ElasticRendezvous(member, discovery, state, choose_run_dir) if discovery and plan.is_elastic else None

    def join() -> AbstractContextManager[RankAssignment]:
        if elastic:
            return elastic.join()
        if discovery and plan.nodes > 1:
            return rendezvous(member, discovery, choose_run_dir)
        return single_node(member, plan.master_port, choose_run_dir)

    workers, outcome, is_over = None, Outcome(), False
    with events.signals(), ExitStack() as stack:
        if elastic:
            stack.callback(lambda: elastic.close(is_over=is_over or outcome.signal in _END_THE_JOB))
        try:
            while not is_over and not outcome.signal and not outcome.has_left:
                with ExitStack() as membership:
                    with events.interrupting():
                        assignment = membership.enter_context(join())
                    workers = workers or WorkerGroup(plan, resources, assignment, console or Console(), events, stack)
                    supervisor = _Supervisor(plan, assignment, workers, events, state, elastic, keep_waiting)
                    membership.callback(supervisor.peers.close)
                    if plan.batch_job and assignment.node == 0:
                        scheduler, job_id = plan.batch_job
                        membership.enter_context(watching_time_limit(scheduler, job_id, plan.env, events))
                    outcome, is_over = supervisor.run()
        except Interrupted as interruption:
            outcome = replace(outcome, signal=interruption.signal)
        except NotNeeded:
            log.info("The job has ended without needing this machine.")
        # Which rank's error came first is in no other log.
        if workers and outcome.failure and is_over and not outcome.signal:
            text = f"{outcome.failure.summary}.\n{outcome.failure.error}"
            workers.logs.write(rundir.FAILURE_LOG, text.encode(errors="replace"), anew=True)
        return replace(outcome, logs=workers.clean_up() if workers else None, has_left=bool(elastic) and not is_over)


@dataclass(eq=False)
class _Supervisor:
    """The supervisor's event loop, from one rendezvous until the job ends or needs another."""

    plan: LaunchPlan
    assignment: RankAssignment
    workers: WorkerGroup
    events: EventQueue
    state: JobState
    elastic: ElasticRendezvous | None
    keep_waiting: Callable[[], None]

    def __post_init__(self) -> None:
        self.beat_s = beat_s(self.assignment.nodes)
        silence = ELASTIC_SILENCE if self.elastic else SILENCE
        self.peers = PeerConnections(self.assignment.peers, self.events, self.beat_s, silence, self.plan.link_timeout_s)
        self.controller: JobController | None = None
        if self.assignment.node == 0:
            hosts, hangs = self.assignment.hosts, HangDetector(self.plan.hang_timeout_s, self.beat_s)
            self.controller = JobController(
                hosts,
                self.state.restarts,
                hangs,
                first_ranks=self.assignment.first_ranks,
                fewest=self.plan.fewest_nodes if self.elastic else None,
                first_can_leave=self.elastic is not None and self.elastic.can_be_replaced,
                can_requeue="slurm" in self.plan.batch_job,
            )
        self.signal: int | None = None
        #: Whether the signal came to a launcher, and not to a rank or as a warning.
        self.is_interrupted = False
        #: Why this machine waits for no verdict, if it does not.
        self.cut_off: str | None = None
        self.reported_at = self.save_reported_at = 0.0

    def run(self) -> tuple[Outcome, bool]:
        """Run attempts. Returns the outcome, and whether the job is over; if not, its machines regroup."""
        self.state.launched_at = self.state.launched_at or time.time()
        if self.elastic and self.state.attempt and self.controller:
            cause = f"The first machine, {self.state.first}, was lost or cut off. " if self.state.first else ""
            hosts = list_some(self.assignment.hosts)
            self._note(f"{cause}Going on with {self.assignment.world_size} rank(s) on {hosts}.")
        self.state.first = self.assignment.hosts[0]
        while True:
            self._start()
            result = self._watch()
            failure = Failure(**result["failure"]) if result["failure"] else None
            regroups = result["next"] == "regroup"
            shown = self.workers.finish_attempt(failure, is_clean=not (failure or self.signal or regroups))
            if result["why"]:
                self._note(result["why"])
            if regroups:
                if result["survivors"] is not None:
                    self.state.survivors = result["survivors"]
                if not self.cut_off:
                    self.state.first = None
                self.state.restarts.regroup()
                if result["dropped"] == self.assignment.node:
                    return Outcome(failure, shown=shown, has_left=True), False
                return Outcome(signal=self.signal if self.is_interrupted else None), False
            if result["next"] == "end":
                return Outcome(
                    failure, self.signal, shown, unfinished=result["unfinished"] and not self.is_interrupted
                ), True
            self.state.attempt += 1

    def _start(self) -> None:
        variables = {LAUNCHED_AT: repr(self.state.launched_at)} if self.controller else {}
        if self.plan.resume:
            variables[rundir.RESUME] = "1"
        if self.plan.resume_from:
            run_dir = self.plan.run_dir and str(Path(self.plan.run_dir).absolute())
            variables[RESUME_FROM] = json.dumps([self.plan.resume_from, self.plan.fresh, run_dir])
        if self.elastic:
            variables[ELASTIC] = "1"
        self._share_state()
        self.workers.start(self.assignment, self.state.attempt, variables)
        if self.signal is not None:  # The signal crossed the command to restart.
            number, self.signal = self.signal, None
            self._interrupt(number)

    def _watch(self) -> Verdict:
        """Handle events until the attempt has its verdict."""
        now = time.monotonic()
        while True:
            before, event, now = now, self.events.get(0.1), time.monotonic()
            if self.controller and now - before > _SUSPENDED_S:
                self.controller.note_suspension(now - before)
            if self.elastic and self.elastic.has_lost_lease and not self.cut_off:
                self._cut_off(f"{socket.gethostname()} has lost its hold on the rendezvous")
                self.peers.close()
            if event is not None and event["kind"] == "verdict" and not self.cut_off:
                return event
            if event is not None:
                self.workers.handle(event)
                self._handle(event)
            has_killed = self.workers.tick()
            if has_killed and self.is_interrupted and not self.cut_off:
                log.warning("Killing the ranks that neither stop nor save. To give them longer: --shutdown-timeout.")
            if self.cut_off and not self.workers.running:
                if self.elastic:
                    return verdict("regroup", why=f"{self.cut_off}.")
                return verdict("end", None if self.signal else Failure(self.cut_off, 1))
            if now - self.reported_at >= self.beat_s:
                self.reported_at = now
                self._report_statuses(now)
            if self.controller is not None and not self.cut_off:
                self._broadcast(self.controller.tick(now))

    def _handle(self, event: Event) -> None:
        match event["kind"]:
            case "exited":
                if failure := event["process"].failure():
                    self._report({"kind": "failed", "failure": failure.to_json()})
                if not self.workers.running:
                    self._report({"kind": "ended", "node": self.assignment.node, "finished": self.workers.has_finished})
            case "signal" if self.is_interrupted:
                if event["signal"] == signal.SIGINT:  # A second Ctrl-C.
                    self.workers.signal(signal.SIGKILL, 0)
                    self.cut_off = "It was interrupted again"
            case "signal":
                self._interrupt(event["signal"])
                departs = self.elastic and self.elastic.can_be_replaced and event["signal"] == signal.SIGTERM
                node, number = self.assignment.node, event["signal"]
                self._report({"kind": "departs" if departs else "interrupted", "node": node, "signal": number})
            case "interrupt" if event["patient"] and self.signal is None:
                self.signal = event["signal"]
                self.workers.signal(event["signal"], math.inf)  # The scheduler will kill them when the time is up.
                log.info("The time limit is near, so the ranks save and leave.")
            case "interrupt" if not event["patient"] and not self.is_interrupted:
                self._interrupt(event["signal"])
            case "save_progress" if time.monotonic() - self.save_reported_at >= self.beat_s / 2:
                self.save_reported_at = time.monotonic()
                self._report(event)
            case "time_left" if self.controller:
                self._report(event)
            case "link" if not self.elastic:  # An elastic job goes on without that machine at once.
                self._note_link(event["node"], is_dead=event["is_dead"])
                if self.controller:
                    self._report(event)
            case "keep_waiting":
                self._keep_waiting()
            case "pause" if self.signal is None:
                self.workers.signal(signal.SIGUSR1, math.inf)
            # After an interrupt, ranks are given their time to save.
            case "stop" if self.signal is None or (event["force"] and not self.is_interrupted):
                self.workers.signal(signal.SIGKILL if event["at_once"] else signal.SIGTERM, _STOP_S)
            case "hung":
                collectives = self.workers.save_flight_records()
                if rank := self.workers.rank(event["rank"]):
                    failure = rank.kill_as_hung(event["what"], event["step"], collectives)
                    self._report({"kind": "failed", "failure": failure.to_json()})
                elif collectives:
                    self._note(collectives)
            case "lost" if self.controller is None:
                self._cut_off(f"The launcher on {self.assignment.hosts[0]} (machine 0) was lost")
            case "preempted":
                if self.workers.rank(event["rank"]):  # The signal may have gone to one rank alone.
                    self.signal = self.signal or event["signal"]
                self._report(event)
            case "watching" if event["rank"] == 0:
                self._report(event)
            case kind if kind in _FOR_CONTROLLER:
                self._report(event)
            case "state":
                self.state.load_state_dict(event["state"], time.monotonic())
            case "note":
                self._note(event["text"])

    def _report_statuses(self, now: float) -> None:
        node = self.assignment.node
        self._report({"kind": "statuses", "node": node, "statuses": [rank.status() for rank in self.workers.running]})
        if self.elastic and self.controller:
            waiting, room = self.elastic.newcomers(now), self.plan.nodes - self.assignment.nodes
            self._report({"kind": "waiting", "hosts": waiting[:room], "spares": len(waiting[room:])})

    def _keep_waiting(self) -> None:
        if self.is_interrupted and not self.cut_off:
            self.workers.postpone_kill(max(self.plan.shutdown_timeout_s, _PROGRESS_BEATS * self.beat_s))
        if self.controller:
            self.keep_waiting()

    def _note_link(self, node: int, *, is_dead: bool) -> None:
        link = f"The link between {socket.gethostname()} and {self.assignment.hosts[node]}"
        if is_dead:
            timeout = f"{self.plan.link_timeout_s:g} s (--link-timeout)"
            self._note(f"{link} is dead, or a host is down. The job ends once that has lasted {timeout}.")
        else:
            self._note(f"{link} is back.")

    def _cut_off(self, why: str) -> None:
        self.cut_off = why
        self.workers.signal(signal.SIGKILL if self.elastic else signal.SIGTERM, _STOP_S)

    def _note(self, text: str) -> None:
        log.warning("%s", text)
        if self.controller is not None and not self.cut_off:
            self.workers.logs.write("restarts", f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode())

    def _report(self, event: Event) -> None:
        """Hand an event to the controller, here or on machine 0."""
        if self.controller is None:
            self.peers.send(event)
        elif not self.cut_off:
            commands = self.controller.handle(event, time.monotonic())
            if event["kind"] in ("resumed", "saved") or any(command["kind"] == "verdict" for command in commands):
                self._share_state()
            self._broadcast(commands)

    def _share_state(self) -> None:
        if self.elastic and self.controller:
            self.peers.send({"kind": "state", "state": self.state.state_dict(time.monotonic())})

    def _broadcast(self, commands: list[Command]) -> None:
        for command in commands:
            self.peers.send(command)
            self.events.put(command)

    def _interrupt(self, number: int) -> None:
        forwarded = number if number in (signal.SIGINT, signal.SIGUSR1) else signal.SIGTERM
        # Ranks that are leaving already would take a Ctrl-C for the second.
        self.workers.signal(forwarded if self.signal is None else 0, self.plan.shutdown_timeout_s)
        self.signal, self.is_interrupted = number, True
        if number == signal.SIGINT:
            self.workers.handle({"kind": "status", "text": ""})
            log.info("Stopping the ranks. Interrupt again to kill them.")
