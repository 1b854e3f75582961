"""Who may use which route."""

import hmac

from aiohttp import web

from ..control.address import Address
from .callers import is_from_own_user
from .failures import ProxyError
from .settings import Settings


class Authorizer:
    def __init__(self, settings: Settings) -> None:
        self.exposed = False  # The proxy is known to listen beyond loopback.
        self._settings = settings

    def check_client(self, request: web.Request) -> None:
        if self._settings.api_key:
            _check_bearer(request, self._settings.api_key, "the API key")

    def check_admin(self, request: web.Request) -> None:
        if self._settings.admin_token:
            _check_bearer(request, self._settings.admin_token, "the admin token")
        elif self.exposed or not local_address(request).loopback:
            message = "beyond loopback this route needs a token; start the proxy with --admin-token"
            raise ProxyError(403, "admin_token_needed", message)
        elif not is_from_own_user(request):
            message = (
                "with no admin token, this route serves only the proxy's own OS user, and no web page or "
                "reverse proxy; start the proxy with --admin-token"
            )
            raise ProxyError(403, "admin_token_needed", message)
        else:  # It may be a reverse proxy that runs as this user, and adds no header that says so.
            self.check_client(request)

    def authorize_client(self, request: web.Request) -> bytes:
        """Check the client's key, and give the Authorization line to send to workers, or nothing.

        Only a client that the proxy has identified uses the workers' key. Any other's header is passed on.
        """
        self.check_client(request)
        if self._settings.api_key or (self._settings.worker_authorization and is_from_own_user(request)):
            return self._settings.worker_authorization
        given = request.headers.get("Authorization")
        return f"Authorization: {given}\r\n".encode(errors="surrogateescape") if given else b""


def local_address(request: web.Request) -> Address:
    """Where the request arrived. The host is empty if that was not over IP."""
    name = request.get_extra_info("sockname")
    return Address(*name[:2]) if isinstance(name, tuple) else Address("", 0)


def _check_bearer(request: web.Request, token: str, what: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    right = hmac.compare_digest(given.strip().encode(errors="surrogateescape"), token.encode())
    if not (right and scheme.lower() == "bearer"):
        message = f"send {what} as 'Authorization: Bearer ...'"
        raise ProxyError(401, "invalid_api_key", message, headers=[("WWW-Authenticate", "Bearer")])
