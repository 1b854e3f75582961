#include "store/disk/disk.h"

#include "core/workers.h"
#include "store/disk/recovery.h"
#include "store/disk/threads.h"

namespace kvflow::store {

using disk::Lock;
using disk::Volume;

// Each thread has a share in it, so that one which the disk holds up can be left behind.
class Disk::State : public disk::Ledger, public std::enable_shared_from_this<State> {
 public:
  using Ledger::Ledger;

  // A call's hold on the ledger.
  class Change {
   public:
    explicit Change(State& state) : state_(state), lock_(state.mutex) {}
    ~Change() { state_.settle(); }
    Ledger* operator->() { return &state_; }

   private:
    State& state_;
    Lock lock_;
  };

  void start() {
    constexpr int kReaders = 8;
    // A thread cannot end, and take itself for the last, before all have started.
    Lock lock(mutex);
    for (Volume& volume : volumes) volume.writer_ended = true;
    for (Volume& volume : volumes) {
      char* const buffer =
          buffers_.emplace_back(disk::kWriteBufferNbytes + kReaders * disk::kReadBufferNbytes).data();
      add_thread("kvflow-write", true, [this, &volume, buffer] { run_writer(*this, volume, buffer); });
      volume.writer_ended = false;
      add_thread("kvflow-sync", true, [this, &volume] { run_syncer(*this, volume); });
      for (int i = 0; i < kReaders; ++i) {
        char* const part = buffer + disk::kWriteBufferNbytes + i * disk::kReadBufferNbytes;
        add_thread("kvflow-read", false, [this, &volume, part] { run_reader(*this, volume, part); });
      }
    }
  }

  void close(Seconds timeout) {
    const Seconds deadline = now() + timeout;
    Lock lock(mutex);
    stop();
    while (running_ > 0 && now() < deadline) disk::wait_until(ended_, lock, deadline);
    const bool ended = running_ == 0;
    std::vector<std::thread> threads = std::move(threads_);
    lock.unlock();
    for (std::thread& thread : threads) ended ? thread.join() : thread.detach();
  }

  uint64_t identity = 0;
  std::vector<uint64_t> with_values;  // The folders in which any were found.
  std::vector<std::string> recovered_notes;

 private:
  void add_thread(const char* name, bool in_background, std::function<void()> body) {
    threads_.reserve(threads_.size() + 1);
    threads_.push_back(start_thread(name, [self = shared_from_this(), in_background, body = std::move(body)] {
      if (in_background) use_batch_scheduling();
      body();
      self->leave();
    }));
    ++running_;
  }

  void leave() {
    Lock lock(mutex);
    if (running_ == 1) {
      disk::unlocked(lock, [&] {
        for (Volume& volume : volumes) volume.folder->unlock();
        buffers_.clear();
      });
    }
    if (--running_ == 0) ended_.notify_all();
  }

  std::deque<disk::AlignedBuffer> buffers_;
  std::vector<std::thread> threads_;
  int running_ = 0;
  std::condition_variable ended_;
};

Disk::Disk(const Options& options, const std::function<Owner(const Record&, Location)>& found)
    : state_(std::make_shared<State>(disk::Folder::open_all(options.folders, options.capacity), options)) {
  for (const Volume& volume : state_->volumes) state_->identity += volume.folder->identity();
  if (state_->identity == 0) state_->identity = 1;
  state_->recovered_notes = recover(*state_, found);
  for (const Volume& volume : state_->volumes) {
    if (!volume.segments.empty()) state_->with_values.push_back(volume.folder->identity());
  }
  try {
    state_->start();
  } catch (...) {
    state_->close(kNever);
    throw;
  }
}

Disk::~Disk() { close(0); }

uint64_t Disk::identity() const { return state_->identity; }

std::vector<uint64_t> Disk::identities() const {
  std::vector<uint64_t> all;
  for (const Volume& volume : state_->volumes) all.push_back(volume.folder->identity());
  return all;
}

bool Disk::found_only_in(const std::vector<uint64_t>& identities) const {
  return std::all_of(state_->with_values.begin(), state_->with_values.end(), [&](uint64_t identity) {
    return std::count(identities.begin(), identities.end(), identity) > 0;
  });
}

std::vector<std::string> Disk::take_notes() { return std::exchange(state_->recovered_notes, {}); }

int Disk::fd() const { return state_->news_fd.fd(); }

Disk::News Disk::take_news() { return State::Change(*state_)->take_news(); }

bool Disk::has_room() const {
  Lock lock(state_->mutex);
  return state_->ask_for_room();
}

Disk::Location Disk::write(const Record& record, Pieces source, Owner owner, Location replaces) {
  auto write = std::make_shared<disk::Write>(record, std::move(source));
  write->replaces = replaces;
  return State::Change(*state_)->write(std::move(write), owner);
}

void Disk::read(Location location, Pieces destination) {
  State::Change(*state_)->read(location, std::move(destination));
}

Disk::Location Disk::release(Location location) { return State::Change(*state_)->release(location); }

bool Disk::is_old(Location location) const {
  Lock lock(state_->mutex);
  return state_->is_old(location);
}

void Disk::erase(std::vector<Location> locations, std::string note) {
  State::Change ledger(*state_);
  const uint64_t sequence = ledger->next_sequence();
  for (const Location location : locations) ledger->erase(location, sequence);
  if (!note.empty()) ledger->add_note(std::move(note));
}

uint64_t Disk::sync(bool writes) { return State::Change(*state_)->sync(writes); }

std::map<std::string, uint64_t> Disk::stats() const {
  const State& state = *state_;
  Lock lock(state.mutex);
  uint64_t used_nbytes = 0;
  for (const Volume& volume : state.volumes) used_nbytes += state.used_nbytes(volume);
  return {{"used_nbytes", used_nbytes},
          {"capacity_nbytes", state.capacity},
          {"written_nbytes", state.written_nbytes},
          {"read_nbytes", state.read_nbytes},
          {"write_errors", state.write_errors},
          {"read_errors", state.read_errors},
          {"checksum_errors", state.checksum_errors}};
}

void Disk::stop() { State::Change(*state_)->stop(); }

void Disk::close(Seconds timeout) { state_->close(timeout); }

}  // namespace kvflow::store
