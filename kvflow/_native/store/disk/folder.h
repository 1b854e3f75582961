// A folder that this node has checked and locked.
#pragma once

#include <map>

#include "core/clock.h"
#include "store/disk/file.h"
#include "store/disk/format.h"

namespace kvflow::store::disk {

// The path is resolved once. A folder that is removed stays so, and is never made again where a mount was.
class Folder {
 public:
  // The sizes of files, by number.
  using Listing = std::map<uint64_t, uint64_t>;

  // Makes those that are missing. Throws, having taken back what it made, if any cannot be used.
  static std::vector<std::unique_ptr<Folder>> open_all(const std::vector<std::string>& paths,
                                                       uint64_t capacity);
  ~Folder() { unlock(); }

  const std::string& path() const { return path_; }
  uint64_t identity() const { return identity_; }
  // What it held when it was opened.
  Listing take_listing(FileKind kind) { return std::move(listings_[kind]); }

  File create(FileName name) const;
  File open(FileName name) const;
  // A file that is gone already is no failure.
  void remove(FileName name) const;
  // Makes creations and removals durable.
  void sync() const;

  bool lacks(FileName name) const;
  bool has_vanished() const;
  void unlock();

 private:
  class Undo;

  explicit Folder(std::string path) : path_(std::move(path)) {}

  void reach(Undo& undo);
  void inspect();
  void list();
  void open_header(int flags);
  void write_header();
  File open(const std::string& name, int flags, Seconds patience) const;
  static void check_space(const std::vector<std::unique_ptr<Folder>>& folders, uint64_t share);

  const std::string path_;
  File directory_, header_;
  uint64_t device_ = 0, inode_ = 0, identity_ = 0, occupied_nbytes_ = 0;
  std::map<FileKind, Listing> listings_;
};

}  // namespace kvflow::store::disk
