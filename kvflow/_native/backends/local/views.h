// A peer's registrations in shared memory, mapped into this process.
#pragma once

#include <unordered_map>

#include "core/link.h"
#include "core/peer_files.h"

namespace kvflow {

struct View {
  std::shared_ptr<const Memory> memory;
  Bases bases;  // Of the tensors that have been mapped so far.
  std::unordered_map<uint64_t, std::unique_ptr<Mapping>> mappings;  // By segment.
  Status failure;

  bool opening() const { return failure.ok() && bases.size() < memory->tensors.size(); }
};

// Where the peer has to offer each segment, a view takes some round trips to open.
class Views : public std::enable_shared_from_this<Views> {
 public:
  // `opened` is called whenever such a view is ready or has failed.
  Views(Link& link, std::shared_ptr<PeerFiles> files, std::function<void()> opened)
      : link_(link), runtime_(link.runtime()), files_(std::move(files)), opened_(std::move(opened)) {}

  // Null for ordinary memory, and if it cannot be mapped.
  std::shared_ptr<const View> of(const std::shared_ptr<const Memory>& memory);
  // Serves a SEGMENT call.
  void called(uint64_t id, Reader& body);
  void forget(uint64_t memory);
  void close();

  static constexpr BackendCall kSegmentCall{"local", 0};

 private:
  void map(View& view, bool offered);
  void ask();

  Link& link_;
  Runtime& runtime_;
  std::shared_ptr<PeerFiles> files_;
  std::function<void()> opened_;
  std::unordered_map<uint64_t, std::shared_ptr<View>> views_;  // Null for ordinary memory.
  // The peer is asked for one segment at a time, so that its offers never fill the socket.
  std::deque<std::shared_ptr<View>> opening_;
};

}  // namespace kvflow
