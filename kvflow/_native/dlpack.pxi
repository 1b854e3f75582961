# Reads a DLPack capsule. NumPy's own reader refuses bfloat16 and the 8-bit floats.

cdef struct DLTensor:
    char* data
    int32_t device_type, device_id
    int32_t ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct DLManagedTensorVersioned:
    uint32_t major, minor
    void* context
    void* deleter
    uint64_t flags
    DLTensor tensor


def read_dlpack(capsule):
    cdef DLManagedTensorVersioned* managed = NULL
    cdef DLTensor* tensor
    try:
        managed = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        tensor = &managed.tensor
    except ValueError:
        tensor = <DLTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    return (
        <uint64_t>tensor.data + tensor.byte_offset,
        tuple([tensor.shape[i] for i in range(tensor.ndim)]),
        tuple([tensor.strides[i] for i in range(tensor.ndim)]) if tensor.strides else None,
        tensor.code,
        tensor.bits * tensor.lanes,
        managed == NULL or not managed.flags & 1,
    )
