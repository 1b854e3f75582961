// Values lie end to end. Direct I/O writes whole blocks, so a batch begins by writing the last one again.
#include <algorithm>
#include <cstring>

#include "store/disk/threads.h"

namespace kvflow::store::disk {
namespace {

using Batch = std::vector<std::shared_ptr<Write>>;

class Writer {
 public:
  Writer(Ledger& ledger, Volume& volume, char* buffer) : ledger_(ledger), volume_(volume), buffer_(buffer) {}

  void run() {
    Lock lock(ledger_.mutex);
    while (!ledger_.stopped) {
      // A little late, so that a bounded rate lets several values through at a time.
      const Seconds room_at = ledger_.room_at(volume_), wake_at = room_at > now() ? room_at + 0.005 : kNever;
      ledger_.settle();
      if (volume_.writes.empty()) {
        wait_until(volume_.wake_writer, lock, wake_at);
      } else {
        write_batch(lock);
      }
    }
    abandon_queue();
    volume_.writer_ended = true;
    for (Volume& volume : ledger_.volumes) volume.wake_syncer.notify_one();
    ledger_.settle();
  }

 private:
  // Where the next bytes of a segment go.
  struct Tail {
    uint32_t segment = 0;
    bool created = false;
    uint64_t buffer_offset = 0, buffered_nbytes = 0, index_nbytes = 0;
    std::map<std::shared_ptr<const Format>, uint32_t> format_positions;
  };

  Batch next_batch(const std::shared_ptr<Segment>& segment) const {
    Batch batch;
    uint64_t nbytes = 0;
    for (const auto& write : volume_.writes) {
      nbytes += write->entry.record.nbytes + write->entry.record.label.text.size();
      if (write->segment != segment || (nbytes > kWriteBufferNbytes && !batch.empty())) break;
      batch.push_back(write);
      if (batch.size() == 2048) break;
    }
    return batch;
  }

  void write_batch(Lock& lock) {
    const auto segment = volume_.writes.front()->segment;
    const Batch batch = next_batch(segment);
    if (tail_.segment != segment->id) tail_ = Tail{segment->id, false, 0, 0, 0, {}};
    const Status status = unlocked(lock, [&] {
      File data = open_data(*segment);
      if (!data) return;
      data.use_direct_io();
      for (const auto& write : batch) append(data, *write);
      flush(data);
      append_entries(*segment, batch);
    });
    // The files of a dropped segment may be removed at any moment.
    const bool failed = !status.ok() && !segment->dropped;
    for (const auto& write : batch) {
      const bool stored = status.ok() && write->whole;
      if (stored) ledger_.written_nbytes += write->entry.record.nbytes;
      ledger_.end_write(volume_, stored);
    }
    if (failed) {
      ledger_.fail(volume_, status.text);
      abandon_queue();
      drop_if_gone(ledger_, segment, lock);
    } else if (!segment->dropped) {
      ledger_.worked(volume_);
      Unsynced& unsynced = volume_.unsynced;
      unsynced.first_write = std::min(unsynced.first_write, batch.front()->entry.sequence);
      unsynced.data.insert(segment);
      unsynced.indexes.insert(segment);
      ledger_.sync_soon(volume_);
      const bool goes_on = !volume_.writes.empty() && volume_.writes.front()->segment == segment;
      if (segment != volume_.open && !goes_on) volume_.sync_at = 0;
    }
  }

  void abandon_queue() {
    ledger_.close_segment(volume_);
    while (!volume_.writes.empty()) ledger_.end_write(volume_, false);
  }

  // Gives no file for a segment that has been dropped.
  File open_data(const Segment& segment) {
    std::lock_guard files(volume_.files_mutex);
    remove_doomed(ledger_, volume_);
    if (Lock lock(ledger_.mutex); segment.dropped) return {};
    if (std::exchange(tail_.created, true)) return volume_.folder->open(segment.data());
    volume_.folder_changed = true;
    volume_.folder->create(segment.index());
    return volume_.folder->create(segment.data());
  }

  void append(File& data, Write& write) {
    Entry& entry = write.entry;
    entry.offset = tail_.buffer_offset + tail_.buffered_nbytes;
    while (write.taken_nbytes < entry.record.nbytes) {
      if (tail_.buffered_nbytes == kWriteBufferNbytes) flush(data);
      const size_t nbytes =
          std::min(entry.record.nbytes - write.taken_nbytes, kWriteBufferNbytes - tail_.buffered_nbytes);
      char* const to = buffer_ + tail_.buffered_nbytes;
      if (!write.source.copy(Loan::Direction::kFromCaller, write.taken_nbytes, to, nbytes, entry.crc)) return;
      write.taken_nbytes += nbytes;
      tail_.buffered_nbytes += nbytes;
    }
    write.whole = true;
  }

  void flush(File& data) {
    const size_t nbytes = tail_.buffered_nbytes, complete = round_down(nbytes);
    std::memset(buffer_ + nbytes, 0, round_up(nbytes) - nbytes);
    data.write({buffer_, round_up(nbytes)}, tail_.buffer_offset);
    std::memmove(buffer_, buffer_ + complete, nbytes - complete);
    tail_.buffer_offset += complete;
    tail_.buffered_nbytes -= complete;
  }

  void append_entries(Segment& segment, const Batch& batch) {
    Frames frames(segment.number, tail_.index_nbytes);
    for (const auto& write : batch) {
      if (!write->whole) continue;
      const auto& format = write->entry.record.format;
      const auto [described, is_new] = tail_.format_positions.try_emplace(format);
      if (is_new) described->second = frames.add(*format);
      write->entry.position = frames.add(write->entry, described->second);
    }
    File index = volume_.folder->open(segment.index());
    std::lock_guard files(volume_.files_mutex);
    {
      // A value that is erased after this has a position, and so is left to the syncer.
      Lock lock(ledger_.mutex);
      for (const auto& write : batch) {
        if (!write->whole) continue;
        Slot& slot = segment.slots[write->location.slot];
        if (!slot.is_live()) frames.erase(write->entry.position);
        slot.crc = write->entry.crc;
        slot.offset = write->entry.offset;
        slot.position = write->entry.position;
      }
    }
    index.write(frames.bytes(), frames.start());
    tail_.index_nbytes = frames.end();
  }

  Ledger& ledger_;
  Volume& volume_;
  char* const buffer_;
  Tail tail_;
};

}  // namespace

void run_writer(Ledger& ledger, Volume& volume, char* buffer) noexcept {
  Writer(ledger, volume, buffer).run();
}

}  // namespace kvflow::store::disk
