"""Keeping the last of a server's memory for its event loop, which may not survive a failed allocation."""

import numpy

_HEADROOM_NBYTES = 2 << 20


def check_headroom() -> None:
    """Raise MemoryError if little is left. Call it whenever more is held on another's behalf."""
    numpy.empty(_HEADROOM_NBYTES, numpy.uint8)  # Unlike `bytes`, it touches no page.
