// As much of HIXL's interface as kvflow uses. The library is opened at run time.
//
// It is a C++ class, so each function is found by its mangled name, which also spells out the parameters'
// types, and takes the object first. The containers are libstdc++'s. A test compares the names, and the
// constants that have a comment, with vllm-ascend's.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace kvflow::hixl {

constexpr uint32_t kSuccess = 0;  // SUCCESS
constexpr int kDeviceMemory = 0;  // MEM_DEVICE
constexpr int kRead = 0;          // READ
constexpr int kWaiting = 0;       // WAITING
constexpr int kCompleted = 1;     // COMPLETED

// hixl::Hixl
struct Object {
  void* unused = nullptr;
};

// ge::AscendString. The vendor's code makes and compares it.
struct String {
  explicit String(const std::string& text);
  bool operator<(const String& other) const;

  std::shared_ptr<void> unused;
};

using Options = std::map<String, String>;

struct MemDesc {
  uintptr_t addr;
  size_t len;
  uint8_t unused[128] = {};
};

struct TransferOpDesc {
  uintptr_t local_addr, remote_addr;
  size_t len;
};

struct TransferArgs {
  void* unused[16] = {};
};

#define KVFLOW_HIXL(X)                                                                                      \
  X(make_string, "_ZN2ge12AscendStringC1EPKc", void(String*, const char*))                                  \
  X(is_less, "_ZNK2ge12AscendStringltERKS0_", bool(const String*, const String&))                           \
  X(construct, "_ZN4hixl4HixlC1Ev", void(Object*))                                                          \
  X(destruct, "_ZN4hixl4HixlD1Ev", void(Object*))                                                           \
  X(initialize,                                                                                             \
    "_ZN4hixl4Hixl10InitializeERKN2ge12AscendStringERKSt3mapIS2_S2_St4lessIS2_ESaISt4pairIS3_S2_EEE",       \
    uint32_t(Object*, const String&, const Options&))                                                       \
  X(finalize, "_ZN4hixl4Hixl8FinalizeEv", void(Object*))                                                    \
  X(register_memory, "_ZN4hixl4Hixl11RegisterMemERKNS_7MemDescENS_7MemTypeERPv",                            \
    uint32_t(Object*, const MemDesc&, int, void*&))                                                         \
  X(deregister_memory, "_ZN4hixl4Hixl13DeregisterMemEPv", uint32_t(Object*, void*))                         \
  X(connect, "_ZN4hixl4Hixl7ConnectERKN2ge12AscendStringEi", uint32_t(Object*, const String&, int32_t))     \
  X(disconnect, "_ZN4hixl4Hixl10DisconnectERKN2ge12AscendStringEi",                                         \
    uint32_t(Object*, const String&, int32_t))                                                              \
  X(transfer,                                                                                               \
    "_ZN4hixl4Hixl13TransferAsyncERKN2ge12AscendStringENS_10TransferOpERKSt6vectorINS_"                     \
    "14TransferOpDescESaIS7_EERKNS_12TransferArgsERPv",                                                     \
    uint32_t(Object*, const String&, int, const std::vector<TransferOpDesc>&, const TransferArgs&, void*&)) \
  X(transfer_status, "_ZN4hixl4Hixl17GetTransferStatusERKPvRNS_14TransferStatusE",                          \
    uint32_t(Object*, void* const&, int&))

struct Library {
#define KVFLOW_FIELD(name, symbol, signature) std::add_pointer_t<signature> name;
  KVFLOW_HIXL(KVFLOW_FIELD)
#undef KVFLOW_FIELD
};

// Opens the library on first use, and throws what is missing.
const Library& library();

}  // namespace kvflow::hixl
