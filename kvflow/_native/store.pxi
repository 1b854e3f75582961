# A store node's storage, and the work on each key that its clients cannot afford in Python.

# Those of `block_keys`: a block's own id, its parent's, and a mark. Mirrors store/keys.py.
cdef Py_ssize_t BLOCK_ID_NBYTES = 14, BLOCK_KEY_NBYTES = 32
BLOCK_KEY_MARK = b"\xf7kv\x01"


@cython.final
cdef class Storage:
    cdef shared_ptr[cpp.Storage]* storage
    cdef int generation
    cdef object memory
    cdef readonly uint64_t identity

    def __cinit__(self, uint64_t capacity, vector[string] folders, uint64_t disk_capacity, uint64_t write_rate):
        cdef cpp.DiskOptions disk
        cdef cpp.Storage* opened
        disk.folders.swap(folders)
        disk.capacity, disk.write_rate = disk_capacity, write_rate
        self.generation = cpp.fork_generation()
        with nogil:
            opened = new cpp.Storage(capacity, disk)
        self.storage = new shared_ptr[cpp.Storage](opened)
        self.identity = opened.identity()

    def set_memory(self, memory):
        self.memory = memoryview(memory)
        self.storage.get().set_memory(<char*>PyMemoryView_GET_BUFFER(self.memory).buf)

    def __dealloc__(self):
        if self.generation == cpp.fork_generation():  # A forked child lacks the disk's threads.
            del self.storage

    def close(self, double timeout):
        if self.generation == cpp.fork_generation():
            with nogil:
                self.storage.get().close(timeout)
                self.storage.reset()


def open_node(Core core not None, uint64_t name, Storage storage not None, Grant memory not None):
    core.open().open_node(name, deref(storage.storage), memory.descriptor.grant)


def close_node(Core core not None, uint64_t name):
    core.open().close_node(name)


def ask_node(Core core not None, string request):
    return core.open().ask_node(request)


def node_stats(Core core not None, uint64_t name):
    return {key.decode(): value for key, value in dict(core.open().node_stats(name)).items()}


def key_digests(digest, bytes scope not None, keys, Py_ssize_t max_nbytes):
    cdef list digests = []
    cdef bytes text
    for key in keys:
        if isinstance(key, str):
            key = PyUnicode_AsEncodedString(key, "utf-8", "surrogatepass")
        if not (isinstance(key, bytes) and 0 < len(key) <= max_nbytes):
            raise InvalidArgumentError(f"a key is text or bytes, of 1 to {max_nbytes:,} bytes, not {key!r:.80}")
        text = bytes(key)
        if len(text) == BLOCK_KEY_NBYTES and text.endswith(BLOCK_KEY_MARK):
            text = text[:BLOCK_ID_NBYTES] + BLOCK_KEY_MARK
        digests.append(digest(scope + text))
    return b"".join(digests)
