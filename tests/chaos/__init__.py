"""A fleet under constant load and constant faults; docs/testing.md describes it."""
