"""Holds jobs to the lender's limits. It polls, so it works alike for every kind of sandbox."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from dtf.pool.protocol.workers import Ending
from dtf.pool.worker.cache import Cache, size_of
from dtf.pool.worker.devices import Cpus, Gpus
from dtf.pool.worker.task import Task
from dtf.units import format_size

#: The longest that an owner who wants the GPU back has to wait.
_YIELD_S = 40
#: Counting the jobs' files takes at most this share of the time.
_COUNTING_SHARE = 0.05
#: The limit on the copies of a job's files, as a multiple of the disk limit: each file's last version, and the next.
_COPIES = 2


class Limits:
    """Stops the tasks that take more memory or disk than is lent, or whose GPU its owner wants back."""

    def __init__(self, lent: Cpus | Gpus, cache: Cache, memory_bytes: int | None) -> None:
        self._lent, self._cache, self._memory_bytes = lent, cache, memory_bytes
        self._count_disk_at, self._lock = 0.0, threading.Lock()

    def refresh(self, tasks: Sequence[Task]) -> None:
        """Read the devices' state anew."""
        with self._lock:
            self._lent.refresh(lambda: _pids_by_device(tasks))

    def enforce(self, tasks: Sequence[Task]) -> None:
        """Check every limit once, and sample the utilisation of the tasks' GPUs."""
        self.refresh(tasks)
        devices = {device.id: device for device in self._lent.devices}
        for task in tasks:
            own = [devices[device_id] for device_id in task.order.devices if device_id in devices]
            if any(device.withheld for device in own):
                task.stop(Ending(how="left", text="its owner is using the GPU"), _YIELD_S)
            if self._lent.overdrawn.intersection(task.order.devices):
                _evict(task, f"the {format_size(own[0].memory)} of GPU memory")
            for device in own if task.cancellation.sandbox_process and self._lent.kind == "gpu" else ():
                if device.utilization is not None:
                    total, count = task.utilization
                    task.utilization = total + device.utilization, count + 1
        if self._memory_bytes and sum((used := {task: _memory(task) for task in tasks}).values()) > self._memory_bytes:
            _evict_largest(used, self._memory_bytes, "memory")
        running = [task for task in tasks if task.cancellation.sandbox_process]
        if running and (began := time.monotonic()) >= self._count_disk_at:
            self._enforce_disk(running)
            self._count_disk_at = began + (time.monotonic() - began) / _COUNTING_SHARE

    def _enforce_disk(self, running: Sequence[Task]) -> None:
        """A job answers for its own files. The copies that are made to upload them only push out the cache."""
        limit_bytes = self._cache.limit_bytes
        used = {task: size_of(*task.written) for task in running}
        copies = {task: size_of(task.outbox) for task in running}
        self._cache.make_room(sum(used.values()) + sum(copies.values()))
        if not self._cache.make_room(sum(used.values())):
            _evict_largest(used, limit_bytes, "disk")
        elif sum(copies.values()) > _COPIES * limit_bytes:  # Links and sparse files are small until they are copied.
            _evict_largest(copies, limit_bytes, "disk")


def _evict_largest(used: dict[Task, int], limit_bytes: int, what: str) -> None:
    task = max(used, key=used.__getitem__)
    if len(used) > 1 and used[task] <= limit_bytes:
        text = f"its jobs together took more than the {format_size(limit_bytes)} of {what} that it lends."
        task.stop(Ending(how="unfit", text=text, is_transient=True), 0)
    else:
        _evict(task, f"the {format_size(limit_bytes)} of {what}")


def _evict(task: Task, limit: str) -> None:
    task.stop(Ending(how="unfit", text=f"the job took more than {limit} that it lends."), 0)


def _processes(task: Task) -> list[psutil.Process]:
    return sandbox_process.processes() if (sandbox_process := task.cancellation.sandbox_process) else []


def _pids_by_device(tasks: Sequence[Task]) -> dict[str, set[int]]:
    pids = {task: {process.pid for process in _processes(task)} for task in tasks}
    return {device: pids[task] for task in tasks for device in task.order.devices}


def _memory(task: Task) -> int:
    """The RAM that a task's processes take, with the pages that they share counted once."""
    total = 0
    for process in _processes(task):
        with suppress(psutil.Error):
            try:
                total += process.memory_full_info().pss
            except psutil.AccessDenied:
                total += process.memory_info().rss
    return total
