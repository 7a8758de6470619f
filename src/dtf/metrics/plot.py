"""A curve in the terminal."""

from collections.abc import Sequence
from statistics import fmean


def plot(title: str, steps: Sequence[int], values: Sequence[float], columns: int) -> str:
    """`values` against `steps`. Where there are more points than dots, each dot is their mean."""
    import plotext

    stride = -(-len(steps) // (2 * columns))
    starts = range(0, len(steps), stride)
    figure = plotext.figure
    figure.clear()
    figure.plot_size(columns, 15)
    curve = figure.signal(
        [fmean(steps[start : start + stride]) for start in starts],
        [fmean(values[start : start + stride]) for start in starts],
        marker="braille",
    )
    curve.lines()
    figure.draw(curve)
    figure.title(title)
    ticks = sorted({steps[0] + (steps[-1] - steps[0]) * part // 4 for part in range(5)})
    figure.ruler("x").ticks(ticks, [str(tick) for tick in ticks])
    figure.label("step", axis="x")
    text: str = figure.build().string(colorless=True)
    figure.clear()
    return "\n".join(line.rstrip() for line in text.splitlines() if line.strip())
