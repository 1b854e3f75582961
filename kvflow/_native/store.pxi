# A store node's storage, and the work on each key that its clients cannot afford in Python.

# Those of `block_keys`: a block's own id, its parent's, and a mark. Mirrors store/keys.py.
cdef enum:
    BLOCK_ID_NBYTES = 14
    MARK_NBYTES = 4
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


def key_digests(bytes scope not None, list keys not None, Py_ssize_t max_nbytes):
    cdef cpp.Key seed
    cdef vector[cpp.Key] digests
    cdef const char* text = NULL
    cdef bytes mark = BLOCK_KEY_MARK
    cdef char[BLOCK_ID_NBYTES + MARK_NBYTES] own
    cdef Py_ssize_t nbytes
    memcpy(&seed, <const char*>scope, min(sizeof(seed), <size_t>len(scope)))
    digests.reserve(len(keys))
    for key in keys:
        nbytes = 0
        if isinstance(key, str):
            try:
                text = PyUnicode_AsUTF8AndSize(key, &nbytes)
            except UnicodeEncodeError:
                key = PyUnicode_AsEncodedString(key, "utf-8", "surrogatepass")
        if isinstance(key, bytes):
            text, nbytes = PyBytes_AS_STRING(key), PyBytes_GET_SIZE(key)
        if not 0 < nbytes <= max_nbytes:
            raise InvalidArgumentError(f"a key is text or bytes, of 1 to {max_nbytes:,} bytes, not {key!r:.80}")
        if nbytes == 2 * BLOCK_ID_NBYTES + MARK_NBYTES and memcmp(text + 2 * BLOCK_ID_NBYTES, <char*>mark, MARK_NBYTES) == 0:
            memcpy(own, text, BLOCK_ID_NBYTES)
            memcpy(own + <int>BLOCK_ID_NBYTES, <char*>mark, MARK_NBYTES)
            text, nbytes = own, sizeof(own)
        digests.push_back(cpp.digest(seed, cpp.string_view(text, nbytes)))
    return (<char*>digests.data())[:digests.size() * sizeof(cpp.Key)]


def join_fields(fields):
    cdef string joined
    cdef bytes data
    cdef uint32_t nbytes
    for field in fields:
        data = field if isinstance(field, bytes) else field.tobytes()
        nbytes = len(data)
        joined.append(<char*>&nbytes, sizeof(nbytes)).append(<char*>data, nbytes)
    return joined


def split_fields(bytes data not None, size_t start=0):
    cdef list fields = []
    cdef size_t end = len(data)
    cdef uint32_t nbytes = 0
    while start < end:
        memcpy(&nbytes, <char*>data + start, min(sizeof(nbytes), end - start))
        start += sizeof(nbytes) + nbytes
        if start > end:
            raise ProtocolError("a store node's answer is malformed: it is cut short")
        fields.append((<char*>data)[start - nbytes:start])
    return fields
