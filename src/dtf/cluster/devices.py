"""How many accelerators and cores this machine offers, found without importing torch."""

import importlib.util
import math
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil


def count_accelerators(env: Mapping[str, str]) -> int:
    """The GPUs that ranks started with `env` can use. A Mac's counts as none: its ranks cannot share it."""
    if env.get("TORCH_DEVICE", "").partition(":")[0] in ("cpu", "mps", "meta"):
        return 0
    if _torch_is_for_amd_or_intel():
        # Tiles, partitions and three kinds of mask: only the runtime itself counts these reliably.
        answer = _output([sys.executable, "-c", "import torch; print(torch.accelerator.device_count())"], env)
        return int(answer.split()[-1]) if answer.strip() else 0
    return count_cuda(_output(["nvidia-smi", "-L"], env), env.get("CUDA_VISIBLE_DEVICES"))


def count_cuda(listing: str, visible: str | None) -> int:
    """The devices that CUDA finds, given the output of `nvidia-smi -L` and CUDA_VISIBLE_DEVICES."""
    gpus = re.findall(r"UUID: (GPU-[^)\s]+)", listing)
    instances = re.findall(r"UUID: (MIG-[^)\s]+)", listing)
    if visible is None:
        return 1 if instances else len(gpus)  # Where there are MIG instances, a process sees just one.
    chosen: list[str] = []
    for entry in (entry.strip() for entry in visible.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            matches = [uuid for uuid in gpus + instances if uuid.startswith(entry)]
        else:
            index = re.match(r"\+?\d+", entry)
            matches = gpus[int(index[0]) :][:1] if index else []
        if len(matches) != 1:
            break  # CUDA keeps what stands before the first entry that it cannot resolve.
        if matches[0] in chosen:
            return 0  # A repeated entry voids the whole list.
        chosen += matches
    return 1 if set(chosen) & set(instances) else len(chosen)


def count_cores() -> int:
    """The physical cores that this process may use, within its affinity mask and its container's quota."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def _torch_is_for_amd_or_intel() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    try:
        version = Path(spec.origin).with_name("version.py").read_text()
    except OSError:
        return False
    return re.search(r"""^(hip|xpu)\b.*= *['"]\w""", version, re.MULTILINE) is not None


def _output(command: list[str], env: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")
