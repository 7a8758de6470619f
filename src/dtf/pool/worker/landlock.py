"""Keeping a job that shares the lender's network away from abstract Unix sockets, such as X11's."""

import ctypes
import struct

_CREATE_RULESET, _RESTRICT_SELF = 444, 446
_NO_NEW_PRIVILEGES = 38
_SCOPE_ABSTRACT_SOCKETS = 1


def shut_abstract_sockets() -> bool:
    """For this thread and all that it starts, for good. False before Linux 6.12, or where Landlock is off."""
    libc, rules = ctypes.CDLL(None), struct.pack("QQQ", 0, 0, _SCOPE_ABSTRACT_SOCKETS)
    if (ruleset := libc.syscall(_CREATE_RULESET, rules, ctypes.c_size_t(len(rules)), 0)) < 0:
        return False
    try:
        zero = ctypes.c_ulong(0)
        failed = libc.prctl(_NO_NEW_PRIVILEGES, ctypes.c_ulong(1), zero, zero, zero)
        return not failed and not libc.syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        libc.close(ruleset)
