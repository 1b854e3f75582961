# Leases, and the messages of handoff/messages.h as Python objects.

@cython.final
cdef class Manifest:
    cdef cpp.Manifest native

    def __cinit__(self, uint64_t cache, uint32_t replica, heads, tokens, vector[uint64_t] layers):
        self.native.cache, self.native.replica = cache, replica
        self.native.box.head_begin, self.native.box.head_end = heads
        self.native.box.token_begin, self.native.box.token_end = tokens.start, tokens.stop
        self.native.layers.swap(layers)


cdef int add_manifests(vector[cpp.Manifest]& out, manifests) except -1:
    for manifest in manifests:
        out.push_back((<Manifest?>manifest).native)
    return 0


@cython.final
cdef class ClaimedSelection:
    cdef readonly str cache
    cdef readonly tuple description
    cdef readonly Grant grant
    cdef readonly Blocks blocks
    cdef readonly bytes assigned


cdef ClaimedSelection claimed_selection(cpp.ClaimedSelection& native):
    cdef ClaimedSelection claimed = ClaimedSelection.__new__(ClaimedSelection)
    claimed.cache = text_of(native.info.cache)
    layers = None if native.info.every_layer else tuple(native.info.layers)
    claimed.description = <bytes>native.geometry, range(native.info.token_begin, native.info.token_end), layers
    claimed.assigned = native.assigned
    if native.descriptor.memory:
        claimed.grant = Grant.__new__(Grant)
        claimed.grant.descriptor = native.descriptor
    claimed.blocks = Blocks.__new__(Blocks)
    claimed.blocks.ids.swap(native.blocks)
    return claimed


@cython.final
cdef class ClaimAnswer:
    cdef readonly str outcome
    cdef readonly list selections

    def __cinit__(self, string reply):
        cdef cpp.ClaimAnswer native = cpp.ClaimAnswer.decode(reply)
        self.outcome = text_of(native.outcome) or None
        self.selections = [claimed_selection(native.selections[i]) for i in range(native.selections.size())]


def claim_id(string reply):
    return cpp.claim_id_in(reply)


cdef cpp.ReaderId reader_id(reader) except *:
    cdef cpp.ReaderId native
    native.index, native.count = reader
    return native


def encode_claim(bytes key, reader, manifests):
    cdef cpp.ClaimRequest request
    request.key, request.reader = key, reader_id(reader)
    add_manifests(request.manifests, manifests)
    return request.encode()


def encode_arrived(uint64_t claim):
    return cpp.encode_arrived(claim)


def encode_waive(string key, reader, uint8_t reason):
    return cpp.encode_waive(key, reader_id(reader), <cpp.ReleaseReason>reason)


def encode_renew(string key, double ttl):
    return cpp.encode_renew(key, ttl)


def open_lease(Core core not None, string key, selections, wanted, double ttl, events):
    cdef vector[cpp.LeaseSelection] native
    cdef vector[cpp.Manifest] manifests
    cdef cpp.LeaseSelection each
    cdef Grant grant
    cdef Blocks blocks
    for grant, blocks, cache, tokens, layers in selections:
        each.grant = grant.descriptor.grant
        each.blocks.assign(blocks.ids.begin(), blocks.ids.end())  # A plain copy would throw past Cython.
        each.info.cache = cache.encode()
        each.info.token_begin, each.info.token_end = tokens.start, tokens.stop
        each.info.every_layer = layers is None
        each.info.layers = layers or ()
        native.push_back(each)
    add_manifests(manifests, wanted)
    return core.track(core.open().lease(key, move(native), manifests, ttl, native_events(events)))


def renew_lease(Core core not None, string key, double ttl):
    core.open().renew(key, ttl)
