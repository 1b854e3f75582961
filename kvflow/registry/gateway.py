"""Requests to one etcd endpoint through its JSON gateway, with etcd's errors turned into kvflow's."""

import contextlib
import json
import socket
import ssl
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import aiohttp
import msgspec

from .._util.countdown import countdown
from ..control.address import Address
from ..control.connection import Connection, adopt
from ..errors import (
    AccessDeniedError,
    CapacityError,
    InvalidArgumentError,
    KVFlowError,
    NotFoundError,
    PeerLostError,
    ProtocolError,
)
from .renewer import Renewer
from .replies import Reply
from .tls import start_tls
from .urls import EtcdUrl

Message = dict[str, Any]

# Without it, a member that is cut off from its cluster keeps a watch open and silent.
_REQUIRE_LEADER = {"Grpc-Metadata-hasleader": "true"}


# Logging in again helps with these.
_STALE_TOKEN = (
    "invalid auth token",
    "revision of auth store is old",
    "revision in header is old",
    "user name is empty",
)
_LOG_IN = "auth/authenticate"
_AUTHENTICATION_OFF = "authentication is not enabled"
_GATEWAY_OFF = (
    "if that is etcd's client port, set enable-grpc-gateway to true (with --config-file, etcd 3.4 has it off)"
)


# By text, as etcd's own client does: several share a status code, and a cancelled watch has only the text.
_ERRORS: dict[str, type[KVFlowError]] = {
    "authentication failed": AccessDeniedError,
    "permission denied": AccessDeniedError,
    "user name is empty": AccessDeniedError,
    "requested lease not found": NotFoundError,
    "required revision has been compacted": NotFoundError,
    "database space exceeded": CapacityError,
}


def error_from(text: str) -> KVFlowError:
    kind = next((kind for known, kind in _ERRORS.items() if known in text), PeerLostError)
    advice = "; check the URL's user:password@, and that user's role" if kind is AccessDeniedError else ""
    return kind(f"etcd said {text[:200]!r}{advice}")


def tls_context(url: EtcdUrl) -> ssl.SSLContext:
    def no_passphrase() -> str:
        return ""  # OpenSSL would ask the terminal.

    try:
        context = ssl.create_default_context(cafile=url.files.get("ca"))
        if "cert" in url.files:
            context.load_cert_chain(url.files["cert"], url.files.get("key"), no_passphrase)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot load the TLS files {url.files} for {url}: {error}") from error
    return context


class Gateway:
    """`timeout` bounds each request, in seconds."""

    def __init__(self, url: EtcdUrl, endpoint: Address, tls: ssl.SSLContext | None, timeout: float) -> None:
        self._url = url
        self._endpoint = endpoint
        self._tls = tls
        self._timeout = timeout
        self._base = f"{'https' if tls else 'http'}://{endpoint}/v3/"
        self._token: str | None = None
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=tls or True,
                limit=0,
                resolver=aiohttp.ThreadedResolver(),
                socket_factory=lambda info: adopt(socket.socket(*info[:3])),
            ),
            timeout=aiohttp.ClientTimeout(),
            headers=_REQUIRE_LEADER,
        )

    async def close(self) -> None:
        await self._http.close()

    async def log_in(self) -> None:
        if self._url.user:
            credentials = {"name": self._url.user, "password": self._url.password}
            try:
                self._token = (await self._call_once(_LOG_IN, credentials)).token
            except PeerLostError as error:
                if _AUTHENTICATION_OFF not in str(error):
                    raise
                self._token = None

    async def call(self, path: str, request: Message) -> Reply:
        token = self._token
        try:
            return await self._call_once(path, request)
        except (PeerLostError, AccessDeniedError) as error:
            if not (self._url.user and any(text in str(error) for text in _STALE_TOKEN)):
                raise
        if self._token == token:
            await self.log_in()
        return await self._call_once(path, request)

    async def stream(self, path: str, request: Message) -> AsyncGenerator[Reply, None]:
        """Give each reply as it comes. Only the first is bounded in time."""
        with self._translated():
            async with countdown(self._timeout) as first, self._post(path, request) as response:
                # Not by `readline`, which limits a line's length.
                pending = b""
                async for chunk in response.content.iter_any():
                    *lines, pending = (pending + chunk).split(b"\n")
                    for line in filter(None, lines):
                        first.cancel()
                        yield self._parse(line, response.status)
                if pending:
                    yield self._parse(pending, response.status)

    def encode(self, path: str, request: Message) -> bytes:
        """The whole HTTP request, with the present token."""
        body = json.dumps(request)
        headers = {"Host": self._endpoint, "Content-Length": len(body)} | _REQUIRE_LEADER
        if self._token:
            headers["Authorization"] = self._token
        lines = [f"POST /v3/{path} HTTP/1.1", *(f"{name}: {headers[name]}" for name in headers), "", body]
        return "\r\n".join(lines).encode()

    async def repeat(self, encoded: bytes, lease: float) -> Renewer:
        """Send a request again and again, on a connection of its own. Nobody reads the replies."""
        with self._translated():
            async with countdown(self._timeout):
                with (await Connection.dial(self._endpoint)).take_socket() as sock:
                    encrypt = await start_tls(sock, self._tls, self._endpoint.host) if self._tls else bytes
                    return Renewer(sock.fileno(), lease, lambda: encrypt(encoded), discard_replies=True)

    async def _call_once(self, path: str, request: Message) -> Reply:
        with self._translated():
            async with countdown(self._timeout), self._post(path, request) as response:
                # A keep-alive is a stream, which may say after its reply that it has ended.
                return self._parse((await response.read()).partition(b"\n")[0], response.status)

    def _post(
        self, path: str, request: Message
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = {"Authorization": self._token} if self._token and path != _LOG_IN else {}
        # A redirect could lead the password to another host.
        return self._http.post(self._base + path, json=request, headers=headers, allow_redirects=False)

    def _parse(self, body: bytes, status: int) -> Reply:
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            reply = None
        match reply:
            case {"error": {"message": str(text)}} | {"message": str(text)} | {"error": str(text)}:
                raise error_from(text)
            case {"result": dict(result)} | ({"header": dict()} as result):
                with contextlib.suppress(ValueError):
                    return msgspec.convert(result, Reply, strict=False)  # Its integers are text.
        if b"CommonName of client" in body:
            raise AccessDeniedError("with user authentication, etcd's gateway refuses a cert= that has a CN")
        if status >= 500 or (status == 200 and not body):
            raise PeerLostError(f"{self._endpoint} answered with HTTP status {status}")
        advice = _GATEWAY_OFF if status == 404 else "check the port, and whether the URL needs etcds://"
        raise ProtocolError(
            f"{self._endpoint} did not answer as etcd's JSON gateway does (HTTP status {status}); {advice}"
        )

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        # Never chained: aiohttp's errors carry the request's headers, and so the token.
        try:
            yield
        except KVFlowError:
            raise
        except TimeoutError:
            raise PeerLostError(f"no answer from {self._endpoint}") from None
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", "")
            raise AccessDeniedError(f"cannot trust {self._endpoint}: {reason}; check ca=") from None
        except aiohttp.ClientResponseError:
            raise ProtocolError(f"{self._endpoint} does not speak HTTP, so it is not etcd") from None
        except (aiohttp.ClientError, OSError) as error:
            if "ALERT" in str(error) and ("CERTIFICATE" in str(error) or "UNKNOWN_CA" in str(error)):
                raise AccessDeniedError(f"{self._endpoint} wants another cert= and key=") from None
            raise PeerLostError(f"cannot reach {self._endpoint}: {error}") from None
