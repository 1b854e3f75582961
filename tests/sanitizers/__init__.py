"""Runs the Python suites on an extension that is built with sanitizers; docs/testing.md describes it."""
