"""A plug-in with what SGLang lacks on a plain CPU."""

import os

from . import attention, gated_delta, host_pools, pinning, speculation


def register():
    # Ranks on a CPU share their memory, so what is free changes between one's look at it and the next's.
    os.environ["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
    for part in attention, gated_delta, host_pools, pinning, speculation:
        part.register()
