"""The global random generators of Python, NumPy and torch, handled as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from dtf.comm import compat
from dtf.seeds import derive, seed_host_rng

_WORD = 0xFFFFFFFF
_seeded_per_rank = False


def seed(value: int, device: torch.device | None = None) -> None:
    """Seed the host's generators, and that of `device`. Far quicker than `torch.manual_seed`."""
    seed_host_rng(value)
    torch.default_generator.manual_seed(value)
    if device is not None and device.type not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(value)


def seed_unless_seeded() -> None:
    """Seed each generator that the script has not: with torch's seed if it gave one, and else with 0."""
    if not compat.was_seeded():
        torch.manual_seed(0)
    if not _python_was_seeded():
        random.seed(torch.initial_seed())
    if not _numpy_was_seeded():
        np.random.seed(torch.initial_seed() & _WORD)


def seed_per_rank(rank: int, device: torch.device) -> None:
    """On the first call, give this rank its own seed, so that data-parallel ranks draw different dropout masks.

    Rank 0 keeps its seed, and so draws what a single process would.
    """
    global _seeded_per_rank
    if not _seeded_per_rank and rank != 0:
        seed(derive(torch.initial_seed(), "replica", rank), device)
    _seeded_per_rank = True


def mark_seeded_per_rank(seeded_per_rank: bool) -> None:
    """Record whether the ranks already have seeds of their own."""
    global _seeded_per_rank
    _seeded_per_rank = seeded_per_rank


@contextmanager
def without_per_rank_seeds() -> Iterator[None]:
    """Keep a forward pass from giving the ranks their own seeds, for code that seeds the generators itself."""
    before = _seeded_per_rank
    mark_seeded_per_rank(True)
    try:
        yield
    finally:
        mark_seeded_per_rank(before)


def get_state(device: torch.device | None = None) -> dict[str, Any]:
    """The states of the host's generators, and of the generator of `device`."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if device is not None and device.type not in ("cpu", "meta"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device | None = None) -> None:
    """Restore what `get_state` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device is not None and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Restore the generators' states when the block ends."""
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)


def next_draws() -> tuple[float, float, float]:
    """Draw once from each of the host's generators. After the same seed, other values show that something used one."""
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64, device="cpu").item()


def _numpy_was_seeded() -> bool:
    # A state fresh from a seed begins with that seed.
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return True
    words = state["state"]["key"]
    fresh: Any = np.random.RandomState(words[0]).get_state()
    return bool(np.array_equal(fresh[1], words))


def _python_was_seeded() -> bool:
    """Whether `random` is in the state that `random.seed(n)` leaves, for a 32-bit n.

    `init()` must seed `random` if the script has not, and else leave it alone. Python keeps no record of a seed, and
    wrapping `random.seed` or noting the state at import would miss a script that seeds before it imports dtf. So
    this computes the only n that could give the state, by undoing for one word the two mixing passes of
    `init_by_array` (Matsumoto and Nishimura's MT19937), and then checks that n by seeding a new generator.
    """
    words = random.getstate()[1]

    def mixed(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & _WORD

    before, after = (((words[i] + i) & _WORD) ^ mixed(words[i - 1], 1566083941) for i in (4, 5))
    start = 19650218
    for i in range(1, 6):
        start = (mixed(start, 1812433253) + i) & _WORD
    guess = (after - (start ^ mixed(before, 1664525))) & _WORD
    return bool(random.Random(guess).getstate()[1] == words)
