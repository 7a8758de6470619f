"""The published specifications of common devices, for the planner and for MFU."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """One model of device: its memory, speed and bandwidths."""

    memory_gib: float
    #: For dense matrices, in 16 bits and in 32.
    tflops: float
    tflops_fp32: float
    #: To the others in its machine, in GB/s in each direction.
    link_gb_s: float
    memory_gb_s: float
    is_gpu: bool = True


DEVICES = {
    "h200": Device(140, 989, 67, 450, 4800),
    "h100": Device(79, 989, 67, 450, 3350),
    "a100-40": Device(39, 312, 19.5, 300, 1555),
    "a100": Device(79, 312, 19.5, 300, 2039),
    "l40s": Device(44, 362, 91, 25, 864),
    "4090": Device(23, 165, 82, 25, 1008),
    "3090": Device(23, 71, 35, 25, 936),
    "v100": Device(31, 125, 15.7, 150, 900),
    "t4": Device(14, 65, 8.1, 12, 320),
    "mi300x": Device(191, 1307, 163, 448, 5300),
    "cpu": Device(8, 0.15, 0.15, 1, 10, is_gpu=False),
}


def specs_of(name: str) -> Device | None:
    """The specifications of the device that its driver calls `name`, if they are known."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    return next((device for key, device in DEVICES.items() if key in words), None)
