// As much of NVIDIA's driver interface as kvflow uses. The library is opened at run time.
//
// A test compares each declaration with the vendor's header, under the name in its comment. Fields that begin
// with "unused" are not compared.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace kvflow::cuda {

constexpr int kSuccess = 0;               // CUDA_SUCCESS
constexpr int kNotStarted = 3;            // CUDA_ERROR_NOT_INITIALIZED
constexpr int kShutDown = 4;              // CUDA_ERROR_DEINITIALIZED
constexpr int kNoDevice = 100;            // CUDA_ERROR_NO_DEVICE
constexpr int kNotFound = 500;            // CUDA_ERROR_NOT_FOUND
constexpr int kPeerAccessIsOn = 704;      // CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
constexpr int kWouldJoinCapture = 906;    // CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
constexpr int kLegacyDefaultStream = 1;   // CU_GET_PROC_ADDRESS_LEGACY_STREAM
constexpr int kNonBlocking = 1;           // CU_STREAM_NON_BLOCKING
constexpr int kNotCapturing = 0;          // CU_STREAM_CAPTURE_STATUS_NONE
constexpr int kRelaxedCapture = 2;        // CU_STREAM_CAPTURE_MODE_RELAXED
constexpr int kWaitersSleep = 1;          // CU_EVENT_BLOCKING_SYNC
constexpr int kNoTiming = 2;              // CU_EVENT_DISABLE_TIMING
constexpr int kAllocatePortable = 1;      // CU_MEMHOSTALLOC_PORTABLE
constexpr int kAllocateMapped = 2;        // CU_MEMHOSTALLOC_DEVICEMAP
constexpr int kRegisterPortable = 1;      // CU_MEMHOSTREGISTER_PORTABLE
constexpr int kRegisterMapped = 2;        // CU_MEMHOSTREGISTER_DEVICEMAP
constexpr int kMemoryType = 2;            // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
constexpr int kDevicePointer = 3;         // CU_POINTER_ATTRIBUTE_DEVICE_POINTER
constexpr int kOrdinal = 9;               // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
constexpr int kHasLegacyIpc = 10;         // CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
constexpr int kRangeStart = 11;           // CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
constexpr int kRangeSize = 12;            // CU_POINTER_ATTRIBUTE_RANGE_SIZE
constexpr int kAccessFlags = 16;          // CU_POINTER_ATTRIBUTE_ACCESS_FLAGS
constexpr int kReadable = 1;              // CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ
constexpr int kWritable = 3;              // CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE
constexpr int kHostMemory = 1;            // CU_MEMORYTYPE_HOST
constexpr int kDeviceMemory = 2;          // CU_MEMORYTYPE_DEVICE
constexpr int kImportWithPeerAccess = 1;  // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
constexpr int kFileDescriptor = 1;        // CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
constexpr int kOnDevice = 1;              // CU_MEM_LOCATION_TYPE_DEVICE
constexpr int kMapReadable = 1;           // CU_MEM_ACCESS_FLAGS_PROT_READ

struct LegacyHandle {  // CUipcMemHandle
  char reserved[64];
};

struct MappingAccess {  // CUmemAccessDesc
  int type;             // location.type
  int id;               // location.id
  int flags;
};

// Signatures change under one name, so each call is asked for as it was in this version, 12.0.
enum { kVersion = 12000 };

#define KVFLOW_CUDA(X)                                                                                       \
  X(cuInit, int(unsigned))                                                                                   \
  X(cuGetErrorName, int(int, const char**))                                                                  \
  X(cuGetErrorString, int(int, const char**))                                                                \
  X(cuDeviceGet, int(int*, int))                                                                             \
  X(cuDeviceCanAccessPeer, int(int*, int, int))                                                              \
  X(cuDevicePrimaryCtxRetain, int(void**, int))                                                              \
  X(cuCtxPushCurrent, int(void*))                                                                            \
  X(cuCtxPopCurrent, int(void**))                                                                            \
  X(cuCtxEnablePeerAccess, int(void*, unsigned))                                                             \
  X(cuThreadExchangeStreamCaptureMode, int(int*))                                                            \
  X(cuStreamCreateWithPriority, int(void**, unsigned, int))                                                  \
  X(cuStreamDestroy, int(void*))                                                                             \
  X(cuStreamIsCapturing, int(void*, int*))                                                                   \
  X(cuStreamSynchronize, int(void*))                                                                         \
  X(cuEventCreate, int(void**, unsigned))                                                                    \
  X(cuEventDestroy, int(void*))                                                                              \
  X(cuEventRecord, int(void*, void*))                                                                        \
  X(cuEventSynchronize, int(void*))                                                                          \
  X(cuPointerGetAttribute, int(void*, int, uint64_t))                                                        \
  X(cuPointerGetAttributes, int(unsigned, int*, void**, uint64_t))                                           \
  X(cuMemGetAddressRange, int(uint64_t*, size_t*, uint64_t))                                                 \
  X(cuMemHostAlloc, int(void**, size_t, unsigned))                                                           \
  X(cuMemFreeHost, int(void*))                                                                               \
  X(cuMemHostRegister, int(void*, size_t, unsigned))                                                         \
  X(cuMemHostUnregister, int(void*))                                                                         \
  X(cuMemcpyAsync, int(uint64_t, uint64_t, size_t, void*))                                                   \
  X(cuModuleLoadData, int(void**, const void*))                                                              \
  X(cuModuleGetFunction, int(void**, void*, const char*))                                                    \
  X(cuLaunchKernel,                                                                                          \
    int(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**)) \
  X(cuIpcGetMemHandle, int(LegacyHandle*, uint64_t))                                                         \
  X(cuIpcOpenMemHandle, int(uint64_t*, LegacyHandle, unsigned))                                              \
  X(cuIpcCloseMemHandle, int(uint64_t))                                                                      \
  X(cuMemRetainAllocationHandle, int(uint64_t*, void*))                                                      \
  X(cuMemRelease, int(uint64_t))                                                                             \
  X(cuMemExportToShareableHandle, int(void*, uint64_t, int, uint64_t))                                       \
  X(cuMemImportFromShareableHandle, int(uint64_t*, void*, int))                                              \
  X(cuMemAddressReserve, int(uint64_t*, size_t, size_t, uint64_t, uint64_t))                                 \
  X(cuMemAddressFree, int(uint64_t, size_t))                                                                 \
  X(cuMemMap, int(uint64_t, size_t, size_t, uint64_t, uint64_t))                                             \
  X(cuMemUnmap, int(uint64_t, size_t))                                                                       \
  X(cuMemSetAccess, int(uint64_t, size_t, const MappingAccess*, size_t))

// The one call that is found by its symbol. It finds the others.
using GetProcAddress = int(const char*, void**, int, uint64_t, int*);

struct Library {
#define KVFLOW_FIELD(name, signature) std::add_pointer_t<signature> name;
  KVFLOW_CUDA(KVFLOW_FIELD)
#undef KVFLOW_FIELD
};

// Opens the library on first use, and throws what is missing. It does not start the driver.
const Library& library();
// Whether this process has the library already, without which it can have no GPU memory.
bool in_use();
// Throws CUDA's name and text for `code`, unless that is a success.
void check(int code, const char* doing);

}  // namespace kvflow::cuda
