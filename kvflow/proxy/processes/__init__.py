"""One proxy on several cores.

Each process serves clients. What a request reads or changes is in memory that they share. The first, the
leader, also keeps the list of workers and checks their health, and tells the others of each change.
"""
