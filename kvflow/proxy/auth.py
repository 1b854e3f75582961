"""Who may use which route."""

import hmac

from ..control.address import Address
from .callers import is_from_own_user
from .failures import ProxyError
from .http.downstream import Downstream
from .settings import Settings


class Authorizer:
    def __init__(self, settings: Settings) -> None:
        self.exposed = False  # The proxy is known to listen beyond loopback.
        self._settings = settings

    def check_client(self, client: Downstream) -> None:
        if self._settings.api_key:
            _check(client, self._settings.api_key, "the API key")

    def check_admin(self, client: Downstream) -> None:
        if self._settings.admin_token:
            _check(client, self._settings.admin_token, "the admin token")
        elif self.exposed or not local_address(client).loopback:
            message = "beyond loopback this route needs a token; start the proxy with --admin-token"
            raise ProxyError(403, "admin_token_needed", message)
        elif not is_from_own_user(client):
            message = (
                "with no admin token, this route serves only the proxy's own OS user, and no web page or "
                "reverse proxy; start the proxy with --admin-token"
            )
            raise ProxyError(403, "admin_token_needed", message)
        else:  # It may be a reverse proxy that runs as this user, and adds no header that says so.
            self.check_client(client)

    def authorize_client(self, client: Downstream) -> bytes:
        """Check the client's key, and give the Authorization line to send to workers, or nothing.

        Only a client that the proxy has identified uses the workers' key. Any other's header is passed on.
        """
        self.check_client(client)
        if self._settings.api_key or (self._settings.worker_authorization and is_from_own_user(client)):
            return self._settings.worker_authorization
        given = _credentials(client)
        return b"Authorization: %b\r\n" % given[0] if given else b""


def local_address(client: Downstream) -> Address:
    """Where the request arrived. The host is empty if that was not over IP."""
    name = client.extra_info("sockname")
    return Address(*name[:2]) if isinstance(name, tuple) else Address("", 0)


def _credentials(client: Downstream) -> list[bytes]:
    """Anthropic's clients send their key in a header of its own, which neither vLLM nor SGLang reads."""
    authorization, key = client.headers.get(b"authorization"), client.headers.get(b"x-api-key")
    return [each for each in (authorization, key and b"Bearer " + key) if each]


def _check(client: Downstream, token: str, what: str) -> None:
    for scheme, _, given in (each.partition(b" ") for each in _credentials(client)):
        if hmac.compare_digest(given.strip(), token.encode()) and scheme.lower() == b"bearer":
            return
    message = f"send {what} as 'Authorization: Bearer ...' or as 'x-api-key: ...'"
    raise ProxyError(401, "invalid_api_key", message, headers=b"WWW-Authenticate: Bearer\r\n")
