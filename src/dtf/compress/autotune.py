"""`gradient_compression=True`: try the codecs on the link, and take one only where it cannot slow a step down."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from dtf.comm.world import island
from dtf.compress.codec import Compressor
from dtf.compress.codec_state import CodecState, Slot
from dtf.compress.reducer import Reducer
from dtf.rpc import control

_LEAST_PROBE_BYTES = 1 << 18
_MOST_PROBE_BYTES = 1 << 24
_ENOUGH_S = 0.04
_TRIES = 3

#: A whole exchange that is quicker than this is left alone.
_NEGLIGIBLE_S = 0.005
#: How much quicker a codec must be than a more exact one.
_MIN_SPEEDUP = 1.25
#: 2% of a step whose backward pass hides the exchange, and which so lasts 1.5 times as long at least.
_TOLERATED_OVERHEAD = 0.03


class Timing(NamedTuple):
    """The seconds that a codec would take for all of a model's gradients."""

    #: The whole exchange, with no computation to overlap it.
    exchange_s: float
    #: The part of that in which the device computes.
    coding_s: float


def decide(exact_s: float, timings: Mapping[str, Timing], exposed: float) -> str | None:
    """The name of the codec to use, or None. `timings` go from the most exact codec to the least.

    `exact_s` is the uncompressed exchange's time, and `exposed` the share of the bytes that no backward pass
    overlaps.
    """
    best, best_s = None, exact_s
    for name, (exchange_s, coding_s) in timings.items() if exact_s > _NEGLIGIBLE_S else ():
        saved_s = exposed * (exact_s - (exchange_s - coding_s))
        if exchange_s * _MIN_SPEEDUP <= best_s and coding_s <= saved_s + _TOLERATED_OVERHEAD * exact_s:
            best, best_s = name, exchange_s
    return best


def measure(reducer: Reducer, count: int, dtype: torch.dtype, exposed: float) -> tuple[Compressor | None, float]:
    """Time the reducer's candidates for `count` gradients. All ranks call this together.

    Returns the best codec, or None, and the link's speed in bytes a second.
    """
    most = min(count, _MOST_PROBE_BYTES // dtype.itemsize)
    length = min(most, _LEAST_PROBE_BYTES // dtype.itemsize)
    while (exact_s := _time_exchange(reducer, None, length, dtype)) < _ENOUGH_S and length < most:
        length = min(4 * length, most)
    timings, times = {}, count / length
    for codec in reducer.candidates if exact_s * times > _NEGLIGIBLE_S else ():
        codec.prepare(island().device)
        exchange_s, coding_s = _time_exchange(reducer, codec, length, dtype), _time_coding(codec, length, dtype)
        timings[str(codec)] = Timing(exchange_s * times, coding_s * times)
    name, size = decide(exact_s * times, timings, exposed), reducer.peers.size
    speed = 2 * (size - 1) / size * length * dtype.itemsize / exact_s
    return next((codec for codec in reducer.candidates if str(codec) == name), None), speed


def _time_exchange(reducer: Reducer, codec: Compressor | None, length: int, dtype: torch.dtype) -> float:
    probe, values = Reducer(reducer.peers, reducer.tiers, codec), _sample(length, dtype)

    def exchange() -> None:
        probe.start(values, (Slot("probe", (length,), length),), 1 / reducer.peers.size)
        probe.finish()

    return _time(exchange)


def _time_coding(codec: Compressor, length: int, dtype: torch.dtype) -> float:
    values, memory = _sample(length, dtype), CodecState()
    payloads = codec.new_payloads(1, length, values.device)
    residual = memory.flat_residual((Slot("probe", (length,), length),), values.device)

    def code() -> None:
        codec.compress(values, residual, payloads[0], 1.0)
        codec.add_up(payloads, values)
        # Again for a share, of a third at most, and at the end.
        codec.compress(values[: length // 3], residual[: length // 3], payloads[0], 1.0)
        codec.add_up(payloads, values)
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
        own_s = time.perf_counter() - started
        seconds.append(control.current().gather_and_broadcast("the measuring of the link", own_s, max))
    return float(statistics.median(seconds[1:]))
