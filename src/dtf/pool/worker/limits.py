"""Holding jobs to what the lender has allowed. The same for every kind of sandbox, by looking every few seconds."""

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

#: For which an owner who wants the GPU back waits at most.
_YIELD_S = 40
_LOOKING_SHARE = 0.05


class Limits:
    def __init__(self, lent: Cpus | Gpus, cache: Cache, memory_bytes: int | None) -> None:
        self._lent, self._cache, self._memory_bytes = lent, cache, memory_bytes
        self._count_disk_at, self._lock = 0.0, threading.Lock()

    def look(self, tasks: Sequence[Task]) -> None:
        with self._lock:
            self._lent.look(lambda: _pids_by_device(tasks))

    def enforce(self, tasks: Sequence[Task]) -> None:
        self.look(tasks)
        devices = {device.id: device for device in self._lent.devices}
        for task in tasks:
            own = [devices[it] for it in task.order.devices if it in devices]
            if any(device.withheld for device in own):
                task.stop(Ending(how="left", text="its owner is using the GPU"), _YIELD_S)
            if self._lent.overdrawn.intersection(task.order.devices):
                _evict(task, f"the {format_size(own[0].memory)} of GPU memory")
            for device in own if task.leash.sandboxed and self._lent.kind == "gpu" else ():
                if device.utilization is not None:
                    task.utilization = [task.utilization[0] + device.utilization, task.utilization[1] + 1]
        if self._memory_bytes and sum((used := {task: _memory(task) for task in tasks}).values()) > self._memory_bytes:
            _evict(max(used, key=used.__getitem__), f"the {format_size(self._memory_bytes)} of memory")
        running = [task for task in tasks if task.leash.sandboxed]
        if running and (began := time.monotonic()) >= self._count_disk_at:
            used = {task: size_of(*task.written) for task in running}
            if not self._cache.make_room(sum(used.values())):
                _evict(max(used, key=used.__getitem__), f"the {format_size(self._cache.limit_bytes)} of disk")
            self._count_disk_at = began + (time.monotonic() - began) / _LOOKING_SHARE


def _evict(task: Task, limit: str) -> None:
    task.stop(Ending(how="unfit", text=f"the job took more than {limit} that it lends."), 0)


def _processes(task: Task) -> list[psutil.Process]:
    return sandboxed.processes() if (sandboxed := task.leash.sandboxed) else []


def _pids_by_device(tasks: Sequence[Task]) -> dict[str, set[int]]:
    pids = {task: {process.pid for process in _processes(task)} for task in tasks}
    return {device: pids[task] for task in tasks for device in task.order.devices}


def _memory(task: Task) -> int:
    """With pages that its processes share counted once."""
    total = 0
    for process in _processes(task):
        with suppress(psutil.Error):
            try:
                total += process.memory_full_info().pss
            except psutil.AccessDenied:
                total += process.memory_info().rss
    return total
