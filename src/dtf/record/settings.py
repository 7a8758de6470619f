"""Describes what a run is given, in plain values with no secrets. It imports no framework."""

import math
import numbers
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import Any

from dtf import __version__
from dtf.cluster.programs import ask
from dtf.errors import UsageError
from dtf.record.masking import MASK, is_secret_name, mask_command, mask_text

_MOST_ITEMS, _MOST_LEVELS, _LONGEST_TEXT = 500, 8, 2000
_LIBRARIES = ("torch", "jax", "optax", "flax", "transformers", "peft", "datasets", "numpy")
#: Options of torch's optimizers that choose an implementation, and keys that hold no setting.
_NOT_SETTINGS = ("params", "param_names", "initial_lr", "foreach", "fused", "capturable", "differentiable")
_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?|(\+{0,2}[A-Za-z_][\w.]*)=(.*)", re.DOTALL)
#: `git status` takes milliseconds, except in a huge tree or on a slow file system.
_GIT_TIMEOUT_S = 0.5


def plain(value: Any, name: str = "", levels: int = _MOST_LEVELS) -> Any:
    """A setting as JSON, masked. Of an unknown object only the class is kept, since its repr may hold anything."""
    if value is None or isinstance(value, bool):
        return value
    if is_secret_name(name):
        return MASK
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str | os.PathLike) or type(value).__name__ in ("dtype", "device"):
        return mask_text(str(value)[: 2 * _LONGEST_TEXT])[:_LONGEST_TEXT]
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(value)
    if getattr(value, "shape", None) == () and not getattr(value, "is_meta", False):
        return plain(value.item(), levels=0)
    if levels and is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    if levels and isinstance(value, Mapping):
        items = islice(value.items(), _MOST_ITEMS)
        return {plain(str(key)): plain(item, str(key), levels - 1) for key, item in items}
    if levels and isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        kept = [plain(item, levels=levels - 1) for item in islice(value, _MOST_ITEMS)]
        return mask_command(kept) if all(isinstance(item, str) for item in kept) else kept
    return str(getattr(value, "__name__", type(value).__name__))


def of_config(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The `config` argument of a run, as it is recorded."""
    if config is not None and not isinstance(config, Mapping):
        raise UsageError(
            f"config must be a dict of settings, not a {type(config).__name__}. "
            "Give vars(args) for argparse's result, or dataclasses.asdict(...) for a dataclass."
        )
    return dict(plain(config or {}))


def of_torch(models: Sequence[Any], optimizers: Sequence[Any]) -> dict[str, Any]:
    """The first model's class and layout, and each optimizer's class and settings."""
    found: dict[str, Any] = {}
    for model in models[:1]:
        is_wrapped = "_parallel_state" in vars(model)
        found["model"] = type(model.module if is_wrapped else model).__name__.removeprefix("FSDP")
        if is_wrapped:
            found |= {"layout": _layout(model.parallelism), "precision": vars(model)["_precision"]}
            found["gradient_compression"] = model.gradient_compression and str(model.gradient_compression)
    for place, optimizer in enumerate(optimizers):
        label = f"optimizer[{place}]" if place else "optimizer"
        # A scheduler has already put its first step's rate in place of the one that the script gave.
        groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
        found[label] = type(optimizer).__name__
        for key in dict.fromkeys(key for group in groups for key in group if key not in _NOT_SETTINGS):
            values = [plain(group.get(key)) for group in groups]
            found[f"{label}.{key}"] = values[0] if values.count(values[0]) == len(values) else values
    return found


def of_jax(mesh: Mapping[str, int], scalars: Mapping[str, Any]) -> dict[str, Any]:
    """The layout, and the optimizer's settings among the state's `scalars`, as `optax.inject_hyperparams` has them."""
    matches = (re.search(r"(?:^|/)(?:hyperparams/(.+)|(lr|learning_rate))$", name) for name in scalars)
    given = {f"optimizer.{match[1] or match[2]}": scalars[match.string] for match in matches if match}
    return {"layout": _layout(mesh), **given}


def _layout(sizes: Mapping[str, int]) -> str:
    """The ranks of each kind of parallelism, such as "sharded=4,tensor=2"."""
    return ",".join(f"{kind}={size}" for kind, size in sizes.items() if size > 1) or "data=1"


def of_process(directory: Path) -> dict[str, Any]:
    """The command of this process with its options, the git commit, and the versions of the libraries in use."""
    is_notebook = "ipykernel" in sys.modules  # Its command is the kernel's.
    command = [] if is_notebook or not sys.orig_argv else [Path(sys.orig_argv[0]).name, *sys.orig_argv[1:]]
    versions = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    return {
        "command": plain(command),
        "arguments": plain({} if is_notebook else _options(mask_command(sys.argv[1:]), directory)),
        "git": _git(),
        "versions": {"dtf": __version__, "python": platform.python_version(), **versions},
    }


def _options(words: Iterable[str], directory: Path) -> dict[str, Any]:
    """`--lr 0.1 --fast depth=3` by name. Any option that names the run's own directory is left out."""
    values: dict[str, list[str]] = {}
    name = "arguments"
    for word in words:
        if match := _OPTION.fullmatch(word):
            name, value = match[1] or match[3], match[2] or match[4]
            values.setdefault(name, []).extend([value] if value else [])
            name = "arguments" if "=" in word else name
        else:
            values.setdefault(name, []).append(word)
    own = os.path.realpath(directory)
    others = {name: given for name, given in values.items() if own not in map(os.path.realpath, given)}
    return {name: " ".join(given) or True for name, given in others.items() if not re.match("--local.rank", name)}


def _git() -> dict[str, Any] | None:
    """The commit of the script's repository, or else of the working directory's, and whether tracked files differ."""
    script = str(getattr(sys.modules["__main__"], "__file__", ""))
    is_own = script.endswith(".py") and "-packages/" not in script
    starts = [*([Path(script).resolve().parent] if is_own else []), Path.cwd()]
    folders = (folder for start in starts for folder in (start, *start.parents))
    if (root := next((folder for folder in folders if os.path.exists(folder / ".git")), None)) is None:  # noqa: PTH110  Path's raises where it may not look.
        return None
    git = ["git", "-C", str(root), "--no-optional-locks"]
    status = ask([*git, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-uno"], timeout_s=_GIT_TIMEOUT_S)
    if match := re.match(r"# branch\.oid ([0-9a-f]+)", status.stdout):
        return {"commit": match[1], "is_dirty": any(line[0] != "#" for line in status.stdout.splitlines())}
    head = ask([*git, "rev-parse", "--verify", "HEAD"], timeout_s=_GIT_TIMEOUT_S).stdout.strip()
    return {"commit": head, "is_dirty": None} if head else None
