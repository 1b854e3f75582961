"""Mooncake's `engine` and `store` modules."""
