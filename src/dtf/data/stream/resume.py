"""Chooses where a resumed stream reads from, by trying the candidates on copies of it.

In order of preference: an earlier state, if it leads to the run's last samples and to the checkpoint's state; the
checkpoint's state, if states are seen to restore this stream; the start of the epoch; the start of the run.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from dtf.comm.batches import fingerprint
from dtf.data.schedule import Schedule
from dtf.data.stream.introspection import (
    copy_of,
    first_draws,
    has_shuffle_buffer,
    is_hf_dataset,
    maybe_unseeded_generators,
)
from dtf.data.stream.reader import Position, StartPoint, StreamReader, marks_of_first_epoch
from dtf.data.stream.summaries import Comparison, Summary, summarise, unequal_fields

_TRIAL_SAMPLES = 128
#: After so many samples a trial takes a state. A buffer that is empty at one of two neighbours is not at the other.
_TRIAL_STATES = (1, 2, 61, 62)


class ResumePlan(NamedTuple):
    """How a resume gets to the checkpoint's position."""

    start: StartPoint
    #: The fields that differ from one reading to the next, or None if the stream cannot be copied to find out.
    random_fields: frozenset[str] | None
    #: Whether the stream begins with other samples than it did.
    has_changed: bool = False
    #: Whether later samples may differ in some fields, since no state could bring back what the loop had changed.
    needs_only_order: bool = False
    #: Where to go on from if reading from `start` gives other samples than the run had read.
    fallback: StartPoint | None = None
    #: False if the stream's functions keep state, which reading a sample a second time would change.
    can_read_twice: bool = True


