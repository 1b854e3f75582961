"""Where a prefix may end, for a model whose pools do not all keep every page."""

from collections.abc import Sequence
from typing import Any


def ends_of(transfer: Any, stored: Sequence[bool]) -> list[int]:
    """The counts of pages that a pool can restore, by the hit policy of SGLang's `PoolTransfer`."""
    policy, counts = transfer.hit_policy.value, range(1, len(stored) + 1)
    if policy == "trailing_pages":  # A window, or a state.
        window = len(transfer.keys or ()) or 1
        return [count for count in counts if all(stored[max(count - window, 0) : count])]
    step = max(transfer.block_pages, 1) if policy == "block_groups" else 1
    ends = list(counts[step - 1 :: step])
    return ends[: next((at for at, count in enumerate(ends) if not stored[count - 1]), len(ends))]
