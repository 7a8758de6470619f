"""The parts of a collective that run on the control plane, for torch and JAX: checking shapes, reducing numbers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dtf.errors import UsageError
from dtf.rpc import control

_OPS: dict[str, Callable[[list[Any]], Any]] = {
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    "max": lambda values: np.max(values).item(),  # Python's own max can drop a NaN.
    "min": lambda values: np.min(values).item(),
    "product": math.prod,
}


def reduction(op: str) -> Callable[[list[Any]], Any]:
    """The function that reduces one plain number from each rank by `op`."""
    if op not in _OPS:
        raise UsageError(f"op must be one of {', '.join(_OPS)}, not {op!r}.")
    return _OPS[op]


def require_alike(what: str, sent: list[Any]) -> None:
    """Raise UsageError unless all ranks pass the same shapes and keys. `sent` has (descriptions, value) by rank."""
    kinds = sent[0][0]
    if any(theirs != kinds for theirs, _ in sent):
        shared = set(kinds).intersection(*(theirs for theirs, _ in sent))
        odd = ("passing " + (", ".join(sorted(set(theirs) - shared)[:3]) or "fewer values") for theirs, _ in sent)
        raise UsageError(f"{what} needs the same shapes and keys on every rank, but {control.describe_ranks(odd)}.")
