cdef extern from "<sys/mman.h>" nogil:
    enum: MADV_HUGEPAGE
    int madvise(void* address, size_t nbytes, int advice)

cdef extern from "core/numa.h" nogil:
    void place_on_home_node "kvflow::Numa::host().place"(void* address, size_t nbytes) except +

cdef extern from "core/segment.h" nogil:
    size_t huge_page_nbytes "kvflow::huge_page_nbytes"()

# Older C libraries lack these names. Older kernels refuse them, which costs only speed.
cdef int MADV_POPULATE_WRITE_ = 23, MADV_COLLAPSE_ = 25

cdef Py_ssize_t HUGE_PAGE_NBYTES = huge_page_nbytes()
cdef Py_ssize_t NBYTES_BETWEEN_CHECKS = max(32 << 20, HUGE_PAGE_NBYTES)
cdef object numpy_array = numpy.ndarray


cdef void commit(char* data, Py_ssize_t nbytes) noexcept nogil:
    cdef Py_ssize_t length
    # One huge page at a time: each call holds the address space's lock, which the event loop needs too.
    while nbytes:
        length = min(HUGE_PAGE_NBYTES, nbytes)
        data[0] = 0  # The kernel will not collapse an empty range.
        if length < HUGE_PAGE_NBYTES or madvise(data, length, MADV_COLLAPSE_) < 0:
            madvise(data, length, MADV_POPULATE_WRITE_)
        data += length
        nbytes -= length


@cython.final
cdef class Segment:
    cdef unique_ptr[cpp.Segment] segment
    cdef Py_ssize_t nbytes

    def __cinit__(self, Py_ssize_t nbytes, check_room):
        cdef Py_ssize_t done = 0, step
        self.nbytes = nbytes
        self.segment.reset(new cpp.Segment(nbytes))
        cdef char* data = <char*>self.segment.get().data()
        place_on_home_node(data, nbytes)
        madvise(data, nbytes, MADV_HUGEPAGE)
        while done < nbytes:
            if done:
                check_room(done)
            step = min(NBYTES_BETWEEN_CHECKS, nbytes - done)
            with nogil:
                commit(data + done, step)
            done += step

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.segment.get().data(), self.nbytes, False, flags)


cdef object base_of(view):
    """What is left under all the arrays and memoryviews that `view` was made from."""
    base = view
    while True:
        if type(base) is memoryview and base.obj is not None:
            base = base.obj
        elif isinstance(base, numpy_array) and base.base is not None:
            base = base.base
        else:
            return base


cdef object keeper_of(view, base):
    """What stops the memory from moving, if Python, NumPy or kvflow allocated it. Else None."""
    if isinstance(base, numpy_array):
        # NumPy will not resize an array that has a weak reference, even with `refcheck=False`.
        return (view, PyWeakref_NewRef(base, None)) if base.flags.owndata else None
    if type(base) is bytearray:
        return view, memoryview(base)
    return view if type(base) is bytes or type(base) is Segment else None


def host_buffer(value):
    if not PyObject_CheckBuffer(value):
        return None
    try:
        view = memoryview(value)
        base = base_of(view)
    except (ValueError, TypeError, BufferError):
        return None
    cdef Py_buffer* buffer = PyMemoryView_GET_BUFFER(view)
    if not PyBuffer_IsContiguous(buffer, b"C") or b"O" in <bytes>buffer.format:
        return None
    return view, base, keeper_of(view, base), <size_t>buffer.buf, buffer.len, not buffer.readonly
