"""Small Python values over a process group. Torch's object collectives would unpickle whatever a peer sends."""

import json
from collections.abc import Iterable, Mapping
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


def exchange(outgoing: Mapping[int, Any], sources: Iterable[int], group: dist.ProcessGroup) -> dict[int, Any]:
    """Send each of the `outgoing` values to its rank in a group on the host, and receive one from each of `sources`."""
    sends: list[tuple[Any, torch.Tensor]] = []
    for peer, value in outgoing.items():
        data = torch.frombuffer(bytearray(serialization.pack(value, "the message")), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            sends.append((dist.isend(tensor, group=group, group_dst=peer), tensor))
    received = {}
    for peer in sources:
        length = torch.empty(1, dtype=torch.int64, device="cpu")
        dist.recv(length, group=group, group_src=peer)
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        dist.recv(data, group=group, group_src=peer)
        received[peer] = serialization.unpack(data.numpy().tobytes())
    for work, _ in sends:
        work.wait()
    return received


def _padded(data: bytes, length: int, device: torch.device) -> torch.Tensor:
    return torch.frombuffer(bytearray(data[:length].ljust(length)), dtype=torch.uint8).to(device)
