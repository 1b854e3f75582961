// Little-endian fields in and out of byte buffers.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/status.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "fields are copied as they lie in memory");

namespace kvflow {

// A queue of bytes: appended at the back, consumed from the front.
class Buffer {
 public:
  char* data() { return bytes_.get() + begin_; }
  size_t size() const { return end_ - begin_; }
  bool empty() const { return size() == 0; }
  std::string_view view() const { return {bytes_.get() + begin_, size()}; }

  // Makes room for `nbytes` more, which `commit` then adds.
  char* reserve(size_t nbytes) {
    if (capacity_ - end_ < nbytes) relocate(nbytes);
    return bytes_.get() + end_;
  }
  void commit(size_t nbytes) { end_ += nbytes; }
  char* extend(size_t nbytes) {
    char* room = reserve(nbytes);
    commit(nbytes);
    return room;
  }
  void truncate(size_t nbytes) { end_ = begin_ + nbytes; }
  void consume(size_t nbytes) {
    begin_ += nbytes;
    if (begin_ < end_) return;
    begin_ = end_ = 0;
    if (capacity_ > kKeptNbytes) *this = Buffer();
  }

  template <class T>
  Buffer& put(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    return put_raw({reinterpret_cast<const char*>(&value), sizeof value});
  }
  template <class T>
  Buffer& put_array(const std::vector<T>& values) {
    return put_text({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
  }
  Buffer& put_text(std::string_view text) { return put(static_cast<uint32_t>(text.size())).put_raw(text); }
  Buffer& put_raw(std::string_view bytes) {
    if (!bytes.empty()) std::memcpy(extend(bytes.size()), bytes.data(), bytes.size());
    return *this;
  }

 private:
  static constexpr size_t kKeptNbytes = 512 << 10;

  void relocate(size_t room) {
    const size_t held = size();
    const size_t capacity = std::max<size_t>(held + held / 2 + room, 256);
    std::unique_ptr<char[]> bytes(new char[capacity]);
    capacity_ = capacity;
    if (held) std::memcpy(bytes.get(), data(), held);
    bytes_ = std::move(bytes);
    begin_ = 0;
    end_ = held;
  }

  std::unique_ptr<char[]> bytes_;
  size_t begin_ = 0, end_ = 0, capacity_ = 0;
};

inline Failure malformed(const std::string& what) {
  return Failure(Code::kProtocol, "the peer sent " + what);
}

// Reads what a Buffer wrote, and throws rather than pass the end.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T get() {
    static_assert(std::is_trivially_copyable_v<T> && !std::is_same_v<T, bool>);
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  template <class T>
  std::vector<T> get_array() {
    const std::string_view bytes = get_text();
    if (bytes.size() % sizeof(T)) throw malformed("a ragged array");
    std::vector<T> values(bytes.size() / sizeof(T));
    if (!bytes.empty()) std::memcpy(static_cast<void*>(values.data()), bytes.data(), bytes.size());
    return values;
  }
  std::string_view get_text() { return take(get<uint32_t>()); }
  bool skip_if(std::string_view bytes) {
    return rest_.substr(0, bytes.size()) == bytes && (rest_.remove_prefix(bytes.size()), true);
  }
  std::string_view rest() { return take(rest_.size()); }

 private:
  std::string_view take(size_t nbytes) {
    if (nbytes > rest_.size()) throw malformed("a truncated frame");
    const std::string_view head = rest_.substr(0, nbytes);
    rest_.remove_prefix(nbytes);
    return head;
  }

  std::string_view rest_;
};

}  // namespace kvflow
