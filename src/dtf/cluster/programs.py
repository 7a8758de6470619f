"""Running other programs, and reading their output."""

import re
import subprocess
import textwrap
from collections.abc import Mapping, Sequence

#: The exit code of a program that took too long.
NO_ANSWER = 124


def ask(
    command: Sequence[str], env: Mapping[str, str] | None = None, *, text: str = "", timeout_s: float = 120
) -> subprocess.CompletedProcess[str]:
    """Run a program with `text` as its input. If it cannot start or does not end, its stderr says so."""
    try:
        return subprocess.run(
            command, env=env, input=text, capture_output=True, errors="surrogateescape", timeout=timeout_s
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        late = f"{command[0]} did not answer within {timeout_s:g} s"
        return subprocess.CompletedProcess(command, NO_ANSWER, "", late)


def output_of(command: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    """A program's stdout; empty if it cannot start."""
    return ask(command, env).stdout


def last_line(text: str) -> str:
    """The last line that is not blank."""
    return text.strip().rpartition("\n")[2].strip()


def whole_exception_in(stderr: str) -> str:
    """The last traceback's exception, with every line of its message; empty if there is none."""
    _, traced, rest = re.sub(r"(?m)^\[rank\d+\]: ?", "", stderr).rpartition("Traceback (most recent call last):")
    start = re.search(r"(?m)^\S", rest)
    return rest[start.start() :].rstrip() if traced and start else ""


def exception_in(stderr: str) -> str:
    """The line of the last traceback that names its exception; empty if there is none."""
    return textwrap.shorten(whole_exception_in(stderr).partition("\n")[0], 300)
