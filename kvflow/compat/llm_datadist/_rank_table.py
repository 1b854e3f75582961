"""Where the members of a collective link meet, from HCCL's rank table."""

import contextlib
import ipaddress
import json
from typing import Any

from ...control.address import Address, parse_address
from ...errors import InvalidArgumentError

# A rank's default port is this plus its device's id. HCCL's own 60000 may be in use in the same process.
_FIRST_PORT = 26600


def rank_addresses(rank_table: str) -> dict[int, Address]:
    """Each rank's address on its host's network."""
    addresses = {}
    try:
        servers = json.loads(rank_table)["server_list"]
        for server in servers:
            for device in server["device"]:
                port = device.get("host_port") or _FIRST_PORT + int(device["device_id"])
                addresses[int(device["rank_id"])] = parse_address((_host(server, len(servers)), port))
    except KeyError as error:
        raise InvalidArgumentError(f"the rank table lacks {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"the rank table cannot be used: {error}") from None
    local = [rank for rank, address in addresses.items() if address.loopback]
    if 0 < len(local) < len(addresses):
        raise InvalidArgumentError(
            f"the rank table puts rank {local[0]} at {addresses[local[0]].host}, which is loopback, so its "
            "other servers cannot reach it; give that server a host_ip that they can"
        )
    return addresses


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
