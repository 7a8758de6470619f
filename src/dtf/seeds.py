"""Seeds as pure functions of where in a run they are used."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import numpy as np


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process and release."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_host_rng(value: int) -> None:
    """Seeds Python's and NumPy's global generators."""
    random.seed(value)
    np.random.seed(value & 0xFFFFFFFF)


@contextmanager
def preserve_host_rng() -> Iterator[None]:
    """Restores Python's and NumPy's global generators when the block ends."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
