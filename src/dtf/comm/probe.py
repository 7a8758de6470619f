"""What `dtf doctor` wants to know of torch. It runs as a process of its own, which may crash or hang.

Each stage prints a line of JSON, so the doctor can tell how far it came.
"""

import json
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist


def _report(**facts: Any) -> None:
    print("\ndtf-probe", json.dumps(facts), flush=True)


def _examine(device: torch.device) -> dict[str, Any]:
    """A device's name and memory, and how fast it multiplies."""
    side, rounds = (256, 1) if device.type == "cpu" else (4096, 20)
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    ones = torch.ones(side, side, dtype=dtype, device=device)
    if not bool((ones @ ones == side).all()):
        raise RuntimeError(f"{device} multiplies matrices wrongly")
    started = time.perf_counter()
    for _ in range(rounds):
        product = ones @ ones
    product[0, 0].item()
    tflops = rounds * 2 * side**3 / (time.perf_counter() - started) / 1e12
    if device.type in ("cpu", "mps"):
        return {"name": "CPU" if device.type == "cpu" else "Apple GPU"}
    properties = getattr(torch, device.type).get_device_properties(device.index)
    return {"name": properties.name, "gib": round(properties.total_memory / 2**30), "tflops": tflops}


def main() -> None:
    """Report torch's build, test each device, and run one all-reduce."""
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip, "XPU": getattr(torch.version, "xpu", None)}
    build = next(([name, version] for name, version in builds.items() if version), None)
    _report(torch=str(torch.__version__), build=build)

    from dtf.comm.device import choose_backend, choose_device

    device = choose_device(None, None, 0, 1)
    count = getattr(torch, device.type).device_count() if device.type in ("cuda", "xpu") else 1
    _report(kind=device.type, devices=[_examine(torch.device(device.type, index)) for index in range(count)])

    device = torch.device("cpu") if device.type == "mps" else device
    backend = choose_backend(None, device)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    total.item()
    dist.destroy_process_group()
    version = ".".join(map(str, torch.cuda.nccl.version())) if backend == "nccl" else ""
    _report(backend=f"{backend} {version}".strip())


if __name__ == "__main__":
    main()
