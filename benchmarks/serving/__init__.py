"""Fake workers and clients for the proxies. Both use bare sockets, so that the proxy is the bottleneck."""
