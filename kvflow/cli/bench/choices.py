"""What a run may ask for."""

WORKLOADS = "paged", "small", "concurrent", "latency", "store", "sweep", "barrier"
TRANSPORTS = "tcp", "local", "shared", "rdma"
MAX_ROUNDS = 1000
