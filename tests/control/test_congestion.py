"""No socket of a link runs BBR, even for a moment, and any other congestion control is kept."""

import socket
from pathlib import Path

from support import plain_tcp_only


def control_of(sock):
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0").decode()


@plain_tcp_only
async def test_it_is_chosen_before_a_connection_is_made(lab, monkeypatch):
    default, seen = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip(), {}

    def watch(name):
        call = getattr(socket.socket, name)

        def watched(sock, *arguments):
            seen[name] = control_of(sock)
            return call(sock, *arguments)

        monkeypatch.setattr(socket.socket, name, watched)

    near, far = await lab.near(), await lab.near("far")
    watch("connect_ex")
    watch("accept")
    await near.engine.link(far.engine.address)
    assert seen.keys() == {"connect_ex", "accept"}
    assert set(seen.values()) <= ({"cubic", "reno"} if default.startswith("bbr") else {default})
