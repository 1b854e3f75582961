# The memory that this process's engines rely on. It is kept here, since no thread or signal can interrupt this code.

cdef struct Flag:  # A torch storage's `resizable`, which pins have cleared.
    size_t pins
    bint stays_cleared

cdef multiset[Range] pinned_ranges
cdef unordered_map[size_t, Flag] flags  # By address.
cdef uint64_t pin_generation = 1

cdef extern from "Python.h":
    object PyMethod_New(object function, object instance)


@cython.final
cdef class Pin:
    cdef object owner
    cdef Range bounds
    cdef size_t flag
    cdef uint64_t generation

    def __cinit__(self, owner, uint64_t begin, uint64_t end, size_t flag=0):
        self.owner, self.bounds = owner, Range(begin, end)
        pinned_ranges.insert(self.bounds)
        self.generation = pin_generation
        if flag and ((<uint8_t*>flag)[0] or flags.count(flag)):
            flags[flag].pins += 1
            self.flag = flag
            (<uint8_t*>flag)[0] = False

    @property
    def cleared_flag(self):
        return self.flag != 0

    def __del__(self):
        # Runs before `owner` can be cleared, so the flag is still there.
        if self.generation != pin_generation:
            return
        pinned_ranges.erase(pinned_ranges.find(self.bounds))
        if self.flag:
            flags[self.flag].pins -= 1
            if not flags[self.flag].pins:
                (<uint8_t*>self.flag)[0] = not flags[self.flag].stays_cleared
                flags.erase(self.flag)


def keep_cleared(size_t flag):
    if flags.count(flag):
        flags[flag].stays_cleared = True


def pinned_within(uint64_t begin, uint64_t end):
    cdef multiset[Range].iterator pin = pinned_ranges.lower_bound(Range(begin, 0))
    while pin != pinned_ranges.end() and deref(pin).first < end:
        if deref(pin).first < deref(pin).second <= end:
            return True
        preincrement(pin)
    return False


def forget_pins():
    global pin_generation
    pin_generation += 1
    for entry in flags:
        (<uint8_t*>entry.first)[0] = not entry.second.stays_cleared
    flags.clear()
    pinned_ranges.clear()


@cython.final
cdef class Guard:
    """It is native because `torch.compile` rewrites every Python frame that starts under it."""

    cdef object method, check, set_eval_frame
    cdef dict __dict__

    def __cinit__(self, method, check, set_eval_frame):
        self.method, self.check, self.set_eval_frame = method, check, set_eval_frame

    def __call__(self, /, *args, **kwargs):
        if not pinned_ranges.empty():
            compiler = self.set_eval_frame(None)
            try:
                self.check(*args, **kwargs)
            finally:
                self.set_eval_frame(compiler)
        return self.method(*args, **kwargs)

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)

    # A subclass's `__torch_function__` may look this up in a table that was made of the bare methods.
    def __eq__(self, other):
        return self is other or self.method == other

    def __hash__(self):
        return hash(self.method)

    def __reduce__(self):
        return self.method.__reduce__()
