"""Addresses, connections, the handshake and the message stream after it. Nothing here is public."""
