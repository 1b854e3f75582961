# The C++ declarations that the binding uses.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libcpp cimport bool as flag
from libcpp.map cimport map
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.string cimport string
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector


cdef extern from "core/status.h" namespace "kvflow" nogil:
    cdef enum class Code(uint8_t):
        pass

    cdef cppclass Status:
        Code code
        string text
        flag ok()

    Status current_failure()


cdef inline int raise_failure "kvflow_raise_failure"() except -1:
    from kvflow.errors import _error_for
    cdef Status status = current_failure()
    raise _error_for(<int>status.code, status.text.decode("utf-8", "replace"))


cdef extern from * nogil:
    """
    // What a plain `except +` calls, so that the standard containers fail as our own code does.
    #define __Pyx_CppExn2PyErr kvflow_raise_failure
    """


cdef extern from "core/cursor.h":
    pass


cdef extern from "core/tls.h" namespace "kvflow" nogil:
    string openssl_version "kvflow::openssl::version"() except +raise_failure

    cdef cppclass Buffer:
        char* data()
        size_t size()

    cdef cppclass Tls:
        Tls(string key, bint dialing) except +raise_failure
        bint shake_hands(string_view flight, Buffer& reply) except +raise_failure
        void seal(string_view plain, Buffer& sealed) except +raise_failure
        void open(string_view sealed, Buffer& plain) except +raise_failure


cdef extern from "store/digest.h" namespace "kvflow::store" nogil:
    cdef struct Key:
        uint64_t low, high

    Key digest(Key scope, string_view text)


cdef extern from "store/storage.h" namespace "kvflow::store" nogil:
    cdef cppclass DiskOptions "kvflow::store::Disk::Options":
        vector[string] folders
        uint64_t capacity, write_rate

    cdef cppclass Storage:
        Storage(uint64_t capacity, DiskOptions) except +raise_failure
        void set_memory(char*)
        uint64_t identity()
        void close(double timeout)


