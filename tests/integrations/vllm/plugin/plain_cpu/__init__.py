"""A vLLM platform with plain torch in the place of the compiled CPU kernels, which its wheel lacks.

Everything else is vLLM's own, so this proves behaviour, and gives no speed figure. Sampling is greedy only.
"""


def register():
    return "plain_cpu.platform.PlainCpu"
