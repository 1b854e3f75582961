"""Fake workers and clients for the proxies. Both sit on bare sockets, so that the proxy is what is slow."""
