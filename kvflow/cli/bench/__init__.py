"""Measure kvflow on this host, or between two."""
