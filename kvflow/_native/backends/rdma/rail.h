// A reader's connections from one port to a peer. It searches for a path that works, and keeps several queue
// pairs on that.
#pragma once

#include "backends/rdma/connection.h"

namespace kvflow {

// The engine's lock guards all of it.
class Rail final : RdmaConnection::Owner {
 public:
  // `changed` is called when it comes up, or is no longer expected to.
  Rail(Fabric& fabric, RdmaPeer& peer, size_t nic, std::function<void()> changed);

  // Takes in both ends' present addresses, and dials if they offer something new. The first call opens it.
  void update();
  // Dials whatever is missing.
  void retry();
  void close();
  // Forgives its past failures.
  void slice_landed() { backoff_ = breaks_ = 0; }

  bool up() const { return path_.has_value(); }
  bool searching() const { return !up() && !connections_.empty(); }
  // It is up, or likely to be soon: it has just broken, or has never been tried. Reads wait for such a rail.
  bool expected() const { return expected_; }
  bool retry_due() const { return retry_at_ <= now(); }
  bool has_paths() const { return paths_ && !paths_->empty(); }
  const std::string& fault() const { return fault_; }

  // These three are for a rail that is up.
  const Path& path() const { return *path_; }
  size_t load() const;
  // The least busy queue. Equals take turns.
  const std::shared_ptr<SendQueue>& next_queue();

  const size_t nic;

 private:
  void opened() override;
  void connected(RdmaConnection& connection) override;
  void dial_failed(RdmaConnection& connection, const std::string& why) override;
  void broke(RdmaConnection& connection, const std::string& why, bool path_failed) override;

  void disconnect();
  void search();
  void widen_search();
  void adopt(const Path& path);
  void fill();
  void dial(const Path& path);
  template <class Condition>
  void close_if(Condition unwanted);
  void drop(RdmaConnection& connection);
  void back_off();
  void give_up();
  std::string why_no_paths() const;

  Fabric& fabric_;
  RdmaPeer& peer_;
  const std::function<void()> changed_;

  std::optional<Paths> paths_;  // All that the addresses allow, likeliest first. Unset until it is opened.
  Paths order_;                 // Those of the last search, as it ranked them.
  size_t tried_ = 0;            // How many of those it has dialed.
  size_t failed_searches_ = 0;  // Since a path last worked, or the addresses changed.
  std::optional<Path> path_;    // The one in use. At least one connection on it is up.
  std::vector<std::shared_ptr<RdmaConnection>> connections_;
  size_t turn_ = 0;

  Timer head_start_, overdue_;
  bool expected_ = true;
  int breaks_ = 0;  // Since a slice last landed through it.
  Seconds retry_at_ = kNever, backoff_ = 0;
  std::string fault_;
};

}  // namespace kvflow
