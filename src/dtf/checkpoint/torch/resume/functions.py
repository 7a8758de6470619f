"""Names the `forward` and the hooks that a script has put on a layer, leaving out those of dtf and of libraries."""

import dis
import itertools
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import nn

from dtf.comm import compat

#: A lambda that ends in one of these returns None.
_CALLS_WITHOUT_RESULT = {
    "append",
    "extend",
    "update",
    "print",
    "log",
    "info",
    "add_scalar",
    "add_histogram",
    "__setitem__",
    "setattr",
}


def name_of(function: Any) -> str:
    """A name that is the same in every process."""
    return str(getattr(function, "__name__", type(function).__name__))


def is_installed(function: Any) -> bool:
    """Whether it is Python code of dtf's or of an installed package's."""
    inner = _inner(function)
    module = getattr(inner, "__globals__", {}).get("__name__", "")
    is_in_package = hasattr(inner, "__code__") and "-packages/" in inner.__code__.co_filename
    return module != "torch.nn.functional" and (is_in_package or module.partition(".")[0] in ("dtf", "torch"))


def own_forward(layer: nn.Module) -> str | None:
    """The name of the function that the script has set as the layer's `forward`, under any library's wrappers."""
    forward = vars(layer).get("forward")
    while forward is not None and is_installed(forward):
        forward = getattr(forward, "__wrapped__", None)
    return None if forward is None or _inner(forward) is _inner(type(layer).forward) else name_of(forward)


def own_hooks(holder: nn.Module | torch.Tensor) -> str:
    """The names of the script's hooks on a layer or a tensor, without those that only observe."""
    hooks = compat.hooks_on(holder)
    return ", ".join(sorted({name_of(hook) for hook in hooks if not is_installed(hook) and _may_change_values(hook)}))


def _inner(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    function = getattr(function, "__func__", function)
    return function if hasattr(function, "__code__") else type(function).__call__


def _may_change_values(hook: Any) -> bool:
    """Whether a hook calls an in-place method, or returns something other than None or an argument.

    A resume is refused if it would lose a hook that changes the training, but not for one that only logs. To call the
    hook would run its side effects, to wrap it would slow every step, and a notebook or `python -c` may have no source
    to parse. So its bytecode is read.
    """
    code: CodeType | None = getattr(_inner(hook), "__code__", None)
    if code is None or any(name.endswith("_") and not name.endswith("__") for name in code.co_names):
        return True
    instructions = list(dis.get_instructions(code))
    assigned = {instruction.argval for instruction in instructions if instruction.opname == "STORE_FAST"}
    unchanged = {None, *code.co_varnames[: code.co_argcount]} - assigned
    results = [instruction for instruction, after in itertools.pairwise(instructions) if after.opname == "RETURN_VALUE"]
    returns = any(
        not instruction.opname.startswith("LOAD_") or instruction.argval not in unchanged for instruction in results
    )
    return returns and _CALLS_WITHOUT_RESULT.isdisjoint(code.co_names)
