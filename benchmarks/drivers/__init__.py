"""One module for each library.

A module defines `Driver`, a subclass of `base.BaseDriver`. For the barrier workload it also defines
`Group(rank, size, port)`, with `connect()`, `barrier()` and `all_gather(data)`, each blocking or async.
"""
