"""The `forward` and the hooks that a script has put on a layer, as opposed to those of dtf and of libraries.

Torch has no public way to list hooks, so its private attributes are read here.
"""

import dis
import itertools
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import nn

_LAYER_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
#: A lambda that ends in one of these returns None.
_NOTING = {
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
    """The names of the script's hooks on it, less those that only look."""
    kinds = _LAYER_HOOKS if isinstance(holder, nn.Module) else _TENSOR_HOOKS
    hooks = [hook for kind in kinds for hook in (getattr(holder, kind) or {}).values()]
    return ", ".join(sorted({name_of(hook) for hook in hooks if not is_installed(hook) and _may_change_values(hook)}))


def _inner(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    function = getattr(function, "__func__", function)
    return function if hasattr(function, "__code__") else type(function).__call__


def _may_change_values(hook: Any) -> bool:
    """Whether it calls an in-place method, or returns something other than None or an argument."""
    code: CodeType | None = getattr(_inner(hook), "__code__", None)
    if code is None or any(name.endswith("_") and not name.endswith("__") for name in code.co_names):
        return True
    lines = list(dis.get_instructions(code))
    assigned = {line.argval for line in lines if line.opname == "STORE_FAST"}
    unchanged = {None, *code.co_varnames[: code.co_argcount]} - assigned
    results = [line for line, after in itertools.pairwise(lines) if after.opname == "RETURN_VALUE"]
    returns = any(not line.opname.startswith("LOAD_") or line.argval not in unchanged for line in results)
    return returns and _NOTING.isdisjoint(code.co_names)
