"""A stream of the caller's own, on which a model would compute."""

from . import acl, real


class Stream:
    def __init__(self, vendor=acl, **options):
        self._vendor = vendor
        with vendor.on(real.device()):
            self._stream = vendor.Stream(**options)
        self.memory = vendor.KIND
        self.handle = self._stream.handle
        setattr(self, f"{vendor.KIND}_stream", self.handle)  # as torch's have it
        self._in_use = []

    def hold(self):
        """Keep what is queued from now on from running, as a long kernel would."""
        self._do("hold")

    def release(self):
        self._stream.release()

    def copy(self, src, dst):
        """Queue a copy of one device `Pool` over another."""
        self._in_use += [src, dst]
        self._do("copy", dst.memory.address(), src.memory.address(), src.memory.array.nbytes)

    def synchronize(self):
        self._do("synchronize")

    def close(self):
        self._do("close")
        self._in_use.clear()

    def _do(self, method, *arguments):
        with self._vendor.on(real.device()):
            getattr(self._stream, method)(*arguments)
