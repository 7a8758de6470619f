"""Seeds as pure functions of where in a run they are used."""

from hashlib import blake2b


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process and release."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1
