"""Where the members of a collective link meet, from HCCL's rank table."""

import contextlib
import ipaddress
import json
from typing import Any

from ...control.address import Address, parse_address
from ...errors import InvalidArgumentError

# Plus the device's id. Not HCCL's own 60000, which the same process may be using.
_FIRST_PORT = 26600


def meeting_places(rank_table: str) -> dict[int, Address]:
    """Each rank's address on its host's network."""
    try:
        servers = json.loads(rank_table)["server_list"]
        places = {
            int(device["rank_id"]): parse_address(
                (
                    _host(server, len(servers)),
                    device.get("host_port") or _FIRST_PORT + int(device["device_id"]),
                )
            )
            for server in servers
            for device in server["device"]
        }
    except KeyError as error:
        raise InvalidArgumentError(f"the rank table lacks {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"the rank table cannot be used: {error}") from None
    local = [rank for rank, place in places.items() if place.loopback]
    if 0 < len(local) < len(places):
        raise InvalidArgumentError(
            f"the rank table puts rank {local[0]} at {places[local[0]].host}, which is loopback, so its "
            "other servers cannot reach it; give that server a host_ip that they can"
        )
    return places


def _host(server: dict[str, Any], servers: int) -> str:
    if host := server.get("host_ip"):
        return str(host)
    # Either may be a mere word, such as "reserve".
    for field in "server_id", "host_nic_ip":
        with contextlib.suppress(ValueError):
            return str(ipaddress.ip_address(str(server.get(field)).strip()))
    if servers > 1:
        raise InvalidArgumentError(f"server {server.get('server_id')!r} needs a host_ip")
    return "127.0.0.1"
