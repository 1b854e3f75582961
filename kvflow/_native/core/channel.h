// Frames over a Stream. docs/protocol.md says what each one holds.
#pragma once

#include "core/reserve.h"
#include "core/stream.h"
#include "core/wire.h"

namespace kvflow {

enum class Frame : uint8_t {
  kPull,
  kPush,
  kWant,
  kHave,
  kEnd,
  kCall,
  kBeat,
  kDrain,
  kDrained,
  kForget,
  kBye
};

// What a CALL frame asks for.
enum class Call : uint8_t {
  kMessage,
  kQuery,
  kClaim,
  kArrived,
  kWaive,
  kRenew,
  kConnect,
  kKeys,
  kPack,
  kExport
};

// How the bytes of a transfer get to their receiver.
enum class Carriage : uint8_t { kEnclosed, kAsked, kExposed };

class Channel {
 public:
  static constexpr size_t kMostFrameNbytes = 32 << 20;

  explicit Channel(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

  Stream& stream() { return *stream_; }
  size_t backlog() const { return out_.size(); }

  // Queues a frame whose body `fill` writes.
  template <class Fill>
  void send(Frame type, uint64_t id, Fill&& fill) {
    const size_t start = out_.size();
    try {
      fill(out_.put(uint32_t{0}).put(type).put(id));
    } catch (...) {
      out_.truncate(start);
      throw;
    }
    const auto nbytes = static_cast<uint32_t>(out_.size() - start - sizeof(uint32_t));
    std::memcpy(out_.data() + start, &nbytes, sizeof nbytes);
  }

  void flush() {
    if (backlog()) out_.consume(stream_->write(out_.view()));
  }

  // Reads once, and passes each whole frame to `handle`. Returns whether any byte came.
  template <class Handle>
  bool receive(Handle&& handle) {
    constexpr size_t kReadNbytes = 128 << 10;
    if (in_.size() > kReadNbytes) reserve::check();  // Or one long frame could use it all up.
    const size_t fresh = stream_->read(in_.reserve(kReadNbytes), kReadNbytes);
    in_.commit(fresh);
    while (in_.size() >= sizeof(uint32_t)) {
      const size_t nbytes = Reader(in_.view()).get<uint32_t>();
      if (nbytes > kMostFrameNbytes) throw malformed("a frame above 32 MiB");
      if (in_.size() < sizeof(uint32_t) + nbytes) break;
      Reader body(in_.view().substr(sizeof(uint32_t), nbytes));
      const auto type = body.get<Frame>();
      const auto id = body.get<uint64_t>();
      handle(type, id, body);
      in_.consume(sizeof(uint32_t) + nbytes);
    }
    return fresh > 0;
  }

 private:
  std::unique_ptr<Stream> stream_;
  Buffer in_, out_;
};

inline void put_status(Buffer& out, const Status& status) { out.put(status.code).put_text(status.text); }

inline Status get_status(Reader& in) {
  const auto code = in.get<Code>();
  if (code > Code::kLast) throw malformed("an unknown error code");
  return {code, std::string(in.get_text())};
}

}  // namespace kvflow
