"""Downsamples curves without losing their peaks, and draws them in the terminal or as pictures."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtf.errors import DtfError, UsageError
from dtf.log import terminal_columns
from dtf.metrics.columns import Table

MARKER = "DTF_PLOT_MARKER"
#: For several runs, where there is no colour to tell them apart.
_SYMBOLS = "•x+o*#@%"
_COLOURS = ("cyan", "orange", "green", "magenta", "blue", "red", "gray", "white")


def to_text(runs: Mapping[str, Table], names: Sequence[str], *, log: bool = False, colour: bool = False) -> str:
    """One chart for each name, with a curve for each run."""
    columns = max(30, min(terminal_columns() or 80, 100))
    return "\n\n".join(_chart(name, _curves(runs, name, 2 * columns, log), columns, log, colour) for name in names)


def to_picture(runs: Mapping[str, Table], names: Sequence[str], path: Path, *, log: bool = False) -> None:
    """Saves one chart for each name, with a curve for each run, as a .png or .svg."""
    if path.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"A plot is saved as .png or .svg, and {path.name} is neither.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise DtfError("A picture needs Matplotlib: pip install matplotlib") from None
    across = 1 if len(names) == 1 else 2
    down = -(-len(names) // across)
    figure = Figure(figsize=(6.4 * across, 3.6 * down), dpi=150, layout="constrained")
    for number, name in enumerate(names, 1):
        axes, curves = figure.add_subplot(down, across, number), _curves(runs, name, 1000, log)
        lines = []
        for run, curve in curves.items():
            style = "o" if len(curve.steps) == 1 else "-"
            lines += axes.plot(curve.steps, curve.values, style, color=f"C{[*runs].index(run)}", lw=1)
        axes.set(xlabel="step", yscale="log" if log else "linear")
        axes.set_title(printable(name), parse_math=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if len(runs) > 1:
            for text in axes.legend(lines, [f" {printable(run)}" for run in curves], frameon=False).get_texts():
                text.set_parse_math(False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise DtfError(f"Cannot write {path}: {error.strerror}.") from None


def printable(text: str) -> str:
    """The text with control characters replaced, since a metric's name must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)


class Thinned(NamedTuple):
    """A curve whose points have been grouped in bins, with a few kept of each bin."""

    #: Real points: the first, the last, and the lowest and the highest of each bin.
    steps: list[float]
    values: list[float]
    #: The mean of each bin, for smoothing.
    mean_steps: list[float]
    means: list[float]
    #: Steps whose value was not finite: at least one of each bin that has any.
    faults: list[float]


def thin(steps: NDArray[Any], values: NDArray[Any], bins: int) -> Thinned:
    """Downsamples a curve to about two points for each of `bins`. Infinity stands for any value that was not finite."""
    faults = steps[is_fault := np.isinf(values)]
    if len(faults):
        places = np.flatnonzero(is_fault) * bins // len(steps)
        faults, steps, values = faults[np.unique(places, return_index=True)[1]], steps[~is_fault], values[~is_fault]
    if len(steps) <= 2 * bins:
        return Thinned(steps.tolist(), values.tolist(), steps.tolist(), values.tolist(), faults.tolist())
    width = -(-len(steps) // bins)
    starts, whole = np.arange(0, len(steps), width), len(steps) // width * width
    kept = [np.array([0, len(steps) - 1])]
    for start, rows in ((0, values[:whole].reshape(-1, width)), (whole, values[whole:][None])):
        if rows.size:
            kept += [start + width * np.arange(len(rows)) + pick(rows, axis=1) for pick in (np.argmin, np.argmax)]
    indices, counts = np.unique(np.concatenate(kept)), np.diff(starts, append=len(steps))
    mean_steps, means = (np.add.reduceat(series, starts) / counts for series in (steps, values))
    return Thinned(
        steps[indices].tolist(), values[indices].tolist(), mean_steps.tolist(), means.tolist(), faults.tolist()
    )


def _curves(runs: Mapping[str, Table], name: str, bins: int, log: bool) -> dict[str, Thinned]:
    curves = {}
    for run, table in runs.items():
        steps, values = table.curve(name)
        if log:
            steps, values = steps[values > 0], values[values > 0]
        if (curve := thin(steps, values, bins)).steps:
            curves[run] = curve
    if not curves:
        known = ", ".join(dict.fromkeys(printable(logged) for table in runs.values() for logged in table.names))
        what = "positive numbers" if log else "finite numbers"
        raise UsageError(f"There are no {what} under {name!r} to plot. Logged so far: {known or 'nothing'}.")
    return curves


def _chart(name: str, curves: Mapping[str, Thinned], columns: int, log: bool, colour: bool) -> str:
    import plotext

    figure, legend = plotext.figure, []
    marker = os.environ.get(MARKER) or os.environ.get("EZPZ_TPLOT_MARKER") or "braille"
    if len(marker) > 1 and not _is_marker(marker):
        raise UsageError(f"{MARKER} is {marker!r}. Set it to braille, fhd, hd, dot, or one character.")
    figure.clear()
    figure.plot_size(columns, 15)
    for number, (run, curve) in enumerate(curves.items()):
        symbol = marker if colour or len(curves) == 1 else _SYMBOLS[number % len(_SYMBOLS)]
        pixel = plotext.pixel(foreground=_COLOURS[number % len(_COLOURS)])
        signal = figure.signal(curve.steps, curve.values, marker=plotext.marker(symbol, pixel))
        signal.lines()
        figure.draw(signal)
        key = plotext.colorize("━━", pixel).string() if colour else 2 * symbol
        if len(curves) > 1:
            legend.append(f"  {key} {printable(run)}")
    figure.theme("colorless")
    figure.title(printable(name))
    first = int(min(curve.steps[0] for curve in curves.values()))
    last = int(max(curve.steps[-1] for curve in curves.values()))
    ticks = sorted({first + (last - first) * part // 4 for part in range(5)})
    figure.ruler("x").ticks(ticks, [str(tick) for tick in ticks])
    if log and len({value for curve in curves.values() for value in curve.values}) > 1:  # plotext fails on a constant.
        figure.ruler("y").scale("log")
    figure.label("step", axis="x")
    text: str = figure.build().string(colorless=not colour)
    figure.clear()
    return "\n".join([*(line.rstrip() for line in text.splitlines() if line.strip()), *legend])


def _is_marker(name: str) -> bool:
    from plotext._constants import enums

    return name in (*enums.hd_markers_codes, *enums.symbol_codes)
