"""Latency and bandwidth of the collectives, as nccl-tests defines them. `dtf benchmark collectives` launches this."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from dtf.comm import compat, transport
from dtf.comm.collectives import all_reduce
from dtf.comm.world import World, init
from dtf.errors import DtfError
from dtf.rpc import control

_WARM_UPS = 3
#: On a slow link, a size is repeated less often, so that it takes about this long.
_BUDGET_S = 1.0
_HEADER = f"{'bytes':>12}  {'time (us)':>12}  {'algbw (GB/s)':>12}  {'busbw (GB/s)':>12}  {'wrong':>6}"


@dataclass(frozen=True)
class Case:
    """A collective with its buffers filled. After one call, `result` must equal `expected()`."""

    call: Callable[[], object]
    result: torch.Tensor
    expected: Callable[[], torch.Tensor]


def bus_factor(op: str, ranks: int) -> float:
    """The factor from a collective's bytes a second to those on the busiest link, which hardware is rated by."""
    return {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1.0}.get(op, (ranks - 1) / ranks)


def make_case(op: str, count: int, dtype: torch.dtype, world: World) -> Case:
    """A case whose whole array has `count` elements, a multiple of the ranks. All values are exact in bfloat16."""
    part = count // world.size
    index = torch.arange(127 * world.size)

    def tiled(period: torch.Tensor, length: int, start: int = 0) -> torch.Tensor:
        period = period.roll(-start % len(period)).to(world.device, dtype)
        return period.repeat(-(-length // len(period)))[:length]

    def own(rank: int, length: int) -> torch.Tensor:
        return tiled(1 + (index + 31 * rank) % 127, length)

    if op == "broadcast":
        buffer = own(world.rank, count)
        return Case(lambda: dist.broadcast(buffer, 0), buffer, lambda: own(0, count))
    if op == "all_gather":
        mine, whole = own(world.rank, part), torch.zeros(count, dtype=dtype, device=world.device)
        return Case(
            lambda: compat.all_gather_into(whole, mine),
            whole,
            lambda: torch.cat([own(rank, part) for rank in range(world.size)]),
        )
    # Two ranks add to each element, so that the sum stays small however many there are.
    base = 1 + index % 61
    first = torch.where((index + world.rank) % world.size == 0, base, 0)
    second = torch.where((index + world.rank + 1) % world.size == 0, 2 * base, 0)
    terms = tiled(first + second, count)
    if op == "all_reduce":
        return Case(lambda: dist.all_reduce(terms), terms, lambda: tiled(3 * base, count))
    share = torch.zeros(part, dtype=dtype, device=world.device)
    return Case(
        lambda: compat.reduce_scatter_into(share, terms), share, lambda: tiled(3 * base, part, world.rank * part)
    )


def measure(op: str, count: int, dtype: torch.dtype, iterations: int, world: World) -> dict[str, Any]:
    """Times one collective at one size, and counts the values that it gets wrong."""
    case = make_case(op, count, dtype, world)

    def timed(repeats: int) -> float:
        dist.barrier()
        started = time.perf_counter()
        for _ in range(repeats):
            case.call()
        if world.device.type != "cpu":
            torch.accelerator.synchronize()
        return all_reduce((time.perf_counter() - started) / repeats, "mean")

    first_s = timed(1)
    wrong = all_reduce(int((case.result != case.expected()).sum()))
    case.result.zero_()  # Sums of sums would overflow.
    warm_s = timed(_WARM_UPS if first_s < _BUDGET_S / _WARM_UPS else 1)
    repeats = max(1, min(iterations, int(_BUDGET_S / warm_s)))
    seconds, size = timed(repeats), count * dtype.itemsize
    rates = {"algbw_gb_s": size / seconds / 1e9, "busbw_gb_s": size / seconds / 1e9 * bus_factor(op, world.size)}
    return {"op": op, "bytes": size, "iterations": repeats, "time_us": seconds * 1e6, **rates, "wrong": wrong}


def main(settings: dict[str, Any]) -> None:
    """On every rank: measures each collective at each size, and prints the results."""
    os.environ["DTF_TRACE_NCCL"] = "1"
    world = init(settings["backend"])
    prints = world.rank == 0 or (world.local_rank == 0 and settings["every_host"])
    show = print if prints and not settings["json"] else lambda _: None
    hosts = control.current().gather_and_broadcast(
        "the count of hosts", socket.gethostname(), lambda names: len(set(names))
    )
    used = transport.in_use or [f"chosen by {world.backend}, which does not tell"]
    show(f"{world.size} ranks on {hosts} host(s), {settings['dtype']} on {world.device.type}, with {world.backend}")
    show(f"Transport: {', '.join(used)}")
    dtype = getattr(torch, settings["dtype"])
    most = settings["max_bytes"] or max(settings["min_bytes"], 1 << (26 if world.device.type == "cpu" else 30))
    sizes = (settings["min_bytes"] * settings["factor"] ** power for power in range(64))
    counts = sorted({max(size // dtype.itemsize // world.size, 1) * world.size for size in sizes if size <= most})
    results = []
    for op in settings["ops"]:
        show(f"\n{op}\n{_HEADER}")
        for count in counts:
            results.append(row := measure(op, count, dtype, settings["iterations"], world))
            show("{bytes:12}  {time_us:12.1f}  {algbw_gb_s:12.3f}  {busbw_gb_s:12.3f}  {wrong:6}".format(**row))
    if prints and settings["json"]:
        job = {"world_size": world.size, "hosts": hosts, "device": world.device.type, "backend": world.backend}
        print(json.dumps({**job, "transport": transport.in_use, "dtype": settings["dtype"], "results": results}))
    if wrong := sum(row["wrong"] for row in results):
        dist.barrier()  # No rank fails before the results are out.
        raise DtfError(f"{wrong} values came out wrong. Do not train here: suspect the network, a GPU or the backend.")


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except DtfError as failure:
        sys.exit(str(failure))
