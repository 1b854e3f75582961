@cython.final
cdef class Segment:
    cdef unique_ptr[cpp.Segment] segment
    cdef Py_ssize_t nbytes

    def __cinit__(self, Py_ssize_t nbytes):
        self.nbytes = nbytes
        self.segment.reset(new cpp.Segment(nbytes))
        with nogil:
            self.segment.get().populate()

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.segment.get().data(), self.nbytes, False, flags)


def host_buffer(value):
    if not PyObject_CheckBuffer(value):
        return None
    try:
        view = memoryview(value)
    except (ValueError, TypeError, BufferError):
        return None
    cdef Py_buffer* buffer = PyMemoryView_GET_BUFFER(view)
    if not PyBuffer_IsContiguous(buffer, b"C") or b"O" in <bytes>buffer.format:
        return None
    return view, <size_t>buffer.buf, buffer.len, not buffer.readonly
