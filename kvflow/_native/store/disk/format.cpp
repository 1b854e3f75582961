#include "store/disk/format.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unordered_map>

#include "store/disk/crc32c.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "fields are copied as they lie in memory");

namespace kvflow::store::disk {
namespace {

constexpr std::string_view kPrefix = "kvflow-";
constexpr const char* kSuffixes[] = {"data", "index", "notes"};
constexpr uint64_t kMagic = 0x6b64'776f'6c66'766b;  // "kvflowdk"

enum class FrameKind : uint8_t { kFormat = 1, kValue, kNote };

#pragma pack(push, 1)
struct HeaderFields {
  uint64_t magic;
  uint32_t version;
  uint64_t identity;
  uint32_t crc;
};

// The length has a checksum of its own, so that a reader finds the next frame after an erased or damaged one.
struct FrameHead {
  uint32_t head_crc;
  uint32_t nbytes : 24, kind : 8;
  uint32_t body_crc;
};

// A frame's body is one of these, and then text.
struct FormatFields {
  static constexpr FrameKind kKind = FrameKind::kFormat;
  uint64_t id, family;
};
struct ValueFields {
  static constexpr FrameKind kKind = FrameKind::kValue;
  uint64_t key_low, key_high, sequence, nbytes, stamp;
  uint32_t format_position, offset, crc;
  uint8_t replicas;
};
struct NoteFields {
  static constexpr FrameKind kKind = FrameKind::kNote;
  uint64_t sequence;
};
#pragma pack(pop)

static_assert(sizeof(HeaderFields) == Header::kNbytes && sizeof(FrameHead) == 12);

template <class Fields>
std::string_view bytes_of(const Fields& fields) {
  return {reinterpret_cast<const char*>(&fields), sizeof fields};
}

// Takes the fields off the front of `bytes`, if it has that many.
template <class Fields>
bool take(std::string_view& bytes, Fields& fields) {
  if (bytes.size() < sizeof fields) return false;
  std::memcpy(&fields, bytes.data(), sizeof fields);
  bytes.remove_prefix(sizeof fields);
  return true;
}

uint32_t header_crc(const HeaderFields& fields) {
  return crc32c(bytes_of(fields).substr(0, sizeof fields - 4));
}

// A frame is valid only at the place for which it was written.
uint32_t head_crc(const FrameHead& head, uint64_t number, uint64_t position) {
  const uint64_t place[] = {number, position};
  return crc32c(bytes_of(head).substr(4, 4), crc32c(bytes_of(place)));
}

struct Frame {
  template <class Fields>
  bool holds(Fields& fields) {
    return kind == Fields::kKind && take(rest, fields);
  }

  uint32_t position;
  FrameKind kind;
  std::string_view rest;
};

template <class Visit>
void for_each_frame(std::string_view bytes, uint64_t number, Visit&& visit) {
  bytes = bytes.substr(0, kMaxFramedNbytes);
  for (uint32_t position = 0;;) {
    std::string_view rest = bytes.substr(position);
    FrameHead head;
    if (!take(rest, head)) return;
    if (head.nbytes == 0 || head.nbytes > rest.size() || head.head_crc != head_crc(head, number, position)) {
      ++position;
      continue;
    }
    const std::string_view body = rest.substr(0, head.nbytes);
    if (head.body_crc == crc32c(body, head.head_crc)) visit(Frame{position, FrameKind(head.kind), body});
    position += sizeof head + body.size();
  }
}

}  // namespace

std::optional<FileName> FileName::parse(const std::string& text) {
  if (text.size() <= kPrefix.size()) return {};
  const uint64_t number = std::strtoull(text.c_str() + kPrefix.size(), nullptr, 10);
  for (const FileKind kind : {FileKind::kData, FileKind::kIndex, FileKind::kNotes}) {
    if (number <= INT64_MAX && FileName{kind, number}.text() == text) return FileName{kind, number};
  }
  return {};
}

std::string FileName::text() const {
  char rest[32];
  std::snprintf(rest, sizeof rest, "%010" PRIu64 ".%s", number, kSuffixes[static_cast<int>(kind)]);
  return std::string(kPrefix) + rest;
}

std::optional<Header> Header::parse(std::string_view bytes) {
  HeaderFields fields;
  if (!take(bytes, fields) || fields.magic != kMagic || fields.crc != header_crc(fields)) return {};
  return Header{fields.version, fields.identity};
}

std::string Header::encode() const {
  HeaderFields fields{kMagic, version, identity, 0};
  fields.crc = header_crc(fields);
  return std::string(bytes_of(fields));
}

uint64_t Frames::nbytes_of(const Format& format) {
  return sizeof(FrameHead) + sizeof(FormatFields) + format.description.size();
}

uint64_t Frames::nbytes_of(const Record& record) {
  return sizeof(FrameHead) + sizeof(ValueFields) + record.label.text.size();
}

uint64_t Frames::nbytes_of(const Note& note) {
  return sizeof(FrameHead) + sizeof(NoteFields) + note.text.size();
}

template <class Fields>
uint32_t Frames::add_frame(const Fields& fields, std::string_view text) {
  const uint32_t position = end();
  FrameHead head{0, static_cast<uint32_t>(sizeof fields + text.size()), static_cast<uint8_t>(Fields::kKind),
                 0};
  head.head_crc = head_crc(head, number_, position);
  head.body_crc = crc32c(text, crc32c(bytes_of(fields), head.head_crc));
  bytes_.append(bytes_of(head)).append(bytes_of(fields)).append(text);
  return position;
}

uint32_t Frames::add(const Format& format) {
  return add_frame(FormatFields{format.id, format.family}, format.description);
}

uint32_t Frames::add(const Entry& entry, uint32_t format_position) {
  const Record& record = entry.record;
  return add_frame(ValueFields{record.key.low, record.key.high, entry.sequence, record.nbytes,
                               record.label.stamp, format_position, entry.offset, entry.crc, record.replicas},
                   record.label.text);
}

uint32_t Frames::add(const Note& note) { return add_frame(NoteFields{note.sequence}, note.text); }

void Frames::erase(uint32_t position) {
  std::memcpy(&bytes_[position - start_ + kErasureOffset], kErasure, sizeof kErasure);
}

std::vector<Entry> parse_index(std::string_view bytes, uint64_t number, uint64_t data_nbytes) {
  std::unordered_map<uint32_t, std::shared_ptr<const Format>> formats;
  std::vector<Entry> entries;
  for_each_frame(bytes, number, [&](Frame frame) {
    if (FormatFields format; frame.holds(format)) {
      formats[frame.position] =
          std::make_shared<Format>(Format{format.id, format.family, std::string(frame.rest)});
    } else if (ValueFields value; frame.holds(value)) {
      const auto described = formats.find(uint32_t{value.format_position});
      if (described == formats.end() || value.offset >> kOffsetBits || value.nbytes >> kNbytesBits) return;
      if (value.offset + value.nbytes > data_nbytes) return;
      Record record{{value.key_low, value.key_high},
                    described->second,
                    value.nbytes,
                    value.replicas,
                    {std::string(frame.rest), value.stamp}};
      entries.push_back({std::move(record), value.sequence, value.offset, value.crc, frame.position});
    }
  });
  return entries;
}

std::vector<Note> parse_notes(std::string_view bytes, uint64_t number) {
  std::vector<Note> notes;
  for_each_frame(bytes, number, [&](Frame frame) {
    if (NoteFields note; frame.holds(note)) notes.push_back({note.sequence, std::string(frame.rest)});
  });
  return notes;
}

}  // namespace kvflow::store::disk
