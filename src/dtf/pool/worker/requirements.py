"""A job's requirements.txt: what to give pip, and under which name to keep the result."""

import re
from pathlib import Path

from dtf.pool.trees import hash_of
from dtf.textfiles import decode

_OWN = re.compile(r"(?i)dtf\s*($|[\[@<>=!~;#])|.*#egg=dtf\b")
#: A line whose meaning depends on other files of the job.
_LOCAL = re.compile(
    r"(-r|-c|-f|--requirement|--constraint|--find-links)(?!.*https?://)|[./]|[\w.-]+/|.*file:"
    r"|(?!.*https?://).*\.(whl|zip|tgz|tar(\.\w+)?)\b"
)


def read_requirements(path: Path) -> list[str]:
    """Without dtf, which is the worker's. A project is installed, not linked, as its folder does not last."""
    text = re.sub(r"\\\r?\n", " ", decode(path.read_bytes(), "replace"))
    lines = (re.sub(r"(^|\s)#.*|^\s*(-e|--editable)[\s=]*", "", line).strip() for line in text.splitlines())
    return [line for line in lines if line and not _OWN.match(line)]


def needs_files(lines: list[str]) -> bool:
    return any(map(_LOCAL.match, lines))


def environment_name(lines: list[str], code_tree: str, base: str) -> str:
    """`base` describes the Python that it is built on."""
    local = [code_tree] * needs_files(lines)
    return "env-" + hash_of("\n".join([base, *local, *lines]).encode())[:24]
