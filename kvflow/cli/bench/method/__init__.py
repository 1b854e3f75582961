"""The work, its checks and its clocks, which `kvflow bench` and the repository's `benchmarks/` share.

Other libraries are measured where kvflow is not installed, so these modules import only NumPy and,
relatively, each other.
"""
