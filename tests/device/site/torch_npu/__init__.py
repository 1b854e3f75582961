"""A stand-in for torch_npu: torch's `npu` device, over the stand-in libascendcl.

Put this package's directory and `tests/` on PYTHONPATH. Tensors can be made, viewed, filled, summed and
copied, and nothing else. A program that breaks one of ACL's rules ends with a traceback and status 1.
"""

import atexit
import os
import traceback

from support import acl, standin
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import npu

acl.library()
_setup_privateuseone_for_python_backend("npu", npu)

from .operators import get_npu_format, npu_format_cast  # noqa: E402 (they need the device's name)

__all__ = ["get_npu_format", "npu", "npu_format_cast"]


def npu_fusion_attention(*args, **kwargs):
    """transformers imports this wherever it finds an NPU."""
    raise NotImplementedError


@atexit.register
def _audit():
    try:
        assert not (broken := standin.take_violations()), f"broken ACL rules: {broken}"
    except AssertionError:
        traceback.print_exc()
        os._exit(1)
