"""A vLLM platform with plain torch in the place of the compiled CPU kernels, which its wheel lacks.

Everything else is vLLM's own, so this proves behaviour, and gives no speed figure. Sampling is greedy only.
"""

import os


def register():
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "plain_cpu.gpu_runner.InterpretedGpuRunner"
    return "plain_cpu.platform.PlainCpu"
