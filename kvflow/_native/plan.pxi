@cython.final
cdef class Pattern:
    cdef shared_ptr[cpp.Pattern] pattern

    def __cinit__(self, pieces, uint32_t parts):
        cdef vector[cpp.Piece] native
        cdef cpp.Piece piece
        for piece.tensor, piece.offset, piece.run, piece.block_stride, piece.part_stride, dims in pieces:
            if len(dims) > 6:
                raise InvalidArgumentError("a block is strided in more than 6 dimensions")
            piece.rank = len(dims)
            for i in range(piece.rank):
                piece.dims[i].count, piece.dims[i].stride = dims[i]
            native.push_back(piece)
        self.pattern.reset(new cpp.Pattern(move(native), parts))


@cython.final
@cython.freelist(8)
cdef class Plan:
    cdef cpp.Plan plan

    def add(self, Pattern pattern not None, Blocks blocks not None):
        self.plan.add(pattern.pattern, blocks.ids)
        return self

    def add_each(self, Pattern pattern not None, bytes blocks not None):
        cdef const uint32_t* first = <const uint32_t*><char*>blocks
        cdef vector[uint32_t] ids
        ids.assign(first, first + len(blocks) // sizeof(uint32_t))
        self.plan.add(pattern.pattern, move(ids), cpp.Order.kByUnit)
        return self

    def add_spans(self, bytes spans not None):
        cdef cpp.Span span, merged
        cdef const char* data = spans
        cdef size_t i
        merged.offset = merged.nbytes = 0
        for i in range(len(spans) // sizeof(span)):
            memcpy(&span, data + i * sizeof(span), sizeof(span))
            if span.offset == merged.offset + merged.nbytes:
                merged.nbytes += span.nbytes
            else:
                self.plan.add(merged)
                merged = span
        self.plan.add(merged)
        return self

    def add_units(self, Pattern pattern not None, Blocks blocks not None, uint64_t first, uint64_t count):
        self.plan.add(pattern.pattern, blocks.ids, first, count)


@cython.final
cdef class Grant:
    cdef cpp.MemoryDescriptor descriptor

    @property
    def id(self):
        return self.descriptor.grant

    @property
    def addresses(self):
        cdef const cpp.Memory* memory = self.descriptor.memory.get()
        return tuple([memory.tensors[i].address for i in range(memory.tensors.size())])

    def encode(self):
        return self.descriptor.encoded()

    @staticmethod
    def decode(bytes encoded not None):
        cdef Grant grant = Grant.__new__(Grant)
        grant.descriptor = cpp.MemoryDescriptor.parse(encoded)
        return grant


def plans_overlap(Grant src not None, Plan src_plan not None, Grant dst not None, Plan dst_plan not None):
    return cpp.overlap(src_plan.plan, src.descriptor, dst_plan.plan, dst.descriptor)
