"""This machine's part of one attempt at a job: get its files, run it in the sandbox, and send what it wrote."""

import json
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from posixpath import basename

from dtf.cluster.hosts import list_some
from dtf.errors import DtfError
from dtf.launch.seats import held_port
from dtf.link.channel import CHECKPOINT_EVERY_S, LENT_BYTES, METRICS_COPY, POOL_JOB
from dtf.link.rounds import ISLAND_SETUP, IslandSetup
from dtf.log import get_logger
from dtf.pool import transfer
from dtf.pool.connection import Refused, Unreachable
from dtf.pool.protocol.base import JOB_DIRECTORY, Stage
from dtf.pool.protocol.workers import Ending, Order, TaskReport
from dtf.pool.trees import Tree
from dtf.pool.worker.cache import remove
from dtf.pool.worker.context import WorkerContext
from dtf.pool.worker.courier import Newsfeed, Uploader
from dtf.pool.worker.installer import Installer
from dtf.pool.worker.leash import Leash, Stopped
from dtf.pool.worker.outbox import Outbox
from dtf.pool.worker.relay import Relay
from dtf.pool.worker.sandboxed import SandboxProcess
from dtf.pool.worker.view import SandboxSpec
from dtf.units import format_size

_CHECKPOINT_EVERY_S = 30
#: Beyond the job's own time to save.
_GRACE_S = 10
#: For ranks that wait in a round that will never close.
_STRANDED_S = 2
#: In the job's /tmp.
_RELAY, _METRICS = ".dtf-rounds", ".dtf-metrics"
_NO_ROOM = (413, 507)

log = get_logger()


