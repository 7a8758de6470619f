"""One machine's ranks, from attempt to attempt, with their logs, their spare and their snapshots."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from dtf.cluster.hosts import list_some
from dtf.launch.environment import rank_environments
from dtf.launch.inbox import Event, Inbox
from dtf.launch.output import Console, Logs
from dtf.launch.plan import Fit, Plan
from dtf.launch.process import Rank
from dtf.launch.reaper import Reaper
from dtf.launch.restarts import Failure
from dtf.launch.seats import Seat
from dtf.launch.spare import Spare
from dtf.link import flight_records, pulse
from dtf.store import snapshots


class Crew:
    def __init__(
        self, plan: Plan, fit: Fit, seat: Seat, console: Console, keyboard: bool, inbox: Inbox, stack: ExitStack
    ) -> None:
        """`seat` is the machine's first."""
        self._plan, self._fit, self._console, self._keyboard, self._inbox = plan, fit, console, keyboard, inbox
        self._run_dir = _absolute(seat.run_dir)
        log_dir = Path(plan.log_dir) if plan.log_dir else self._run_dir and self._run_dir / "logs"
        self.logs = stack.enter_context(closing(Logs(log_dir)))
        self._variables = {"DTF_CHANNEL": stack.enter_context(inbox.channel())}
        may_restart = plan.max_restarts != 0 or plan.is_elastic
        keeps_snapshots = plan.is_elastic or (may_restart and seat.node == 0)
        memory = stack.enter_context(snapshots.reserved()) if keeps_snapshots else None
        if memory:
            self._variables[snapshots.VARIABLE] = memory
        self._reaper = stack.enter_context(closing(Reaper(memory)))
        wants_spare = plan.warm and may_restart and "PMI_FD" not in plan.env
        self._spare = Spare(plan.command, len(fit.local_ranks), wanted=wants_spare)
        stack.callback(self._dismiss)
        self._ranks: list[Rank] = []
        self.running: list[Rank] = []
        self._kill_at: float | None = None
        self._attempt = 0
        self._has_directory = False

    @property
    def has_finished(self) -> bool:
        return all(rank.has_succeeded for rank in self._ranks)

    def start(self, seat: Seat, attempt: int, variables: dict[str, str]) -> None:
        self._ranks, self._kill_at, self._attempt = [], None, attempt
        own = {**self._variables, **variables}
        if seat.run_dir:
            own["DTF_RUN_DIR"] = str(_absolute(seat.run_dir))
        for env in rank_environments(self._plan, self._fit, seat, attempt, own):
            cores = self._fit.cores[int(env["LOCAL_RANK"])] if self._fit.cores else ()
            rank = Rank(self._plan, env, cores, self._console, self.logs, self._keyboard, self._spare)
            self._ranks.append(rank)
            self.running.append(rank)
            self._guard()
            rank.watch(lambda ended: self._inbox.put({"kind": "exited", "rank": ended}))

    def rank(self, number: int) -> Rank | None:
        return next((rank for rank in self.running if rank.number == number), None)

    def hear(self, event: Event) -> None:
        """What a rank says of itself, or its end."""
        match event["kind"]:
            case "exited":
                self.running.remove(event["rank"])
                self._guard()
            case "status":
                self._console.show_status(event["text"].encode(errors="replace"))
            case "directory" if self._plan.log_dir is None:
                self.logs.move(Path(event["path"]) / "logs", with_past=not self._has_directory)
                self._has_directory = True
            case "origin" if rank := self.rank(event["rank"]):
                rank.has_resumed = True
                self._spare.hear(event, rank.pid, rank.env, is_urgent=self._attempt > 0)
            case "leaving" | "watching" | "pulse" | "preempted" if rank := self.rank(event["rank"]):
                rank.hear(event)

    def save_flight_records(self) -> str:
        """On a hang. Returns sentences that say where they are, and which collectives the ranks are stuck in."""
        numbers = [rank.number for rank in self.running if rank.has_pulse]
        channel, logs = self._variables["DTF_CHANNEL"], self.logs.directory
        ranks_in: dict[str, list[int]] = {}
        for number, collective in flight_records.collect(channel, numbers, logs, 3 * pulse.EVERY_S).items():
            ranks_in.setdefault(collective, []).append(number)
        sentences = [
            f"Rank {ranks[0]} waits in {name}." if len(ranks) == 1 else f"Ranks {list_some(ranks)} wait in {name}."
            for name, ranks in ranks_in.items()
            if name
        ]
        if ranks_in and logs is not None:
            sentences.append(f"The flight recorder is saved in {logs / flight_records.FOLDER}.")
        return " ".join(sentences)

    def signal(self, number: int, patience_s: float) -> None:
        """Those that have not ended after `patience_s` are killed."""
        for rank in self.running:
            rank.signal(number)
        self._kill_at = time.monotonic() + patience_s

    def tick(self, before_killing: Callable[[], None]) -> None:
        if self._spare.tick():
            self._guard()
        if self.running and self._kill_at is not None and time.monotonic() >= self._kill_at:
            before_killing()
            self.signal(signal.SIGKILL, 1.0)

    def conclude(self, failure: Failure | None, *, is_clean: bool) -> bool:
        """After an attempt. Returns whether the failure's own error is what stderr shows last."""
        self._console.show_status(b"")
        for rank in self._ranks if is_clean else ():
            rank.show("stderr", rank.errors.release())
        culprit = next((rank for rank in self._ranks if failure and rank.number == failure.rank), None)
        if failure is None or culprit is None or failure.hung:
            return False
        # A kill says nothing about the spare, but an error that early may be its fault.
        is_error = failure.code != 128 + signal.SIGKILL and not failure.secondary
        if culprit.is_warm and not culprit.has_resumed and is_error:
            self._spare.distrust()
        return not culprit.errors.held and self._console.last_speaker == culprit.number

    def tidy(self) -> str | None:
        """Returns where the logs are, if there are any."""
        if self._run_dir and not self._plan.run_dir:
            for folder in (self._run_dir / "logs", self._run_dir):
                with suppress(OSError):  # Only if empty, as when the script named a directory of its own.
                    folder.rmdir()
        return str(self.logs.directory) if self.logs.directory and self.logs.directory.is_dir() else None

    def _guard(self) -> None:
        self._reaper.guard([*(rank.pid for rank in self.running), *self._spare.pids])

    def _dismiss(self) -> None:
        self._spare.close()
        self._guard()


def _absolute(path: str | None) -> Path | None:
    return None if path is None else Path(path).absolute()
