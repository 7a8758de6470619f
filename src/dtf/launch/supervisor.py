"""The process that starts this machine's ranks, watches them, and carries out the referee's orders."""

import math
import signal
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dtf import rundir
from dtf.cluster import rdma
from dtf.launch.boards import Board
from dtf.launch.environment import rank_environments
from dtf.launch.inbox import Event, Inbox
from dtf.launch.output import Console, Logs
from dtf.launch.plan import Fit, Plan
from dtf.launch.process import Rank, Reaper
from dtf.launch.referee import Referee
from dtf.launch.rendezvous import Member, Seat, alone, rendezvous
from dtf.launch.restarts import Failure
from dtf.launch.spare import Spare
from dtf.log import get_logger
from dtf.store import snapshots

#: After a failure the other ranks have nothing to save, and may be stuck in a collective.
_STOP_S = 3.0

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
        return f"{self.failure.summary}.{where}\n{'' if self.shown else self.failure.error}".rstrip()


def supervise(
    plan: Plan, fit: Fit, board: Board | None = None, *, console: Console | None = None, keyboard: bool = True
) -> Outcome:
    """Run this machine's part of a job to its end. With `keyboard`, rank 0 gets our stdin."""
    last = rundir.last(plan.program) if plan.resume and not plan.run_dir and not plan.node_rank else None
    if plan.require_rdma and plan.nodes > fit.supervisors:
        rdma.require_usable_port()

    def choose_run_dir() -> str | None:
        try:
            return str(plan.run_dir or last or rundir.create(plan.program)) if plan.keeps_logs else None
        except OSError as error:
            log.warning("Cannot make the run's directory: %s. Name one with --run-dir to keep logs.", error)
            return None

    member = Member(plan.nodes, plan.node_rank, len(fit.local_ranks), plan.join_timeout_s, plan.job_id, fit.gpus > 0)
    if board is None or plan.nodes == 1:
        seating = alone(member, plan.master_port, choose_run_dir)
    else:
        seating = rendezvous(member, board, choose_run_dir)
    with seating as seat, ExitStack() as stack:
        return _Supervisor(plan, fit, seat, console or Console(), keyboard, stack).run()


