"""A fleet under constant load and constant faults; docs/testing.md describes it.

A transfer counts once its destination has checked every byte, so puts count only through the gets that hit.
Sources overwrite their blocks as soon as a call or an offer ends. Each block then gets a canary, which is
checked before the block is used again. A run goes on until it has seen every kind of load and fault.

On the `mixed` path, each restart changes a member's memory and transport. The `rdma` path runs in the
emulated guest, so it has fewer members, small transfers and no partitions.
"""
