"""Reading a stream so that a resume gives the samples that an unbroken run would have had.

A stream's `state_dict` may leave out what the stream holds, such as a shuffle buffer. So a position has a state from
some steps earlier, and the checksum of a sample from each step since. A resume uses that state only if a copy of the
stream gives those samples again from it. Otherwise it reads from the start of the epoch, or of the run.
"""

import copy
import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from dtf.comm import generators
from dtf.comm.batches import fingerprint
from dtf.sampling.schedule import Schedule
from dtf.sampling.seeds import derive

#: The stream's state is taken this often, so a state is tried on between this many steps and twice as many.
_STATE_EVERY_STEPS = 16
#: A larger array is taken for data, which reading does not change.
_COPIED_BYTES = 16 << 20

Position = dict[str, Any]


class Start(NamedTuple):
    """A place to read from: `taken` samples into an epoch, where the stream had that state."""

    epoch: int
    taken: int
    state: Any


class StreamReader:
    """Reads a stream's samples, each under its own seed, and keeps the position that a checkpoint stores."""

    def __init__(self, dataset: Any, schedule: Schedule) -> None:
        self._dataset, self._schedule = dataset, schedule
        self._is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._samples: Iterator[Any] = iter(())
        self._taken = 0
        #: The `datasets` streams that have not begun to read since a state was loaded, each with its state then.
        self._loaded: list[tuple[Any, Any]] = []

    def first_position(self) -> Position:
        """The position before the first sample."""
        position = {"epoch": 0, "taken": 0, "ended": False, "state": None, "epoch_state": None}
        with suppress(Exception):  # Some streams have a state only once they are being read.
            position["epoch_state"] = self._state()
        return {**position, "states": [], "marks": [], "first_marks": []}

    def begin_epoch(self, position: Position) -> None:
        """Go on to the epoch of `position`, from the start of the stream or the end of the epoch before."""
        self._open(position["epoch"], 0, has_state=position["epoch_state"] is not None)

    def take(self, count: int) -> list[Any]:
        """The next samples: fewer at the end of the epoch."""
        samples = list(islice(self._samples, count))
        self._taken += len(samples)
        return samples

    def advance(self, position: Position, samples: list[Any], *, has_ended: bool) -> Position:
        """The position after a step of `samples`, which are the last that were taken."""
        epoch, taken = position["epoch"], position["taken"] + len(samples)
        states, marks, first_marks = (position.get(key, []) for key in ("states", "marks", "first_marks"))
        if samples:
            mark = [epoch, taken, fingerprint(samples[-1])]
            marks = [*marks, mark]
            if not position["taken"]:
                first_marks = [*first_marks[:1], mark]
        newest = states[-1][0] if states else 0
        if not has_ended and sum(1 for mark in marks if mark[1] > newest) >= _STATE_EVERY_STEPS:
            states, marks = [*states[-1:], [taken, self._state()]], [mark for mark in marks if mark[1] > newest]
        state = self._state() if has_ended else None
        recent = {"states": states, "marks": marks, "first_marks": first_marks}
        return {**position, **recent, "taken": taken, "ended": has_ended, "state": state}

    def find_start(self, position: Position) -> Start | None:
        """The nearest place from which the stream is seen to lead to `position`; None if it has other data."""
        epoch, states = position["epoch"], position.get("states", [])
        recent, first = ([mark for mark in position.get(key, []) if mark[2]] for key in ("marks", "first_marks"))
        has_state = len(states) == 2 and states[0][1] is not None and not _has_shuffle_buffer(self._dataset)
        if has_state and recent and self._gives(start := Start(epoch, *states[0]), recent):
            return start
        run_start = Start(0, 0, None)
        if not first or first[-1][0] != epoch:  # There is no sample to try a start on.
            return Start(epoch, 0, None) if self._has_independent_epochs() else run_start
        if self._gives(start := Start(epoch, 0, position.get("epoch_state")), first[-1:]):
            return start
        return run_start if self._gives(run_start, first[:1]) else None

    def catch_up(self, start: Start, position: Position) -> Iterator[bool]:
        """Read from `start` to `position`. Yields False at each sign of other data, and True now and then."""
        marks = [*position.get("first_marks", []), *position.get("marks", [])]
        expected = {(epoch, taken): checksum for epoch, taken, checksum in marks}
        self.load(start.state)
        for epoch in range(start.epoch, position["epoch"] + 1):
            has_state = start.state is not None and epoch == start.epoch
            self._open(epoch, start.taken if epoch == start.epoch else 0, has_state=has_state)
            while (epoch, self._taken) != (position["epoch"], position["taken"]) and (samples := self.take(1)):
                if (epoch, self._taken) in expected:
                    yield expected[epoch, self._taken] == fingerprint(samples[0])
                elif self._taken % 1000 == 0:
                    yield True
        beyond = list(islice(self._samples, 1)) if position["ended"] else []
        self._samples = chain(beyond, self._samples)
        yield self._taken == position["taken"] and not beyond

    def load(self, state: Any) -> None:
        """Give the stream a state of its own, if there is one."""
        if state is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
            self._loaded = [(part, part.state_dict()) for part in _parts(self._dataset) if _is_of_datasets(part)]

    def close(self) -> None:
        """End the pass, and with it any threads of the stream's own."""
        self._samples = iter(())

    def _state(self) -> Any:
        return copy.deepcopy(self._dataset.state_dict()) if self._is_stateful else None

    def _has_independent_epochs(self) -> bool:
        if self._is_stateful:
            return _is_of_datasets(self._dataset)
        return hasattr(self._dataset, "set_epoch") or get_worker_info() is not None

    def _gives(self, start: Start, marks: list[Any]) -> bool:
        """Whether the stream gives the samples of `marks` from `start`."""
        spare = _copy_of(self._dataset)
        if spare is None and start.state is None:  # A trial could not be undone, so the reading itself must check.
            return True
        trial = StreamReader(self._dataset if spare is None else spare, self._schedule)
        end = {"epoch": marks[-1][0], "taken": marks[-1][1], "ended": False, "marks": marks}
        try:
            return all(trial.catch_up(start, end))
        except (LookupError, TypeError):
            if start.state is None:
                raise
            return False  # The state is that of a stream of another structure.
        finally:
            trial.close()

    def _open(self, epoch: int, taken: int, *, has_state: bool) -> None:
        self._samples, self._taken = self._epoch(epoch, taken, may_be_spent=has_state and not taken), taken

    def _epoch(self, epoch: int, taken: int, *, may_be_spent: bool) -> Iterator[Any]:
        generators.seed(derive(self._schedule.seed, "stream", epoch))
        if self._schedule.sets_epoch and hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        samples = iter(self._dataset)
        while True:
            generators.seed(derive(self._schedule.seed, "sample", epoch, taken))
            found = list(islice(samples, 1))
            self._forget_used_states()
            if not found:
                break
            yield found[0]
            taken += 1
        if may_be_spent and not taken:  # A state from the end of an epoch may mean "finish that pass".
            yield from self._epoch(epoch, 0, may_be_spent=False)

    def _forget_used_states(self) -> None:
        """`datasets` begins every later pass at a loaded state too, unless `set_epoch` has been called."""
        waiting = []
        for part, state in self._loaded:
            if part.state_dict() == state:
                waiting.append((part, state))
            else:
                part.load_state_dict({})
        self._loaded = waiting


def next_epoch(position: Position) -> Position:
    """The position at the start of the epoch after the one that `position` has ended."""
    fresh: Position = {"taken": 0, "ended": False, "state": None, "states": [], "marks": []}
    return {**position, **fresh, "epoch": position["epoch"] + 1, "epoch_state": position["state"]}


def without_marks(position: Position) -> Position:
    """`position` without what it says of samples and states, for a stream that has changed."""
    return {**position, "epoch_state": None, "states": [], "marks": [], "first_marks": []}


def _parts(dataset: Any) -> list[Any]:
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


def _is_of_datasets(stream: Any) -> bool:
    return isinstance(stream, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _has_shuffle_buffer(dataset: Any) -> bool:
    """`datasets` never stores one. A trial could miss that, where a mixture seldom draws from the shuffled source."""
    return any(type(part).__name__ == "BufferShuffledExamplesIterable" for part in _parts(dataset))


def _copy_of(dataset: Any) -> Any:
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