cdef extern from "engine/core.h" namespace "kvflow" nogil:
    int fork_generation()
    int64_t alive "kvflow::Counted::alive"()

    cdef cppclass Segment:
        Segment(size_t nbytes) except +raise_failure
        char* data()

    cdef cppclass Device:
        Device()
        Device(string kind, int index)
        string_view kind()
        int index()

    cdef cppclass Devices:
        void open(Device, uint64_t staging_nbytes, double copy_timeout) except +raise_failure

    cdef cppclass StreamEvent:
        StreamEvent(Device, uint64_t stream) except +raise_failure

    cdef cppclass Tensor:
        uint64_t address
        int64_t low, high

    cdef cppclass Memory:
        vector[Tensor] tensors

    cdef cppclass MemoryDescriptor:
        uint64_t grant
        shared_ptr[const Memory] memory
        string encoded() except +raise_failure

        @staticmethod
        MemoryDescriptor parse(string) except +raise_failure

    cdef cppclass Dim:
        int64_t count, stride

    cdef cppclass Piece:
        uint32_t tensor, rank
        int64_t offset, run, block_stride, part_stride
        Dim dims[6]

    cdef cppclass Pattern:
        Pattern(vector[Piece], uint32_t parts) except +raise_failure

    cdef cppclass Span:
        uint64_t offset, nbytes

    cdef enum class Order(uint8_t):
        kByUnit

    cdef cppclass Plan:
        void add(shared_ptr[Pattern], vector[uint32_t], Order) except +raise_failure
        void add(shared_ptr[Pattern], vector[uint32_t]) except +raise_failure
        void add(shared_ptr[Pattern], vector[uint32_t]&, uint64_t first, uint64_t count) except +raise_failure
        void add(Span) except +raise_failure

    flag overlap(Plan&, MemoryDescriptor&, Plan&, MemoryDescriptor&) except +raise_failure

    cdef cppclass End:
        MemoryDescriptor descriptor
        Plan plan

    cdef cppclass Own "kvflow::Core::Own":
        uint64_t grant
        Plan plan

    cdef cppclass ReaderId:
        uint32_t index, count

    cdef cppclass Box:
        uint64_t head_begin, head_end, token_begin, token_end

    cdef cppclass Manifest:
        uint64_t cache
        uint32_t replica
        Box box
        vector[uint64_t] layers

    cdef cppclass SelectionInfo:
        string cache
        uint32_t token_begin, token_end
        flag every_layer
        vector[uint32_t] layers

    cdef cppclass LeaseSelection "kvflow::TicketLease::Selection":
        uint64_t grant
        vector[uint32_t] blocks
        SelectionInfo info

    cdef cppclass ClaimRequest:
        string key
        ReaderId reader
        vector[Manifest] manifests
        string encode() except +raise_failure

    cdef cppclass ClaimedSelection:
        string geometry, assigned
        SelectionInfo info
        MemoryDescriptor descriptor
        vector[uint32_t] blocks

    cdef cppclass ClaimAnswer:
        string outcome
        vector[ClaimedSelection] selections

        @staticmethod
        ClaimAnswer decode(string) except +raise_failure

    cdef enum class ReleaseReason(uint8_t):
        pass

    uint64_t claim_id_in "kvflow::Claim::id_in"(string)
    string encode_arrived(uint64_t claim) except +raise_failure
    string encode_waive(string key, ReaderId, ReleaseReason) except +raise_failure
    string encode_renew(string key, double ttl) except +raise_failure

    cdef cppclass Terms "kvflow::Link::Terms":
        flag dialed
        flag complete
        double liveness, heartbeat

    cdef enum class Call(uint8_t):
        pass

    cdef enum class Kind "kvflow::Event::Kind"(uint8_t):
        kPending, kEnded

    cdef cppclass Completion

    cdef cppclass Event:
        Kind kind
        uint64_t id, link, nbytes
        Status status
        string payload, transport
        double seconds
        shared_ptr[Completion] completion

    cdef cppclass Completion:
        flag ended()
        Event& result()
        void detach()
        flag wait()

    cdef cppclass Monitor:
        void start_timing()
        double held_seconds()

    cdef cppclass Events:
        int fd()
        vector[Event] take()

    const double* latency_bounds "kvflow::Counters::kBounds"
    size_t latency_bound_count "std::size(kvflow::Counters::kBounds)"

    cdef cppclass Reading "kvflow::Counters::Reading":
        string name
        vector[string] labels
        vector[double] values

    cdef cppclass Counters:
        vector[Reading] read() except +raise_failure

    cdef cppclass Reader:
        Reader(string&)

    cdef enum class Coverage "kvflow::Endpoint::Coverage":
        pass

    cdef cppclass Endpoint:
        string conn_info() except +raise_failure
        Coverage probe(Reader) except +raise_failure
        int lanes()

    cdef cppclass Connection "kvflow::Core::Connection":
        int fd
        shared_ptr[Tls] tls

    cdef cppclass Core:
        Core(int workers) except +raise_failure
        void stop()
        Monitor& monitor()
        Events& events()
        Devices& devices()
        map[string, uint64_t] stats() except +raise_failure
        shared_ptr[Counters] counters()
        MemoryDescriptor grant(uint64_t blocks, vector[Tensor], uint8_t access, string description, Device, bint transient) except +raise_failure
        Event pull(uint64_t link, End, Own, string notification, double timeout) except +raise_failure
        Event push(uint64_t link, Own, End, string notification, double timeout) except +raise_failure
        Event copy(Own, Own, double timeout) except +raise_failure
        Event call(uint64_t link, Call, string payload, double timeout, bint spin) except +raise_failure
        Event lease(string key, vector[LeaseSelection], vector[Manifest] wanted, double ttl, vector[shared_ptr[StreamEvent]]) except +raise_failure
        Event wait_for_streams(vector[shared_ptr[StreamEvent]], double timeout) except +raise_failure
        void open_node(uint64_t name, shared_ptr[Storage], uint64_t memory) except +raise_failure
        void close_node(uint64_t name)
        string ask_node(string request) except +raise_failure
        map[string, uint64_t] node_stats(uint64_t name) except +raise_failure
        void renew(string key, double ttl) except +raise_failure
        Event revoke(uint64_t grant) except +raise_failure
        Event open_backend(string name, map[string, string] options) except +raise_failure
        unique_ptr[Endpoint] endpoint(string backend) except +raise_failure
        uint64_t link(Terms, Connection control, vector[Connection] lanes, vector[Endpoint*]) except +raise_failure
        Event recall(double timeout) except +raise_failure
        Event wind_down() except +raise_failure
        Event ready(uint64_t link) except +raise_failure
        Event unlink(uint64_t link, double timeout) except +raise_failure
        void cancel(uint64_t operation)
        void keep_spinning(Event& pending)
        flag link_is_open(uint64_t link)
        void close_link(uint64_t link, Status why, Status for_peer)
        void answer(uint64_t link, uint64_t query, Status, string payload)
        void collected(size_t message_nbytes)
