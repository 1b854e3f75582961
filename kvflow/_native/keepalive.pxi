# The memory that this process's engines rely on. It is kept here, since no thread or signal can interrupt this code.

cdef struct Flag:  # A torch storage's `resizable`, which a KeepAlive has cleared.
    size_t users
    bint stays_cleared

cdef multiset[Range] kept_ranges
cdef unordered_map[size_t, Flag] flags  # By address.
cdef uint64_t kept_generation = 1

cdef extern from "Python.h":
    object PyMethod_New(object function, object instance)


@cython.final
cdef class KeepAlive:
    cdef object owner
    cdef Range bounds
    cdef size_t flag
    cdef uint64_t generation

    def __cinit__(self, owner, uint64_t begin, uint64_t end, size_t flag=0):
        self.owner, self.bounds = owner, Range(begin, end)
        kept_ranges.insert(self.bounds)
        self.generation = kept_generation
        if flag and ((<uint8_t*>flag)[0] or flags.count(flag)):
            flags[flag].users += 1
            self.flag = flag
            (<uint8_t*>flag)[0] = False

    @property
    def cleared_flag(self):
        return self.flag != 0

    def __del__(self):
        # Runs before `owner` can be cleared, so the flag is still there.
        if self.generation != kept_generation:
            return
        kept_ranges.erase(kept_ranges.find(self.bounds))
        if self.flag:
            flags[self.flag].users -= 1
            if not flags[self.flag].users:
                (<uint8_t*>self.flag)[0] = not flags[self.flag].stays_cleared
                flags.erase(self.flag)


def keep_cleared(size_t flag):
    if flags.count(flag):
        flags[flag].stays_cleared = True


def kept_within(uint64_t begin, uint64_t end):
    cdef multiset[Range].iterator kept = kept_ranges.lower_bound(Range(begin, 0))
    while kept != kept_ranges.end() and deref(kept).first < end:
        if deref(kept).first < deref(kept).second <= end:
            return True
        preincrement(kept)
    return False


def forget_kept():
    global kept_generation
    kept_generation += 1
    for entry in flags:
        (<uint8_t*>entry.first)[0] = not entry.second.stays_cleared
    flags.clear()
    kept_ranges.clear()


@cython.final
cdef class Guard:
    """It is native because `torch.compile` rewrites every Python frame that starts under it."""

    cdef object method, check, set_eval_frame
    cdef dict __dict__

    def __cinit__(self, method, check, set_eval_frame):
        self.method, self.check, self.set_eval_frame = method, check, set_eval_frame

    def __call__(self, /, *args, **kwargs):
        if not kept_ranges.empty():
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
