"""The global random generators of Python, NumPy and torch, handled as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from dtf.comm import compat
from dtf.sampling.seeds import derive, seed_host

_WORD = 0xFFFFFFFF
_parted = False


def seed(value: int, device: torch.device | None = None) -> None:
    """Seed the host's generators, and that of `device`. Far quicker than `torch.manual_seed`."""
    seed_host(value)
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


def part(rank: int, device: torch.device) -> None:
    """Once: give each replica its own dropout. Rank 0 goes on as a single process would."""
    global _parted
    if not _parted and rank != 0:
        seed(derive(torch.initial_seed(), "replica", rank), device)
    _parted = True


def mark_parted(parted: bool) -> None:
    global _parted
    _parted = parted


@contextmanager
def kept_together() -> Iterator[None]:
    """For code that seeds the generators itself, and must not have a forward pass part them."""
    before = _parted
    mark_parted(True)
    try:
        yield
    finally:
        mark_parted(before)


def get_state(device: torch.device | None = None) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if device is not None and device.type not in ("cpu", "meta"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device | None = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device is not None and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)


def _numpy_was_seeded() -> bool:
    # A state fresh from a seed begins with that seed.
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return True
    words = state["state"]["key"]
    fresh: Any = np.random.RandomState(words[0]).get_state()
    return bool(np.array_equal(fresh[1], words))


def _python_was_seeded() -> bool:
    # Python keeps no record of its seed. But a 32-bit one can be read back from a fresh state, by undoing
    # the two mixing passes of the Mersenne Twister's init_by_array for one word, and then tried.
    words = random.getstate()[1]

    def mixed(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & _WORD

    before, after = (((words[i] + i) & _WORD) ^ mixed(words[i - 1], 1566083941) for i in (4, 5))
    start = 19650218
    for i in range(1, 6):
        start = (mixed(start, 1812433253) + i) & _WORD
    guess = (after - (start ^ mixed(before, 1664525))) & _WORD
    return bool(random.Random(guess).getstate()[1] == words)
