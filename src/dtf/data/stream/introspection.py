"""Looks inside a user's stream for inner streams, shuffle buffers, random generators and state, and copies it."""

import copy
import io
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

#: A larger array is taken for data, which reading does not change.
_COPIED_BYTES = 16 << 20
#: The search through a stream's objects: how deep it goes, into how many members of each object, and of all.
_DEPTH, _WIDTH, _MOST_OBJECTS = 6, 100, 10_000
#: What the objects of these packages change in themselves, such as a tokenizer's settings, changes no later sample.
_STATELESS_PACKAGES = {"transformers", "tokenizers", "logging", "tqdm"}
#: An array of up to this size is compared by its values.
_COMPARED_BYTES = 1 << 16
#: The steps of a `datasets` stream whose shards together give the samples of the whole. Those of `skip`, `take`,
#: `repeat` and `interleave_datasets` do not.
_SHARDABLE_STEPS = {
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "BufferShuffledExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
#: The steps that `shuffle` adds, from the outside in: the buffer, and two that feed it in some releases.
_SHUFFLE_STEPS = (
    "BufferShuffledExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "RebatchedArrowExamplesIterable",
)


def stateful_parts(dataset: Any) -> list[Any]:
    """The stream, and the objects with a `state_dict` that it holds, directly or through one another."""
    parts, seen = [dataset], {id(dataset)}
    for part in parts:
        for value in getattr(part, "__dict__", {}).values():
            members: Any = [value]
            if isinstance(value, dict):
                members = value.values()
            elif type(value) in (list, tuple):
                members = value
            for member in islice(members, 10_000):  # A longer list is one of samples.
                if id(member) not in seen and hasattr(type(member), "state_dict"):
                    seen.add(id(member))
                    parts.append(member)
    return parts


def is_hf_dataset(stream: Any) -> bool:
    """Whether the stream is an `IterableDataset` of Hugging Face `datasets`."""
    return isinstance(stream, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def is_safe_to_shard(dataset: Any) -> bool:
    """Whether a `datasets` stream has several shards, which together give the same samples as the whole."""
    if dataset.num_shards < 2 or getattr(dataset, "_distributed", True) or has_unseeded_shuffle(dataset):
        return False
    steps = [getattr(dataset, "_ex_iterable", None)]
    for step in steps:
        depends_on_place = getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False)
        if depends_on_place or type(step).__name__ not in _SHARDABLE_STEPS:
            return False
        inner = getattr(step, "ex_iterable", None)
        steps += getattr(step, "ex_iterables", []) if inner is None else [inner]
    return not (has_own_generator(dataset) or batches_after_shuffle(dataset))


def batches_after_shuffle(dataset: Any) -> bool:
    """Whether a batched `map` or `filter` takes its rows from a shuffle buffer, which mixes those of several shards."""
    steps = [part for part in stateful_parts(dataset) if getattr(part, "batched", False)]
    return any(getattr(step, "batch_size", None) != 1 and has_shuffle_buffer(step) for step in steps)


def is_split_by_node(dataset: Any) -> bool:
    """Whether `datasets`' `split_dataset_by_node` has left this rank only a part of the stream."""
    return any(getattr(getattr(part, "_distributed", None), "world_size", 1) > 1 for part in stateful_parts(dataset))


def has_own_generator(dataset: Any) -> bool:
    """Whether a `map` or `filter` of a `datasets` stream is seen to reach a random generator that dtf does not seed.

    All shards would share that generator, and no state holds it.
    """
    return is_hf_dataset(dataset) and bool(_generators_in(_functions_of(dataset), _members_and_names))


def has_open_file(dataset: Any) -> bool:
    """Whether a `map` or `filter` of a `datasets` stream is seen to reach a file that is open for reading."""
    files = [holder for holder in _state_holders(dataset) if issubclass(type(holder), io.IOBase)]
    return any(not file.closed and file.readable() for file in files)


class FunctionState:
    """A record of what the `map` and `filter` functions of a `datasets` stream can reach."""

    def __init__(self, dataset: Any) -> None:
        # The objects are held so that no new one gets the `id` of one of them.
        self._dataset, self._holders = dataset, _state_holders(dataset)
        self._descriptions = list(map(_describe, self._holders))

    def has_changed(self) -> bool:
        """Whether any of it has been changed or replaced since."""
        return list(map(_describe, _state_holders(self._dataset))) != self._descriptions


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether the stream has a shuffle buffer of `datasets`, which its `state_dict` always leaves out.

    A trial could miss the buffer, where a mixture seldom draws from the shuffled source.
    """
    return bool(_shuffle_buffers(dataset))


def shuffle_buffer_size(dataset: Any) -> int:
    """How many samples the stream's largest shuffle buffer of `datasets` holds; 0 if it has none."""
    return max((buffer.buffer_size for buffer in _shuffle_buffers(dataset)), default=0)


def shuffle_draws(dataset: Any) -> list[float]:
    """A number from each shuffle buffer's generator, which tells their seeds apart."""
    return [copy.deepcopy(buffer.generator).random() for buffer in _shuffle_buffers(dataset)]


def remove_shuffle_buffers(dataset: Any) -> None:
    """Take the steps that `shuffle` has added out of a `datasets` stream. Other streams that share them keep them."""

    def without_buffers(step: Any) -> Any:
        if type(step).__name__ == _SHUFFLE_STEPS[0]:
            for name in _SHUFFLE_STEPS:
                step = step.ex_iterable if type(step).__name__ == name else step
            return without_buffers(step)
        step = copy.copy(step)
        if hasattr(step, "ex_iterable"):
            step.ex_iterable = without_buffers(step.ex_iterable)
        elif hasattr(step, "ex_iterables"):
            step.ex_iterables = list(map(without_buffers, step.ex_iterables))
        return step

    dataset._ex_iterable = without_buffers(dataset._ex_iterable)


def has_unseeded_shuffle(dataset: Any) -> bool:
    """Whether `datasets`' `shuffle` was called with no seed."""
    return not all(_is_seeded(buffer.generator) for buffer in _shuffle_buffers(dataset))


def maybe_unseeded_generators(dataset: Any) -> list[Any]:
    """The random generators that the stream or its transforms hold, apart from those that are seen to have a seed."""
    # A copy of the stream shares its functions, so drawing from a generator of theirs would change the stream itself.
    found = _generators_in(stateful_parts(dataset), _members)
    found = [rng for rng in found if type(rng) in (random.Random, np.random.RandomState, np.random.Generator)]
    return [rng for rng in found if not (isinstance(rng, np.random.Generator) and _is_seeded(rng))]


def first_draws(dataset: Any) -> list[float]:
    """What each generator that may lack a seed would draw next. One with no seed differs in each process."""
    return [copy.deepcopy(generator).random() for generator in maybe_unseeded_generators(dataset)]


def copy_of(dataset: Any) -> Any:
    """A deep copy that shares large arrays, which `copy.deepcopy` would read into memory; None if copying fails."""
    shared: list[Any] = []

    class Pickler(pickle.Pickler):
        """Leaves out large arrays, functions and modules, which the copy shares with the original."""

        def persistent_id(self, value: Any) -> int | None:
            size = value.nbytes if hasattr(type(value), "nbytes") else 0
            is_large = isinstance(size, int) and size > _COPIED_BYTES
            if not (is_large or isinstance(value, np.memmap | FunctionType | ModuleType | type)):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        """Puts the shared objects back."""

        def persistent_load(self, index: int) -> Any:
            return shared[index]

    try:
        Pickler(buffer := io.BytesIO()).dump(dataset)
        return Unpickler(io.BytesIO(buffer.getvalue())).load()
    except Exception:  # Such as a generator, an open file or a connection.
        return None


def _shuffle_buffers(dataset: Any) -> list[Any]:
    return [part for part in stateful_parts(dataset) if type(part).__name__ == _SHUFFLE_STEPS[0]]


def _is_seeded(generator: np.random.Generator) -> bool:
    """Whether the generator was given a seed. Given none, NumPy takes 128 bits from the system."""
    bits: Any = generator.bit_generator
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    if not (isinstance(bits, np.random.PCG64) and isinstance(entropy, int) and 96 < entropy.bit_length() <= 128):
        return True
    # NumPy 1 gives a copy new entropy that it never uses, which the generator's increment shows.
    return bool(np.random.PCG64(bits.seed_seq).state["state"]["inc"] != bits.state["state"]["inc"])  # type: ignore[arg-type]


def _functions_of(dataset: Any) -> list[Any]:
    return [getattr(part, name, None) for part in stateful_parts(dataset) for name in ("function", "fn_kwargs")]


def _generators_in(roots: list[Any], members: Callable[[Any], Iterator[Any]]) -> list[Any]:
    kinds = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    return [holder for holder in _reachable(roots, members) if issubclass(type(holder), kinds)]


def _reachable(roots: list[Any], members: Callable[[Any], Iterator[Any]]) -> list[Any]:
    """The objects that `roots` lead to through `members`, apart from the global generators, which dtf seeds."""
    seeded = [torch.default_generator, *(getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))]
    found, seen, level = list[Any](), set(map(id, seeded)), roots
    for _ in range(_DEPTH):
        new = {id(holder): holder for holder in level if id(holder) not in seen}
        seen.update(new)
        found += new.values()
        inner = chain.from_iterable(islice(members(holder), _WIDTH) for holder in new.values())
        level = list(islice(inner, _MOST_OBJECTS))
    return found


