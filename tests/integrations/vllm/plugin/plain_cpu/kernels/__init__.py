"""Stand-ins for the kernels that vLLM 0.36.0 and the older releases call. Their names are private to vLLM."""

from . import attention, layers, runner

__all__ = ["attention", "layers", "runner"]
