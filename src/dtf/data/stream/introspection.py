"""What a stream is made of: inner streams, shuffle buffers and random generators."""

import copy
import io
import pickle
import random
import sys
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

#: A larger array is taken for data, which reading does not change.
_COPIED_BYTES = 16 << 20


def parts_of(dataset: Any) -> list[Any]:
    """The stream, and the objects with a `state_dict` that it holds, directly or through one another."""
    parts, seen = [dataset], {id(dataset)}
    for part in parts:
        for value in getattr(part, "__dict__", {}).values():
            members = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
            for member in islice(members, 10_000):  # A longer list is one of samples.
                if id(member) not in seen and hasattr(type(member), "state_dict"):
                    seen.add(id(member))
                    parts.append(member)
    return parts


def is_of_datasets(stream: Any) -> bool:
    """Whether it is an `IterableDataset` of `datasets`."""
    return isinstance(stream, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def has_shuffle_buffer(dataset: Any) -> bool:
    """`datasets` never stores one. A trial could miss that, where a mixture seldom draws from the shuffled source."""
    return bool(_shuffle_buffers(dataset))


def has_unseeded_shuffle(dataset: Any) -> bool:
    """Whether `datasets`' `shuffle` was called with no seed."""
    return not all(_is_seeded(buffer.generator) for buffer in _shuffle_buffers(dataset))


def own_generators(dataset: Any) -> list[Any]:
    """The random generators that the stream or its transforms hold, apart from those that are seen to have a seed."""
    found = {id(held): held for part in parts_of(dataset) for held in _generators_in(part, depth=4)}
    return [held for held in found.values() if not (isinstance(held, np.random.Generator) and _is_seeded(held))]


def first_draws(dataset: Any) -> list[float]:
    """What each of `own_generators` would draw next. One with no seed gives another value in each process."""
    return [copy.deepcopy(generator).random() for generator in own_generators(dataset)]


def copy_of(dataset: Any) -> Any:
    """A deep copy that shares large arrays, which `copy.deepcopy` would read into memory; None if there can be none."""
    shared: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            size = value.nbytes if hasattr(type(value), "nbytes") else 0
            is_large = isinstance(size, int) and size > _COPIED_BYTES
            if not (is_large or isinstance(value, np.memmap | FunctionType | ModuleType | type)):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    try:
        Pickler(buffer := io.BytesIO()).dump(dataset)
        return Unpickler(io.BytesIO(buffer.getvalue())).load()
    except Exception:  # Such as a generator, an open file or a connection.
        return None


def _shuffle_buffers(dataset: Any) -> list[Any]:
    return [part for part in parts_of(dataset) if type(part).__name__ == "BufferShuffledExamplesIterable"]


def _is_seeded(generator: np.random.Generator) -> bool:
    """Given no seed, NumPy takes 128 bits from the system."""
    bits: Any = generator.bit_generator
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    if not (isinstance(bits, np.random.PCG64) and isinstance(entropy, int) and 96 < entropy.bit_length() <= 128):
        return True
    # NumPy 1 gives a copy new entropy that it never uses, which the generator's increment shows.
    return bool(np.random.PCG64(bits.seed_seq).state["state"]["inc"] != bits.state["state"]["inc"])  # type: ignore[arg-type]


def _generators_in(holder: Any, depth: int) -> Iterator[Any]:
    if type(holder) in (random.Random, np.random.RandomState, np.random.Generator):
        yield holder
    elif depth and not isinstance(holder, ModuleType):
        members = holder if isinstance(holder, list | tuple) else getattr(holder, "__dict__", {}).values()
        for member in islice(members, 32):
            yield from _generators_in(member, depth - 1)
