"""The devices that a worker lends: what they have free, and whether their owner is using them."""

import csv
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import psutil

from dtf.cluster.devices import whole_gpus
from dtf.cluster.programs import NO_ANSWER, ask, last_line
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.pool.protocol.base import Kind
from dtf.pool.protocol.workers import Device

_BUSY_PERCENT = 10
#: A GPU's utilisation, and its list of processes, lag behind the end of a job.
_LAG_S = 5.0
_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,memory.free,utilization.gpu"]

#: The processes of our own jobs, by device.
JobPids = Callable[[], Mapping[str, Collection[int]]]


class Cpus:
    """The CPU, lent as `ranks` devices that share its memory."""

    kind: Kind = "cpu"

    def __init__(self, ranks: int, memory_bytes: int | None) -> None:
        self._ranks, self._limit = ranks, memory_bytes
        self.devices: list[Device] = []
        self.overdrawn: set[str] = set()

    def allowed_bytes(self, ranks: int) -> int | None:
        """The lender's memory limit for each of a job's `ranks`, if there is one."""
        return self._limit and self._limit // ranks

    def refresh(self, job_pids: JobPids) -> None:
        """Read the free memory and the load into `devices`."""
        memory, busy = psutil.virtual_memory(), psutil.cpu_percent()
        total, free = (min(size, self._limit or size) // self._ranks for size in (memory.total, memory.available))
        self.devices = [
            Device(id=f"cpu-{rank}", model="CPU", memory=total, free_memory=free, utilization=busy)
            for rank in range(self._ranks)
        ]


@dataclass(frozen=True)
class GpuUse:
    """One process's use of one GPU."""

    index: str
    pid: int
    #: Whether it only computes. A desktop's programs draw too, and are always there.
    computes: bool
    percent: float
    bytes: int


class Gpus:
    """The lent NVIDIA GPUs, read through nvidia-smi."""

    kind: Kind = "gpu"

    def __init__(self, uuids: list[str], memory_bytes: int | None, idle_s: float | None) -> None:
        self._uuids, self._limit, self._idle_s = uuids, memory_bytes, idle_s
        self._busy_at: dict[str, float] = {}
        self._had_job_at: dict[str, float] = {}
        #: When each process of our jobs was last seen.
        self._seen_at: dict[int, float] = {}
        self.devices: list[Device] = []
        #: The GPUs on which a job has more memory than is lent.
        self.overdrawn: set[str] = set()

    def allowed_bytes(self, ranks: int) -> int | None:
        """The lender's memory limit for each GPU, if there is one."""
        return self._limit

    def refresh(self, job_pids: JobPids) -> None:
        """Update `devices` and `overdrawn`. A GPU is withheld if anything but a job used it in the last `idle_s`."""
        before = job_pids()
        watches = self._idle_s is not None or (self._limit and before)
        uses = parse_uses(ask(["nvidia-smi", "pmon", "-c", "1", "-s", "um"], timeout_s=10).stdout) if watches else []
        listing = ask([*_QUERY, "--format=csv,noheader,nounits"], timeout_s=10 if self.devices else 120)
        if listing.returncode == NO_ANSWER:  # Slow, as without persistence mode, is not gone.
            return
        after, now, devices, taken = job_pids(), time.monotonic(), [], Counter[str]()
        self._seen_at = {pid: at for pid, at in self._seen_at.items() if now - at <= _LAG_S}
        self._seen_at |= {pid: now for found in (*before.values(), *after.values()) for pid in found}
        for row in csv.reader(listing.stdout.splitlines(), skipinitialspace=True):
            if len(row) != 6 or row[1] not in self._uuids:
                continue
            index, uuid, model, (total, free, percent) = row[0], row[1], row[2], map(_number, row[3:])
            pids, here = {*before.get(uuid, ()), *after.get(uuid, ())}, [use for use in uses if use.index == index]
            if uuid in before or uuid in after:
                self._had_job_at[uuid] = now
            is_busy = now - self._had_job_at.get(uuid, -math.inf) > _LAG_S and (percent or 0) >= _BUSY_PERCENT
            owners = [use for use in here if use.pid not in self._seen_at]
            if is_busy or any(use.computes or use.percent >= _BUSY_PERCENT for use in owners):
                self._busy_at[uuid] = now
            taken[uuid] = sum(use.bytes for use in here if use.pid in pids)
            total, free = (min(int(size or 0) << 20, self._limit or 1 << 53) for size in (total, free))
            withheld = self._idle_s is not None and now - self._busy_at.get(uuid, -math.inf) < self._idle_s
            devices.append(
                Device(id=uuid, model=model, memory=total, free_memory=free, utilization=percent, withheld=withheld)
            )
        self.devices, self.overdrawn = devices, {uuid for uuid in taken if self._limit and taken[uuid] > self._limit}


def parse_uses(text: str) -> list[GpuUse]:
    """Parse the output of `nvidia-smi pmon`, whose columns differ between drivers."""
    lines = text.splitlines()
    names = next((line[1:].split() for line in lines if line.startswith("#") and "pid" in line), [])
    uses = []
    for line in lines:
        row = dict(zip(names, line.split(), strict=False))
        if not line.startswith("#") and row.get("pid", "").isdecimal():
            percent, mebibytes = _number(row.get("sm")) or 0, _number(row.get("fb")) or 0
            uses.append(GpuUse(row["gpu"], int(row["pid"]), row["type"] == "C", percent, int(mebibytes) << 20))
    return uses


def _number(text: str | None) -> float | None:
    return float(text) if text and text.replace(".", "", 1).isdecimal() else None


def choose_devices(
    wanted: str | None, *, cpu_ranks: int, memory_bytes: int | None, gpu_memory_bytes: int | None, idle_s: float | None
) -> Cpus | Gpus:
    """The devices to lend. `wanted` is `cpu`, or GPUs by their numbers in nvidia-smi or their UUIDs."""
    if wanted != "cpu":
        uuids = whole_gpus(wanted.replace("cuda:", "") if wanted else os.environ.get("CUDA_VISIBLE_DEVICES"))
        if wanted and len(uuids) != len(wanted.split(",")):
            listing = ask(["nvidia-smi", "-L"])
            found = listing.stdout.strip() or last_line(listing.stderr)
            raise UsageError(
                f"--devices takes cpu, or numbers or UUIDs of whole NVIDIA GPUs such as 0,1, and {wanted!r} is "
                f"neither on {socket.gethostname()}. It has:\n{found}"
            )
        if uuids:
            return Gpus(uuids, gpu_memory_bytes, idle_s)
    if idle_s is not None or gpu_memory_bytes:
        raise UsageError("--when-idle and --gpu-memory are for GPUs, and none is lent. Leave them out.")
    if wanted is None:
        get_logger().warning("nvidia-smi finds no GPU, so the CPU is lent. To say so yourself: --devices cpu.")
    return Cpus(cpu_ranks, memory_bytes)
