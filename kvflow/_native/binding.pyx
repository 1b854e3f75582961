# cython: language_level=3, auto_pickle=False
"""Python's handles on the native core. binding.pyi documents them."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo, PyBuffer_IsContiguous, PyObject_CheckBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.exc cimport PyErr_CheckSignals
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.number cimport PyNumber_Index
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.unicode cimport PyUnicode_AsEncodedString, PyUnicode_AsUTF8AndSize
from cpython.weakref cimport PyWeakref_NewRef
from cython.operator cimport dereference as deref, preincrement
from libc.errno cimport EFAULT, errno
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdio cimport FILE, fclose, fopen, fscanf
from libc.string cimport memcmp, memcpy
from libcpp.algorithm cimport sort
from libcpp.atomic cimport atomic
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.set cimport multiset
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.utility cimport move, pair
from libcpp.vector cimport vector
from posix.ioctl cimport ioctl
from posix.stdio cimport fileno
from posix.unistd cimport usleep

from . cimport cpp

from collections import deque

import numpy

from kvflow.errors import ClosedError, InvalidArgumentError, KVFlowError, NotFoundError, _code_of, _error_for, ProtocolError


def live_objects():
    return cpp.alive()


include "arguments.pxi"
include "dlpack.pxi"
include "probe.pxi"
include "keepalive.pxi"
include "signals.pxi"
include "tls.pxi"
include "heartbeat.pxi"
include "segment.pxi"
include "plan.pxi"
include "addresses.pxi"
include "core.pxi"
include "backend.pxi"
include "operation.pxi"
include "handoff.pxi"
include "store.pxi"
include "device.pxi"
include "counters.pxi"
include "proxy.pxi"
