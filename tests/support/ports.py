"""Loopback ports for servers that cannot listen on port 0, and for addresses where nobody listens."""

import contextlib
import socket

from .waiting import require


@contextlib.contextmanager
def holding_a_port(host="127.0.0.1"):
    """A listener that names the port may have it, but the kernel will not pick it for anyone."""
    if ":" in host:
        require_ipv6()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]


def require_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        require(False, "there is no IPv6 loopback")
