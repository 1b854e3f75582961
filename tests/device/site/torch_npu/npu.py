"""`torch.npu`: streams, and the host's task queue in front of them."""

import contextlib
import threading
import weakref

from standin_device import Streams, check_index
from support import acl

QUEUE_DEPTH = 1024

# The real queue is emptied by a thread, some time later. This one waits until something drains it, which is
# the latest that the real one can be, and the same on every run.
_queue = []
_lock = threading.RLock()


def _drain():
    with _lock:
        while _queue:
            stream, (dst, src, nbytes, kind) = _queue.pop(0)
            with acl.on(0):
                acl.call("aclrtMemcpyAsync", dst, nbytes, src, nbytes, kind, stream.undrained)


def _destroy(handle):
    with acl.on(0):
        acl.call("aclrtDestroyStream", handle)


class Stream:
    def __init__(self, device=None):
        check_index(device)
        self._in_use, self._count = [], 0
        with acl.on(0):
            self.undrained = acl.create("aclrtCreateStream")
        weakref.finalize(self, _destroy, self.undrained).atexit = False

    @property
    def npu_stream(self):
        _drain()
        return self.undrained

    def synchronize(self):
        with _lock, acl.on(0):
            acl.call("aclrtSynchronizeStream", self.npu_stream)
            self._in_use, self._count = [], 0

    def enqueue(self, copies, dst, src):
        """Queue (dst, src, nbytes) copies, and keep both tensors until they are known to be over."""
        kind = acl.TO_DEVICE if src.is_cpu else acl.TO_HOST if dst.is_cpu else acl.ON_DEVICE
        with _lock:
            for copy in copies:
                if self._count == QUEUE_DEPTH:
                    self.synchronize()
                _queue.append((self, (*copy, kind)))
                self._count += 1
            self._in_use.append((dst, src))
            _streams.used.add(self)


_streams = Streams(Stream())
current_stream, stream, synchronize = _streams.current_stream, _streams.stream, _streams.synchronize


def default_stream(device=None):
    check_index(device)
    return _streams._default


def set_device(device):
    """Whichever device a process takes is npu:0 from then on, as under ASCEND_RT_VISIBLE_DEVICES."""


def device(device):
    return contextlib.nullcontext(check_index(device))


def current_device():
    return 0


def device_count():
    return 1


def is_available():
    return True


def is_initialized():
    return True


def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False
