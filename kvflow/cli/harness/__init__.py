"""The harness that `kvflow bench`, `qualify` and `demo`, and the repository's `benchmarks/` share.

A `Pair` directs two child processes. Each holds a `Worker`, which moves blocks with one library.

Other libraries are measured in an environment that has only NumPy and this source tree, unbuilt. So only
`engine.py` may name the parts of kvflow that need the native module or another dependency.
"""
