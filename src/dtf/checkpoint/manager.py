"""Decides when to save a checkpoint, has it written, and finds the one to resume from."""

import math
import os
import secrets
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from dtf import renames, rundir
from dtf.checkpoint import copies, preemption
from dtf.checkpoint.destination import Destination
from dtf.checkpoint.format.manifest import Manifest
from dtf.checkpoint.origin import ChosenCheckpoint, Origin, choose, with_abandoned
from dtf.checkpoint.save import Snapshot
from dtf.checkpoint.save_policy import DISK_EVERY_S, Place, SavePolicy
from dtf.checkpoint.search import ResumePoint, open_chosen, search
from dtf.checkpoint.shares import volumes
from dtf.checkpoint.shares.plan import Copies
from dtf.checkpoint.shares.together import on_all_ranks
from dtf.checkpoint.storage.base import CheckpointStorage, is_manifest_of
from dtf.checkpoint.storage.fence import Superseded
from dtf.checkpoint.storage.local import LocalStorage, MemoryStorage
from dtf.checkpoint.storage.pool import PoolStorage
from dtf.checkpoint.storage.remote import RemoteStorage
from dtf.checkpoint.writer import AsyncWriter
from dtf.cluster.hosts import list_some
from dtf.cluster.placement import whole_number
from dtf.errors import DiskFull, DtfError, UsageError, require_int
from dtf.launch.recovery import reports
from dtf.log import get_logger
from dtf.metrics.history import bad_steps
from dtf.rpc import control
from dtf.rpc.channel import CHECKPOINT_EVERY_S, ELASTIC, POOL_JOB, POOL_SHARES, send_to_supervisor_and_wait

#: The key of the training loop's own state, within a rank's state.
LOOP = "dtf"

#: The directories that this process has resumed from.
_resumed: set[Path] = set()
#: By directory: the origins after a rollback, for a script's later runs there, until a checkpoint lists them.
_rollbacks: dict[Path, list[Origin]] = {}
#: In the run's directory: a chosen checkpoint from object storage, while it is being loaded.
_DOWNLOAD = ".resume-from"
_SEARCH = "the search for a checkpoint"

log = get_logger()


class StepDecision(NamedTuple):
    """What the ranks have agreed on at the end of a step."""

    #: Whether any rank has asked to stop.
    stop: bool
    #: The signal that any rank has received, or 0.
    signal: int
    #: Where a save is due, if one is.
    place: Place | None
    has_bad_loss: bool


