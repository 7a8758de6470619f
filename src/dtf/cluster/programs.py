"""Asking other programs."""

import subprocess
from collections.abc import Mapping, Sequence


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
        return subprocess.CompletedProcess(command, 124, "", f"{command[0]} did not answer within {timeout_s:g} s")


def output_of(command: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    return ask(command, env).stdout


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()
