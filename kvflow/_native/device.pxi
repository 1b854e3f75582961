# Accelerators. Python names a device by a pair: its kind and its index.

cdef extern from "device/devices.h" namespace "kvflow" nogil:
    cpp.Device locate_natively "kvflow::locate"(uint64_t address) except +


cdef cpp.Device native_device(device) except *:
    return cpp.Device(<string>device[0].encode(), <int>device[1])


def locate(uint64_t address):
    cdef cpp.Device device = locate_natively(address)
    cdef string kind = <string>device.kind()
    return None if kind.empty() else (text_of(kind), device.index())


def open_device(Core core not None, device, uint64_t staging_nbytes, double copy_timeout):
    cdef cpp.Core* native = core.open()
    cdef cpp.Device on = native_device(device)
    # It may wait for the device, whose work may be waiting for another Python thread.
    with nogil:
        native.devices().open(on, staging_nbytes, copy_timeout)


@cython.final
cdef class StreamEvent:
    cdef shared_ptr[cpp.StreamEvent] event

    def __cinit__(self, device, uint64_t stream):
        cdef cpp.Device on = native_device(device)
        with nogil:
            self.event.reset(new cpp.StreamEvent(on, stream))


cdef vector[shared_ptr[cpp.StreamEvent]] native_events(events) except *:
    cdef vector[shared_ptr[cpp.StreamEvent]] native
    for event in events:
        native.push_back((<StreamEvent?>event).event)
    return native
