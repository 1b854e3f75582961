"""A stand-in for torch_npu: torch's `npu` device, over the stand-in libascendcl.

Put this package's directory and `tests/` on PYTHONPATH. standin_device.py says what tensors can do.
"""

from support import acl
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import npu

acl.library()
_setup_privateuseone_for_python_backend("npu", npu)

from .operators import get_npu_format, npu_format_cast  # noqa: E402 (they need the device's name)

__all__ = ["get_npu_format", "npu", "npu_format_cast"]


def npu_fusion_attention(*args, **kwargs):
    """transformers imports this wherever it finds an NPU."""
    raise NotImplementedError
