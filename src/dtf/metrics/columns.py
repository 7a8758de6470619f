"""A run's numbers by column, so that a curve can be read without parsing every record.

Parsing the JSON of a run of 100,000 steps takes seconds, and a dashboard or a plot should open within one. So the
numbers are stored a second time, in blocks: in a cache beside metrics.jsonl, and in a pool's database. In a block each
name has one float64 for each record: NaN where the record lacks the name, and infinity where its value was not finite.
"""

import json
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

BLOCK_RECORDS = 1024
#: The limit for a stored block and for a dashboard. A name takes 8 kB in each block, however seldom it is logged.
MOST_NAMES = 1000
#: The keys that dtf adds to a record: each name's minimum, maximum and standard deviation across ranks; what happened
#: before this step, in words; and the run's total number of steps.
SPREAD, EVENT, TOTAL = "_spread", "_event", "_steps"
#: Only on the way to a pool's server, in the first record of a start: its `setup`, and the `restart` that it is.
RUN = "_run"
ACROSS_RANKS, _SPREAD_PARTS = "across_ranks/", ("min", "max", "std")

Record = Mapping[str, Any]
Block = dict[str, bytes]


def number_in(record: Record, name: str) -> float | None:
    """The record's value of that name, if it is a finite number."""
    value = record.get(name)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e100 else None


def flatten(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`{"a": {"b": 1}}` gives `a/b`, and the spread of `loss` gives `across_ranks/loss/min`, `/max` and `/std`."""
    for name, value in record.items():
        if type(value) is not dict:
            if name != "version" or prefix:
                yield prefix + name, value
        elif name != SPREAD:
            yield from flatten(value, f"{prefix}{name}/")
        else:
            for metric, parts in value.items():
                for part, number in zip(_SPREAD_PARTS, parts if type(parts) is list else (), strict=False):
                    yield f"{ACROSS_RANKS}{metric}/{part}", number


def make_block(records: Sequence[Record], *, is_complete: bool = False) -> Block:
    """The records' numbers as columns. Unless `is_complete`: only the first `MOST_NAMES`, the loss and the total."""
    absent = array("d", [math.nan]) * len(records)
    columns, events = {"step": array("d", absent)}, []
    for row, record in enumerate(records):
        for name, value in flatten(record):
            if name == EVENT:
                events.append([record["step"], str(value)[:1000]])
            elif value is None or isinstance(value, int | float):
                if (column := columns.get(name)) is None:
                    if len(columns) > MOST_NAMES and not is_complete and name not in ("loss", TOTAL):
                        continue
                    column = columns[name] = array("d", absent)
                column[row] = value if value is not None and -1e300 < value < 1e300 else math.inf
    block = {name.encode(errors="replace").decode(): column.tobytes() for name, column in columns.items()}
    return {**block, EVENT: json.dumps(events).encode()} if events else block


class Table:
    """A run's metrics as curves, from its stored blocks and the records that follow those, which are `rest`.

    `stored(name, blocks)` gives that name's bytes, or None, for each of a slice of the stored blocks. Unless
    `is_complete`, the table lists only `MOST_NAMES` names and the loss.
    """

    def __init__(
        self,
        names: Iterable[str],
        stored: Callable[[str, slice], Sequence[bytes | None]],
        rest: Sequence[Record],
        *,
        is_complete: bool = False,
    ) -> None:
        self._stored = stored
        starts = range(0, len(rest), BLOCK_RECORDS)
        self._rest = [make_block(rest[at : at + BLOCK_RECORDS], is_complete=is_complete) for at in starts]
        everything = dict.fromkeys([*names, *(name for block in self._rest for name in block)])
        logged = (name for name in everything if name not in ("step", EVENT, TOTAL))
        self.names = [name for at, name in enumerate(logged) if is_complete or at < MOST_NAMES or name == "loss"]

    def _columns(self, name: str, last_blocks: int = 0) -> list[bytes | None]:
        blocks = slice(-last_blocks, None)
        return [*self._stored(name, blocks), *(block.get(name) for block in self._rest)][blocks]

    @cached_property
    def _steps(self) -> list[bytes]:
        return [piece or b"" for piece in self._columns("step")]

    def curve(self, name: str, last_blocks: int = 0) -> tuple["NDArray[Any]", "NDArray[Any]"]:
        """The steps that have that name, and its values there: in all blocks, or in the last few."""
        import numpy as np

        pieces = [] if name == EVENT else zip(self._steps[-last_blocks:], self._columns(name, last_blocks), strict=True)
        pairs = [(steps, values) for steps, values in pieces if values and len(values) == len(steps)]
        steps, values = (np.frombuffer(b"".join(pair[side] for pair in pairs)) for side in (0, 1))
        is_absent = np.isnan(values)
        return (steps[~is_absent], values[~is_absent]) if is_absent.any() else (steps, values)

    def events(self) -> list[tuple[int, str]]:
        """What happened to the run, such as a resume, each with its step."""
        return [(step, text) for piece in self._columns(EVENT) if piece for step, text in json.loads(piece)]
