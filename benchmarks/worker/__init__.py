"""The process under test. It may run in the peers' environment, so it needs only NumPy."""