class CheckpointManager:
    """The checkpoints of one run, whatever framework's state they hold.

    Every rank makes one and calls its methods in the same order, unless a method says otherwise. To resume, call
    `find_newest`, load the result and call `note_resumed`. Between `start_loop` and `finish_loop`, call `end_step`
    after each step. To save, call `join`. If the step `needs_saving`, plan for its `placement` and call `write`. Then
    call `note_saved`.
    """

    def __init__(
        self,
        framework: str,
        directory: str | os.PathLike[str] | None,
        every: int | None,
        keep: int | None,
        *,
        is_restartable: bool = True,
        chosen: ChosenCheckpoint | None = None,
    ) -> None:
        #: The checkpoint of `resume_from`. Only a caller that gives it can begin parts of the run anew.
        self.chosen = chosen or choose(None, ())
        if self.chosen and self.chosen.fresh and not chosen:
            raise UsageError("--fresh works only with dtf.Run for torch. Leave it out.")
        #: Set if the run has started from that checkpoint just now.
        self.origin: Origin | None = None
        #: All chosen checkpoints that the run has started from so far.
        self.origins: list[Origin] = []
        self._job, self._framework = control.current(), framework
        self._is_restartable = is_restartable
        keep = None if keep is None else require_int("keep", keep)
        every = None if every is None else require_int("every", every)
        #: The path that the run's directory had at the start, by which the job knows it.
        self.initial_directory = rundir.claim(directory, "checkpoints")
        self.storage: CheckpointStorage = LocalStorage(self.initial_directory / "checkpoints", keep)
        self._url = ""
        if rundir.is_url(directory):
            self._url = rundir.without_password(directory)
            self.storage = remote = RemoteStorage(directory, self.initial_directory, keep)
            self._job.run_on_rank_0("the choice of the run's directory", remote.require_package)
        elif POOL_SHARES in os.environ:
            self.storage = PoolStorage(self.initial_directory / "checkpoints", keep)
        #: Whether hosts that share no file system keep copies of each other's files. A pool's server has those.
        self._keeps_copies = not self._url and POOL_SHARES not in os.environ
        self._memory = MemoryStorage(self.initial_directory, os.environ)
        self._name = os.path.relpath(self.initial_directory)  # Each machine may have its own home.
        on_disk, in_memory = volumes.probe(self._job, [renames.pinned(self.initial_directory), self._memory.root])
        if POOL_JOB in os.environ and self._keeps_copies:  # Of an island in rounds, only the first worker uploads.
            on_disk = on_disk.only_first()
        self._disk = Destination(self.storage, on_disk, self._job.rank)
        run_id = secrets.token_hex(8)  # Only rank 0's gets into manifests.
        self._writer = AsyncWriter(self._disk, self._name, run_id)
        self._snapshots = AsyncWriter(Destination(self._memory, in_memory, self._job.rank), self._name, run_id)
        self._is_elastic = ELASTIC in os.environ
        #: The last step that this process has saved durably, or has resumed from durable storage.
        self.saved_step: int | None = None
        now = time.monotonic()
        every_s = whole_number(os.environ, CHECKPOINT_EVERY_S) or DISK_EVERY_S
        self.save_policy = SavePolicy(every, now, -math.inf if self._is_elastic else now, every_s)
        self._has_stepped = self._is_in_loop = False
        self._pending = preemption.PendingSignal()
        self._loop_contexts = ExitStack()

    @property
    def directory(self) -> Path:
        """The run's directory on this machine, even if the checkpoints go to object storage."""
        return renames.locate(self.initial_directory)

    @property
    def label(self) -> str:
        """The run's directory or URL, as messages show it."""
        return self._url or str(self.directory)

    @property
    def fresh(self) -> list[str]:
        """The parts of the run that this resume begins anew."""
        return self.origin["fresh"] if self.origin else []

    def start_loop(self) -> None:
        """Become the run's only writer, hold back signals, and have this rank watched for hangs."""
        self._job.run_on_rank_0("the start of the loop", self.storage.claim)
        self._pending = self._loop_contexts.enter_context(preemption.watching())
        self._has_stepped, self._is_in_loop = False, True
        self._loop_contexts.callback(setattr, self, "_is_in_loop", False)
        self._loop_contexts.enter_context(reports.watching())

    def finish_loop(self, wait: Callable[[], None]) -> None:
        """End a loop that has raised nothing. `wait` waits for the last checkpoint, with signals still held back."""
        with self._loop_contexts:
            wait()
            self.gather_on_first_host()
            if self._snapshots.destination.manages and self._memory.last_step() <= (self.saved_step or 0):
                self._memory.clear()  # A script may go on to many more runs.

    def abort_loop(self, *exception: Any) -> None:
        """End a loop with the arguments of `__exit__`. Only this rank may have raised, so no other is waited for."""
        self.join()
        self._loop_contexts.__exit__(*exception)

    def wait(self) -> None:
        """Return once the last checkpoint is safely on disk; raise if it could not be written."""
        self.join()
        self._job.run_on_rank_0("the wait for a checkpoint", self._writer.raise_error)
        if not self._is_in_loop:  # A plain loop without `with` may end here.
            self.gather_on_first_host()

    def steps(self) -> list[int]:
        """The steps of which any host has a checkpoint."""
        listed = on_all_ranks(self._job, _SEARCH, lambda: self.storage.steps() if self._disk.manages else [])
        return sorted(set().union(*listed))

    def gather_on_first_host(self) -> None:
        """Where the hosts share no file system, make the newest checkpoint and the best one whole on rank 0's host."""
        if self._disk.is_spread and self._keeps_copies:
            steps = self.steps()
            best = [step for step in self.storage.best_steps if step in steps]
            for step in sorted({*steps[-1:], *best[-1:]}, reverse=True):
                copies.gather_on_first_host(self._disk, step)

    def save_and_wait(self, save: Callable[[], None], *, is_patient: bool) -> None:
        """Call `save` and wait. With `is_patient` a full disk is waited out, as the trained model is nowhere else."""
        patience_s = control.patience_s() if is_patient else 0
        deadline, pause_s = time.monotonic() + patience_s, 1
        while True:
            try:
                save()
                return self.wait()
            except DiskFull:
                if self._job.gather_and_broadcast(
                    "the wait for room", bool(self._pending.signal) or time.monotonic() > deadline, any
                ):
                    raise
            if pause_s == 1:
                log.warning("Free some space within %d minutes, and nothing is lost.", math.ceil(patience_s / 60))
            for _ in range(pause_s):
                reports.heartbeat.note_progress()
                time.sleep(0 if self._pending.signal else 1)
            self.saved_step, pause_s = None, min(2 * pause_s, 60)

    def join(self) -> None:
        """Wait for this rank's background writes, whether or not they succeed."""
        for writer in (self._writer, self._snapshots):
            writer.join()

    def end_step(self, step: int, *, stop: bool, is_saver: bool) -> StepDecision:
        """Agree among the ranks on what to do after `step` steps. No save is due unless this job `is_saver`."""

        def decide(votes: list[Any]) -> StepDecision:
            if fatal := self._writer.fatal or self._snapshots.fatal:
                raise fatal
            self.storage.require_directory()
            if not self._has_stepped:
                self._has_stepped = True
                send_to_supervisor_and_wait({"kind": "stepped"})
            is_busy = self._writer.is_busy or self._snapshots.is_busy
            cost_s = None if is_busy or self._snapshots.error or not self._memory.root else self._snapshots.cost_s
            due = self.save_policy.due(step, time.monotonic(), self._writer.cost_s, cost_s)
            stops, signals = zip(*votes, strict=True)
            return StepDecision(any(stops), max(signals), due if is_saver else None, bool(bad_steps()))

        reports.heartbeat.note_step(step)
        vote = [stop, self._pending.signal]
        return StepDecision(*self._job.gather_and_broadcast(f"the end of step {step - 1}", vote, decide))

    def exit_after_signal(self, step: int, signalled: int, announcement: str | None) -> NoReturn:
        """End the script, so that code after the loop never takes a half-trained model for a finished one.

        `announcement` begins the log line, as "Stopped" does. With None, nothing is logged.
        """
        self.gather_on_first_host()
        self._pending.signal = 0
        send_to_supervisor_and_wait({"kind": "preempted", "rank": self._job.rank, "signal": signalled})
        if announcement:
            name = signal.Signals(signalled).name
            log.warning("%s by %s after saving step %d in %s.", announcement, name, step, self.label)
        raise SystemExit(128 + signalled)

    def find_newest(self) -> ResumePoint | None:
        """The checkpoint to resume from; None for a new run."""
        self.join()
        if self.initial_directory in _resumed:  # The script may have emptied the directory since.
            self._clear_snapshots()
        _resumed.add(self.initial_directory)
        on_all_ranks(self._job, _SEARCH, lambda: self.storage.prepare() if self._disk.manages else None)
        found = newest = search(self._disk, self._snapshots.destination)
        if newest and newest.is_durable and self._disk.is_spread:
            self._require_same_run(newest)
        if self.chosen:
            found = self._unless_gone_on(self.chosen, newest)
        self._take_origins(found, newest)
        if found is None:
            log.info("Starting a new run in %s.", self.label)
            reports.resumed(self._name, 0, is_durable=True, is_restartable=self._is_restartable)
        elif (theirs := found.state["values"].get("framework", "torch")) != self._framework:
            where = found.origin["name"] if found.origin else self.label
            raise UsageError(f"{where} holds a run of {theirs}, not of {self._framework}. Use another directory.")
        return found

    def _require_same_run(self, found: ResumePoint) -> None:
        """Refuse a checkpoint from before any host's rollback, or of another run than that on the first host."""

        def describe_newest() -> list[Any] | None:
            for step in reversed(self.storage.steps() if self._disk.manages else []):
                if is_manifest_of(step, text := self.storage.read_manifest(step)):
                    state = Manifest.parse(text, self.label_of(step)).state
                    return [step, state.get("run"), sorted(_origins_in(state))]
            return None

        hosts = self._disk.volumes.hosts
        for rank, newest in enumerate(on_all_ranks(self._job, _SEARCH, describe_newest)):
            if newest is None or rank in found.found_by:
                continue
            step, run, origins = newest
            if run == found.state.get("run"):
                is_refused = step <= found.step and not _origins_in(found.state).issuperset(origins)
            else:  # Any host of an elastic job may be the first, also a newcomer with the leftover of an earlier run.
                is_refused = rank == 0 and not self._is_elastic
            if is_refused:
                others = list_some([hosts[other] for other in found.found_by])
                raise UsageError(
                    f"{self.label} holds one run on {hosts[rank]}, at step {step}, and another on {others}, at step "
                    f"{found.step}. Move the directory away on the hosts whose run is not to go on."
                )

    def _clear_snapshots(self) -> None:
        if self._snapshots.destination.manages:
            self._memory.clear()

    def _unless_gone_on(self, chosen: ChosenCheckpoint, newest: ResumePoint | None) -> ResumePoint:
        """The chosen checkpoint, or the directory's `newest` if that has gone on from the chosen one."""
        if newest and self._job.run_on_rank_0(_SEARCH, lambda: chosen.is_among(newest.state.get("origins", ()))):
            log.info(
                "The run has gone on from %s already. To start from there again, use a new directory.", chosen.label
            )
            return newest
        found = open_chosen(chosen, self._disk, self.directory / _DOWNLOAD)

        def check() -> None:
            is_own = found.is_durable
            if newest and not is_own:
                raise UsageError(
                    f"{self.label} holds a run that has not gone on from {chosen.label}. Name a new directory for a "
                    "branch, or one of this run's step- folders for a rollback."
                )
            if is_own and chosen.run_dir and (self._url or Path(chosen.run_dir).resolve() != self.directory.resolve()):
                raise UsageError(
                    f"--resume-from would roll back {self.label}, which the script gives as directory=, but --run-dir "
                    f"is {chosen.run_dir}. For a branch, change directory=. For a rollback, leave out --run-dir or "
                    "name the same folder, or give resume_from= in the script."
                )

        self._job.run_on_rank_0(_SEARCH, check)
        return found

    def _take_origins(self, found: ResumePoint | None, newest: ResumePoint | None) -> None:
        """Have each later checkpoint list what the run has gone on from. `newest` is what the directory held."""
        recorded = self._job.run_on_rank_0(_SEARCH, self.storage.last_rollback) if newest else []
        self.origins = list(found.state.get("origins", ())) if found else []
        self.origin = found.origin if found else None
        pending = _rollbacks.pop(self.initial_directory, [])
        if found and found.origin:
            earlier = [*newest.state.get("origins", ()), *recorded] if newest else []
            self.origins, recorded = with_abandoned([*self.origins, found.origin], earlier), []
        elif found and pending and found.step == pending[-1]["step"] and not pending[-1]["fresh"]:
            self.origins = _rollbacks[self.initial_directory] = pending
        for writer in (self._writer, self._snapshots):
            writer.origins = self.origins
            if found and (found.is_durable or not found.origin):  # A branch is a new run.
                writer.run_id = found.state.get("run")
        self.storage.kept_through = max((origin["step"] for origin in self.origins[-1:] + recorded[-1:]), default=-1)

    def _start_from(self, origin: Origin, *, is_rollback: bool) -> None:
        """Once the chosen checkpoint has been accepted and loaded: set aside whatever came after it."""
        self._clear_snapshots()
        if self._disk.manages_local:
            shutil.rmtree(self.directory / _DOWNLOAD, ignore_errors=True)
        fresh = f", with fresh {' and '.join(origin['fresh'])}" if origin["fresh"] else ""
        log.info("%s %s%s.", "Rolling back to" if is_rollback else "Branching from", origin["name"], fresh)
        if is_rollback:
            _rollbacks[self.initial_directory] = self.origins

            def roll_back() -> list[str]:
                return self.storage.roll_back(self.origins) if self._disk.manages else []

            if names := on_all_ranks(self._job, "the rollback", roll_back)[0]:
                log.info("What came after it is kept as %s.", ", ".join(names))

    def label_of(self, step: int) -> str:
        """The path or URL of a step's checkpoint, as messages show it."""
        return f"{self.label}/checkpoints/{self.storage.path(step).name}"

    def note_resumed(self, found: ResumePoint) -> None:
        """Log and report that a checkpoint has been loaded, and restore any copies of it that a lost host had."""
        ranks, hosts = len(found.state["values"]["ranks"]), self._disk.volumes.hosts
        origin = f", saved by {ranks} rank(s)" if ranks != self._job.size else ""
        if found.origin:
            self._start_from(found.origin, is_rollback=found.is_durable)
        elif 0 not in found.found_by:
            origin += f", from {hosts[found.found_by[0]]}"
        log.info("Resuming %s at step %d%s.", self.label, found.step, origin)
        if not found.origin:
            if found.is_durable and 0 not in found.found_by:
                log.warning("%s lacks that checkpoint. To begin a new run instead, name another directory.", hosts[0])
            writer = self._writer if found.is_durable else self._snapshots
            writer.note_resumed(found.files)
            if writer.destination.is_spread and found.is_durable and not self._keeps_copies:
                copies.restore_manifests(writer.destination, found)
            elif writer.destination.is_spread and copies.restore_second_copies(writer.destination, found):
                self.save_policy.is_overdue = self._disk.is_spread and not found.is_durable
        self.saved_step = found.step if found.is_durable else None
        if self.saved_step is None:  # Else frequent restarts would put the disk off for ever.
            self.save_policy.on_disk_at = -math.inf
        reports.resumed(self._name, found.step, is_durable=found.is_durable, is_restartable=self._is_restartable)

    def needs_saving(self, step: int) -> bool:
        """Whether that step has no checkpoint yet. Raise if a later step has one, or if no save can succeed."""

        def is_due(failures: list[str | None]) -> bool:
            # A rank that gave up waiting in an earlier save is out of step, and rank 0 need not have noticed.
            if failure := next(filter(None, failures), None):
                raise DtfError(failure)
            newest = self.storage.last_step()
            if newest == step == self.saved_step:
                log.info("Step %d is saved already; that checkpoint stays as it is.", step)
            elif newest >= step:
                raise UsageError(
                    f"{self.storage.label} has a checkpoint of step {newest}, so one of step {step} would never "
                    "be used. Call resume() and count on from its result, or use another directory."
                )
            return newest < step

        fatal = self._writer.fatal or self._snapshots.fatal
        own = str(fatal) if fatal and not isinstance(fatal, Superseded) else None
        return bool(self._job.gather_and_broadcast("a checkpoint", own, is_due))

    def placement(self, place: Place, *, is_last: bool) -> tuple[volumes.Volumes, Copies]:
        """The volumes that a save goes to, and which of them keep each file. `is_last` if the loop ends with it."""
        if place == "memory":  # So that a restart on the same hosts finds all that it needs there.
            return self._snapshots.destination.volumes, "holders"
        if not self._keeps_copies:
            return self._disk.volumes, "none"
        if self._is_elastic:  # Any number of hosts may leave.
            return self._disk.volumes, "holders"
        return self._disk.volumes, "first" if is_last or not self._is_in_loop else "partner"

    def write(self, step: int, snapshot: Snapshot, place: Place, taken_at: float, *, wait: bool = False) -> None:
        """Start to write a snapshot in the background. `taken_at` is when the save began, by `time.monotonic`."""
        writer = self._writer if place == "disk" else self._snapshots
        if place == "disk" and isinstance(self.storage, PoolStorage):
            self.storage.choose_held(step, is_last=wait)
        writer.start(step, snapshot, taken_at)
        if wait:
            writer.join()

    def last_saved_step(self) -> int:
        """On rank 0: the newest checkpoint's step, once any write in progress has ended; -1 if there is none."""
        self._writer.join()
        return self.storage.last_step()

    def note_saved(self, step: int, place: Place) -> None:
        """Restart the timers of the save policy."""
        self.save_policy.in_memory_at = time.monotonic()
        if place == "disk":
            self.saved_step, self.save_policy.on_disk_at = step, time.monotonic()
            self.save_policy.is_overdue = False
        reports.heartbeat.step = step


def _origins_in(state: dict[str, Any]) -> set[str]:
    """The hashes of the chosen checkpoints that a manifest's `state` lists."""
    return {origin["sha256"] for origin in state.get("origins", ())}
