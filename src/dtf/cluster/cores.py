"""This machine's cores, and which of them are near each GPU."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dtf.cluster.devices import Gpu


def allowed_cores() -> frozenset[int]:
    """The logical cores in this process's affinity mask."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def count_cores() -> int:
    """The physical cores that this process may use, within its affinity mask and its container's quota."""
    cores = min(len(allowed_cores()), psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def cores_near(gpus: Sequence[Gpu], allowed: frozenset[int], sysfs: Path = Path("/sys")) -> list[frozenset[int]]:
    """For each rank's GPU, the allowed cores of its NUMA node. Empty if binding would not help, or would starve one."""
    try:
        near = [
            allowed & _parse_cpulist((sysfs / f"bus/pci/devices/{gpu.pci}/local_cpulist").read_text()) for gpu in gpus
        ]
    except (OSError, ValueError):
        return []
    # A scheduler may have given the job cores that are mostly on one side of the machine.
    starved = any(len(cores) / near.count(cores) < len(allowed) / len(gpus) / 2 for cores in near)
    return [] if starved or all(cores == allowed for cores in near) else near


@contextmanager
def children_bound_to(cores: Sequence[int]) -> Iterator[None]:
    """Binds the processes that this thread starts in the block to `cores`, before they can start any thread."""
    if not cores or not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = allowed_cores()
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _parse_cpulist(cpulist: str) -> set[int]:
    spans = [part.partition("-") for part in cpulist.strip().split(",")]
    return {core for first, _, last in spans for core in range(int(first), int(last or first) + 1)}
