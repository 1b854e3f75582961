cdef extern from "proxy/shared_counters.h" nogil:
    cdef cppclass NativeSharedCounters "kvflow::proxy::SharedCounters":
        NativeSharedCounters()
        NativeSharedCounters(int64_t* memory, size_t rows, size_t columns, size_t row)
        int64_t add(size_t column, int64_t amount)
        int64_t total(size_t column)


cdef extern from "proxy/prefix_table.h" nogil:
    const size_t prefix_block_nbytes "kvflow::proxy::Prefixes::kBlockBytes"
    const size_t prefix_table_ways "kvflow::proxy::PrefixTable::kWays"

    cdef cppclass NativePrefixTable "kvflow::proxy::PrefixTable":
        NativePrefixTable(uint64_t* words, size_t count)

    cdef struct PrefixCache "kvflow::proxy::PrefixCache":
        uint64_t id
        uint32_t clock
        uint32_t blocks

    cdef cppclass NativePrefixes "kvflow::proxy::Prefixes":
        NativePrefixes(NativePrefixTable table, vector[cpp.string_view] parts) except +
        size_t size()
        vector[size_t] match(const vector[PrefixCache]& caches) except +
        void remember(const PrefixCache& cache)
        uint32_t count_fork(size_t nbytes, uint64_t scope)


cdef extern from "<string.h>" nogil:
    void* memmem(const void* data, size_t nbytes, const void* mark, size_t mark_nbytes)


PREFIX_BLOCK_NBYTES = prefix_block_nbytes


def contains(bytes data not None, bytes mark not None, /):
    return memmem(<const char*>data, len(data), <const char*>mark, len(mark)) != NULL


@cython.final
cdef class SharedCounters:
    cdef int64_t[:, ::1] memory
    cdef NativeSharedCounters counters

    def __cinit__(self, int64_t[:, ::1] memory not None, size_t row):
        if row >= <size_t>memory.shape[0]:
            raise IndexError(f"there is no row {row}")
        self.memory = memory
        self.counters = NativeSharedCounters(&memory[0, 0], memory.shape[0], memory.shape[1], row)

    cdef Py_ssize_t checked(self, size_t column) except -1:
        if column >= <size_t>self.memory.shape[1]:
            raise IndexError(f"there is no counter {column}")
        return column

    def add(self, size_t column, int64_t amount):
        return self.counters.add(self.checked(column), amount)

    def total(self, size_t column):
        return self.counters.total(self.checked(column))


@cython.final
cdef class PrefixTable:
    cdef uint64_t[::1] words

    def __cinit__(self, uint64_t[::1] words not None):
        if <size_t>words.shape[0] < prefix_table_ways:
            raise ValueError("the table has no room for a bucket")
        self.words = words


cdef PrefixCache prefix_cache_of(tuple cache) except *:
    cdef int64_t clock = cache[1]
    return PrefixCache(cache[0], <uint32_t>clock, cache[2])


@cython.final
cdef class Prefixes:
    cdef PrefixTable table
    cdef list parts
    cdef unique_ptr[NativePrefixes] prefixes

    def __cinit__(self, PrefixTable table not None, parts):
        cdef vector[cpp.string_view] views
        cdef Py_buffer* view
        self.table, self.parts = table, [memoryview(part).cast("B") for part in parts]
        for part in self.parts:
            view = PyMemoryView_GET_BUFFER(part)
            views.push_back(cpp.string_view(<const char*>view.buf, view.len))
        self.prefixes.reset(new NativePrefixes(NativePrefixTable(&table.words[0], table.words.shape[0]), views))

    @property
    def nbytes(self):
        return self.prefixes.get().size()

    def match(self, list caches not None):
        cdef vector[PrefixCache] native
        for cache in caches:
            native.push_back(prefix_cache_of(cache))
        return self.prefixes.get().match(native)

    def remember(self, tuple cache not None):
        self.prefixes.get().remember(prefix_cache_of(cache))

    def count_fork(self, size_t nbytes, uint64_t scope):
        return self.prefixes.get().count_fork(nbytes, scope)
