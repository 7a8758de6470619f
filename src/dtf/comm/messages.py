"""Small Python values over a process group. Torch's object collectives would unpickle whatever a peer sends."""

import json
from typing import Any

import torch
import torch.distributed as dist

from dtf.rpc import serialization


def broadcast(value: Any, source: int, group: dist.ProcessGroup | None, device: torch.device) -> Any:
    """The `value` of rank `source`, on the CPU; the others pass None. It may hold what `serialization.pack` takes."""
    packed = serialization.pack(value, "the message")
    length = torch.tensor([len(packed)], device=device)
    dist.broadcast(length, source, group)
    data = _padded(packed, int(length.item()), device)
    dist.broadcast(data, source, group)
    return serialization.unpack(data.cpu().numpy().tobytes())


def all_gather(value: Any, group: dist.ProcessGroup | None, device: torch.device) -> list[Any]:
    """Each member's JSON `value`, in the order of their ranks."""
    text, members = json.dumps(value).encode(), range(dist.get_world_size(group))
    longest = torch.tensor([len(text)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    mine = _padded(text, int(longest.item()), device)
    texts = [torch.empty_like(mine) for _ in members]
    dist.all_gather(texts, mine, group)
    return [json.loads(text.cpu().numpy().tobytes()) for text in texts]


def _padded(data: bytes, length: int, device: torch.device) -> torch.Tensor:
    return torch.frombuffer(bytearray(data[:length].ljust(length)), dtype=torch.uint8).to(device)
