"""Fuzzers for every parser of kvflow's own; docs/testing.md describes them."""
