# The memory that this process's engines rely on. It is kept here, since no thread or signal can interrupt this code.

cdef multiset[Range] pinned_ranges
cdef unordered_map[size_t, size_t] pins_by_flag
cdef uint64_t pin_generation = 1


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
        if flag and ((<uint8_t*>flag)[0] or pins_by_flag.count(flag)):
            pins_by_flag[flag] += 1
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
            pins_by_flag[self.flag] -= 1
            if not pins_by_flag[self.flag]:
                pins_by_flag.erase(self.flag)
                (<uint8_t*>self.flag)[0] = True


def any_pins():
    return not pinned_ranges.empty()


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
    for entry in pins_by_flag:
        (<uint8_t*>entry.first)[0] = True
    pins_by_flag.clear()
    pinned_ranges.clear()
