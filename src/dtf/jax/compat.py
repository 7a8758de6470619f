"""Every use of JAX's private names."""

import ctypes

from jax._src import distributed, xla_bridge
from jaxlib import _jax

has_started = xla_bridge.backends_are_initialized


def use_interface(name: str) -> None:
    """Make Gloo use this network interface. Left to itself, it uses whatever the host name resolves to."""

    def make_client() -> object:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(distributed_client=client, interface=name))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def skip_shutdown_barrier() -> None:
    """Exit without JAX's five-minute wait for the other processes, which would hide that this one has failed."""
    state = distributed.global_state
    for kept in (state.client, state.service):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))  # Their destructors wait too.
    state.client = state.service = None
