// HIXL's classes as C++, so that the compiler makes the names which kvflow has to spell for itself.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace ge {

class AscendString {
 public:
  AscendString(const char* text);
  bool operator<(const AscendString& other) const;
  const char* GetString() const;

 private:
  std::shared_ptr<std::string> text_;
};

}  // namespace ge

namespace hixl {

enum MemType { kDeviceMemory, kHostMemory };
enum TransferOp { kRead, kWrite };
enum class TransferStatus { kWaiting, kCompleted, kTimedOut, kFailed };

struct MemDesc {
  uintptr_t address;
  size_t nbytes;
  uint8_t zeros[128];
};

struct TransferOpDesc {
  uintptr_t local, remote;
  size_t nbytes;
};

struct TransferArgs {
  uint8_t zeros[128];
};

class Hixl {
 public:
  Hixl();
  ~Hixl();

  uint32_t Initialize(const ge::AscendString&, const std::map<ge::AscendString, ge::AscendString>&);
  void Finalize();
  uint32_t RegisterMem(const MemDesc&, MemType, void*&);
  uint32_t DeregisterMem(void*);
  uint32_t Connect(const ge::AscendString&, int32_t);
  uint32_t Disconnect(const ge::AscendString&, int32_t);
  uint32_t TransferAsync(const ge::AscendString&, TransferOp, const std::vector<TransferOpDesc>&,
                         const TransferArgs&, void*&);
  uint32_t GetTransferStatus(void* const&, TransferStatus&);

  struct Engine;

 private:
  Engine* engine_;
};

}  // namespace hixl
#pragma GCC visibility pop
