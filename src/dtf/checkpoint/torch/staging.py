"""The host memory into which a checkpoint's state is copied while training waits."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from dtf.cluster.cores import count_cores
from dtf.cluster.memory import free_memory
from dtf.comm.batches import raw_bytes

#: A tensor from the first size on is copied by threads, in pieces of the second.
_LARGE_BYTES, _PIECE_BYTES = 1 << 20, 1 << 23
#: Beyond a few, more threads only wait for the memory.
_MOST_THREADS = 8
#: Of the job's free memory. Torch rounds each pinned block up to a power of two, and none can be swapped.
_PINNED_SHARE = 0.25

Key = TypeVar("Key")


class StagingBuffers:
    """Host buffers for a snapshot. They are kept between saves, since new pages cost more than the copy does."""

    def __init__(self) -> None:
        self._kept: dict[Any, torch.Tensor] = {}

    def copy(self, tensors: Mapping[Key, torch.Tensor], *, copiers: int) -> dict[Key, torch.Tensor]:
        """Copy tensors to the host, over the previous copies. `copiers` ranks of this machine call it at once."""
        kept = self._kept = {name: copy for name, copy in self._kept.items() if _is_like(tensors.get(name), copy)}
        new = {name: tensor for name, tensor in tensors.items() if name not in kept}
        on_gpu = sum(tensor.nbytes for tensor in new.values() if _is_on_gpu(tensor))
        pins = on_gpu > 0 and copiers * on_gpu < _PINNED_SHARE * free_memory()
        kept |= {name: _blank(tensor, pins) for name, tensor in new.items()}
        pieces: list[tuple[Any, Any]] = []
        for name, tensor in tensors.items():
            if tensor.is_cpu and tensor.nbytes >= _LARGE_BYTES and _is_plain(tensor):
                target, source = raw_bytes(kept[name]), raw_bytes(tensor)
                spans = (slice(start, start + _PIECE_BYTES) for start in range(0, len(source), _PIECE_BYTES))
                pieces += [(target[span], source[span]) for span in spans]
            else:
                kept[name].copy_(tensor, non_blocking=_is_on_gpu(tensor))
        # Not on torch's threads, of which a rank has only its share, though the other ranks may be waiting for it.
        with ThreadPoolExecutor(min(max(count_cores() // copiers, 1), _MOST_THREADS)) as threads:
            list(threads.map(lambda piece: np.copyto(*piece), pieces))
        for device in {tensor.device for tensor in tensors.values() if _is_on_gpu(tensor)}:
            torch.accelerator.synchronize(device)
        return dict(kept)

    def release(self) -> None:
        """Free the buffers."""
        self._kept = {}


def _is_like(tensor: torch.Tensor | None, copy: torch.Tensor) -> bool:
    return tensor is not None and (tensor.shape, tensor.dtype) == (copy.shape, copy.dtype)


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.device.type in ("cuda", "xpu")


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes are its values, in order."""
    return type(tensor) is torch.Tensor and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _blank(like: torch.Tensor, pins: bool) -> torch.Tensor:
    with torch.inference_mode(False):  # Or it could be filled only in that mode.
        if like.nbytes < _LARGE_BYTES or (pins and _is_on_gpu(like)):
            return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=_is_on_gpu(like))
        # NumPy asks for huge pages, which are far quicker to touch for the first time.
        return torch.from_numpy(np.empty(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)
