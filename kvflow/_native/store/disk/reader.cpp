// A large value is read in parts, by several threads. Small ones that lie close together are read at once.
#include <algorithm>

#include "store/disk/crc32c.h"
#include "store/disk/threads.h"

namespace kvflow::store::disk {
namespace {

// Reading this much for nothing takes less time than another request.
constexpr uint64_t kMaxGapNbytes = 32 << 10;

struct Part {
  std::shared_ptr<Read> read;
  uint64_t file_offset, value_offset, nbytes, nbytes_after;
  bool arrived = false;
  uint32_t crc = 0;
};

// One range of one data file.
struct Request {
  std::shared_ptr<Segment> segment;
  uint64_t begin = 0, end = 0;
  std::vector<Part> parts;
};

bool is_wanted(const Read& read) {
  return !read.destination.has_ended() && !read.segment->dropped && read.slot().is_live();
}

Request next_request(Volume& volume) {
  Request request;
  while (!volume.reads.empty()) {
    const auto& read = volume.reads.front();
    const uint64_t left = read->slot().nbytes - read->begun_nbytes,
                   nbytes = std::min<uint64_t>(left, kReadNbytes);
    if (is_wanted(*read)) {
      const uint64_t begin = read->slot().offset + read->begun_nbytes, end = begin + nbytes;
      if (!request.segment) request = {read->segment, begin, end, {}};
      const uint64_t low = std::min(begin, request.begin), high = std::max(end, request.end);
      const bool is_near = begin <= request.end + kMaxGapNbytes && request.begin <= end + kMaxGapNbytes;
      if (read->segment != request.segment || !is_near || high - low > kReadNbytes) break;
      request.begin = low;
      request.end = high;
      request.parts.push_back({read, begin, read->begun_nbytes, nbytes, left - nbytes});
      read->begun_nbytes += nbytes;
      if (nbytes < left) break;
    }
    volume.reads.pop_front();
  }
  return request;
}

void perform(Request& request, const Folder& folder, char* buffer) {
  File data = folder.open(request.segment->data());
  data.use_direct_io();
  const uint64_t start = round_down(request.begin);
  const uint64_t end = start + data.read(buffer, round_up(request.end) - start, start);
  for (Part& part : request.parts) {
    if (part.file_offset + part.nbytes > end) continue;
    part.arrived = part.read->destination.copy(Loan::Direction::kToCaller, part.value_offset,
                                               buffer + (part.file_offset - start), part.nbytes, part.crc);
    part.crc = crc32c_share(part.crc, part.nbytes_after);
  }
}

void finish(Ledger& ledger, const Part& part, const Status& status) {
  Read& read = *part.read;
  if (!is_wanted(read)) return;
  Volume& volume = read.segment->volume;
  if (part.arrived) {
    ledger.read_nbytes += part.nbytes;
    read.crc ^= part.crc;
    read.done_nbytes += part.nbytes;
    if (read.done_nbytes < read.slot().nbytes) return;
    if (read.crc == read.slot().crc) return ledger.loaded(part.read);
    ++ledger.checksum_errors;
    ledger.warn(volume, "a value in " + read.segment->data().text() + " does not match its checksum");
  } else {
    ++ledger.read_errors;
    ledger.warn(volume, status.ok() ? read.segment->data().text() + " has been cut short" : status.text);
  }
  ledger.lose(read.segment, read.location.slot);
}

}  // namespace

void run_reader(Ledger& ledger, Volume& volume, char* buffer) noexcept {
  Lock lock(ledger.mutex);
  while (!ledger.stopped) {
    Request request = next_request(volume);
    if (request.parts.empty()) {
      volume.wake_reader.wait(lock);
      continue;
    }
    if (!volume.reads.empty()) volume.wake_reader.notify_one();
    const Status status = unlocked(lock, [&] { perform(request, *volume.folder, buffer); });
    for (const Part& part : request.parts) finish(ledger, part, status);
    if (!status.ok()) drop_if_gone(ledger, request.segment, lock);
    ledger.settle();
  }
}

}  // namespace kvflow::store::disk
