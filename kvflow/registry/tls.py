"""The sending half of a TLS connection, for a writer that has only the socket."""

import asyncio
import socket
import ssl
from collections.abc import Callable

_READ_NBYTES = 16 << 10


async def start_tls(sock: socket.socket, context: ssl.SSLContext, host: str) -> Callable[[bytes], bytes]:
    """Shake hands, and give a function that encrypts. What it gives must be sent once each, and in order."""
    loop, incoming, outgoing = asyncio.get_running_loop(), ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = context.wrap_bio(incoming, outgoing, server_hostname=host)

    def encrypt(message: bytes) -> bytes:
        tls.write(message)
        return outgoing.read()

    while True:
        try:
            tls.do_handshake()
            break
        except ssl.SSLWantReadError:
            await loop.sock_sendall(sock, outgoing.read())
        if chunk := await loop.sock_recv(sock, _READ_NBYTES):
            incoming.write(chunk)
        else:
            incoming.write_eof()
    await loop.sock_sendall(sock, outgoing.read())
    return encrypt
