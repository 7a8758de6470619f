"""The rule by which a resume settles each setting.

Three values meet: what the script gave when the checkpoint's process started (`was`), what it gives at this start
(`now`), and what the checkpoint holds (`stored`). If the first two differ the script wins, and else the checkpoint.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_MISSING = object()


def as_plain(value: Any) -> Any:
    """A copy made of Python's own values, for comparing. A tensor of several values, or any other object, is None."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 and not value.is_meta else None
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        items = {key: as_plain(item) for key, item in value.items() if isinstance(key, str | int)}
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, list | tuple):
        return [*map(as_plain, value)] if isinstance(value, list) else (*map(as_plain, value),)
    return value if isinstance(value, bool | int | float | str) else None


def is_same(first: Any, second: Any) -> bool:
    """Equality of plain values, in which NaN equals itself."""
    return bool(first == second) or repr(first) == repr(second)


def settle(was: Any, now: Any, stored: Any) -> Any:
    """Apply the module's rule: `stored`, with `now` in place of each part in which `was` and `now` differ."""
    if is_same(was, now):
        return stored
    if all(type(value) is dict for value in (was, now, stored)):
        keys = [key for key in {**stored, **now} if key in now or key not in was]
        parts = {key: settle(*(value.get(key, _MISSING) for value in (was, now, stored))) for key in keys}
        return {key: part for key, part in parts.items() if part is not _MISSING}
    if all(isinstance(value, list | tuple) and len(value) == len(now) for value in (now, was, stored)):
        return type(now)(map(settle, was, now, stored))
    return as_tensor_like(stored, now)


def as_tensor_like(template: Any, value: Any) -> Any:
    """`value`, as a tensor if `template` is one. A learning rate that is a tensor must stay one."""
    is_number = isinstance(value, int | float)
    return torch.full_like(template, value) if isinstance(template, torch.Tensor) and is_number else value


def differences(was: Any, now: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The name and both values of each setting that differs. A key that one version of a library lacks does not."""
    if type(was) is dict and type(now) is dict:
        for key in was:
            if key in now:
                yield from differences(was[key], now[key], f"{name}.{key}" if name else str(key))
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for place, pair in enumerate(zip(was, now, strict=True)):
            yield from differences(*pair, f"{name}[{place}]")
    elif not is_same(was, now):
        yield name, was, now


def shown(name: str, was: Any, now: Any) -> str:
    """A difference, to complete "The run had ..."."""
    was, now = (sorted(value.elements()) if isinstance(value, Counter) else value for value in (was, now))
    return f"{name} {was!s:.60} (now {now!s:.60})"
