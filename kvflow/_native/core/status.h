// How native code says that something went wrong.
#pragma once

#include <cerrno>
#include <cstdint>
#include <exception>
#include <string>
#include <system_error>
#include <utility>

namespace kvflow {

// These numbers travel on the wire and index the table in errors.py.
enum class Code : uint8_t {
  kOk,
  kInvalid,
  kNotFound,
  kDenied,
  kExpired,
  kPeerLost,
  kDeadline,
  kCapacity,
  kDevice,
  kProtocol,
  kClosed,
  kLast = kClosed,
};

struct Status {
  Code code = Code::kOk;
  std::string text;

  bool ok() const { return code == Code::kOk; }
};

class Failure : public std::exception {
 public:
  explicit Failure(Status cause) : status(std::move(cause)) {}
  Failure(Code code, std::string text) : status{code, std::move(text)} {}
  const char* what() const noexcept override { return status.text.c_str(); }

  Status status;
};

inline Failure system_failure(Code code, const char* doing) {
  const int error = errno;
  return Failure(code, std::string(doing) + ": " + std::generic_category().message(error));
}

// Runs `work`, and gives the failure that it threw, if any.
template <class Work>
Status attempt(Work&& work) {
  try {
    work();
    return {};
  } catch (Failure& failure) {
    return std::move(failure.status);
  } catch (const std::bad_alloc&) {
    return {Code::kCapacity, "out of memory"};
  }
}

// The exception being handled, for callers that cannot catch by type.
inline Status current_failure() {
  try {
    throw;
  } catch (Failure& failure) {
    return std::move(failure.status);
  } catch (const std::bad_alloc&) {
    return {Code::kCapacity, "out of memory"};
  } catch (const std::exception& error) {
    return {Code::kCapacity, error.what()};
  }
}

}  // namespace kvflow
