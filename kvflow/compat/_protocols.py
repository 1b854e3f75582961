"""The originals' names for a way to move bytes."""


def transports_for(protocol: str) -> list[str] | None:
    """TCP if it is asked for by name. Any other protocol stands for the best transport that works."""
    return ["tcp"] if protocol in ("tcp", "host_tcp") else None
