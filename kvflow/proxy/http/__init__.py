"""HTTP/1.1 to clients and to workers.

A stream is pushed: a worker's bytes reach the client's socket within the call that read them.
"""
