// As much of Ascend's runtime interface as kvflow uses. The library is opened at run time.
//
// A test compares each declaration with the vendor's header, under the name in its comment. Fields that begin
// with "unused" are not compared.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace kvflow::acl {

constexpr int kSuccess = 0;               // ACL_SUCCESS
constexpr int kBadArgument = 100000;      // ACL_ERROR_INVALID_PARAM
constexpr int kRepeatedInit = 100002;     // ACL_ERROR_REPEAT_INITIALIZE
constexpr int kUnsupportedCall = 200001;  // ACL_ERROR_API_NOT_SUPPORT
constexpr int kUnsupported = 207000;      // ACL_ERROR_RT_FEATURE_NOT_SUPPORT
constexpr int kStreamTimedOut = 507046;   // ACL_ERROR_RT_STREAM_SYNC_TIMEOUT
constexpr int kHostToDevice = 1;          // ACL_MEMCPY_HOST_TO_DEVICE
constexpr int kDeviceToHost = 2;          // ACL_MEMCPY_DEVICE_TO_HOST
constexpr int kDeviceToDevice = 3;        // ACL_MEMCPY_DEVICE_TO_DEVICE
constexpr int kOnHost = 0;                // ACL_MEM_LOCATION_TYPE_HOST
constexpr int kOnDevice = 1;              // ACL_MEM_LOCATION_TYPE_DEVICE
constexpr int kTrackStream = 2;           // ACL_EVENT_CAPTURE_STREAM_PROGRESS
constexpr int kImportWithPeerAccess = 1;  // ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS
constexpr int kPinPages = 0x10000000;     // ACL_HOST_REG_PINNED
constexpr int kHugePagesOnly = 1;         // ACL_MEM_MALLOC_HUGE_ONLY

struct Location {  // aclrtMemLocation
  uint32_t id;
  int type;
};

struct BatchAttributes {  // aclrtMemcpyBatchAttr
  Location dstLoc, srcLoc;
  uint8_t unused[16];
};

struct PointerAttributes {  // aclrtPtrAttributes
  Location location;
  uint32_t pageSize;
  uint32_t unused[4];
};

#define KVFLOW_ACL(X)                                                      \
  X(aclInit, int(const char*))                                             \
  X(aclGetRecentErrMsg, const char*())                                     \
  X(aclrtSetDevice, int(int32_t))                                          \
  X(aclrtCreateContext, int(void**, int32_t))                              \
  X(aclrtDestroyContext, int(void*))                                       \
  X(aclrtGetCurrentContext, int(void**))                                   \
  X(aclrtSetCurrentContext, int(void*))                                    \
  X(aclrtCreateStream, int(void**))                                        \
  X(aclrtDestroyStream, int(void*))                                        \
  X(aclrtSynchronizeStreamWithTimeout, int(void*, int32_t))                \
  X(aclrtStreamAbort, int(void*))                                          \
  X(aclrtCreateEventExWithFlag, int(void**, uint32_t))                     \
  X(aclrtDestroyEvent, int(void*))                                         \
  X(aclrtRecordEvent, int(void*, void*))                                   \
  X(aclrtSynchronizeEvent, int(void*))                                     \
  X(aclrtMalloc, int(void**, size_t, int))                                 \
  X(aclrtFree, int(void*))                                                 \
  X(aclrtMallocHost, int(void**, size_t))                                  \
  X(aclrtFreeHost, int(void*))                                             \
  X(aclrtPointerGetAttributes, int(const void*, PointerAttributes*))       \
  X(aclrtMemcpyAsync, int(void*, size_t, const void*, size_t, int, void*)) \
  X(aclrtIpcMemGetExportKey, int(void*, size_t, char*, size_t, uint64_t))  \
  X(aclrtIpcMemSetImportPid, int(const char*, int32_t*, size_t))           \
  X(aclrtIpcMemImportByKey, int(void**, const char*, uint64_t))            \
  X(aclrtIpcMemClose, int(const char*))                                    \
  X(aclrtDeviceGetBareTgid, int(int32_t*))                                 \
  X(aclrtDeviceCanAccessPeer, int(int32_t*, int32_t, int32_t))             \
  X(aclrtDeviceEnablePeerAccess, int(int32_t, uint32_t))

// These are null where the CANN version lacks them.
#define KVFLOW_ACL_OPTIONAL(X)                                                               \
  X(aclrtHostRegisterV2, int(void*, uint64_t, uint32_t))                                     \
  X(aclrtHostUnregister, int(void*))                                                         \
  X(aclrtMemGetAddressRange, int(void*, void**, size_t*))                                    \
  X(aclrtMemcpy2dAsync, int(void*, size_t, const void*, size_t, size_t, size_t, int, void*)) \
  X(aclrtMemcpyBatch,                                                                        \
    int(void**, size_t*, void**, size_t*, size_t, BatchAttributes*, size_t*, size_t, size_t*))

struct Library {
#define KVFLOW_FIELD(name, signature) std::add_pointer_t<signature> name;
  KVFLOW_ACL(KVFLOW_FIELD)
  KVFLOW_ACL_OPTIONAL(KVFLOW_FIELD)
#undef KVFLOW_FIELD
};

// Opens the library on first use, and throws what is missing.
const Library& library();
// Whether this process has the library already, without which it can have no NPU memory.
bool in_use();
// Throws ACL's code and text, unless `code` is a success.
void check(int code, const char* doing);

}  // namespace kvflow::acl
