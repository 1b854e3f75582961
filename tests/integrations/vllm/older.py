"""Older releases of vLLM. On PYTHONPATH, one takes the place of the installed one."""

from support import wheels

VERSION = "0.27.1"  # The one that vllm-ascend is built on.
VERSIONS = "0.35.0", VERSION


def python_path(version=VERSION):
    """The wheel's Python files, downloaded on first use."""
    return str(wheels.unpacked("vllm", version, lambda name: name.endswith(".py")))
