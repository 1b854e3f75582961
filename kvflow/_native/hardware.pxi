# NPUs.

@cython.final
cdef class Npus:
    cdef cpp.Devices devices
    cdef Core core

    def __cinit__(self, Core core not None):
        self.core = core

    def use(self, int device, uint64_t staging_nbytes, double patience):
        self.devices.use(self.core.open()[0], device, staging_nbytes, patience)

    def recall(self, double timeout):
        return self.core.track(self.devices.recall(self.core.open()[0], timeout))


@cython.final
cdef class Gate:
    cdef shared_ptr[cpp.Gate] gate

    def __cinit__(self, int device, uint64_t stream):
        cdef cpp.Gate* made
        with nogil:
            made = new cpp.StreamGate(device, stream)
        self.gate.reset(made)


cdef vector[shared_ptr[cpp.Gate]] gates_of(gates) except *:
    cdef vector[shared_ptr[cpp.Gate]] native
    for gate in gates:
        native.push_back((<Gate?>gate).gate)
    return native


def place_of(uint64_t address):
    return cpp.place_of(address).index
