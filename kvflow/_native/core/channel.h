// Frames over a Stream. docs/protocol.md says what each one holds.
#pragma once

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
  kBackend,
  kStore,
  kStoreClaim
};

// A call from a back end to its own other end. Each back end numbers its own.
struct BackendCall {
  std::string_view backend;
  uint8_t verb;
  bool opens_claim = false;  // The peer lends something, until the caller's own END.
};

class Channel {
 public:
  static constexpr size_t kMaxFrameNbytes = 32 << 20;
  static constexpr size_t kReadNbytes = 128 << 10;

  explicit Channel(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

  Stream& stream() { return *stream_; }
  size_t backlog() const { return out_.size(); }
  // Both count from the first frame.
  uint64_t queued_nbytes() const { return written_ + backlog(); }
  uint64_t delivered_nbytes() const {
    return written_ - std::min<uint64_t>(stream_->undelivered(), written_);
  }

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
    if (!backlog()) return;
    const size_t nbytes = stream_->write(out_.view());
    out_.consume(nbytes);
    written_ += nbytes;
  }

  // Reads once, and gives how many bytes came. Fewer than `kReadNbytes` means that the stream was emptied.
  size_t read() {
    const size_t fresh = stream_->read(in_.reserve(kReadNbytes), kReadNbytes);
    in_.commit(fresh);
    return fresh;
  }

  // Shows `look` each whole frame that has been read, and gives how many bytes they take.
  template <class Look>
  size_t peek(Look&& look) const {
    std::string_view rest = in_.view();
    while (rest.size() >= sizeof(uint32_t)) {
      const size_t nbytes = Reader(rest).get<uint32_t>();
      if (nbytes > kMaxFrameNbytes) throw malformed("a frame above 32 MiB");
      if (rest.size() < sizeof(uint32_t) + nbytes) break;
      Reader body(rest.substr(sizeof(uint32_t), nbytes));
      const auto type = body.get<Frame>();
      const auto id = body.get<uint64_t>();
      look(type, id, body);
      rest.remove_prefix(sizeof(uint32_t) + nbytes);
    }
    return in_.size() - rest.size();
  }

  // The same, and then drops them.
  template <class Handle>
  void dispatch(Handle&& handle) {
    if (const size_t nbytes = peek(handle)) in_.consume(nbytes);
  }

 private:
  std::unique_ptr<Stream> stream_;
  Buffer in_, out_;
  uint64_t written_ = 0;
};

inline void put_status(Buffer& out, const Status& status) { out.put(status.code).put_text(status.text); }

inline Status get_status(Reader& in) {
  const auto code = in.get<Code>();
  if (code > Code::kLast) throw malformed("an unknown error code");
  return {code, std::string(in.get_text())};
}

}  // namespace kvflow
