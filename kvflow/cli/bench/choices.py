"""What a run may ask for."""

WORKLOADS = "paged", "small", "concurrent", "latency", "store", "sweep", "barrier"
TRANSPORTS = "tcp", "local", "shared", "rdma"
MOST_ROUNDS = 1000
