"""Reads a stream's samples, and keeps the position from which a resume gives the samples of an unbroken run.

A stream's `state_dict` may leave out what the stream holds, such as a shuffle buffer. So a position also has a state
from some steps earlier, and marks. A mark is `[epoch, taken, summary]`: the summary of the epoch's `taken`-th sample. A
resume trusts a state only if reading on from it reproduces the marks.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from dtf.comm import generators
from dtf.data.schedule import Schedule
from dtf.data.stream.introspection import first_draws, is_hf_dataset, stateful_parts
from dtf.data.stream.summaries import Comparison, summarise
from dtf.seeds import derive

#: An earlier state is kept this often, so it is tried on between this many steps and twice as many.
_STATE_EVERY_STEPS = 16
_FIRST_MARKS, _SKIPPED_AT_ONCE = 4, 1000

#: What a checkpoint stores of a stream:
#:   epoch, taken, ended   the epoch, the samples read in it, and whether it is over
#:   state, epoch_state    the stream's `state_dict` now and at the start of the epoch, or None
#:   states                up to two earlier `[taken, state]` of this epoch
#:   marks                 the last sample of each step since the older of `states`, or since the epoch began
#:   first_marks           the first samples of the run and of this epoch
#:   first_draws           what the stream's own generators drew first, which shows those that have no seed
#:   shards, shard         for a stream that shards itself, the number of data ranks and this rank's own
#:   has_worker_order      whether `datasets` must shuffle as it does in a loader worker
Position = dict[str, Any]


class StartPoint(NamedTuple):
    """A place to read from: `taken` samples into an epoch, where the stream had that state."""

    epoch: int
    taken: int
    state: Any


class StreamReader:
    """Reads a stream's samples, each under its own seed, and keeps the position that a checkpoint stores."""

    def __init__(self, dataset: Any, schedule: Schedule) -> None:
        self._dataset, self._schedule = dataset, schedule
        self.is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._samples: Iterator[Any] = iter(())
        self._taken = 0
        #: Whether the generators are seeded before each sample, and whether skipping may turn that off.
        self._seeds_samples, self._skips_unseeded = True, False
        #: The `datasets` streams that have not begun to read since a state was loaded, each with its state then.
        self._loaded: list[tuple[Any, Any]] = []

    def first_position(self) -> Position:
        """The position before the first sample."""
        position = {"epoch": 0, "taken": 0, "ended": False, "state": None, "epoch_state": None}
        with suppress(Exception):  # Some streams have a state only once they are being read.
            position["epoch_state"] = self.state()
        return {**position, "states": [], "marks": [], "first_marks": [], "first_draws": first_draws(self._dataset)}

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
        if position["ended"] and not samples:
            return {**position}
        epoch, taken, state = position["epoch"], position["taken"] + len(samples), self.state()
        states, marks, first_marks = (position.get(key, []) for key in ("states", "marks", "first_marks"))
        if samples:
            marks = [*marks, [epoch, taken, summarise(samples[-1])]]
        if samples and not position["taken"]:
            first_marks = marks_of_first_epoch(first_marks)
            first_marks += [[epoch, count, summarise(first)] for count, first in enumerate(samples[:_FIRST_MARKS], 1)]
        taken_at_last_state = states[-1][0] if states else 0
        marks_since = [mark for mark in marks if mark[1] > taken_at_last_state]
        if not has_ended and len(marks_since) >= _STATE_EVERY_STEPS:
            states, marks = [*states[-1:], [taken, state]], marks_since
        recent = {"states": states, "marks": marks, "first_marks": first_marks}
        return {**position, **recent, "taken": taken, "ended": has_ended, "state": state}

    def begin_at(self, start: StartPoint) -> None:
        """Go to `start` without reading."""
        self.load(start.state)
        self._open(start.epoch, start.taken, has_state=start.state is not None)

    def catch_up(
        self, start: StartPoint, position: Position, comparison: Comparison, *, can_read_twice: bool = True
    ) -> Iterator[None]:
        """Read from `start` to `position`, and compare the marks on the way. Yields now and then."""
        self.begin_at(start)
        if start.state is not None and (start.epoch, start.taken) == (position["epoch"], position["taken"]):
            if position["ended"]:  # A state from the end of an epoch may mean "begin the next".
                self.close()
            comparison.has_arrived = True
            return
        marks = [*position.get("first_marks", []), *position.get("marks", [])]
        self._skips_unseeded = can_read_twice and is_hf_dataset(self._dataset) and not start.taken
        for epoch in range(start.epoch, position["epoch"] + 1):
            if epoch != start.epoch:
                self._open(epoch, 0, has_state=False)
            expected = {taken: summary for marked, taken, summary in marks if marked == epoch and taken > self._taken}
            for taken in sorted(expected):
                yield from self._skip_to(epoch, taken - 1)
                comparison.pairs += [(expected[taken], summarise(sample)) for sample in self.take(1)]
            end = position["taken"] if epoch == position["epoch"] else sys.maxsize
            yield from self._skip_to(epoch, end)
        beyond = list(islice(self._samples, 1)) if position["ended"] else []
        self._samples = chain(beyond, self._samples)
        comparison.has_arrived = self._taken == position["taken"] and not beyond

    def load(self, state: Any) -> None:
        """Give the stream a state of its own, if there is one."""
        if state is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
            self._loaded = [(part, part.state_dict()) for part in stateful_parts(self._dataset) if is_hf_dataset(part)]

    def close(self) -> None:
        """End the pass, and with it any threads of the stream's own."""
        self._samples = iter(())

    def state(self) -> Any:
        """A copy of the stream's state, or None."""
        return copy.deepcopy(self._dataset.state_dict()) if self.is_stateful else None

    def _skip_to(self, epoch: int, end: int) -> Iterator[None]:
        """Reads and drops samples until `end` of the epoch are taken. Yields now and then.

        Seeding takes longer than reading a simple sample, so it is left out where the epoch can be begun again. If the
        stream then turns out to draw from the global generators, the epoch is read again, with seeds.
        """
        generators.seed(0)
        untouched_draws = generators.next_draws()
        while self._taken < end:
            wanted = min(end - self._taken, _SKIPPED_AT_ONCE) if self._taken else 1
            self._seeds_samples = not (self._skips_unseeded and self._taken)
            generators.seed(0)
            count = sum(1 for _ in islice(self._samples, wanted))
            self._taken += count
            has_missed_seeds = not self._seeds_samples and generators.next_draws() != untouched_draws
            self._seeds_samples = True
            yield
            if has_missed_seeds:  # What it drew may have decided the order, so read the epoch again.
                self._skips_unseeded = False
                self._open(epoch, 0, has_state=False)
            elif count < wanted:
                return

    def _open(self, epoch: int, taken: int, *, has_state: bool) -> None:
        self._samples, self._taken = self._iterate_epoch(epoch, taken, may_be_exhausted=has_state and not taken), taken

    def _iterate_epoch(self, epoch: int, taken: int, *, may_be_exhausted: bool) -> Iterator[Any]:
        generators.seed(derive(self._schedule.seed, "stream", epoch))
        if self._schedule.sets_epoch and hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        samples = iter(self._dataset)
        while True:
            if self._seeds_samples:
                generators.seed(derive(self._schedule.seed, "sample", epoch, taken))
            found = list(islice(samples, 1))
            self._forget_used_states()
            if not found:
                break
            yield found[0]
            taken += 1
        if may_be_exhausted and not taken:  # A state from the end of an epoch may mean "finish that pass".
            yield from self._iterate_epoch(epoch, 0, may_be_exhausted=False)

    def _forget_used_states(self) -> None:
        """`datasets` begins every later pass at a loaded state too, unless `set_epoch` has been called."""
        waiting = []
        for part, state in self._loaded:
            if part.state_dict() == state:
                waiting.append((part, state))
            else:
                part.load_state_dict({})
        self._loaded = waiting


def marks_of_first_epoch(marks: list[Any]) -> list[Any]:
    """The marks that are of the same epoch as the first mark."""
    return [mark for mark in marks if mark[0] == marks[0][0]]


def next_epoch(position: Position) -> Position:
    """The position at the start of the epoch after the one that `position` has ended."""
    fresh: Position = {"taken": 0, "ended": False, "state": None, "states": [], "marks": []}
    return {**position, **fresh, "epoch": position["epoch"] + 1, "epoch_state": position["state"]}


def without_marks(position: Position) -> Position:
    """`position` without what it says of samples and states, for a stream that has changed."""
    return {**position, "epoch_state": None, "states": [], "marks": [], "first_marks": []}
