LATENCY_BOUNDS = tuple(cpp.latency_bounds[i] for i in range(cpp.latency_bound_count))


@cython.final
cdef class Counters:
    cdef shared_ptr[cpp.Counters] counters

    def __cinit__(self, Core core not None):
        self.counters = core.open().counters()

    def read(self):
        cdef vector[cpp.Reading] readings = self.counters.get().read()
        return [
            (text_of(reading.name), tuple([text_of(label) for label in reading.labels]), reading.values)
            for reading in readings
        ]
