"""Every use of JAX's private names."""

import ctypes

from jax._src import distributed, xla_bridge
from jaxlib import _jax

has_started = xla_bridge.backends_are_initialized


def use_interface(name: str) -> None:
    """Left to itself, Gloo uses whatever the host name resolves to."""

    def make_client() -> object:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(distributed_client=client, interface=name))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def skip_farewell() -> None:
    """At its exit a process would wait five minutes for the others, and so hide that it has failed."""
    state = distributed.global_state
    for kept in (state.client, state.service):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))  # Their destructors wait too.
    state.client = state.service = None
