"""This machine's part of one attempt at a job: get its files, run it in the sandbox, and send what it wrote."""

import errno
import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from posixpath import basename
from typing import Literal

from dtf.cluster.hosts import list_some
from dtf.errors import DtfError
from dtf.launch.plan import LaunchPlan
from dtf.launch.rendezvous.assignment import held_port
from dtf.log import get_logger
from dtf.pool import transfer
from dtf.pool.connection import Refused, Unreachable
from dtf.pool.protocol.base import JOB_DIRECTORY, Stage
from dtf.pool.protocol.workers import Ending, Order, TaskReport
from dtf.pool.trees import Tree
from dtf.pool.worker.cache import remove, unlock
from dtf.pool.worker.cancellation import CancellationToken, Stopped
from dtf.pool.worker.checkpoints import own_part, stored_checkpoints
from dtf.pool.worker.context import WorkerContext
from dtf.pool.worker.installer import Installer
from dtf.pool.worker.jobdir import RENAMED, JobDirectory
from dtf.pool.worker.log_shipper import LogShipper
from dtf.pool.worker.messages import Rendezvous, RunRequest
from dtf.pool.worker.mounts import SandboxSpec
from dtf.pool.worker.outbox import Outbox
from dtf.pool.worker.relay import Relay
from dtf.pool.worker.sandbox_process import SandboxProcess
from dtf.pool.worker.share_collector import ShareCollector
from dtf.pool.worker.share_uploader import ShareUploader
from dtf.pool.worker.uploader import Uploader
from dtf.rpc.channel import CHECKPOINT_EVERY_S, ISLAND_SETUP, LENT_BYTES, METRICS_COPY, POOL_JOB, POOL_SHARES
from dtf.rpc.island import IslandSetup
from dtf.units import format_size

_CHECKPOINT_EVERY_S = 30
_JOIN_S = 60
#: A stopped job is killed this long after its own time to save.
_GRACE_S = 10
#: Ranks that wait in a round that will never close are killed after this long.
_STRANDED_S = 2
#: In the job's /tmp.
_RELAY, _METRICS = ".dtf-rounds", ".dtf-metrics"
_NO_ROOM = (413, 507)
#: How long a job's last files wait for the worker's own disk. After that, the job goes on from its last upload.
_FAULT_PATIENCE_S = 600

log = get_logger()


