"""The process that starts this machine's ranks, watches them, and carries out the referee's orders."""

import math
import signal
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial

from dtf import rundir
from dtf.cluster import rdma
from dtf.cluster.hosts import list_some
from dtf.launch.boards import Board
from dtf.launch.crew import Crew
from dtf.launch.elastic import Elastic, NotNeeded
from dtf.launch.hangs import Hangs
from dtf.launch.inbox import Event, Inbox, Interrupted
from dtf.launch.output import Console
from dtf.launch.past import Past
from dtf.launch.peers import ELASTIC_SILENCE, SILENCE, Peers, beat_s
from dtf.launch.plan import Fit, Plan
from dtf.launch.referee import Referee
from dtf.launch.rendezvous import rendezvous
from dtf.launch.restarts import Failure, Restarts
from dtf.launch.seats import Member, Seat, alone
from dtf.link.channel import ELASTIC
from dtf.log import get_logger
from dtf.store import fence

#: After a failure the other ranks have nothing to save, and may be stuck in a collective.
_STOP_S = 3.0
_END_THE_JOB = (signal.SIGINT, signal.SIGUSR1)
_FOR_THE_REFEREE = {"failed", "ended", "lost", "interrupted", "departs", "warned", "signs"}
_FOR_THE_REFEREE |= {"resumed", "stepped", "saving", "saved"}

log = get_logger()


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None
    #: The signal that interrupted the job, if one did.
    signal: int | None
    #: Whether the failure's own error is what stderr shows last already.
    shown: bool
    logs: str | None
    #: Whether it saved and left ahead of its time limit, and should be run again.
    unfinished: bool = False

    def report(self) -> str:
        assert self.failure is not None
        where = f" Logs: {self.logs}" if self.logs else ""
        where += self.failure.advice
        return f"{self.failure.summary}.{where}\n{'' if self.shown else self.failure.error}".rstrip()


def supervise(
    plan: Plan, fit: Fit, board: Board | None = None, *, console: Console | None = None, keyboard: bool = True
) -> Outcome:
    """Run this machine's part of a job to its end. With `keyboard`, rank 0 gets our stdin."""
    seeks_last = plan.resume and not plan.run_dir and not plan.node_rank
    last = rundir.last(plan.program, plan.command) if seeks_last else None
    if plan.require_rdma and plan.nodes > fit.supervisors:
        rdma.require_usable_port()

    def choose_run_dir() -> str | None:
        try:
            return str(plan.run_dir or last or rundir.create(plan.program)) if plan.keeps_logs else None
        except OSError as error:
            log.warning("Cannot make the run's directory: %s. Name one with --run-dir to keep logs.", error)
            return None

    ranks, past, inbox = len(fit.local_ranks), Past(Restarts(plan.max_restarts)), Inbox()
    member = Member(
        plan.nodes, plan.node_rank, ranks, plan.join_timeout_s, plan.job_id, fit.gpus > 0, plan.fewest_nodes
    )
    member = replace(member, program=plan.program) if plan.is_elastic else member
    elastic = Elastic(member, board, past, choose_run_dir) if board and plan.is_elastic else None
    seating: Callable[[], AbstractContextManager[Seat]] = partial(alone, member, plan.master_port, choose_run_dir)
    if board and plan.nodes > 1:
        seating = elastic.seat if elastic else partial(rendezvous, member, board, choose_run_dir)
    crew, outcome, is_over = None, Outcome(None, None, False, None), False
    with inbox.signals(), ExitStack() as stack:
        if elastic:
            stack.callback(lambda: elastic.close(is_over=is_over or outcome.signal in _END_THE_JOB))
        try:
            while not is_over and not outcome.signal:
                with ExitStack() as seated:
                    with inbox.interrupting():
                        seat = seated.enter_context(seating())
                    crew = crew or Crew(plan, fit, seat, console or Console(), keyboard, inbox, stack)
                    outcome, is_over = _Supervisor(plan, seat, crew, inbox, past, elastic, seated).run()
        except Interrupted as interruption:
            outcome = replace(outcome, signal=interruption.signal)
        except NotNeeded:
            log.info("The job has ended without needing this machine.")
        if crew and outcome.failure and not outcome.signal:  # Which rank's error came first is in no other log.
            crew.logs.write(
                rundir.FAILURE_LOG,
                f"{outcome.failure.summary}.\n{outcome.failure.error}".encode(errors="replace"),
                anew=True,
            )
        return replace(outcome, logs=crew.tidy() if crew else None)


