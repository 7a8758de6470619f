"""`gradient_compression=True`: try the codecs on the link, and take one only where it cannot slow a step down."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from dtf.comm.world import island
from dtf.compress.codec import Codec
from dtf.compress.memory import Memory, Slot
from dtf.compress.reducer import Reducer
from dtf.link import control

_LEAST_PROBE_BYTES = 1 << 18
_MOST_PROBE_BYTES = 1 << 24
_ENOUGH_S = 0.04
_TRIES = 3

#: A whole exchange that is quicker than this is left alone.
_NEGLIGIBLE_S = 0.005
#: How much quicker a codec must be than a more exact one.
_WORTH = 1.25
#: 2% of a step whose backward pass hides the exchange, and which so lasts 1.5 times as long at least.
_HARMLESS = 0.03


class Timing(NamedTuple):
    """Of all gradients."""

    #: With nothing to hide it.
    exchange_s: float
    #: The part of that in which the device computes.
    coding_s: float


def decide(exact_s: float, timings: Mapping[str, Timing], exposed: float) -> str | None:
    """`timings` go from the most exact codec to the least. No backward pass hides the share `exposed` of the bytes."""
    best, best_s = None, exact_s
    for name, (exchange_s, coding_s) in timings.items() if exact_s > _NEGLIGIBLE_S else ():
        saved_s = exposed * (exact_s - (exchange_s - coding_s))
        if exchange_s * _WORTH <= best_s and coding_s <= saved_s + _HARMLESS * exact_s:
            best, best_s = name, exchange_s
    return best


def measure(reducer: Reducer, count: int, dtype: torch.dtype, exposed: float) -> tuple[Codec | None, float]:
    """For `count` gradients: the best of the reducer's candidates, and the link's bytes a second. On all ranks."""
    most = min(count, _MOST_PROBE_BYTES // dtype.itemsize)
    length = min(most, _LEAST_PROBE_BYTES // dtype.itemsize)
    while (exact_s := _time_exchange(reducer, None, length, dtype)) < _ENOUGH_S and length < most:
        length = min(4 * length, most)
    timings, times = {}, count / length
    for codec in reducer.candidates if exact_s * times > _NEGLIGIBLE_S else ():
        codec._prepare(island().device)
        exchange_s, coding_s = _time_exchange(reducer, codec, length, dtype), _time_coding(codec, length, dtype)
        timings[str(codec)] = Timing(exchange_s * times, coding_s * times)
    name, size = decide(exact_s * times, timings, exposed), reducer.peers.size
    speed = 2 * (size - 1) / size * length * dtype.itemsize / exact_s
    return next((codec for codec in reducer.candidates if str(codec) == name), None), speed


def _time_exchange(reducer: Reducer, codec: Codec | None, length: int, dtype: torch.dtype) -> float:
    trial, values = Reducer(reducer.peers, reducer.tiers, codec), _sample(length, dtype)

    def exchange() -> None:
        trial.start(values, (Slot("probe", (length,), length),), 1 / reducer.peers.size)
        trial.finish()

    return _time(exchange)


def _time_coding(codec: Codec, length: int, dtype: torch.dtype) -> float:
    values, memory = _sample(length, dtype), Memory()
    payloads = codec._new_payloads(1, length, values.device)
    residual = memory.flat_residual((Slot("probe", (length,), length),), values.device)

    def code() -> None:
        codec._compress(values, residual, payloads[0], 1.0)
        codec._add_up(payloads, values)
        # Again for a share, of a third at most, and at the end.
        codec._compress(values[: length // 3], residual[: length // 3], payloads[0], 1.0)
        codec._add_up(payloads, values)
        if codec.error_feedback:
            memory.forget_unless(torch.linalg.vector_norm(values) >= 0)

    return _time(code)


def _sample(length: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.linspace(-1, 1, length, dtype=torch.float32, device=island().device).to(dtype)


def _time(action: Callable[[], None]) -> float:
    """The slowest rank's seconds, in a middling try. A first try connects and compiles, and does not count."""
    device, seconds = island().device, []
    for _ in range(1 + _TRIES):
        started = time.perf_counter()
        action()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        seconds.append(control.current().meet("the measuring of the link", time.perf_counter() - started, max))
    return float(statistics.median(seconds[1:]))
