"""Choosing where a resumed stream reads from, by trials on copies of it.

In order of preference: an earlier state, if it leads to the run's last samples and to the checkpoint's state; the
checkpoint's state, if states are seen to restore this stream; the start of the epoch; the start of the run.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from dtf.comm.batches import fingerprint
from dtf.sampling.schedule import Schedule
from dtf.train.stream_marks import Comparison, Summary, summarise, unequal_fields
from dtf.train.stream_parts import copy_of, first_draws, has_shuffle_buffer, is_of_datasets, own_generators
from dtf.train.stream_reader import Position, Start, StreamReader

_TRIAL_SAMPLES = 128
#: After so many samples a trial takes a state. A buffer that is empty at one of two neighbours is not at the other.
_TRIAL_STATES = (1, 2, 61, 62)


class Plan(NamedTuple):
    """How a resume gets to the checkpoint's position."""

    start: Start
    #: The fields that differ from one reading to the next, or None if the stream cannot be copied to find out.
    random_fields: frozenset[str] | None
    #: Whether the stream begins with other samples than it did.
    has_changed: bool = False
    #: Whether later samples may differ in some fields, since no state could bring back what the loop had changed.
    needs_only_order: bool = False
    #: Where to go on from if reading from `start` gives other samples than the run had read.
    fallback: Start | None = None


