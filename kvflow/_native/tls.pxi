def openssl_version():
    return cpp.openssl_version().decode()


@cython.final
cdef class Tls:
    cdef shared_ptr[cpp.Tls] tls

    def __cinit__(self, bytes key not None, bint dialing):
        self.tls.reset(new cpp.Tls(key, dialing))

    def shake_hands(self, bytes flight not None):
        cdef cpp.Buffer reply
        cdef bint over = self.tls.get().shake_hands(cpp.string_view(flight, len(flight)), reply)
        return reply.data()[:reply.size()], over

    def seal(self, bytes plain not None):
        cdef cpp.Buffer sealed
        self.tls.get().seal(cpp.string_view(plain, len(plain)), sealed)
        return sealed.data()[:sealed.size()]

    def open(self, bytes sealed not None):
        cdef cpp.Buffer plain
        self.tls.get().open(cpp.string_view(sealed, len(sealed)), plain)
        return plain.data()[:plain.size()]


cdef shared_ptr[cpp.Tls] native_tls(Tls tls) noexcept:
    return shared_ptr[cpp.Tls]() if tls is None else tls.tls


cdef cpp.Connection native_connection(connection) except *:
    cdef cpp.Connection native
    native.fd, native.tls = connection.fileno(), native_tls(connection.tls)
    return native
