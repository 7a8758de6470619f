"""One machine's ranks, from attempt to attempt, with their logs, their fork server and their snapshots."""

import math
import os
import signal
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from dtf import renames, rundir
from dtf.cluster.cores import count_cores
from dtf.cluster.hosts import list_some
from dtf.launch.agent.environment import rank_environments
from dtf.launch.agent.output import Console, LogFiles
from dtf.launch.agent.process import RankProcess
from dtf.launch.agent.reaper import Reaper, snapshot_folder
from dtf.launch.event_queue import EventQueue
from dtf.launch.messages import Event
from dtf.launch.plan import LaunchPlan, LocalResources
from dtf.launch.recovery import flight_records, heartbeat
from dtf.launch.recovery.fork_client import ForkServer
from dtf.launch.recovery.restarts import Failure
from dtf.launch.rendezvous.assignment import RankAssignment
from dtf.rpc.channel import SNAPSHOTS


class WorkerGroup:
    """Starts, signals and cleans up after this machine's ranks. It lasts for the whole launch, across restarts."""

    def __init__(
        self,
        plan: LaunchPlan,
        resources: LocalResources,
        assignment: RankAssignment,
        console: Console,
        events: EventQueue,
        stack: ExitStack,
    ) -> None:
        """`assignment` is from the machine's first rendezvous. `stack` closes what the group opens."""
        self._plan, self._resources, self._console, self._events = plan, resources, console, events
        self._run_dir = None if assignment.run_dir is None else Path(assignment.run_dir).absolute()
        log_dir = Path(plan.log_dir) if plan.log_dir else self._run_dir and self._run_dir / "logs"
        self.logs = stack.enter_context(closing(LogFiles(log_dir)))
        self._protect_live_logs()
        self._variables = {"DTF_CHANNEL": stack.enter_context(events.channel())}
        may_restart = plan.max_restarts != 0 or plan.is_elastic
        memory = stack.enter_context(snapshot_folder()) if may_restart else None
        if memory:
            self._variables[SNAPSHOTS] = memory
        self._reaper = stack.enter_context(closing(Reaper(memory)))
        wanted = plan.warm and may_restart and "PMI_FD" not in plan.env
        self._fork_server = ForkServer(plan.command, len(resources.local_ranks), wanted=wanted)
        stack.callback(self._close_fork_server)
        self._ranks: list[RankProcess] = []
        self.running: list[RankProcess] = []
        self._kill_at = math.inf
        #: The run directories that the ranks have claimed.
        self._directories: set[Path] = set()

    @property
    def has_finished(self) -> bool:
        return all(rank.has_succeeded for rank in self._ranks)

    def start(self, assignment: RankAssignment, attempt: int, variables: dict[str, str]) -> None:
        """Start the ranks of an attempt, with `variables` added to their environment."""
        self._ranks, self._kill_at = [], math.inf
        own = {**self._variables, **renames.for_restart(self._directories), **variables}
        if assignment.run_dir:
            own["DTF_RUN_DIR"] = str(Path(assignment.run_dir).absolute())
        for env in rank_environments(self._plan, self._resources, assignment, attempt, own):
            cores = self._resources.cores[int(env["LOCAL_RANK"])] if self._resources.cores else ()
            rank = RankProcess(self._plan, env, cores, self._console, self.logs, self._fork_server)
            self._ranks.append(rank)
            self.running.append(rank)
            self._update_reaper()
            rank.watch(lambda ended: self._events.put({"kind": "exited", "process": ended}))
        # Without cores to spare, its import of torch would hold up the ranks' own.
        if count_cores() > 2 * self._resources.local_size:
            self._fork_server.start_early(self._ranks[0].env)

    def rank(self, number: int) -> RankProcess | None:
        """The rank of that number, if it is running on this machine."""
        return next((rank for rank in self.running if rank.number == number), None)

    def handle(self, event: Event) -> None:
        """Act on a rank's message or its exit, and ignore other events."""
        match event["kind"]:
            case "exited":
                self.running.remove(event["process"])
                self._update_reaper()
            case "status":
                self._console.show_status(event["text"].encode(errors="replace"))
            case "directory" if _is_path(event["path"]) and _is_path(event["place"]):
                directory, place = Path(event["path"]), Path(event["place"])
                renames.follow(directory, place)
                if self._plan.log_dir is None:
                    self.logs.move(place / "logs", with_contents=not self._directories)
                self._directories.add(directory)
            case "refused" if not self._directories:
                self._protect_live_logs()
            case "startup" if rank := self.rank(event["rank"]):
                rank.has_resumed = True
                self._fork_server.register(event, rank.pid, rank.env)
            case "leaving" | "watching" | "heartbeat" | "preempted" | "paused" if rank := self.rank(event["rank"]):
                rank.handle(event)

    def save_flight_records(self) -> str:
        """On a hang: save the ranks' flight records, and say where they are and where the ranks are stuck."""
        numbers = [rank.number for rank in self.running if rank.has_heartbeat]
        channel, logs = self._variables["DTF_CHANNEL"], self.logs.directory
        ranks_in: dict[str, list[int]] = {}
        for number, collective in flight_records.collect(channel, numbers, logs, 3 * heartbeat.EVERY_S).items():
            ranks_in.setdefault(collective, []).append(number)
        sentences = [
            f"Rank {ranks[0]} waits in {name}." if len(ranks) == 1 else f"Ranks {list_some(ranks)} wait in {name}."
            for name, ranks in ranks_in.items()
            if name
        ]
        if ranks_in and logs is not None:
            sentences.append(f"The flight recorder is saved in {logs / flight_records.FOLDER}.")
        return " ".join(sentences)

    def signal(self, number: int, grace_s: float) -> None:
        """Send a signal to the running ranks. `tick` kills those that have not ended after `grace_s`."""
        for rank in self.running:
            rank.signal(number)
        self._kill_at = time.monotonic() + grace_s

    def postpone_kill(self, grace_s: float) -> None:
        """Give ranks that have had a signal at least `grace_s` from now."""
        self._kill_at = max(self._kill_at, time.monotonic() + grace_s)

    def tick(self) -> bool:
        """Keep the fork server running. Kill ranks whose grace period is over, and return whether any was."""
        if self._fork_server.tick():
            self._update_reaper()
        is_overdue = bool(self.running) and time.monotonic() >= self._kill_at
        if is_overdue:
            self.signal(signal.SIGKILL, 1.0)
        return is_overdue

    def finish_attempt(self, failure: Failure | None, *, is_clean: bool) -> bool:
        """After the ranks have ended. Returns whether the failure's own error is what stderr shows last."""
        self._console.show_status(b"")
        for rank in self._ranks if is_clean else ():
            rank.show("stderr", rank.errors.release())
        culprit = next((rank for rank in self._ranks if failure and rank.number == failure.rank), None)
        if failure is None or culprit is None or failure.hung:
            return False
        # A kill says nothing about the fork server, but an error that early may be its fault.
        is_error = failure.code != 128 + signal.SIGKILL and not failure.secondary
        if culprit.is_warm and not culprit.has_resumed and is_error:
            self._fork_server.disable("a rank that came from it failed before it had resumed")
        return not culprit.errors.held and self._console.last_speaker == culprit.number

    def clean_up(self) -> str | None:
        """Remove the run's directory if it is unused, and return where the logs are, if there are any."""
        if self._run_dir and not self._plan.run_dir:
            for folder in (self._run_dir / "logs", self._run_dir):
                with suppress(OSError):  # Only if empty, as when the script named a directory of its own.
                    folder.rmdir()
        return str(self.logs.directory) if self.logs.directory and self.logs.directory.is_dir() else None

    def _protect_live_logs(self) -> None:
        """A launch into the directory of a live run will be refused, and must leave that run's logs alone."""
        if self._run_dir and rundir.is_locked(self._run_dir):
            self.logs.stop()

    def _update_reaper(self) -> None:
        self._reaper.watch([*(rank.pid for rank in self.running), *self._fork_server.pids])

    def _close_fork_server(self) -> None:
        self._fork_server.close()
        self._update_reaper()


def _is_path(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False
