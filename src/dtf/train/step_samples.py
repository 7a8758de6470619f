"""Says which samples a step had: by their indices in a map-style data set, or by their positions in a stream."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dtf.cluster.hosts import list_some
from dtf.data.schedule import Schedule
from dtf.rpc import tree

_MOST_SHOWN = 32


class StepSpan(NamedTuple):
    """Where a step's samples lie in their epoch. Checkpoints store it as a list."""

    number: int
    epoch: int
    #: The position of the first sample. None in a stream that has resumed from a checkpoint without a span.
    first: int | None
    samples: int

    def first_of(self, number: int, epoch: int) -> int | None:
        """The `first` of the step that is taken next, which is this step again if the script left it unfinished."""
        if epoch != self.epoch:
            return 0
        return self.first if number == self.number or self.first is None else self.first + self.samples


class StepSamples(NamedTuple):
    """A step's samples, which are looked up only if they are to be reported."""

    span: StepSpan
    schedule: Schedule
    #: Of a map-style data set, and else None.
    length: int | None

    @property
    def is_short(self) -> bool:
        """Whether the step has under half of the usual samples, as the last of an epoch may."""
        return 2 * self.span.samples < min(self.schedule.batch_size, self.length or self.schedule.batch_size)

    def describe(self, places: Iterable[int]) -> str:
        """The samples at these places of the global batch, in words."""
        _, epoch, first, _ = self.span
        if self.length is not None:
            indices = self._indices()
            return f"the data set's indices {list_some(sorted(indices[place] for place in places), _MOST_SHOWN)}"
        spans = tree.union(tree.only((first or 0) + place) for place in places)
        listed = list_some(f"{start} to {stop - 1}" if stop - start > 1 else start for start, stop in spans)
        return (
            f"the batch's places {listed}" if first is None else f"the positions {listed} of the stream's epoch {epoch}"
        )

    def describe_all(self, directory: Path) -> str:
        """All samples, in words. Indices that are too many for a message also go to a file in the run's `directory`."""
        described = self.describe(range(self.span.samples))
        if self.length is not None and self.span.samples > _MOST_SHOWN:
            path = directory / "logs" / f"samples-of-step-{self.span.number}.txt"
            with suppress(OSError):  # Training must not fail for a report.
                path.parent.mkdir(exist_ok=True)
                path.write_text("".join(f"{index}\n" for index in self._indices()))
                described += f", which {path} lists"
        return described

    def _indices(self) -> list[int]:
        _, epoch, first, samples = self.span
        assert self.length is not None and first is not None
        return self.schedule.samples(self.length, epoch, range(first, first + samples))