class Task:
    """Runs one order in a thread of its own. The worker replaces `order` whenever the server sends a newer one."""

    def __init__(self, order: Order, context: WorkerContext) -> None:
        self.order, self._context = order, context
        self.folder = context.cache.tasks / order.id
        #: Holds the copies of the job's files that are uploaded.
        self.outbox = self.folder / "outbox"
        self.cancellation = CancellationToken()
        #: The sum of its GPUs' readings while it runs, and their number.
        self.utilization = 0.0, 0
        self._stage: Stage = "preparing"
        self._doing: str | None = None
        self._port: int | None = None
        self._ending: Ending | None = None
        self._is_discarded = False
        announce = partial(self._enter, "preparing")
        self._installer = Installer(context, self.folder / "install", self.cancellation, announce)
        self._connection = context.connection.until(lambda waited_s: self._is_discarded or context.gives_up(waited_s))
        self.thread = threading.Thread(target=self._run, daemon=True)

    @property
    def written(self) -> list[Path]:
        """The job's own files on the disk. Its data is the cache's."""
        return [*(self.folder / part for part in ("job", "tmp", "log")), *self._installer.written]

    def report(self) -> TaskReport:
        """The task's state, for the worker's next report."""
        total, count = self.utilization
        mean = round(total / count) if count else None
        return TaskReport(
            id=self.order.id,
            stage=self._stage,
            doing=self._doing,
            port=self._port,
            ending=self._ending,
            gpu_utilization=mean,
        )

    def stop(self, cause: Ending, patience_s: float | None = None) -> None:
        """Ask the job to save and exit. It is killed after `patience_s` or its shutdown timeout, whichever is less."""
        own_s = self.order.work.launch.shutdown_timeout_s + _GRACE_S
        self.cancellation.cancel(cause, own_s if patience_s is None else min(own_s, patience_s))

    def discard(self) -> None:
        """Kill the job at once and upload nothing, as the server has given the task up."""
        self._is_discarded = True
        self.stop(Ending(how="lost"), 0)

    def _run(self) -> None:
        order, hostname = self.order, self._context.sandbox.hostname
        ranks = len(order.devices)
        log.info("Job %s (%s, from %s): %d rank(s) on %s.", order.job, order.name, order.user, ranks, hostname)
        try:
            with ExitStack() as stack:
                stack.callback(remove, self.folder)
                (self.folder / "tmp").mkdir(parents=True)
                files = self.folder / "log", self.folder / "tmp" / _METRICS
                shipper = LogShipper(self._connection, lambda: self.order, *files, self._context.news_s)
                ending = self._work(stack.enter_context(closing(shipper)), stack)
        except (Stopped, Unreachable):
            ending = self.cancellation.cause or Ending(how="lost")
        except DtfError as error:  # A job that has run elsewhere is not the one at fault.
            how: Literal["unfit", "failed"] = "unfit" if order.restore else "failed"
            ending = self.cancellation.cause or Ending(how=how, text=str(error), is_transient=how == "unfit")
        except Exception as error:  # The worker must outlive whatever a job does.
            log.warning("Job %s cannot run here now.", order.job, exc_info=not isinstance(error, OSError))
            text = getattr(error, "strerror", None) or repr(error)
            ending = self.cancellation.cause or Ending(how="unfit", text=f"{text:.300}.", is_transient=True)
        with suppress(OSError):
            self._context.refresh_devices()  # Or the devices would be reported free with their memory still taken.
        self._ending = ending
        self._enter("ended")
        words = {"finished": "finished", "failed": "failed", "lost": "an attempt that was given up has ended"}
        log.info("Job %s: %s on %s.", order.job, words.get(ending.how, "stopped"), hostname)

    def _work(self, shipper: LogShipper, stack: ExitStack) -> Ending:
        """Download, install, wait for the other machines, run the job, and upload what it wrote."""
        order, context, work = self.order, self._context, self.order.work
        connection = context.connection.until(lambda _: self.cancellation.cause is not None)
        code = transfer.get_tree(connection, work.code)
        data = [transfer.get_tree(connection, entry.tree) for entry in work.data]
        restored = transfer.get_tree(connection, order.restore) if order.restore else Tree(bundles=[])
        stack.enter_context(context.cache.pinning({bundle.key for tree in data for bundle in tree.bundles}))
        job, restored_paths, mounted = self.folder / "job", set(restored.paths), []
        collector = None
        if order.shares:
            checkpoints = stored_checkpoints(connection, restored)
            collector = ShareCollector(self._connection, order.id, restored, checkpoints, shipper.note)
            restored = own_part(restored, checkpoints, order.shares)
        # The job gets copies of these, so the cache may then drop its own.
        with context.cache.pinning({bundle.key for tree in (code, restored) for bundle in tree.bundles}):
            context.cache.fetch(connection, [code, restored, *data], self._progress("downloading", stops=True))
            environment = self._install(code, shipper, stack)
            job.mkdir()
            context.cache.place(restored, job)
            context.cache.place(code, job, skip=restored_paths)
        for name in work.folders:
            with suppress(FileExistsError, NotADirectoryError):
                (job / name).mkdir(parents=True)
        for index, (tree, entry) in enumerate(zip(data, work.data, strict=True)):
            context.cache.place(tree, folder := self.folder / "data" / str(index), link=True)
            mounted.append((folder / basename(entry.path), entry.path, entry.aliases))
        own = restored_paths if order.node == 0 else set()
        data_paths = {entry.path for entry in work.data}
        outbox = Outbox(job, self.outbox, data=data_paths, restored=own, has_shares=order.shares is not None)
        relay = None
        if order.island and order.node == 0:
            stop = partial(self.stop, patience_s=_STRANDED_S)
            root = context.sandbox.path(job, JOB_DIRECTORY)
            relay = Relay(context.connection, order, self.folder / "tmp" / _RELAY, root, shipper.note, stop)
            stack.callback(relay.close)
        uploader: Uploader | ShareUploader
        if order.shares and order.node > 0:
            directory = JobDirectory(job, data_paths)
            uploader = ShareUploader(self._connection, lambda: self.order, directory, outbox, shipper)
        else:
            uploader = Uploader(self._connection, lambda: self.order, outbox, shipper, relay, collector)
        stack.callback(uploader.stop)
        with ExitStack() as devices:
            for device in sorted(order.devices):  # A discarded task may not have ended yet.
                self.cancellation.wait_for(lambda: context.locks[device].acquire(blocking=False))  # noqa: B023
                devices.callback(context.locks[device].release)
            with held_port(None) as self._port:
                self._enter("ready")
                self.cancellation.wait_for(lambda: self.order.go)
            self._enter("running")
            if order.node == 0 or order.shares:
                uploader.start()
            ending = self._train(environment, mounted, shipper)
        cut_at = None if ending.how == "finished" else time.time()
        if ending.how in ("failed", "broken") and self._is_for_lack_of_space(ending.text):
            ending = Ending(how="broken", text=f"its disk was full: {ending.text:.1000}", is_transient=True)
        uploader.stop()
        if not self._is_discarded:
            self._upload_last_files(ending, cut_at, outbox, uploader, shipper)
        return ending

    def _upload_last_files(
        self,
        ending: Ending,
        cut_at: float | None,
        outbox: Outbox,
        uploader: Uploader | ShareUploader,
        shipper: LogShipper,
    ) -> None:
        is_last = ending.how in ("finished", "failed") or self.order.is_cancelled
        with suppress(OSError):  # What stays locked is then named in the log.
            unlock(self.folder / "job")
        self._retry_while_disk_is_full(partial(outbox.finish, cut_at=cut_at, every_checkpoint=is_last), shipper)
        if outbox.left_out:
            names = list_some(outbox.left_out, 100)
            shipper.note(f"These links, special files and half-written files are not kept: {names}.")
        if any(path.startswith(f"{RENAMED}/") for path in outbox.files):
            shipper.note(f"Files whose paths are too long, not UTF-8 or in a .git are under {RENAMED}/.")
        if uploader.is_wanted:
            progress = self._progress("uploading", stops=False)
            self._retry_while_disk_is_full(partial(uploader.send, progress, ending), shipper)

    def _install(self, code: Tree, shipper: LogShipper, stack: ExitStack) -> Path | None:
        try:
            return self._installer.environment(self.order, code, shipper, stack)
        except DtfError as error:
            if self._is_for_lack_of_space(str(error)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
        finally:
            remove(self.folder / "install")

    def _is_for_lack_of_space(self, failure: str) -> bool:
        """The error may not name the cause, and the disk may have room again, so either sign counts."""
        is_named = any(os.strerror(code) in failure for code in (errno.ENOSPC, errno.EDQUOT))
        is_shared_memory = "/dev/shm" in failure or "</torch_" in failure  # As when a DataLoader's workers fill it.
        return (is_named and not is_shared_memory) or self._context.cache.is_disk_full

    def _train(self, environment: Path | None, data: list[tuple[Path, str, list[str]]], shipper: LogShipper) -> Ending:
        order, context, launch = self.order, self._context, self.order.work.launch
        variables = {"OMP_NUM_THREADS": str(context.threads), CHECKPOINT_EVERY_S: str(_CHECKPOINT_EVERY_S)}
        tmp = context.sandbox.path(self.folder / "tmp", "/tmp")
        variables |= {POOL_JOB: order.job, METRICS_COPY: f"{tmp}/{_METRICS}"}
        if allowed := context.lent.allowed_bytes(len(order.devices)):
            variables[LENT_BYTES] = str(allowed)
        if order.shares:
            variables[POOL_SHARES] = "1"
        if island := order.island:
            setup = IslandSetup(island.log, island.seat, island.founders, f"{tmp}/{_RELAY}")
            variables[ISLAND_SETUP] = json.dumps(setup)
        gpus = order.devices if context.lent.kind == "gpu" else []
        spec = SandboxSpec(self.folder, context.has_network, gpus, environment, data=data, variables=variables)
        rendezvous = None
        if order.meeting and order.nodes > 1:
            rendezvous = Rendezvous(host=str(order.meeting.host), port=order.meeting.port, secret=order.meeting.secret)
        plan = LaunchPlan(
            **launch.model_dump(exclude={"env"}),
            env=launch.env,  # Never the default, which is the worker's own and holds its token.
            program="",  # Only the sandbox can resolve the command.
            job_id=order.job,
            per_node=len(order.devices),
            nodes=order.nodes,
            node_rank=order.node,
            local_addr=context.address if order.nodes > 1 else None,
            join_timeout_s=_JOIN_S,
        )
        request = RunRequest(asdict(plan), rendezvous, context.has_network)
        return self.cancellation.follow(SandboxProcess(context.sandbox, spec, request, shipper.log))

    def _retry_while_disk_is_full(self, action: Callable[[], None], shipper: LogShipper) -> None:
        """Repeat a step in saving the job's last files, which may be the work of weeks, while a disk is in the way."""
        logged, give_up_at = None, time.monotonic() + _FAULT_PATIENCE_S
        while True:
            try:
                action()
                return
            except Refused as refusal:
                if refusal.status not in _NO_ROOM or self.cancellation.cause:
                    raise
                why, doing = str(refusal), "waiting for room on the server"
            except OSError as error:
                if time.monotonic() > give_up_at or self.cancellation.cause:
                    raise
                why, doing = f"{error.strerror}.", "waiting for its own disk"
            if logged != (logged := why):
                shipper.note(f"The job's files wait on {self._context.sandbox.hostname}. {why}")
            self._enter("running", doing)
            until = time.monotonic() + 5
            self.cancellation.wait_for(lambda: time.monotonic() > until)  # noqa: B023

    def _progress(self, verb: str, *, stops: bool) -> transfer.Progress:
        def note(done: int, total: int) -> None:
            if self._is_discarded or (stops and self.cancellation.cause):
                raise Stopped
            self._doing = f"{verb} ({format_size(done)} of {format_size(total)})"

        return note

    def _enter(self, stage: Stage, doing: str | None = None) -> None:
        self._stage, self._doing = stage, doing
        self._context.report_soon()
