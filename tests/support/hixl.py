"""Loads the stand-in for HIXL, and works the controls that are its own. They act on the calling process."""

import ctypes
import functools

from . import acl, real, standin


@functools.cache
def load():
    """Load it for good, unless the tests run on a real NPU."""
    acl.library()
    if real.is_real():
        return None
    folder = standin.build() / "hixl"
    ctypes.CDLL(folder / "libmetadef.so", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(folder / "libcann_hixl.so")


def pause(after=0):
    """Let only so many more READs land until `resume`."""
    standin.configure(reads_to_pass=after, reads_paused=1)


def resume():
    standin.configure(reads_paused=0)


def hang_reads(count=1):
    """They stay WAITING for ever."""
    standin.configure(reads_to_hang=count)


def fail_reads(count=1):
    """They are reported as FAILED, and their links refuse all work from then on."""
    standin.configure(reads_to_fail=count)


def fail_submits(count=1):
    """`TransferAsync` launches them, and then gives an error."""
    standin.configure(submits_to_fail=count)


def land_abandoned_reads():
    """Write rubbish wherever a READ went that was never seen to complete."""
    load().standin_land_abandoned_reads()
