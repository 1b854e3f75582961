# Asks the kernel whether host memory can be read or written, since finding out by touching it would crash.

cdef extern from "<linux/futex.h>" nogil:
    enum: FUTEX_CMP_REQUEUE_PRIVATE, FUTEX_WAKE_OP_PRIVATE, FUTEX_OP_OR, FUTEX_OP_CMP_EQ
    int FUTEX_OP(int operation, int operand, int comparison, int compared)

cdef extern from "<sys/syscall.h>" nogil:
    enum: SYS_futex

cdef extern from "<unistd.h>" nogil:
    int getpagesize()
    long syscall(long number, ...)

ctypedef pair[uint64_t, uint64_t] Range

# The front of Linux 6.11's `procmap_query`, and its request. Older headers lack both.
cdef struct MappingQuery:
    uint64_t size, flags, address, start, end

cdef unsigned long QUERY_MAPPING = 0xC0686611

# Up to these many pages, trying each is quicker than asking for their mappings, or than listing them all.
cdef uint64_t MIN_PAGES_TO_QUERY = 32
cdef uint64_t MIN_PAGES_TO_LIST = 4096
cdef uint64_t PAGE_NBYTES = getpagesize()


cdef bint can_touch(uint64_t address, bint writing) noexcept nogil:
    """Futex calls work on every kernel and under every seccomp profile. These two change no byte."""
    cdef uint32_t unused = 0
    cdef uint64_t word = address - address % sizeof(uint32_t)
    cdef long zero = 0, result
    if writing:  # An atomic `|= 0`.
        result = syscall(SYS_futex, &unused, <long>FUTEX_WAKE_OP_PRIVATE, zero, zero, word,
                         <long>FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0))
    else:
        result = syscall(SYS_futex, word, <long>FUTEX_CMP_REQUEUE_PRIVATE, zero, zero, &unused, zero)
    return result >= 0 or errno != EFAULT


@cython.final
@cython.internal
cdef class Mappings:
    """Finds where the mapping that holds an address ends. Failing that, it gives the end of the page."""

    cdef FILE* file
    cdef bint may_list, listing
    cdef MappingQuery found

    def __cinit__(self, uint64_t pages):
        self.file = fopen("/proc/self/maps", "re") if pages >= MIN_PAGES_TO_QUERY else NULL
        self.may_list = pages >= MIN_PAGES_TO_LIST

    def __dealloc__(self):
        if self.file:
            fclose(self.file)

    cdef uint64_t end_of(self, uint64_t address) noexcept nogil:
        """Addresses must come in ascending order."""
        if self.file and not self.listing:
            self.found = MappingQuery(sizeof(MappingQuery), 0, address, 0, 0)
            self.listing = ioctl(fileno(self.file), QUERY_MAPPING, &self.found) < 0
        while self.file and self.listing and self.may_list and self.found.end <= address:
            if fscanf(self.file, "%lx-%lx%*[^\n]", &self.found.start, &self.found.end) != 2:
                self.may_list = False
        if self.found.start <= address < self.found.end:
            return self.found.end
        return address - address % PAGE_NBYTES + PAGE_NBYTES


cdef uint64_t find_fault(vector[Range]& ranges, Mappings mappings, bint writing) noexcept nogil:
    # Only the last byte that is used of each mapping is tried: a file that is too short fails there too.
    cdef uint64_t begin, reached = 0, limit = 0
    cdef size_t i
    sort(ranges.begin(), ranges.end())
    for i in range(ranges.size()):
        while reached < ranges[i].second:
            begin = max(ranges[i].first, reached)
            if begin >= limit:
                if reached and not can_touch(reached - 1, writing):
                    return reached
                limit = mappings.end_of(begin)
            reached = min(ranges[i].second, limit)
    return reached if reached and not can_touch(reached - 1, writing) else 0


def faulting_address(extents, bint writing):
    cdef vector[Range] ranges
    cdef uint64_t address, pages = 0, beyond
    cdef int64_t low, high
    for address, low, high in extents:
        if low < high:
            if (address + low) >> 63 or (address + high) >> 63 or address + high <= address + low:
                return address
            ranges.push_back(Range(address + low, address + high))
            pages += min((high - low) // PAGE_NBYTES + 1, MIN_PAGES_TO_LIST)
    cdef Mappings mappings = Mappings(pages)
    if pages < MIN_PAGES_TO_QUERY:  # Too short to be worth releasing the GIL.
        beyond = find_fault(ranges, mappings, writing)
    else:
        with nogil:
            beyond = find_fault(ranges, mappings, writing)
    return beyond - 1 if beyond else None
