// The names and bytes of the files, with no I/O. docs/disk.md describes them.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "store/record.h"

namespace kvflow::store::disk {

enum class FileKind : uint8_t { kData, kIndex, kNotes };

struct FileName {
  FileKind kind;
  uint64_t number;

  static std::optional<FileName> parse(const std::string& text);
  std::string text() const;
};

struct Header {
  static constexpr char kName[] = "kvflow.header";
  static constexpr uint32_t kVersion = 1;
  static constexpr size_t kNbytes = 24;

  // Gives none for one that is damaged.
  static std::optional<Header> parse(std::string_view bytes);
  std::string encode() const;

  uint32_t version;
  uint64_t identity;
};

// What the format allows: the start and the size of a value, and the size of an index or a file of notes.
constexpr int kOffsetBits = 30, kNbytesBits = 37, kPositionBits = 27;
constexpr uint64_t kMaxFramedNbytes = uint64_t{1} << kPositionBits;
constexpr uint64_t kMaxFrameNbytes = 1 << 24;

// A value in an index.
struct Entry {
  Record record;
  uint64_t sequence = 0;  // Orders the values and notes of all folders.
  uint32_t offset = 0, crc = 0;
  uint32_t position = 0;  // Of its frame in the index.
};

struct Note {
  uint64_t sequence;
  std::string text;
};

// Frames that are to be appended to the file with this number, at `start`.
class Frames {
 public:
  Frames(uint64_t number, uint64_t start) : number_(number), start_(start) {}

  static uint64_t nbytes_of(const Format& format);
  static uint64_t nbytes_of(const Record& record);
  static uint64_t nbytes_of(const Note& note);

  // Each gives the position of the frame.
  uint32_t add(const Format& format);
  uint32_t add(const Entry& entry, uint32_t format_position);
  uint32_t add(const Note& note);
  void erase(uint32_t position);

  std::string_view bytes() const { return bytes_; }
  uint64_t start() const { return start_; }
  uint64_t end() const { return start_ + bytes_.size(); }

 private:
  template <class Fields>
  uint32_t add_frame(const Fields& fields, std::string_view text);

  uint64_t number_, start_;
  std::string bytes_;
};

// Writing these zeros, this far into a value's frame, erases its checksum and key.
constexpr size_t kErasureOffset = 8;
constexpr char kErasure[20] = {};

// These skip whatever is erased or damaged, and entries that do not lie within the data.
std::vector<Entry> parse_index(std::string_view bytes, uint64_t number, uint64_t data_nbytes);
std::vector<Note> parse_notes(std::string_view bytes, uint64_t number);

}  // namespace kvflow::store::disk