class Task:
    def __init__(self, order: Order, context: WorkerContext) -> None:
        self.order, self._context = order, context
        self.folder = context.cache.tasks / order.id
        self.leash = Leash()
        #: The sum of its GPUs' readings while it runs, and their number.
        self.utilization = [0.0, 0]
        self._stage: Stage = "preparing"
        self._doing: str | None = None
        self._port: int | None = None
        self._ending: Ending | None = None
        self._is_void = False
        self._installer = Installer(context, self.folder / "install", self.leash, partial(self._enter, "preparing"))
        self._connection = context.connection.until(lambda waited_s: self._is_void or context.gives_up(waited_s))
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    @property
    def written(self) -> list[Path]:
        """All of its own on the disk. Its data is the cache's."""
        return [*(self.folder / part for part in ("job", "tmp", "log", "outbox")), *self._installer.written]

    def report(self) -> TaskReport:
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
        """The job gets `patience_s` to save, or its own time if that is less."""
        own_s = self.order.work.launch.shutdown_timeout_s + _GRACE_S
        self.leash.pull(cause, own_s if patience_s is None else min(own_s, patience_s))

    def discard(self) -> None:
        """Nobody wants what it has written."""
        self._is_void = True
        self.stop(Ending(how="lost"), 0)

    def _run(self) -> None:
        order, here = self.order, self._context.sandbox.hostname
        log.info("Job %s (%s, from %s): %d rank(s) on %s.", order.job, order.name, order.user, len(order.devices), here)
        try:
            with ExitStack() as stack:
                stack.callback(remove, self.folder)
                (self.folder / "tmp").mkdir(parents=True)
                files = self.folder / "log", self.folder / "tmp" / _METRICS
                feed = Newsfeed(self._connection, lambda: self.order, *files, self._context.news_s)
                ending = self._work(stack.enter_context(closing(feed)), stack)
        except (Stopped, Unreachable):
            ending = self.leash.cause or Ending(how="lost")
        except DtfError as error:  # A job that has run elsewhere is not the one at fault.
            ending = self.leash.cause or Ending(how="unfit" if order.restore else "failed", text=str(error))
        except Exception as error:  # The worker must outlive whatever a job does.
            log.warning("Job %s cannot run here.", order.job, exc_info=not isinstance(error, OSError))
            text = getattr(error, "strerror", None) or repr(error)
            ending = self.leash.cause or Ending(how="unfit", text=f"{text:.300}.")
        self._context.look()  # Or the queue would see the devices come free with their memory still taken.
        self._ending = ending
        self._enter("ended")
        how = {"finished": "finished", "failed": "failed", "lost": "an attempt that was given up has ended"}
        log.info("Job %s: %s on %s.", order.job, how.get(ending.how, "stopped"), here)

    def _work(self, feed: Newsfeed, stack: ExitStack) -> Ending:
        order, context, work = self.order, self._context, self.order.work
        connection = context.connection.until(lambda _: self.leash.cause is not None)
        code, *data = (transfer.get_tree(connection, it) for it in (work.code, *(it.tree for it in work.data)))
        restored = transfer.get_tree(connection, order.restore) if order.restore else Tree(bundles=[])
        stack.enter_context(
            context.cache.keeping({bundle.key for it in (code, restored, *data) for bundle in it.bundles})
        )
        context.cache.fetch(connection, [code, restored, *data], self._progress("downloading", stops=True))
        environment = self._installer.environment(order, code, feed, stack)
        job, restored_paths, mounted = self.folder / "job", set(restored.paths), []
        job.mkdir()
        context.cache.place(restored, job)
        context.cache.place(code, job, skip=restored_paths)
        for name in work.folders:
            with suppress(FileExistsError, NotADirectoryError):
                (job / name).mkdir(parents=True)
        for index, (tree, it) in enumerate(zip(data, work.data, strict=True)):
            context.cache.place(tree, folder := self.folder / "data" / str(index), link=True)
            mounted.append((folder / basename(it.path), it.path, it.aliases))
        own = restored_paths if order.node == 0 else set()
        outbox = Outbox(job, self.folder / "outbox", data={it.path for it in work.data}, restored=own)
        relay = None
        if order.island and order.node == 0:
            stop = partial(self.stop, patience_s=_STRANDED_S)
            root = context.sandbox.path(job, JOB_DIRECTORY)
            relay = Relay(context.connection, order, self.folder / "tmp" / _RELAY, root, feed.note, stop)
            stack.callback(relay.close)
        uploader = Uploader(self._connection, lambda: self.order, outbox, feed, relay)
        stack.callback(uploader.stop)
        with ExitStack() as devices:
            for device in sorted(order.devices):  # A task that the server has given up may not have ended yet.
                self.leash.wait_for(lambda: context.locks[device].acquire(blocking=False))  # noqa: B023
                devices.callback(context.locks[device].release)
            with held_port(None) as self._port:
                self._enter("ready")
                self.leash.wait_for(lambda: self.order.go)
            self._enter("running")
            if order.node == 0:
                uploader.start()
            ending = self._train(environment, mounted, feed)
        cut_at = None if ending.how == "finished" else time.time()
        uploader.stop()
        if not self._is_void:
            is_last = ending.how in ("finished", "failed") or self.order.is_cancelled
            outbox.finish(cut_at=cut_at, every_checkpoint=is_last)
            if outbox.left_out:
                feed.note(
                    f"Links, half-written files and what a tree cannot hold are not kept: {list_some(outbox.left_out)}."
                )
            if uploader.is_wanted:
                self._deliver(uploader, feed, is_final=ending.how == "finished")
        return ending

    def _train(self, environment: Path | None, data: list[tuple[Path, str, list[str]]], feed: Newsfeed) -> Ending:
        order, context, launch = self.order, self._context, self.order.work.launch
        variables = {"OMP_NUM_THREADS": str(context.threads), CHECKPOINT_EVERY_S: str(_CHECKPOINT_EVERY_S)}
        tmp = context.sandbox.path(self.folder / "tmp", "/tmp")
        variables |= {POOL_JOB: order.job, METRICS_COPY: f"{tmp}/{_METRICS}"}
        if allowed := context.allowed_bytes(len(order.devices)):
            variables[LENT_BYTES] = str(allowed)
        if island := order.island:
            setup = IslandSetup(island.log, island.seat, island.founders, f"{tmp}/{_RELAY}")
            variables[ISLAND_SETUP] = json.dumps(setup)
        gpus = order.devices if context.has_gpus else []
        spec = SandboxSpec(self.folder, context.has_network, gpus, environment, data=data, variables=variables)
        plan = {
            **launch.model_dump(exclude={"env"}),
            "per_node": len(order.devices),
            "nodes": order.nodes,
            "node_rank": order.node,
            "job_id": order.job,
            "local_addr": context.address if order.nodes > 1 else None,
            "meeting": order.meeting.model_dump(mode="json") if order.meeting and order.nodes > 1 else None,
        }
        plan |= {"verb": "run", "variables": launch.env, "has_network": context.has_network}
        return self.leash.follow(SandboxProcess(context.sandbox, spec, plan, feed.log))

    def _deliver(self, uploader: Uploader, feed: Newsfeed, *, is_final: bool) -> None:
        said = None
        while True:
            try:
                uploader.send(self._progress("uploading", stops=False), is_final=is_final)
                return
            except Refused as refusal:
                if refusal.status not in _NO_ROOM or self.leash.cause:
                    raise
                if said != (said := str(refusal)):  # The results may be the work of weeks.
                    feed.note(f"The job's files wait on {self._context.sandbox.hostname}. {refusal}")
                self._enter("running", "waiting for room on the server")
                until = time.monotonic() + 5
                self.leash.wait_for(lambda: time.monotonic() > until)  # noqa: B023

    def _progress(self, verb: str, *, stops: bool) -> transfer.Progress:
        def note(done: int, total: int) -> None:
            if self._is_void or (stops and self.leash.cause):
                raise Stopped
            self._doing = f"{verb} ({format_size(done)} of {format_size(total)})"

        return note

    def _enter(self, stage: Stage, doing: str | None = None) -> None:
        self._stage, self._doing = stage, doing
        self._context.tell()
