# Operations, and waiting for them. Signal handlers run only in Python code and where this file asks for them.

@cython.final
@cython.freelist(16)
cdef class Operation:
    cdef uint64_t id
    cdef shared_ptr[cpp.Completion] completion  # Unless it ended on the spot.
    cdef readonly bint ended
    cdef readonly object error
    cdef readonly bytes payload
    cdef readonly uint64_t nbytes
    cdef readonly double seconds
    cdef readonly str transport
    cdef dict waiters

    def wake(self, waiter, bint only_if_failed=False):
        self.waiters = {other: only for other, only in (self.waiters or {}).items() if not other.done()}
        self.waiters[waiter] = only_if_failed

    cdef end(self, cpp.Event& event):
        self.error = error_of(event.status)
        self.payload = event.payload
        self.nbytes = event.nbytes
        self.seconds = event.seconds
        self.transport = text_of(event.transport)
        self.ended = True
        if self.waiters:
            for waiter, only_if_failed in self.waiters.items():
                if not (waiter.done() or waiter.get_loop().is_closed() or only_if_failed and self.error is None):
                    waiter.set_result(None)
            self.waiters = None


cdef bint sleep_on(shared_ptr[cpp.Completion] completion) noexcept:
    with nogil:
        completion.get().wait()
    return completion.get().ended()


cdef void fence_one(Core core, uint64_t id, shared_ptr[cpp.Completion] completion) noexcept:
    if completion and not completion.get().ended():
        if core.is_usable():
            core.core.cancel(id)
        while core.has_threads() and not sleep_on(completion):
            pass


def fence(Core core not None, list operations not None):
    cdef Operation operation
    for operation in operations:
        if operation is not None and not operation.ended and core.is_usable():
            core.core.cancel(operation.id)
    for operation in operations:
        if operation is not None:
            fence_one(core, operation.id, operation.completion)


cpdef list submit_all(Core core, submissions, timeout):
    cdef list operations = [None] * len(submissions)  # Made first, so that keeping an operation cannot fail.
    cdef Operation refused
    cdef Py_ssize_t i
    try:
        for i in range(len(operations)):
            try:
                operations[i] = submissions[i](timeout)
            except KVFlowError as error:
                refused = Operation.__new__(Operation)
                refused.ended, refused.error = True, error.with_traceback(None)
                return operations[:i] + [refused]
    except BaseException:
        fence(core, operations)
        raise
    return operations


def run_all(Core core not None, submissions, timeout):
    cdef list operations = submit_all(core, submissions, timeout)
    cdef Operation operation, failed = None
    try:
        for operation in operations:
            if not operation.ended:
                operation.completion.get().detach()
                core.operations.pop(operation.id, None)
            elif operation.error is not None and failed is None:
                failed = operation
        # They end roughly in order, so waiting for the last first takes one sleep.
        for operation in reversed(operations):
            if failed is None and not operation.ended:
                while not sleep_on(operation.completion):
                    PyErr_CheckSignals()
                    if not (core.has_threads() or operation.completion.get().ended()):
                        core.open()
                operation.end(operation.completion.get().result())
            if failed is None and operation.error is not None:
                failed = operation
    except BaseException:
        fence(core, operations)
        raise
    if failed is not None:
        fence(core, operations)
    return operations, failed
