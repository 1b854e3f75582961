"""vLLM 0.27.1, which vllm-ascend is built on. On PYTHONPATH, it takes the place of the installed one."""

from support import wheels

VERSION = "0.27.1"


def python_path():
    """The wheel's Python files, downloaded on first use."""
    return str(wheels.unpacked("vllm", VERSION, lambda name: name.endswith(".py")))
