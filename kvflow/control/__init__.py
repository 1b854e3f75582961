"""Addresses, connections and the handshake. Nothing here is public."""
