"""A function and its arguments as a job: a pickle, which only ever travels towards the ranks, and local modules."""

import site
import sys
import sysconfig
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from dtf.launch.spawn import SERVE, write_call
from dtf.pool.client.sources import Files, is_too_wide, project_files, without_credentials

#: In the job's directory.
FOLDER = ".dtf"
COMMAND = ["python", "-c", SERVE, FOLDER]
PYTHON = "{}.{}".format(*sys.version_info)


def call_files(fn: Callable[..., Any], args: tuple[Any, ...], scratch: Path, data: Collection[str]) -> Files:
    """The files of a function's job: its pickle, and the local Python files that it may import.

    Those are taken from the working directory, the script's folder, and the folders of the pickle's modules.
    """
    roots = [Path.cwd(), *map(_root_of, ["__main__", *sorted(write_call(fn, args, scratch, to_cpu=True))])]
    files: Files = {}
    for root in dict.fromkeys(filter(None, roots)):
        if is_too_wide(root):
            code = {path.name: path for path in root.iterdir() if _is_code(path.name) and path.is_file()}
            found = without_credentials(code)
        else:
            found = project_files(root, without=data, only=_is_code)
        files = found | files
    return {**files, f"{FOLDER}/call": scratch / "call"}


def _is_code(name: str) -> bool:
    return (name.endswith(".py") and name.isprintable()) or name == "requirements.txt"


def _root_of(module: str) -> Path | None:
    """The entry of sys.path that a module came from, unless it is an installed one."""
    top = module.partition(".")[0]
    found = sys.modules.get(top)
    file = getattr(found, "__file__", None) or next(iter(getattr(found, "__path__", ())), None)
    if not file or top == "dtf":
        return None
    path = Path(file).resolve()
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    if not path.exists() or {"site-packages", "dist-packages"} & {*path.parts}:
        return None
    if any(path.is_relative_to(Path(folder).resolve()) for folder in installed) or path.parent.name == "bin":
        return None
    return path.parent.parent if path.name in ("__init__.py", "__main__.py") else path.parent
