# Back ends, and their part in a link's handshake.

cdef extern from "backends/backend.h" namespace "kvflow" nogil:
    cdef cppclass BackendType:
        const char* name
        const char* transport
        bint by_default

        @staticmethod
        vector[const BackendType*] all()


cdef dict registered_backends():
    cdef const BackendType* backend
    return {backend.name.decode(): backend.transport.decode() for backend in BackendType.all()}


cdef tuple default_transports():
    cdef const BackendType* backend
    return tuple({backend.transport.decode(): None for backend in BackendType.all() if backend.by_default})


BACKENDS = registered_backends()
DEFAULT_TRANSPORTS = default_transports()


@cython.final
cdef class Endpoint:
    cdef unique_ptr[cpp.Endpoint] endpoint
    cdef Core core

    def __cinit__(self, Core core not None, str backend not None):
        self.core = core
        self.endpoint = core.open().endpoint(backend.encode())

    cdef cpp.Endpoint* open(self) except NULL:
        self.core.open()
        if not self.endpoint:
            raise ClosedError("the handshake is over")
        return self.endpoint.get()

    def conn_info(self):
        return self.open().conn_info()

    def probe(self, bytes conn_info not None):
        cdef string theirs = conn_info
        return <int>self.open().probe(cpp.Reader(theirs))

    @property
    def lanes(self):
        return self.open().lanes()

    def close(self):
        self.endpoint.reset()
