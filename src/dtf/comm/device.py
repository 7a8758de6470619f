"""Which device a rank uses, how much of it, and with which backend."""

import os

import torch
import torch.distributed as dist

from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.rpc.channel import LENT_BYTES

_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}
#: CUDA's context and NCCL's buffers, which count against a lender's limit and which torch does not see.
_DRIVER_BYTES = 1 << 30

log = get_logger()


def choose_device(wanted: str | torch.device | None, backend: str | None, local_rank: int, size: int) -> torch.device:
    """This rank's device: `wanted`, else TORCH_DEVICE, else the best available. `size` is the world size."""
    wanted = wanted or os.environ.get("TORCH_DEVICE") or _best_kind(backend, size)
    try:
        device = torch.device(wanted)
    except RuntimeError:
        raise UsageError(f"{wanted!r} is not a device. Set device= or TORCH_DEVICE to cuda, xpu, mps or cpu.") from None
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.type not in ("cuda", "xpu", "mps") or not getattr(torch, device.type).is_available():
        raise UsageError(
            f"Torch {torch.__version__} finds no {device.type} device here. "
            "Check the driver and torch's build, or set TORCH_DEVICE=cpu."
        )
    if device.type == "mps" and size > 1:
        raise UsageError("Ranks cannot share a Mac's GPU. Run one rank, or set TORCH_DEVICE=cpu.")
    count = getattr(torch, device.type).device_count()
    if device.index is not None:
        index = device.index
    elif count == 1 or os.environ.get("DTF_SHARES_GPUS"):  # With --gpus-per-task, each sees only its own.
        index = local_rank % count
    else:
        index = local_rank
    if index >= count:
        raise UsageError(
            f"Local rank {local_rank} needs {device.type}:{index}, but {count} device(s) are visible. "
            "Start fewer ranks, or use `dtf launch --oversubscribe`."
        )
    return torch.device(device.type, index)


def within_lent(device: torch.device, size_bytes: int) -> int:
    """Cap `size_bytes` at what torch may use on `device` under a pool worker's memory limit."""
    if LENT_BYTES not in os.environ:
        return size_bytes
    return min(size_bytes, max(0, int(os.environ[LENT_BYTES]) - (0 if device.type == "cpu" else _DRIVER_BYTES)))


def choose_backend(wanted: str | None, device: torch.device) -> str:
    """The process group's backend: `wanted` if it suits `device`, or by default the device's usual backend."""
    backend = wanted or _BACKENDS.get(device.type, "gloo")
    if backend not in ("gloo", "mpi", *_BACKENDS.values()):
        raise UsageError(f"{backend!r} is not a backend. Use nccl, xccl, gloo or mpi, or leave it to dtf.")
    if backend != "mpi" and not getattr(dist, f"is_{backend}_available")():
        raise UsageError(f"Torch {torch.__version__} was built without {backend}. Leave backend= to dtf.")
    if backend in _BACKENDS.values() and _BACKENDS.get(device.type) != backend:
        raise UsageError(f"The {backend} backend cannot be used on {device.type}. Leave backend= to dtf.")
    return backend


def _best_kind(backend: str | None, size: int) -> str:
    if torch.cuda.is_available():  # ROCm too.
        return "cuda"
    if torch.xpu.is_available() and backend != "gloo":
        return "xpu"
    if torch.mps.is_available():
        if size == 1:
            return "mps"
        log.info("Ranks cannot share a Mac's GPU, so they use the CPU.")
    return "cpu"
