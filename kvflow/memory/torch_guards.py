"""Makes torch refuse to move memory that kvflow is using, or to point a tensor away from it.

torch has no hook for either, so this wraps the methods that do it. They go by address, and so also know
a tensor that was registered through a view, an alias or a bare pointer. Other tensors are not affected.
"""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

from .._native import Guard, keep_cleared, kept_within
from ..errors import DeviceError
from .devices import ACCELERATORS

_REFUSAL = (
    "{} would part this tensor from memory that kvflow is using; "
    "do it before registering or after unregistering, or do it to a clone()"
)
_SHARING = "sharing it with another process (share_memory_, or a multiprocessing pipe or queue)"

# `c10::StorageImpl` is larger than this, and has its flags within it.
_STORAGE_HEADER_NBYTES = 72


def resizable_flag(storage: Any) -> int:
    """The address of the flag that stops torch's own code from growing a storage, as `out=` would."""
    return int(storage._cdata) + _flag_offset()


@functools.cache
def _flag_offset() -> int:
    """Python can clear the flag only with `numpy()`, on the CPU and for good. That shows where it lies."""
    torch = sys.modules["torch"]
    sample = torch.empty(0, dtype=torch.uint8, device="cpu")
    storage = sample.untyped_storage()
    before = ctypes.string_at(storage._cdata, _STORAGE_HEADER_NBYTES)
    sample.numpy()
    after = ctypes.string_at(storage._cdata, _STORAGE_HEADER_NBYTES)
    cleared = [offset for offset, change in enumerate(zip(before, after, strict=True)) if change == (1, 0)]
    if len(cleared) != 1:
        raise DeviceError(f"kvflow cannot keep the tensors of torch {torch.__version__} from being resized")
    return cleared[0]


@functools.cache
def guard_torch() -> None:
    torch = sys.modules["torch"]
    tensor, storage = torch.Tensor, torch.UntypedStorage
    for kind, name, check in [
        (storage, "_share_fd_cpu_", _refusing(_SHARING, _moves_to_descriptor)),
        (storage, "_share_filename_cpu_", _refusing(_SHARING, _moves_to_name)),
        (storage, "resize_", _refusing("resize_", lambda self, *_: _in_use(self))),
        # The flag alone would not do for these two: torch changes the shape before it fails.
        (tensor, "resize_", _refusing("resize_", functools.partial(_grows, "resize_"))),
        (tensor, "resize_as_", _refusing("resize_as_", functools.partial(_grows, "resize_as_"))),
        (tensor, "set_", _refusing("set_", _rebinds)),
        (tensor, "numpy", _note_array),
    ]:
        setattr(kind, name, _guarded(getattr(kind, name), check))

    # A property in place of `data` would break compiled graphs. torch compiles no frame of this name.
    check_data = _guarded(lambda *_: None, _refusing("assigning to data", _rebinds))

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "data":
            check_data(self, value)
        super(tensor, self).__setattr__(name, value)

    tensor.__setattr__ = __setattr__


def _guarded(method: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    native = sys.modules["torch"]._C

    def hidden_check(*args: Any, **kwargs: Any) -> None:
        with native.DisableTorchFunction():  # A subclass must not see it: a lazy parameter would raise.
            check(*args, **kwargs)

    guard = Guard(method, hidden_check, native._dynamo.eval_frame.set_eval_frame)
    guard.__module__ = __name__  # A compiled graph that calls it asks for this, which native methods lack.
    return functools.update_wrapper(guard, method)


def _refusing(doing: str, refused: Callable[..., bool]) -> Callable[..., None]:
    def check(*args: Any, **kwargs: Any) -> None:
        if refused(*args, **kwargs):
            gc.collect()  # The traceback of a call that failed may be all that still keeps it in use.
            if refused(*args, **kwargs):
                raise RuntimeError(_REFUSAL.format(doing))

    return check


def _note_array(tensor: Any, /, *_: Any, **__: Any) -> None:
    """`numpy()` clears the flag for good, so that the array cannot dangle. kvflow must not set it again."""
    if _in_use(tensor) and tensor.device.type == "cpu":
        keep_cleared(resizable_flag(tensor.untyped_storage()))


def _bounds(value: Any) -> tuple[int, int]:
    """Of the storage, if `value` is one or has one that holds real memory."""
    torch = sys.modules["torch"]
    try:
        storage = value.untyped_storage() if isinstance(value, torch.Tensor) else value.untyped()
        if storage.device.type in ("cpu", *ACCELERATORS):
            return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    except (AttributeError, RuntimeError):  # No tensor, or a sparse, batched or wrapping one.
        pass
    return 0, 0


def _in_use(value: Any) -> bool:
    return kept_within(*_bounds(value))


def _moves_to_descriptor(storage: Any) -> bool:
    return _in_use(storage) and not _has_file(storage)


def _moves_to_name(storage: Any) -> bool:
    return _in_use(storage) and (_has_file(storage) or not storage.is_shared())


def _has_file(storage: Any) -> bool:
    """Whether it is shared by descriptor already, so that sharing it that way again moves nothing."""
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return False
    return True


def _grows(method: str, tensor: Any, /, *args: Any, **kwargs: Any) -> bool:
    if not _in_use(tensor):
        return False
    resized = getattr(sys.modules["torch"].empty(0, device="meta"), method)(*args, **kwargs)
    nbytes = (tensor.storage_offset() + resized.numel()) * tensor.element_size()
    return bool(nbytes > tensor.untyped_storage().nbytes())


def _rebinds(tensor: Any, /, source: Any = None, *_: Any, **__: Any) -> bool:
    """`Module.to` assigns a parameter its own data when there is nothing to convert."""
    return _in_use(tensor) and _bounds(source) != _bounds(tensor)
