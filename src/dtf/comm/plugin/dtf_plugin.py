"""What torch runs at the end of its import in a rank, so that a script's own `init_process_group` works as dtf's does.

This file imports dtf only in a pool, because a rank's Python may not have dtf installed.
"""

import os
import socket
from contextlib import suppress
from importlib import import_module
from typing import Any


def install() -> None:
    """The entry point."""
    bind_stores()
    if "DTF_ISLAND" in os.environ:
        import_module("dtf.wan.torch_patch").install()


def bind_stores() -> None:
    """Have each later `env://` and `tcp://` rendezvous listen on its own address, instead of every interface."""
    if import_module("torch.distributed").is_available():
        vars(import_module("torch.distributed.rendezvous"))["TCPStore"] = _bound_store


def _bound_store(*args: Any, **options: Any) -> Any:
    if options.get("is_master") and (listener := _listen(options["host_name"], options["port"])):
        options.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
    return import_module("torch.distributed").TCPStore(*args, **options)


def _listen(host: str, port: int) -> Any:
    """None leaves it to torch: `host` does not tell the interface, or an earlier store has the port and is reused."""
    with suppress(OSError):
        # What a machine's name resolves to here says nothing of the interface on which other machines arrive.
        is_one_machine = host == "localhost" or os.environ.get("GROUP_WORLD_SIZE") == "1"
        flags = 0 if is_one_machine else socket.AI_NUMERICHOST
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags))
        return socket.create_server(address, family=family, backlog=4096)
    return None
