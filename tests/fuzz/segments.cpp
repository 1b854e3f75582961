// Whatever a disk's files hold, their readers stay within them, and what they accept can be written again.
//
// An input is read as a file's name, a header, an index and a file of notes. Few changes would get past the
// checksums, so it is read a second time with those of its frames put right.
#include "seeds.h"
#include "store/disk/crc32c.h"
#include "store/disk/format.h"

namespace kvflow::testing {
namespace {

using namespace store::disk;

constexpr uint64_t kNumber = 7, kDataNbytes = 1 << 20;

// Follows docs/disk.md, and not the code under test.
std::string with_checksums(std::string bytes) {
  for (uint64_t at = 0; at + 12 <= bytes.size();) {
    const uint32_t word = Reader(std::string_view(bytes).substr(at + 4)).get<uint32_t>(),
                   nbytes = word & 0xffffff;
    const uint32_t head = crc32c(Buffer().put(kNumber).put(at).put(word).view());
    const uint32_t body = crc32c(std::string_view(bytes).substr(at + 12, nbytes), head);
    bytes.replace(at, 12, Buffer().put(head).put(word).put(body).view());
    at += 12 + nbytes;
  }
  return bytes;
}

std::string index_of(const std::vector<Entry>& entries) {
  Frames frames(kNumber, 0);
  for (const Entry& entry : entries) frames.add(entry, frames.add(*entry.record.format));
  return std::string(frames.bytes());
}

// Gives how many entries and notes there are.
size_t check_frames(std::string bytes) {
  const auto entries = parse_index(bytes, kNumber, kDataNbytes);
  for (const Entry& entry : entries) {
    CHECK(entry.record.nbytes <= kDataNbytes && entry.offset <= kDataNbytes - entry.record.nbytes);
    CHECK(entry.position > 0 && entry.position + Frames::nbytes_of(entry.record) <= bytes.size());
  }
  const std::string written = index_of(entries);
  CHECK(with_checksums(written) == written &&
        index_of(parse_index(written, kNumber, kDataNbytes)) == written);

  const auto notes = parse_notes(bytes, kNumber);
  Frames frames(kNumber, 0);
  for (const Note& note : notes) frames.add(note);
  CHECK(frames.bytes().size() <= bytes.size() && parse_notes(frames.bytes(), kNumber).size() == notes.size());

  for (const Entry& entry : entries) {
    bytes.replace(entry.position + kErasureOffset, sizeof kErasure, kErasure, sizeof kErasure);
  }
  // The key is gone even if the checksum should match.
  for (const Entry& entry : parse_index(bytes, kNumber, kDataNbytes)) CHECK(entry.record.key == store::Key{});
  return entries.size() + notes.size();
}

}  // namespace

Status play(std::string_view input) {
  const std::string bytes(input);
  CHECK(crc32c(bytes) == portable_crc32c(bytes));
  const auto name = FileName::parse(bytes);
  const auto header = Header::parse(bytes);
  CHECK(!name || name->text() == bytes);
  CHECK(!header || header->encode() == bytes.substr(0, Header::kNbytes));
  const size_t found = check_frames(bytes);
  check_frames(with_checksums(bytes));
  return name || header || found > 0 ? Status{} : Status{Code::kInvalid, "nothing in it is valid"};
}

Seeds seeds() {
  const auto format = std::make_shared<store::Format>(store::Format{1, 2, "heads 0 to 3"});
  const Entry plain{{{3, 4}, format, 4096, 1, {}}, 1, 0, 5},
      labelled{{{6, 7}, format, 0, 2, {"name", 8}}, 2, 4096};
  Frames erased(kNumber, 0), notes(kNumber, 0);
  const uint32_t described = erased.add(*format);
  erased.erase(erased.add(plain, described));
  erased.add(labelled, described);
  notes.add(Note{1, "first"});
  notes.add(Note{2, "second"});
  return {{"name", FileName{FileKind::kIndex, kNumber}.text()},
          {"header", Header{Header::kVersion, 9}.encode()},
          {"index", index_of({plain, labelled})},
          {"erased", std::string(erased.bytes())},
          {"notes", std::string(notes.bytes())}};
}

}  // namespace kvflow::testing