class Planner:
    """Makes the plan for one position."""

    def __init__(self, dataset: Any, schedule: Schedule, position: Position) -> None:
        self._dataset, self._schedule, self._position = dataset, schedule, position
        self._can_copy = copy_of(dataset) is not None
        reader = StreamReader(dataset, schedule)
        self._is_stateful = reader.is_stateful
        epoch, states = position["epoch"], position.get("states", [])
        self._run_start = Start(0, 0, None if self._can_copy else reader.first_position()["epoch_state"])
        self._epoch_start = Start(epoch, 0, position.get("epoch_state") if self._is_stateful else None)
        self._checkpoint = Start(epoch, position["taken"], position["state"])
        self._has_state = self._is_stateful and position["state"] is not None
        self._is_state_usable = self._has_state and not has_shuffle_buffer(dataset)
        self._earlier = Start(epoch, *states[0]) if self._is_state_usable and len(states) == 2 else self._epoch_start
        self._random_fields = self._find_random_fields()

    def make_plan(self) -> Plan:
        """The nearest start from which the stream is seen to go on as the run would have."""
        random_fields, is_own = self._random_fields, not is_of_datasets(self._dataset)
        # With no copy, the first samples are read before another trial can leave something in the stream.
        start = None if self._can_copy else self._find_far_start()
        if self._is_state_usable and self._leads_to_checkpoint(self._earlier):
            return Plan(self._earlier, random_fields)
        start = self._find_far_start() if self._can_copy else start
        # The loop may have changed the stream, which only the checkpoint's state tells. No loop can change that of a
        # `datasets` stream.
        if self._is_state_usable and is_own and all(map(self._is_restored, (self._epoch_start, self._earlier))):
            return Plan(self._checkpoint, random_fields, has_changed=start is None)
        if start is None:
            return Plan(self._epoch_start._replace(state=self._run_start.state), random_fields, has_changed=True)
        has_own_state = self._has_state and is_own
        is_known = bool(self._position.get("first_marks")) and self._can_try(start)
        fallback = self._checkpoint if is_known and (has_own_state or self._is_state_usable) else None
        return Plan(start, random_fields, needs_only_order=not has_own_state, fallback=fallback)

    def _find_far_start(self) -> Start | None:
        """The start of the epoch or of the run; None if the stream begins with other samples than it did."""
        marks = self._position.get("first_marks", [])
        of_epoch = [mark for mark in marks if mark[0] == self._position["epoch"] and mark[2]]
        if not of_epoch:
            return self._epoch_start._replace(state=None) if self._has_independent_epochs() else self._run_start
        if self._begins_with(self._epoch_start, of_epoch):
            return self._epoch_start
        of_run = [mark for mark in marks if mark[0] == marks[0][0]]
        return self._run_start if self._begins_with(self._run_start, of_run) else None

    def _has_independent_epochs(self) -> bool:
        if self._is_stateful:
            return is_of_datasets(self._dataset)
        return hasattr(self._dataset, "set_epoch") or get_worker_info() is not None

    def _begins_with(self, start: Start, marks: list[Any]) -> bool:
        if not self._can_try(start):  # Then the reading itself must check.
            return True
        with self._trial(start) as reader:
            return self._gives(reader, start, marks)
        return False

    def _leads_to_checkpoint(self, start: Start) -> bool:
        marks = self._position.get("marks", [])
        if not (marks and marks[-1][2] and self._can_try(start)):
            return False
        if not start.taken and marks[0][1] > self._schedule.batch_size:  # The marks do not reach back to the start.
            return False
        with self._trial(start) as reader:
            if not self._gives(reader, start, marks):
                return False
            if self._position["ended"]:
                reader.take(1)
            return is_of_datasets(self._dataset) or fingerprint(reader.state()) == fingerprint(self._checkpoint.state)
        return False

    def _is_restored(self, start: Start) -> bool:
        """Whether the stream goes on from its states, a little after `start`, as it does when it is left alone."""
        if not self._can_try(start):
            start = self._checkpoint
        with self._trial(start) as reader:
            reader.begin_at(start)
            samples: list[Summary] = []
            states = {}
            for sample in _summaries(reader, 2 * _TRIAL_SAMPLES):
                samples.append(sample)
                if len(samples) in _TRIAL_STATES:
                    states[len(samples)] = Start(start.epoch, start.taken + len(samples), reader.state())
            reader.close()
            return all(self._goes_on_with(later, samples[count:]) for count, later in states.items())
        return False

    def _goes_on_with(self, start: Start, expected: list[Summary]) -> bool:
        found = self._read(start, len(expected))
        return len(found) == len(expected) and unequal_fields(found, expected) <= (self._random_fields or frozenset())

    def _find_random_fields(self) -> frozenset[str] | None:
        """Those that differ between two copies, when the generators that had no seed are moved on in one of them."""
        if not self._can_copy:
            return None
        other = copy_of(self._dataset)
        stored = self._position.get("first_draws", [])
        for generator, was, now in zip(own_generators(other), stored, first_draws(other), strict=False):
            if was != now:
                generator.random()
        start = self._earlier
        return unequal_fields(self._read(start, _TRIAL_SAMPLES), self._read(start, _TRIAL_SAMPLES, other))

    def _read(self, start: Start, count: int, dataset: Any = None) -> list[Summary]:
        with self._trial(start, dataset) as reader:
            reader.begin_at(start)
            return list(_summaries(reader, count))
        return []

    def _gives(self, reader: StreamReader, start: Start, marks: list[Any]) -> bool:
        end, comparison = {"epoch": marks[-1][0], "taken": marks[-1][1], "ended": False, "marks": marks}, Comparison()
        list(reader.catch_up(start, end, comparison))
        return comparison.has_same_samples(self._random_fields)

    def _can_try(self, start: Start) -> bool:
        """Without a copy, only loading a state undoes a trial."""
        return self._can_copy or start.state is not None

    @contextmanager
    def _trial(self, start: Start, dataset: Any = None) -> Iterator[StreamReader]:
        """A reader of a copy, if there can be one. A state that does not fit the stream ends the block early."""
        if dataset is None:
            dataset = copy_of(self._dataset) if self._can_copy else self._dataset
        with closing(StreamReader(dataset, self._schedule)) as reader:
            try:
                yield reader
            except (LookupError, TypeError):
                if start.state is None:
                    raise


def _summaries(reader: StreamReader, count: int) -> Iterator[Summary]:
    for _ in range(count):
        yield from map(summarise, reader.take(1))
