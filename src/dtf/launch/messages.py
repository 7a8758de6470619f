"""All that a supervisor takes from other processes, by its shape. Further fields are passed over."""

from collections.abc import Mapping
from typing import Any, get_args

from dtf.link.pulse import Activity

#: A type, None, a set of words, a tuple of alternatives, `[shape]` for a list, or a dict with its fields' shapes.
Shape = Any
Kinds = Mapping[str, Shape]

_NUMBER = (int, float)
_FAILURE = {
    **dict.fromkeys(("summary", "error"), str),
    **dict.fromkeys(("secondary", "hung", "is_final"), bool),
    **dict.fromkeys(("rank", "step"), (int, None)),
    "code": int,
    "age_s": _NUMBER,
}
_PAST = {"restarts": dict, "launched_at": _NUMBER, "run_dir": (str, None), "attempt": int, "survivors": int}
_RUN = {"run": str, "step": int, "is_durable": bool}

#: A supervisor passes these on to the referee.
_OF_THE_LOOP: Kinds = {
    "resumed": {**_RUN, "restartable": bool},
    "watching": {"rank": int, "pid": (int, None)},
    "stepped": {},
    "saving": {},
    "saved": {**_RUN, "age_s": _NUMBER},
    "preempted": {"rank": int, "signal": int},
}
FROM_RANKS: Kinds = {
    **_OF_THE_LOOP,
    "directory": {"path": str},
    "status": {"text": str},
    "origin": {"rank": int, "pid": int, "argv": [str], "origin": {"settings": dict, "modules": [str]}},
    "pulse": {"rank": int, "activity": set(get_args(Activity)), "step": int, "step_s": _NUMBER},
    "leaving": {"rank": int, "step": int},
}
#: To machine 0.
REPORTS: Kinds = {
    **_OF_THE_LOOP,
    "beat": {},
    "signs": {"node": int, "signs": [list]},
    "failed": {"failure": _FAILURE},
    "ended": {"node": int, "finished": bool},
    "interrupted": {"node": int, "signal": int},
    "departs": {"node": int},
    "warned": {},
}
#: From machine 0.
ORDERS: Kinds = {
    "beat": {},
    "stop": {},
    "pause": {},
    "interrupt": {"signal": int},
    "hung": {"rank": int, "step": (int, None), "what": str},
    "note": {"text": str},
    "past": {"past": _PAST},
    "verdict": {"failure": (_FAILURE, None)},
}
HELLO: Shape = {"protocol": int, "host": str, "ranks": int, "nodes": int, "node": (int, None)}
ELASTIC_HELLO: Shape = {"sat_in": int, "past": _PAST}


def is_one_of(kinds: Kinds, message: Any) -> bool:
    return fits(message, {"kind": str}) and message["kind"] in kinds and fits(message, kinds[message["kind"]])


def fits(value: Any, shape: Shape) -> bool:
    if isinstance(shape, tuple):
        return any(fits(value, one) for one in shape)
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(key in value and fits(value[key], it) for key, it in shape.items())
    return value is None if shape is None else type(value) is shape
