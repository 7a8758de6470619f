"""This job's devices and links, by their makers' figures. Nothing is timed, so a resumed run makes the same choice."""

from dataclasses import dataclass, replace

import psutil
import torch

from dtf.cluster.makes import DEVICES, Device, make_of
from dtf.comm import transport
from dtf.comm.device import within_lent
from dtf.comm.world import World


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
        device, memory_bytes = make_of(properties.name) or DEVICES["3090"], properties.total_memory
    else:
        device, memory_bytes = DEVICES["cpu"], psutil.virtual_memory().total // world.local_size
    device = replace(device, memory_gib=within_lent(world.device, memory_bytes) / 2**30)
    is_slow = transport.SOCKETS in transport.in_use
    return Cluster(device, world.size, world.local_size, 1.25 / world.local_size if is_slow else 12.5)
