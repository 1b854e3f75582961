cdef extern from "core/heartbeat.h" nogil:
    cdef cppclass NativeHeartbeat "kvflow::Heartbeat":
        NativeHeartbeat(int socket, shared_ptr[cpp.Tls], double interval, bint discard_replies) except +
        void queue(string beat) except +
        size_t queued()
        void send(const string& message) except +
        bint broken()


@cython.final
cdef class Heartbeat:
    cdef NativeHeartbeat* heartbeat
    cdef int generation

    def __cinit__(self, int socket, Tls tls, double interval, bint discard_replies):
        self.generation = cpp.fork_generation()
        self.heartbeat = new NativeHeartbeat(socket, native_tls(tls), interval, discard_replies)

    def __dealloc__(self):
        self.stop()

    cdef bint usable(self) noexcept:
        # A forked child has no thread to join, and the lock may have been held at the fork.
        return self.heartbeat != NULL and self.generation == cpp.fork_generation()

    cdef void stop(self) noexcept:
        if self.usable():
            del self.heartbeat
        self.heartbeat = NULL

    @property
    def queued(self):
        return self.heartbeat.queued() if self.usable() else 0

    @property
    def broken(self):
        return not self.usable() or self.heartbeat.broken()

    def queue(self, bytes beat not None):
        if self.usable():
            self.heartbeat.queue(beat)

    def send(self, bytes message not None):
        if self.usable():
            self.heartbeat.send(message)

    def close(self):
        self.stop()
