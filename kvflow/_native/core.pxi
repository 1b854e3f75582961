cdef str text_of(const string& text):
    return text.decode("utf-8", "replace")


cdef object error_of(cpp.Status& status):
    return None if status.ok() else _error_for(<int>status.code, text_of(status.text))


cdef cpp.Status status_of(error):
    cdef cpp.Status status
    if error is not None:
        status.code = <cpp.Code><int>_code_of(error)
        status.text = str(error).encode("utf-8", "replace")
    return status


cdef inline cpp.End far_end(Grant grant, Plan plan) noexcept:
    cdef cpp.End end
    end.descriptor = grant.descriptor
    end.plan = plan.plan
    return move(end)


cdef inline cpp.Own own_end(Grant grant, Plan plan) noexcept:
    cdef cpp.Own own
    own.grant = grant.descriptor.grant
    own.plan = plan.plan
    return move(own)


@cython.final
cdef class Core:
    cdef cpp.Core* core
    cdef int generation
    cdef bint stopped
    cdef atomic[int] spinners  # Threads that are in `core` without the GIL.
    cdef dict operations
    cdef dict owners
    cdef vector[cpp.Event] interrupted
    cdef object unheard

    def __cinit__(self, int workers):
        self.operations = {}
        self.owners = {}
        self.unheard = deque()
        self.core = new cpp.Core(workers)
        self.generation = cpp.fork_generation()

    def __del__(self):
        # Runs before `owners` can be cleared, so the threads stop while the memory is still there.
        if self.usable:
            core = self.stop()
            del core

    cdef cpp.Core* open(self) except NULL:
        if self.core == NULL:
            raise ClosedError("the engine is closed")
        if self.generation != cpp.fork_generation():
            raise ClosedError("this engine belongs to the parent of a fork; start a new one in the child")
        return self.core

    cdef bint is_usable(self) noexcept:
        return self.core != NULL and self.generation == cpp.fork_generation()

    cdef bint has_threads(self) noexcept:
        return not self.stopped and self.generation == cpp.fork_generation()

    cdef cpp.Core* stop(self) noexcept:
        cdef cpp.Core* core = self.core
        self.core = NULL  # Other threads are refused from here on.
        with nogil:
            while self.spinners.load():
                usleep(50)
            core.stop()
        self.stopped = True
        return core

    cdef Operation track(self, cpp.Event event):
        cdef cpp.Core* core = self.core
        cdef Operation operation
        try:
            operation = Operation.__new__(Operation)
            if event.kind == cpp.Kind.kEnded:
                operation.end(event)
                return operation
            operation.id, operation.completion = event.id, event.completion
            self.operations[event.id] = operation
        except BaseException:  # Such as MemoryError. The caller gets nothing to wait for.
            fence_one(self, event.id, event.completion)
            raise
        if event.link and core == self.core:
            self.spinners.fetch_add(1)
            with nogil:
                core.keep_spinning(event)
                self.spinners.fetch_sub(1)
            if event.completion.get().ended():
                self.end(event.id)
        return operation

    cdef end(self, uint64_t id):
        cdef Operation operation = self.operations.get(id)
        if operation is not None:
            operation.end(operation.completion.get().result())
            self.operations.pop(id, None)

    @property
    def usable(self):
        return self.is_usable()

    def check(self):
        self.open()

    def fileno(self):
        return self.open().events().fd()

    def stats(self):
        return {name.decode(): value for name, value in dict(self.open().stats()).items()}

    def time_lock(self):
        self.open().monitor().start_timing()

    @property
    def lock_seconds(self):
        return self.open().monitor().held_seconds()

    def collect(self):
        return self.collect_from(self.open())

    cdef collect_from(self, cpp.Core* core):
        cdef vector[cpp.Event] events
        events.swap(self.interrupted)
        self.hand_over_all(events)
        events = core.events().take()
        self.hand_over_all(events)
        return self.unheard

    cdef hand_over_all(self, vector[cpp.Event]& events):
        cdef size_t i = 0
        try:
            while i < events.size():
                self.hand_over(events[i])
                i += 1
        except BaseException:  # Such as Ctrl-C.
            events.erase(events.begin(), events.begin() + i)
            self.interrupted.swap(events)
            raise

    cdef hand_over(self, cpp.Event& event):
        if event.kind != cpp.Kind.kEnded:
            self.unheard.append((<int>event.kind, event.link, event.id, event.payload, error_of(event.status)))
        else:
            self.end(event.id)

    def close(self):
        self.open()
        core = self.stop()
        try:
            return self.collect_from(core)
        finally:
            del core
            self.owners.clear()

    def grant(self, owner, uint64_t blocks, extents, uint8_t access, string description, where,
              bint transient=False):
        cdef cpp.Device device = native_device(where)
        cdef vector[cpp.Tensor] tensors
        cdef cpp.Tensor tensor
        cdef Grant grant = Grant.__new__(Grant)
        for tensor.address, tensor.low, tensor.high in extents:
            tensors.push_back(tensor)
        grant.descriptor = self.open().grant(blocks, move(tensors), access, move(description), device, transient)
        self.owners[grant.id] = owner
        return grant

    def wait_for_streams(self, events, double timeout):
        native = native_events(events)  # First, since this may let another thread close the core.
        return self.track(self.open().wait_for_streams(native, timeout))

    def recall(self, double timeout):
        return self.track(self.open().recall(timeout))

    def wind_down(self):
        return self.track(self.open().wind_down())

    def revoke(self, Grant grant not None):
        return self.track(self.open().revoke(grant.descriptor.grant))

    def release(self, Grant grant not None):
        self.owners.pop(grant.id, None)

    def open_backend(self, str name not None, dict options not None):
        encoded = {key.encode(): value.encode() for key, value in options.items()}
        return self.track(self.open().open_backend(name.encode(), encoded))

    def link(self, control, lanes, endpoints, bint dialed, bint complete, double liveness, double heartbeat):
        cdef cpp.Terms terms
        terms.dialed, terms.complete, terms.liveness, terms.heartbeat = dialed, complete, liveness, heartbeat
        cdef vector[cpp.Endpoint*] agreed
        for endpoint in endpoints:
            agreed.push_back((<Endpoint?>endpoint).open())
        cdef vector[cpp.Connection] opened
        for lane in lanes:
            opened.push_back(native_connection(lane))
        return self.open().link(terms, native_connection(control), opened, agreed)

    def ready(self, uint64_t link):
        return self.track(self.open().ready(link))

    def unlink(self, uint64_t link, double timeout):
        return self.track(self.open().unlink(link, timeout))

    def link_is_open(self, uint64_t link):
        return self.open().link_is_open(link)

    def cut(self, uint64_t link, error, for_peer):
        self.open().close_link(link, status_of(error), status_of(for_peer))

    def pull(self, uint64_t link, Grant src not None, Plan src_plan not None, Grant dst not None,
             Plan dst_plan not None, string notification, double timeout):
        if not link:
            return self.track(self.open().copy(own_end(src, src_plan), own_end(dst, dst_plan), timeout))
        return self.track(
            self.open().pull(link, far_end(src, src_plan), own_end(dst, dst_plan), move(notification), timeout)
        )

    def push(self, uint64_t link, Grant src not None, Plan src_plan not None, Grant dst not None,
             Plan dst_plan not None, string notification, double timeout):
        return self.track(
            self.open().push(link, own_end(src, src_plan), far_end(dst, dst_plan), move(notification), timeout)
        )

    def call(self, uint64_t link, int kind, string payload, double timeout, bint spin=True):
        return self.track(self.open().call(link, <cpp.Call>kind, move(payload), timeout, spin))

    def answer(self, uint64_t link, uint64_t query, error, string payload):
        self.open().answer(link, query, status_of(error), payload)

    def collected(self, size_t nbytes):
        self.open().collected(nbytes)

    def cancel(self, Operation operation not None):
        if self.usable:
            self.core.cancel(operation.id)
