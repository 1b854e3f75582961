"""A stream of the caller's own, on which a model would compute."""

from ctypes import c_void_p

from . import acl, standin


def hold(handle, held=True):
    """Keep what is queued on one of the stand-in's streams from running, as a long kernel would."""
    standin.load().standin_hold(c_void_p(handle), held)


class Stream:
    def __init__(self):
        with acl.on(acl.device()):
            self.npu_stream = acl.create("aclrtCreateStream")
        self._in_use = []

    def hold(self):
        hold(self.npu_stream)

    def release(self):
        hold(self.npu_stream, False)

    def copy(self, src, dst):
        """Queue a copy of one device `Pool` over another."""
        self._in_use += [src, dst]
        to, start, nbytes = dst.memory.tensor().address, src.memory.tensor().address, src.memory.array.nbytes
        with acl.on(acl.device()):
            acl.call("aclrtMemcpyAsync", to, nbytes, start, nbytes, acl.ON_DEVICE, self.npu_stream)

    def synchronize(self):
        with acl.on(acl.device()):
            acl.call("aclrtSynchronizeStream", self.npu_stream)

    def close(self):
        if not acl.is_real():
            self.release()
        with acl.on(acl.device()):
            acl.call("aclrtDestroyStream", self.npu_stream)
        self._in_use.clear()