class ResumePlanner:
    """Makes the `ResumePlan` for one checkpoint's position."""

    def __init__(self, dataset: Any, schedule: Schedule, position: Position) -> None:
        self._dataset, self._schedule, self._position = dataset, schedule, position
        self._can_copy = copy_of(dataset) is not None
        reader = StreamReader(dataset, schedule)
        self._is_stateful = reader.is_stateful
        epoch, states = position["epoch"], position.get("states", [])
        self._run_start = StartPoint(0, 0, None if self._can_copy else reader.first_position()["epoch_state"])
        self._epoch_start = StartPoint(epoch, 0, position.get("epoch_state") if self._is_stateful else None)
        self._checkpoint = StartPoint(epoch, position["taken"], position["state"])
        self._has_state = self._is_stateful and position["state"] is not None
        self._is_state_usable = self._has_state and not has_shuffle_buffer(dataset)
        self._earlier = (
            StartPoint(epoch, *states[0]) if self._is_state_usable and len(states) == 2 else self._epoch_start
        )
        self._random_fields = self._find_random_fields()

    def make_plan(self) -> ResumePlan:
        """The nearest start from which the stream is seen to go on as the run would have."""
        random_fields, is_custom = self._random_fields, not is_hf_dataset(self._dataset)
        # With no copy, the first samples are read before another trial can leave something in the stream.
        start = None if self._can_copy else self._find_replay_start()
        if self._is_state_usable and self._leads_to_checkpoint(self._earlier):
            return ResumePlan(self._earlier, random_fields)
        if self._can_copy:
            start = self._find_replay_start()
        # The loop may have changed the stream, which only the checkpoint's state tells. No loop can change that of a
        # `datasets` stream.
        may_use_state = self._is_state_usable and is_custom
        if may_use_state and all(map(self._states_restore_stream, (self._epoch_start, self._earlier))):
            return ResumePlan(self._checkpoint, random_fields, has_changed=start is None)
        if start is None:
            return ResumePlan(self._epoch_start._replace(state=self._run_start.state), random_fields, has_changed=True)
        has_custom_state = self._has_state and is_custom
        is_verified = bool(self._position.get("first_marks")) and self._can_try(start)
        fallback = self._checkpoint if is_verified and (has_custom_state or self._is_state_usable) else None
        return ResumePlan(start, random_fields, needs_only_order=not has_custom_state, fallback=fallback)

    def _find_replay_start(self) -> StartPoint | None:
        """The start of the epoch or of the run; None if the stream begins with other samples than it did."""
        marks = self._position.get("first_marks", [])
        of_epoch = [mark for mark in marks if mark[0] == self._position["epoch"] and mark[2]]
        if not of_epoch:
            return self._epoch_start._replace(state=None) if self._has_independent_epochs() else self._run_start
        if self._begins_with(self._epoch_start, of_epoch):
            return self._epoch_start
        return self._run_start if self._begins_with(self._run_start, marks_of_first_epoch(marks)) else None

    def _has_independent_epochs(self) -> bool:
        if self._is_stateful:
            return is_hf_dataset(self._dataset)
        return hasattr(self._dataset, "set_epoch") or get_worker_info() is not None

    def _begins_with(self, start: StartPoint, marks: list[Any]) -> bool:
        if not self._can_try(start):  # Then the reading itself must check.
            return True
        with self._trial(start) as reader:
            return self._reproduces_marks(reader, start, marks)
        return False

    def _leads_to_checkpoint(self, start: StartPoint) -> bool:
        """Whether reading from `start` gives the run's last samples, and ends in the checkpoint's state."""
        marks = self._position.get("marks", [])
        if not marks:
            return False
        (_, first_taken, _), (_, _, last_summary) = marks[0], marks[-1]
        if not (last_summary and self._can_try(start)):
            return False
        if not start.taken and first_taken > self._schedule.batch_size:  # The marks do not reach back to the start.
            return False
        with self._trial(start) as reader:
            if not self._reproduces_marks(reader, start, marks):
                return False
            if self._position["ended"]:
                reader.take(1)
            return is_hf_dataset(self._dataset) or fingerprint(reader.state()) == fingerprint(self._checkpoint.state)
        return False

    def _states_restore_stream(self, start: StartPoint) -> bool:
        """Whether states taken a little after `start` give, once loaded, the samples that an unbroken pass gives."""
        if not self._can_try(start):
            start = self._checkpoint
        with self._trial(start) as reader:
            reader.begin_at(start)
            samples: list[Summary] = []
            states = {}
            for sample in _summaries(reader, 2 * _TRIAL_SAMPLES):
                samples.append(sample)
                if len(samples) in _TRIAL_STATES:
                    states[len(samples)] = StartPoint(start.epoch, start.taken + len(samples), reader.state())
            reader.close()
            return all(self._continues_with(later, samples[count:]) for count, later in states.items())
        return False

    def _continues_with(self, start: StartPoint, expected: list[Summary]) -> bool:
        found = self._read(start, len(expected))
        return len(found) == len(expected) and unequal_fields(found, expected) <= (self._random_fields or frozenset())

    def _find_random_fields(self) -> frozenset[str] | None:
        """The fields that differ between two copies, when one copy's unseeded generators are advanced by a draw."""
        if not self._can_copy:
            return None
        other = copy_of(self._dataset)
        stored = self._position.get("first_draws", [])
        for generator, was, now in zip(maybe_unseeded_generators(other), stored, first_draws(other), strict=False):
            if was != now:
                generator.random()
        start = self._earlier
        return unequal_fields(self._read(start, _TRIAL_SAMPLES), self._read(start, _TRIAL_SAMPLES, other))

    def _read(self, start: StartPoint, count: int, dataset: Any = None) -> list[Summary]:
        with self._trial(start, dataset) as reader:
            reader.begin_at(start)
            return list(_summaries(reader, count))
        return []

    def _reproduces_marks(self, reader: StreamReader, start: StartPoint, marks: list[Any]) -> bool:
        epoch, taken, _ = marks[-1]
        end, comparison = {"epoch": epoch, "taken": taken, "ended": False, "marks": marks}, Comparison()
        list(reader.catch_up(start, end, comparison))
        return comparison.has_same_samples(self._random_fields)

    def _can_try(self, start: StartPoint) -> bool:
        """Whether a trial from `start` can be undone. Without a copy, only loading a state undoes it."""
        return self._can_copy or start.state is not None

    @contextmanager
    def _trial(self, start: StartPoint, dataset: Any = None) -> Iterator[StreamReader]:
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
