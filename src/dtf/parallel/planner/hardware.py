"""Devices and links, by their makers' figures. Nothing is timed, so that a resumed run makes the same choice."""

import re
from dataclasses import dataclass, replace

import psutil
import torch

from dtf.comm import transport
from dtf.comm.world import World


@dataclass(frozen=True)
class Device:
    memory_gib: float
    #: Dense, in 16 bits and in 32.
    tflops: float
    tflops_fp32: float
    #: To the others in its machine, in GB/s in each direction.
    link_gb_s: float
    is_gpu: bool = True


DEVICES = {
    "h200": Device(140, 989, 67, 450),
    "h100": Device(79, 989, 67, 450),
    "a100-40": Device(39, 312, 19.5, 300),
    "a100": Device(79, 312, 19.5, 300),
    "l40s": Device(44, 362, 91, 25),
    "4090": Device(23, 165, 82, 25),
    "3090": Device(23, 71, 35, 25),
    "v100": Device(31, 125, 15.7, 150),
    "t4": Device(14, 65, 8.1, 12),
    "mi300x": Device(191, 1307, 163, 448),
    "cpu": Device(8, 0.15, 0.15, 1, is_gpu=False),
}


@dataclass(frozen=True)
class Cluster:
    device: Device
    ranks: int
    per_machine: int
    #: Each rank's share of its machine's network, in GB/s.
    network_gb_s: float


def cluster_here(world: World) -> Cluster:
    if world.device.type in ("cuda", "xpu"):
        properties = torch.get_device_module(world.device).get_device_properties(world.device)
        words = re.findall(r"[a-z0-9]+", properties.name.lower())
        device = next((it for name, it in DEVICES.items() if name in words), DEVICES["3090"])
        device = replace(device, memory_gib=properties.total_memory / 2**30)
    else:
        device = replace(DEVICES["cpu"], memory_gib=psutil.virtual_memory().total / 2**30 / world.local_size)
    is_slow = transport.SOCKETS in transport.in_use
    return Cluster(device, world.size, world.local_size, 1.25 / world.local_size if is_slow else 12.5)
