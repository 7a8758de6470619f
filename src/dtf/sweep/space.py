"""The parameters of a sweep, and how their values get into a command. A value is always text."""

import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dtf.errors import UsageError

Params = dict[str, str]

_NAME = r"[A-Za-z_][\w.-]*"
_RANGE = re.compile(r"(uniform|log|int):([^,]*)")
#: As a list of one value, it would reach every trial as text.
_UNKNOWN_RANGE = re.compile(r"(?!(uniform|log|int):)[A-Za-z_-]+(:-?[\d.]+([eE][-+]?\d+)?){2}")


@dataclass(frozen=True)
class Choices:
    """A parameter that takes one of the listed values."""

    values: tuple[str, ...]

    def draw(self, generator: random.Random) -> str:
        """One value, at random."""
        return generator.choice(self.values)


@dataclass(frozen=True)
class Range:
    """A parameter that takes a number from `low` to `high`, both included."""

    #: uniform, log (uniform in the logarithm) or int.
    kind: str
    low: float
    high: float

    def draw(self, generator: random.Random) -> str:
        """One value, at random."""
        if self.kind == "int":
            return self.format(generator.randint(int(self.low), int(self.high)))
        if self.kind == "log":
            return self.format(math.exp(generator.uniform(math.log(self.low), math.log(self.high))))
        return self.format(generator.uniform(self.low, self.high))

    def format(self, number: float) -> str:
        """A number as the command gets it: in as few digits as keep it within a thousandth of the range."""
        if self.kind == "int":
            return str(int(number))
        number = min(max(number, self.low), self.high)
        tolerance = min(self.high - self.low, number if self.kind == "log" else math.inf) / 1000
        rounded = (float(f"{number:.{digits}g}") for digits in range(1, 18))
        return str(next(near for near in rounded if abs(near - number) <= tolerance and self.low <= near <= self.high))


Space = dict[str, Choices | Range]


def parse_space(texts: Sequence[str], command: Sequence[str]) -> Space:
    """The parameters that the values of `--param` describe. Each must stand in the `command`."""
    space: Space = {}
    for text in texts:
        name, equals, values = text.partition("=")
        if not equals or not values or not re.fullmatch(_NAME, name):
            raise UsageError(f"--param takes NAME=A,B,C or a range such as NAME=log:1e-4:1e-2, not {text!r}.")
        if name in space:
            raise UsageError(f"--param names {name} twice. List all its values at once, as {name}=A,B,C.")
        if not any(f"{{{name}}}" in word for word in command):
            raise UsageError(f"The command has no {{{name}}}, so {name} would change nothing. Add --{name} {{{name}}}.")
        if _UNKNOWN_RANGE.fullmatch(values):
            raise UsageError(f"--param {text} names no range. Write uniform:LOW:HIGH, log:LOW:HIGH or int:LOW:HIGH.")
        space[name] = _parse_range(text, *found.groups()) if (found := _RANGE.fullmatch(values)) else _parse_list(text)
    return space


def fill(command: Sequence[str], params: Mapping[str, str]) -> list[str]:
    """The command with each `{name}` replaced by that parameter's value. Other braces stay, and no word is split."""
    return [re.sub(rf"\{{({_NAME})\}}", lambda found: params.get(found[1], found[0]), word) for word in command]


def _parse_list(text: str) -> Choices:
    values = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", text.partition("=")[2])]
    if "" in values or len(set(values)) < len(values):
        raise UsageError(f"--param {text} has an empty value, or one twice. Write a comma inside a value as \\,")
    return Choices(tuple(values))


def _parse_range(text: str, kind: str, bounds: str) -> Range:
    try:
        low, high = (int(bound) if kind == "int" else float(bound) for bound in bounds.split(":"))
    except ValueError:
        numbers = "whole numbers" if kind == "int" else "numbers"
        raise UsageError(f"--param {text} needs two {numbers}, as in {kind}:LOW:HIGH.") from None
    if not -1e300 < low < high < 1e300 or (kind == "log" and low <= 0):
        raise UsageError(f"--param {text} needs a finite LOW below its HIGH, and for log: both above 0.")
    return Range(kind, low, high)
