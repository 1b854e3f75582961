// One end of a TLS 1.3 connection on a pre-shared key. It does no I/O, and any thread may call it.
#pragma once

#include <mutex>

#include "core/counted.h"
#include "core/openssl_use.h"
#include "core/wire.h"

namespace kvflow {

class Tls : Counted {
 public:
  static constexpr const char* kChanged = "encrypted bytes were changed on their way, or came out of order";

  // At most 64 GiB. RFC 8446 allows AES-GCM about six times as many, and OpenSSL does not count them.
  static constexpr uint64_t kRecordsPerKey = 1 << 22;

  Tls(std::string key, bool dialing, uint64_t records_per_key = kRecordsPerKey);

  bool dialing() const { return dialing_; }

  // Takes the other end's flight of the handshake, adds this end's next to `reply`, and gives whether the
  // handshake is over. The dialer begins, with an empty one.
  bool shake_hands(std::string_view flight, Buffer& reply);

  // Adds records to `sealed`. They must be sent in the order in which they were made. Once `open` has
  // thrown, so does this, and what it adds is the alert that tells the other end why.
  void seal(std::string_view plain, Buffer& sealed);
  // Adds to `plain` what the records hold that `sealed` completes. After it has thrown, it always does.
  void open(std::string_view sealed, Buffer& plain);

  // Key material that only the two ends of this connection have.
  void export_key(std::string_view label, std::string_view context, void* into, size_t nbytes);

 private:
  static void* context(const openssl::Use& ssl);
  static unsigned copy_key(void* connection, char* into, unsigned capacity);
  void put_incoming(const openssl::Use& ssl, std::string_view bytes);
  void take_outgoing(const openssl::Use& ssl, Buffer& into);

  const std::string key_;
  const bool dialing_;
  const uint64_t records_per_key_;
  std::mutex mutex_;
  std::unique_ptr<void, openssl::Free<&openssl::Library::SSL_free>> connection_;
  void *incoming_, *outgoing_;  // The connection owns these buffers.
  uint64_t records_ = 0;
};

}  // namespace kvflow
