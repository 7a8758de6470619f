"""A server's socket."""

import errno
import os
import socket

from dtf.errors import UsageError


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        fix = "Choose another --port." if error.errno in (errno.EADDRINUSE, errno.EACCES) else "Check --host."
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UsageError(f"Cannot listen on {host}, port {port}: {cause}. {fix}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
    return listener
