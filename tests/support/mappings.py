"""Addresses that the host cannot read, or cannot write."""

import contextlib
import ctypes
import mmap
import tempfile

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

UNREADABLE = ["unmapped", "no-access", "hole", "short-file"]


def address_of(pages):
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


@contextlib.contextmanager
def faulty(kind, nbytes):
    """The address of at least three pages. What can be read of them holds sevens."""
    if kind == "unmapped":
        yield 1 << 16  # Nothing is placed this low.
        return
    with tempfile.TemporaryFile() as file:
        file.write(bytes([7]) * nbytes)
        file.flush()
        with mmap.mmap(file.fileno(), nbytes) as pages:
            address = address_of(pages)
            middle = address + nbytes // mmap.PAGESIZE // 2 * mmap.PAGESIZE
            if kind == "short-file":
                file.truncate(nbytes - mmap.PAGESIZE)
            else:
                protection = {
                    "no-access": (address, nbytes, 0),  # As the host sees a GPU's memory.
                    "hole": (middle, mmap.PAGESIZE, 0),
                    "read-only": (address, nbytes, mmap.PROT_READ),
                    "partly-read-only": (middle, mmap.PAGESIZE, mmap.PROT_READ),
                }
                assert _libc.mprotect(*protection[kind]) == 0
            yield address