class _Supervisor:
    """For as long as the job keeps its machines."""

    def __init__(
        self, plan: Plan, seat: Seat, crew: Crew, inbox: Inbox, past: Past, elastic: Elastic | None, stack: ExitStack
    ) -> None:
        self.plan, self.seat, self.crew, self.inbox, self.past, self.elastic = plan, seat, crew, inbox, past, elastic
        self.beat_s = beat_s(seat.nodes)
        silence = ELASTIC_SILENCE if elastic else SILENCE
        self.peers = stack.enter_context(closing(Peers(seat.peers, inbox, self.beat_s, silence)))
        hangs = Hangs(plan.hang_timeout_s, self.beat_s)
        self.referee = Referee(seat.hosts, past.restarts, hangs, elastic=bool(elastic)) if seat.node == 0 else None
        self.signal: int | None = None
        #: Whether the signal came to a launcher, and not to a rank or as a warning.
        self.is_interrupted = False
        #: Why this machine waits for no verdict, if it does not.
        self.cut_off: str | None = None
        self.reported_at = 0.0

    def run(self) -> tuple[Outcome, bool]:
        """Also returns whether the job is over. If not, its machines gather again."""
        self.past.launched_at = self.past.launched_at or time.time()
        if self.elastic and self.past.attempt and self.referee:
            cause = f"The first machine, {self.past.first}, was lost or cut off. " * bool(self.past.first)
            self._note(f"{cause}Going on with {self.seat.world_size} rank(s) on {list_some(self.seat.hosts)}.")
        self.past.first = self.seat.hosts[0]
        while True:
            self._start()
            verdict = self._watch()
            failure = verdict["failure"] and Failure(**verdict["failure"])
            regroups = verdict.get("regroup", False)
            shown = self.crew.conclude(failure, is_clean=not (failure or self.signal or regroups))
            if verdict.get("why"):
                self._note(verdict["why"])
            if regroups:
                self.past.survivors = verdict.get("survivors", self.past.survivors)
                self.past.first = self.past.first if self.cut_off else None
                self.past.restarts.regroup()
                return Outcome(None, self.signal if self.is_interrupted else None, False, None), False
            if not verdict.get("restart"):
                return Outcome(failure, self.signal, shown, None, verdict.get("unfinished", False)), True
            self.past.attempt += 1

    def _start(self) -> None:
        variables = {fence.LAUNCHED_AT: repr(self.past.launched_at)} if self.referee else {}
        if self.plan.resume:
            variables[rundir.RESUME] = "1"
        if self.elastic:
            variables[ELASTIC] = "kept" if self.past.restarts.begin() else "sought"
        self._share_past()
        self.crew.start(self.seat, self.past.attempt, variables)
        if self.signal is not None:  # It crossed the order to restart.
            number, self.signal = self.signal, None
            self._interrupt(number)

    def _watch(self) -> Event:
        while True:
            event, now = self.inbox.get(0.1), time.monotonic()
            if self.elastic and self.elastic.is_deposed and not self.cut_off:
                self._cut_off(f"{socket.gethostname()} has lost its hold on the rendezvous")
                self.peers.close()
            if event is not None and event["kind"] == "verdict" and not self.cut_off:
                return event
            if event is not None:
                self.crew.hear(event)
                self._handle(event)
            self.crew.tick(self._warn_of_killing)
            if self.cut_off and not self.crew.running:
                if self.elastic:
                    return {"failure": None, "regroup": True, "why": f"{self.cut_off}."}
                return {"failure": None if self.signal else asdict(Failure(self.cut_off, 1))}
            if now - self.reported_at >= self.beat_s:
                self.reported_at = now
                self._report_signs(now)
            if self.referee is not None and not self.cut_off:
                self._announce(self.referee.tick(now))

    def _handle(self, event: Event) -> None:
        match event["kind"]:
            case "exited":
                if failure := event["rank"].failure():
                    self._report({"kind": "failed", "failure": asdict(failure)})
                if not self.crew.running:
                    self._report({"kind": "ended", "node": self.seat.node, "finished": self.crew.has_finished})
            case "signal" if self.is_interrupted:
                if event["signal"] == signal.SIGINT:  # A second Ctrl-C.
                    self.crew.signal(signal.SIGKILL, 0)
                    self.cut_off = "It was interrupted again"
            case "signal":
                self._interrupt(event["signal"])
                departs = self.elastic and self.elastic.can_be_replaced and event["signal"] == signal.SIGTERM
                self._report({**event, "kind": "departs" if departs else "interrupted", "node": self.seat.node})
            case "interrupt" if event.get("patient") and self.signal is None:
                self.signal = event["signal"]
                self.crew.signal(event["signal"], math.inf)  # The scheduler will kill them when the time is up.
                log.info("The time limit is near, so the ranks save and leave.")
            case "interrupt" if not event.get("patient") and not self.is_interrupted:
                self._interrupt(event["signal"])
            case "pause" if self.signal is None:
                self.crew.signal(signal.SIGUSR1, math.inf)
            # After an interrupt, ranks are given their time to save.
            case "stop" if self.signal is None or (event.get("firm") and not self.is_interrupted):
                self.crew.signal(signal.SIGKILL if event.get("at_once") else signal.SIGTERM, _STOP_S)
            case "hung":
                collectives = self.crew.save_flight_records()
                if rank := self.crew.rank(event["rank"]):
                    failure = rank.condemn(event["what"], event["step"], collectives)
                    self._report({"kind": "failed", "failure": asdict(failure)})
                elif collectives:
                    self._note(collectives)
            case "lost" if self.referee is None:
                self._cut_off(f"The launcher on {self.seat.hosts[0]} (machine 0) was lost")
            case "preempted":
                if self.crew.rank(event["rank"]):  # The signal may have gone to one rank alone.
                    self.signal = self.signal or event["signal"]
                self._report(event)
            case "watching" if event["rank"] == 0:
                self._report(event)
            case kind if kind in _FOR_THE_REFEREE:
                self._report(event)
            case "past":
                self.past.learn(event["past"], time.monotonic())
            case "note":
                self._note(event["text"])

    def _report_signs(self, now: float) -> None:
        self._report({"kind": "signs", "node": self.seat.node, "signs": [rank.sign() for rank in self.crew.running]})
        if self.elastic and self.referee:
            newcomers = self.elastic.newcomers(now)[: self.plan.nodes - self.seat.nodes]
            self._report({"kind": "waiting", "hosts": newcomers})

    def _cut_off(self, why: str) -> None:
        self.cut_off = why
        self.crew.signal(signal.SIGKILL if self.elastic else signal.SIGTERM, _STOP_S)

    def _note(self, text: str) -> None:
        log.warning("%s", text)
        if self.referee is not None and not self.cut_off:
            self.crew.logs.write("restarts", f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode())

    def _report(self, event: Event) -> None:
        if self.referee is None:
            self.peers.tell(event)
        elif not self.cut_off:
            self._announce(self.referee.handle(event, time.monotonic()))
            if event["kind"] in ("resumed", "saved"):
                self._share_past()

    def _share_past(self) -> None:
        if self.elastic and self.referee:
            self.peers.tell({"kind": "past", "past": self.past.tell(time.monotonic())})

    def _announce(self, orders: list[Event]) -> None:
        for order in orders:
            self.peers.tell(order)
            self.inbox.put(order)

    def _interrupt(self, number: int) -> None:
        forwarded = number if number in (signal.SIGINT, signal.SIGUSR1) else signal.SIGTERM
        # Ranks that are leaving already would take a Ctrl-C for the second.
        self.crew.signal(forwarded if self.signal is None else 0, self.plan.shutdown_timeout_s)
        self.signal, self.is_interrupted = number, True
        if number == signal.SIGINT:
            self.crew.hear({"kind": "status", "text": ""})
            log.info("Stopping the ranks. Interrupt again to kill them.")

    def _warn_of_killing(self) -> None:
        if self.is_interrupted and not self.cut_off:
            log.warning("Killing the ranks that have not stopped. To give them longer: --shutdown-timeout.")