def _state_holders(dataset: Any) -> list[Any]:
    return _reachable(_functions_of(dataset), _state_members)


def _state_members(holder: Any) -> Iterator[Any]:
    origins = [holder] if isinstance(holder, FunctionType) else type(holder).__mro__
    if _STATELESS_PACKAGES.isdisjoint(str(origin.__module__).partition(".")[0] for origin in origins):
        yield from holder if isinstance(holder, deque) else _members_and_names(holder)


def _describe(holder: Any) -> Any:
    """A value that differs once the object has been replaced, or changed in a way that its members do not show."""
    if isinstance(holder, dict | list | set | deque):
        # Each object is listed only once, so a number that takes the value of another would go unnoticed.
        members = islice(holder.values() if isinstance(holder, dict) else holder, _WIDTH)
        return id(holder), len(holder), list(map(_identify, members))
    if isinstance(holder, count):
        return repr(holder)
    if isinstance(holder, np.ndarray) and holder.nbytes <= _COMPARED_BYTES:
        return holder.tobytes()
    return _identify(holder), list(map(_identify, islice(_state_members(holder), _WIDTH)))


def _identify(value: Any) -> Any:
    return value if type(value) in (int, str, bytes) else id(value)


def _members(holder: Any) -> Iterator[Any]:
    """A sequence's items, or an object's attributes."""
    if isinstance(holder, list | tuple):
        yield from holder
    elif not isinstance(holder, ModuleType | type):
        yield from getattr(holder, "__dict__", {}).values()


def _members_and_names(holder: Any) -> Iterator[Any]:
    """An object's members, or what a function's code can name: its closure, its defaults and the globals it uses."""
    if isinstance(holder, FunctionType):
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # A variable that has no value yet.
                yield cell.cell_contents
        yield from (*(holder.__defaults__ or ()), *(holder.__kwdefaults__ or {}).values())
        codes = [holder.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            yield from (holder.__globals__[name] for name in code.co_names if name in holder.__globals__)
    elif isinstance(holder, MethodType | BuiltinMethodType):
        yield from (holder.__self__, getattr(holder, "__func__", None))
    elif isinstance(holder, partial):
        yield from (holder.func, *holder.args, *holder.keywords.values())
    elif isinstance(holder, dict):
        yield from holder.values()
    else:
        if callable(holder) and not isinstance(holder, type):
            yield type(holder).__call__
        yield from _members(holder)
