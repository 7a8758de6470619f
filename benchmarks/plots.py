"""Draw the plots of docs/benchmarks.md from its tables, so that each figure is written down once.

An image `![Title: column; column](plots/NAME.svg)` shows those columns of the table above it.
"""

import hashlib
import re
from pathlib import Path

PAGE = Path(__file__).absolute().parents[1] / "docs" / "benchmarks.md"
NUMBER = r"[-+]?\d[\d,]*\.?\d*"
OURS, OTHERS = "#1f6feb", ["#8c959f", "#c9ced4", "#57606a", "#d4a72c"]


def plots():
    """Each image's path and title, and by column: each row's name and cell."""
    for match in re.finditer(r"((?:^\|.*\n)+)\n!\[(.+?): (.+)\]\((plots/.+)\)", PAGE.read_text(), re.MULTILINE):
        names, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in match[1].splitlines())
        columns = {name: [(row[0], row[names.index(name)]) for row in rows] for name in match[3].split("; ")}
        yield PAGE.parent / match[4], match[2], columns


def checksum(title, columns):
    return hashlib.sha256(repr((title, columns)).encode()).hexdigest()[:16]


def parse(cell):
    """Its first number, and the range that follows that or else the number again."""
    match = re.search(rf"({NUMBER})(?: \(({NUMBER}) to ({NUMBER})\))?", cell)
    return match and [float((text or match[1]).replace(",", "")) for text in match.groups()]


def draw(path, title, columns):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dtf", "font.size": 9, "text.parse_math": False})
    rows = [row for row in zip(*columns.values(), strict=True) if any(parse(cell) for _, cell in row)]
    rows = [row for row in rows if not re.search("dtf / |^Ratio", row[0][0])]
    figure = Figure((8, 0.9 + len(rows) * (0.12 + 0.13 * len(columns))), layout="constrained")
    axes, height, greys = figure.subplots(), 0.8 / len(columns), iter(OTHERS)
    for number, column in enumerate(columns):
        cells = [(place, row[0][0], figures) for place, row in enumerate(rows) if (figures := parse(row[number][1]))]
        places, names, numbers = zip(*cells, strict=True)
        if len(columns) == 1:
            ours = [name for name in names if name.lstrip("`").startswith("dtf")] or names
            colours = [OURS if name in ours else OTHERS[0] for name in names]
        else:
            colours = (
                OURS
                if column == next((title for title in columns if "dtf" in title), next(iter(columns)))
                else next(greys)
            )
        values, lows, highs = zip(*numbers, strict=True)
        middles = [place - 0.4 + height * (number + 0.5) for place in places]
        axes.barh(middles, values, height, color=colours, label=column.replace("`", ""))
        axes.hlines(middles, lows, highs, "black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row[0][0].replace("`", "") for row in rows])
    axes.set(xlabel=title, ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    if len(columns) > 1:
        figure.legend(loc="outside upper center", ncols=len(columns), frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None, "Description": checksum(title, columns)})


if __name__ == "__main__":
    for plot in plots():
        draw(*plot)
