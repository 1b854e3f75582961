"""Measures kvflow, its peers and the machine's limits on identical work. See docs/benchmarks.md."""