class _Supervisor:
    def __init__(self, plan: Plan, fit: Fit, seat: Seat, console: Console, keyboard: bool, stack: ExitStack) -> None:
        self.plan, self.fit, self.seat, self.keyboard = plan, fit, seat, keyboard
        self.run_dir = None if seat.run_dir is None else Path(seat.run_dir).absolute()
        self.console, self.inbox = console, Inbox()
        log_dir = Path(plan.log_dir) if plan.log_dir else self.run_dir and self.run_dir / "logs"
        self.logs = stack.enter_context(closing(Logs(log_dir)))
        stack.enter_context(self.inbox.signals())
        self.variables = {"DTF_CHANNEL": stack.enter_context(self.inbox.channel())}
        if self.run_dir:
            self.variables["DTF_RUN_DIR"] = str(self.run_dir)
        memory = stack.enter_context(snapshots.reserved()) if seat.node == 0 and plan.max_restarts != 0 else None
        if memory:
            self.variables[snapshots.VARIABLE] = memory
        self.reaper = stack.enter_context(closing(Reaper(memory)))
        wants_spare = plan.warm and plan.max_restarts != 0 and "PMI_FD" not in plan.env
        self.spare = stack.enter_context(closing(Spare(plan.command, len(fit.local_ranks), wanted=wants_spare)))
        self.attempt = 0
        self.referee = Referee(seat.hosts, plan.max_restarts) if seat.node == 0 else None
        for node, peer in seat.peers.items():
            self.inbox.follow(peer, {"kind": "lost", "node": node})
        self.ranks: list[Rank] = []
        self.running: list[Rank] = []
        self.signal: int | None = None
        #: Whether the signal came to a launcher, and not to a rank or as a warning.
        self.is_interrupted = False
        self.kill_at: float | None = None
        self.directory_claimed = False
        self.coordinator_lost = False

    def run(self) -> Outcome:
        while True:
            self._start()
            verdict = self._watch()
            failure = verdict["failure"] and Failure(**verdict["failure"])
            outcome = self._conclude(failure)
            if verdict.get("why"):
                self._note(verdict["why"])
            if not verdict["restart"]:
                self.spare.close()
                self._guard()
                return replace(outcome, unfinished=verdict.get("unfinished", False))
            self.attempt += 1
            # A kill says nothing about the spare, but an error that early may be its fault.
            early = [rank.number for rank in self.ranks if rank.is_warm and not rank.has_resumed]
            if failure.rank in early and failure.code != 128 + signal.SIGKILL and not failure.secondary:
                self.spare.distrust()

    def _start(self) -> None:
        self.ranks, self.kill_at = [], None
        for env in rank_environments(self.plan, self.fit, self.seat, self.attempt, self.variables):
            cores = self.fit.cores[int(env["LOCAL_RANK"])] if self.fit.cores else ()
            rank = Rank(self.plan, env, cores, self.console, self.logs, self.keyboard, self.spare)
            self.ranks.append(rank)
            self.running.append(rank)
            self._guard()
            rank.watch(lambda ended: self.inbox.put({"kind": "exited", "rank": ended}))
        if self.signal is not None:  # It crossed the order to restart.
            number, self.signal = self.signal, None
            self._interrupt(number)

    def _watch(self) -> Event:
        while True:
            event = self.inbox.get(0.1)
            if event is not None and event["kind"] == "verdict":
                return event
            if event is not None:
                self._handle(event)
            if self.spare.tick():
                self._guard()
            if self.referee is not None:
                self._announce(self.referee.tick(time.monotonic()))
            elif self.coordinator_lost and not self.running:
                lost = Failure(f"The launcher on {self.seat.hosts[0]} (machine 0) was lost", 1)
                return {"failure": None if self.signal else asdict(lost), "restart": False}
            if self.kill_at is not None and time.monotonic() >= self.kill_at:
                if self.signal is not None and self.running and not self.coordinator_lost:
                    log.warning("Killing the ranks that have not stopped. To give them longer: --shutdown-timeout.")
                self._signal_ranks(signal.SIGKILL, 1.0)

    def _handle(self, event: Event) -> None:
        match event["kind"]:
            case "exited":
                self.running.remove(event["rank"])
                self._guard()
                if failure := event["rank"].failure():
                    self._report({"kind": "failed", "failure": asdict(failure)})
                if not self.running:
                    self._report({"kind": "ended", "node": self.seat.node})
            case "signal" if self.is_interrupted:
                if event["signal"] == signal.SIGINT:  # A second Ctrl-C.
                    self._signal_ranks(signal.SIGKILL, 0)
                    self.coordinator_lost = True  # Nor does it wait for the other machines.
            case "signal":
                self._interrupt(event["signal"])
                self._report({"kind": "interrupted", "signal": event["signal"]})
            case "interrupt" if event.get("patient") and self.signal is None:
                self.signal = event["signal"]
                self._signal_ranks(event["signal"], math.inf)  # The scheduler will kill them when the time is up.
                log.info("The time limit is near, so the ranks save and leave.")
            case "interrupt" if not event.get("patient") and not self.is_interrupted:
                self._interrupt(event["signal"])
            case "stop" if self.signal is None:  # After an interrupt, ranks are given their time to save.
                self._signal_ranks(signal.SIGKILL if event.get("at_once") else signal.SIGTERM, _STOP_S)
            case "lost" if self.referee is None:
                self.coordinator_lost = True
                self._signal_ranks(signal.SIGTERM, _STOP_S)
            case "failed" | "ended" | "lost" | "interrupted" | "warned" | "resumed" | "stepped" | "saving" | "saved":
                self._report(event)
            case "leaving" if rank := self._sender(event):
                rank.step = event["step"]
            case "watching" if rank := self._sender(event):
                rank.watcher = event["pid"]
                if rank.number == 0:
                    self._report(event)
            case "origin" if rank := self._sender(event):
                rank.has_resumed = True
                self.spare.hear(event, rank.pid, rank.env, is_urgent=self.attempt > 0)
            case "preempted" if rank := self._sender(event):  # The signal may have gone to one rank alone.
                rank.expected_signals.add(event["signal"])
                self.signal = self.signal or event["signal"]
                self._report(event)
            case "preempted":  # Another machine's.
                self._report(event)
            case "note":
                self._note(event["text"])
            case "status":
                self.console.show_status(event["text"].encode())
            case "directory" if self.plan.log_dir is None:
                self.logs.move(Path(event["path"]) / "logs", with_past=not self.directory_claimed)
                self.directory_claimed = True

    def _guard(self) -> None:
        self.reaper.guard([*(rank.pid for rank in self.running), *self.spare.pids])

    def _sender(self, event: Event) -> Rank | None:
        return next((rank for rank in self.running if rank.number == event["rank"]), None)

    def _note(self, text: str) -> None:
        log.warning("%s", text)
        if self.referee is not None:
            self.logs.write("restarts", f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode())

    def _report(self, event: Event) -> None:
        if self.referee is not None:
            self._announce(self.referee.handle(event, time.monotonic()))
        else:
            self._tell_peers(event)

    def _announce(self, orders: list[Event]) -> None:
        for order in orders:
            self._tell_peers(order)
            self.inbox.put(order)

    def _tell_peers(self, message: Event) -> None:
        for peer in self.seat.peers.values():
            with suppress(OSError):  # Its reader reports it as lost.
                peer.send(message)

    def _interrupt(self, number: int) -> None:
        forwarded = number if number in (signal.SIGINT, signal.SIGUSR1) else signal.SIGTERM
        # Ranks that are leaving already would take a Ctrl-C for the second.
        self._signal_ranks(forwarded if self.signal is None else 0, self.plan.shutdown_timeout_s)
        self.signal, self.is_interrupted = number, True
        if number == signal.SIGINT:
            self.console.show_status(b"")
            log.info("Stopping the ranks. Interrupt again to kill them.")

    def _signal_ranks(self, number: int, patience_s: float) -> None:
        for rank in self.running:
            rank.signal(number)
        self.kill_at = time.monotonic() + patience_s

    def _conclude(self, failure: Failure | None) -> Outcome:
        self.console.show_status(b"")
        shown = False
        for rank in self.ranks:
            if failure is None and self.signal is None:
                rank.show("stderr", rank.errors.release())
            elif failure is not None and rank.number == failure.rank:
                shown = not rank.errors.held and self.console.last_speaker == rank.number
        if self.run_dir and not self.plan.run_dir:
            for folder in (self.run_dir / "logs", self.run_dir):
                with suppress(OSError):  # Only if empty, as when the script named a directory of its own.
                    folder.rmdir()
        logs = self.logs.directory
        return Outcome(failure, self.signal, shown, str(logs) if logs and logs.is_dir() else None)
