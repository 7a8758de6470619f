"""Reading a run's metrics: summaries, plots and exports."""

import csv
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dtf import renames
from dtf.errors import DtfError, UsageError, require_int
from dtf.log import wants_colour
from dtf.metrics import jsonl
from dtf.metrics.columns import ACROSS_RANKS, EVENT, TOTAL, Table, flatten


class Records:
    """The metrics in a run's directory, which may still be growing. It takes no lock, and any one rank may use it."""

    def __init__(self, directory: Path, before_read: Callable[[], list[dict[str, Any]]] = list) -> None:
        self._directory = directory
        #: Lets a run in this process catch up with its writing. Returns any records to add to those in the file.
        self.before_read = before_read

    @property
    def directory(self) -> Path:
        """The run's directory, which holds `metrics.jsonl`."""
        return renames.locate(self._directory)

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self.directory,)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The records in `metrics.jsonl`, those of earlier launches included."""
        yield from jsonl.read(self.directory / jsonl.NAME, self.before_read())

    def summary(self, last: int | None = None) -> dict[str, dict[str, float]]:
        """For each name: the `mean`, `min`, `max` and `last` of its finite values, or of its `last` so many.

        `spread` is the standard deviation across ranks, as a mean over those steps.
        """
        import numpy as np

        table, found = self._table(), {}
        last = None if last is None else require_int("last", last)
        recent = slice(-last if last else 0, None)
        for name in table.names:
            if name.startswith(ACROSS_RANKS):
                continue
            steps, values = table.curve(name)
            is_finite = np.isfinite(values)
            steps, values = steps[is_finite][recent], values[is_finite][recent]
            if len(values):
                differing, deviations = table.curve(f"{ACROSS_RANKS}{name}/std")
                spread = deviations[np.isin(differing, steps)].sum() / len(values)
                numbers = values.mean(), values.min(), values.max(), values[-1], spread
                found[name] = dict(zip(("mean", "min", "max", "last", "spread"), map(float, numbers), strict=True))
        return found

    def plot(self, *names: str, path: str | os.PathLike[str] | None = None, log: bool = False) -> None:
        """Print a chart of each name, by default the loss; or save them all at a `path` that ends in .png or .svg."""
        from dtf.metrics import plot

        runs = {self.directory.name: self._table()}
        if path is None:
            print(plot.to_text(runs, names or ["loss"], log=log, colour=wants_colour() and os.isatty(1)))
        else:
            plot.to_picture(runs, names or ["loss"], Path(path), log=log)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write one row a step. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
        names = list({"step": None} | {name: None for row in self._rows() for name in row})
        try:
            with Path(path).open("w", newline="", encoding="utf-8", errors="replace") as file:
                writer = csv.writer(file)
                writer.writerow(map(_cell, names))
                writer.writerows([_cell(row.get(name)) for name in names] for row in self._rows())
        except OSError as error:
            raise DtfError(f"Cannot write {path}: {error.strerror}.") from None

    def to_dataframe(self) -> Any:
        """A pandas DataFrame, with the step as its index."""
        try:
            import pandas
        except ImportError:
            raise DtfError("A DataFrame needs pandas: pip install pandas") from None
        return pandas.DataFrame(list(self._rows()) or {"step": []}).set_index("step")

    def _rows(self) -> Iterator[dict[str, Any]]:
        return ({name: value for name, value in flatten(record) if name not in (EVENT, TOTAL)} for record in self)

    def _table(self) -> Table:
        return jsonl.table(self.directory / jsonl.NAME, self.before_read())


def find(path: str | os.PathLike[str]) -> Records:
    """The metrics in a run's directory, or in a folder that holds a single run, as a fetched job's does."""
    folder = Path(path).expanduser()
    folder = folder.parent if folder.name == jsonl.NAME else folder
    found = [folder] if (folder / jsonl.NAME).is_file() else runs_under(folder)
    if not found:
        raise UsageError(f"{folder} holds no {jsonl.NAME}. Name a run's directory, such as one under runs/.")
    if len(found) > 1:
        raise UsageError(f"{folder} holds {len(found)} runs. Name one, such as {found[-1]}.")
    return Records(found[0])


def runs_under(root: Path, signs: Sequence[str] = (jsonl.NAME,), depth: int = 4) -> list[Path]:
    """The folders that hold one of the files `signs`. Links are followed, as runs often lie on another disk."""
    is_run = any(os.path.isfile(root / name) for name in signs)  # noqa: PTH113  Path's raises where it may not look.
    found = [root] if is_run else []
    try:
        with os.scandir(root) as entries:
            folders = sorted(entry.name for entry in entries if depth and entry.is_dir() and entry.name[0] != ".")
    except OSError:
        return found
    inside = (name for name in folders if not (is_run and name in ("checkpoints", "wandb")))
    return [*found, *(run for name in inside for run in runs_under(root / name, signs, depth - 1))]


def _cell(value: Any) -> Any:
    text = json.dumps(value) if isinstance(value, list) else value
    is_formula = isinstance(text, str) and (text[:1] in ("\t", "\r") or text.lstrip()[:1] in tuple("=+-@"))
    return f"'{text}" if is_formula else text
