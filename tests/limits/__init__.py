"""What happens at each limit in docs/limits.md and past it, to a process under a memory cap.

The proxy's are tried beside its fakes, in proxy/test_limits.py.
"""
