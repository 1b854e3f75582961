#include "backends/rdma/paths.h"

namespace kvflow {

Paths likely_paths(size_t nic, const Addresses& own, const AddressBook& theirs) {
  Paths paths;
  for (const PortAddress& here : own) {
    for (size_t step = 0; step < theirs.ports.size(); ++step) {
      const size_t their_nic = (nic + step) % theirs.ports.size();
      for (const PortAddress& there : theirs.ports[their_nic]) {
        if (here.affinity(there) >= 0) paths.push_back({here, there, their_nic});
      }
    }
  }
  std::stable_sort(paths.begin(), paths.end(), [](const Path& one, const Path& other) {
    return one.own.affinity(one.theirs) > other.own.affinity(other.theirs);
  });
  return paths;
}

void PathHistory::failed(const Path& path, Seconds when) {
  // Pods come and go with their addresses. Forgetting costs each rail one more search.
  constexpr size_t kMaxPaths = 65536;
  if (failed_.size() == kMaxPaths) failed_.clear();
  failed_[key_of(path)] = when;
}

Paths PathHistory::in_order(Paths paths, Seconds when) const {
  std::stable_partition(paths.begin(), paths.end(), [&](const Path& path) {
    const auto found = failed_.find(key_of(path));
    return found == failed_.end() || found->second + kLifetime <= when;
  });
  return paths;
}

std::string PathHistory::key_of(const Path& path) {
  return std::string(Buffer().put(path.own.gid).put(path.own.pkey).put(path.theirs.gid).view());
}

}  // namespace kvflow
