# Block ids and spans, read and checked with no Python work for each one.

cdef Py_ssize_t MAX_ITEMS = 1 << 20


cdef int64_t whole_number(value, str what) except? -1:
    try:
        if type(value) is int:
            return value
        if not isinstance(value, bool):
            return PyNumber_Index(value)
    except OverflowError:
        raise InvalidArgumentError(f"{what}: {value} is out of range") from None
    except TypeError:
        pass
    raise InvalidArgumentError(f"{what} must hold integers, not {value!r}")


cdef Py_ssize_t check_count(values, str what) except -1:
    cdef Py_ssize_t count
    try:
        count = len(values)
    except (TypeError, OverflowError):
        raise InvalidArgumentError(f"{what} must be a sequence, not {type(values).__name__}") from None
    if count > MAX_ITEMS:
        raise InvalidArgumentError(f"{what} has {count:,} items; one call takes at most {MAX_ITEMS:,}")
    if type(values) is not list and isinstance(values, (str, bytes, set, frozenset, dict)):
        raise InvalidArgumentError(f"{what} must be a sequence of integers, not {type(values).__name__}")
    return count


cdef int read_array(values, str what, tuple row, vector[int64_t]& out) except -1:
    try:
        array = numpy.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{what} must be integers in host memory: {error}") from error
    if array.size == 0:
        return 0
    if array.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{what} must hold integers, not {array.dtype}")
    if array.shape[1:] != row:
        wanted = f"N×{row[0]}" if row else "one-dimensional"
        raise InvalidArgumentError(f"{what} must be {wanted}, not of shape {array.shape}")
    cdef const int64_t[::1] flat = numpy.ascontiguousarray(array, numpy.int64).reshape(-1)
    out.assign(&flat[0], &flat[0] + flat.shape[0])
    return 0


cdef int read_integers(values, str what, vector[int64_t]& out) except -1:
    out.reserve(check_count(values, what))
    if type(values) is not list and (hasattr(values, "__array__") or isinstance(values, memoryview)):
        return read_array(values, what, (), out)
    for value in values:
        out.push_back(whole_number(value, what))
    return 0


@cython.final
@cython.freelist(8)
cdef class Blocks:
    cdef vector[uint32_t] ids

    def __len__(self):
        return self.ids.size()

    def tolist(self):
        return self.ids

    def tobytes(self):
        return (<char*>self.ids.data())[:self.ids.size() * sizeof(uint32_t)]

    def keep_first(self, size_t count):
        self.ids.resize(min(count, self.ids.size()))

    cpdef check_distinct(self, str what):
        cdef vector[uint32_t] ids
        cdef size_t i
        ids.assign(self.ids.begin(), self.ids.end())  # Cython would not catch a failure in `=`.
        sort(ids.begin(), ids.end())
        for i in range(1, ids.size()):
            if ids[i] == ids[i - 1]:
                raise InvalidArgumentError(f"{what}: block {ids[i]} is named twice")


cpdef Blocks block_ids(values, int64_t count, bint distinct, str what):
    cdef vector[int64_t] ids
    cdef Blocks blocks = Blocks.__new__(Blocks)
    cdef size_t i
    read_integers(values, what, ids)
    blocks.ids.reserve(ids.size())
    for i in range(ids.size()):
        if not 0 <= ids[i] < count:
            raise InvalidArgumentError(f"{what}: block {ids[i]} is out of range; the cache has {count} blocks")
        blocks.ids.push_back(ids[i])
    if distinct and ids.size() > 1:
        blocks.check_distinct(what)
    return blocks


def block_plans(Pattern src not None, src_blocks, int64_t src_count, Pattern dst not None, dst_blocks,
                int64_t dst_count, bint apart):
    cdef Blocks read = block_ids(src_blocks, src_count, False, "src_blocks")
    cdef Blocks written = block_ids(dst_blocks, dst_count, True, "dst_blocks")
    cdef Plan src_plan = Plan.__new__(Plan), dst_plan = Plan.__new__(Plan)
    if read.ids.size() != written.ids.size():
        raise InvalidArgumentError(f"src_blocks and dst_blocks differ in length: {len(read)} and {len(written)}")
    if apart and (both := set(read.tolist()).intersection(written.tolist())):
        raise InvalidArgumentError(f"block {min(both)} overlaps: it is both a source and a destination")
    src_plan.plan.add(src.pattern, move(read.ids))
    dst_plan.plan.add(dst.pattern, move(written.ids))
    return src_plan, dst_plan


cdef int read_spans(spans, vector[int64_t]& out) except -1:
    out.reserve(3 * check_count(spans, "spans"))
    if type(spans) is not list and hasattr(spans, "__array__"):
        return read_array(spans, "spans", (3,), out)
    for span in spans:
        try:
            src_offset, dst_offset, nbytes = span
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"spans must hold (src_offset, dst_offset, nbytes), not {span!r}") from None
        out.push_back(whole_number(src_offset, "spans"))
        out.push_back(whole_number(dst_offset, "spans"))
        out.push_back(whole_number(nbytes, "spans"))
    return 0


cdef int add_span(Plan plan, int64_t offset, int64_t nbytes, int64_t limit, str side) except -1:
    cdef cpp.Span span
    if offset < 0 or nbytes < 0 or nbytes > limit or offset > limit - nbytes:
        raise InvalidArgumentError(
            f"spans: {nbytes} bytes at offset {offset} are out of range; the {side} has {limit} bytes"
        )
    span.offset, span.nbytes = offset, nbytes
    plan.plan.add(span)
    return 0


def span_plans(spans, int64_t src_nbytes, int64_t dst_nbytes):
    cdef vector[int64_t] fields
    cdef vector[pair[int64_t, int64_t]] written
    cdef Plan src = Plan.__new__(Plan), dst = Plan.__new__(Plan)
    cdef size_t i
    read_spans(spans, fields)
    for i in range(0, fields.size(), 3):
        add_span(src, fields[i], fields[i + 2], src_nbytes, "source")
        add_span(dst, fields[i + 1], fields[i + 2], dst_nbytes, "destination")
        if fields[i + 2]:
            written.push_back(pair[int64_t, int64_t](fields[i + 1], fields[i + 1] + fields[i + 2]))
    sort(written.begin(), written.end())
    for i in range(1, written.size()):
        if written[i].first < written[i - 1].second:
            raise InvalidArgumentError(f"spans overlap in the destination, at offset {written[i].first}")
    return src, dst
