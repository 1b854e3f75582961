// A caller of `Disk` that makes each value from its number, and checks every byte that comes back.
#pragma once

#include <filesystem>
#include <fstream>
#include <random>
#include <set>

#include "rig.h"
#include "store/disk/disk.h"

namespace kvflow::testing {

namespace fs = std::filesystem;
using store::Disk;

constexpr uint64_t kMiB = 1 << 20;

struct TempFolder {
  TempFolder() {
    path = fs::temp_directory_path() / "kvflow-disk-XXXXXX";
    CHECK(mkdtemp(path.data()));
  }
  ~TempFolder() { fs::remove_all(path); }
  std::string operator/(const std::string& name) const { return path + "/" + name; }

  std::string path;
};

// Every file and folder under `root`, with its bytes.
std::map<std::string, std::string> contents(const std::string& root);
std::vector<std::string> files_in(const std::string& folder, const std::string& extension);
void overwrite(const std::string& path, const std::string& bytes);

class DiskUser {
 public:
  struct Value {
    Disk::Location location;
    std::string memory;
    bool loaded = false;
  };

  explicit DiskUser(const Disk::Options& options);
  ~DiskUser() { disk.close(kTimeout); }

  static std::string bytes_of(uint32_t number, uint64_t nbytes);
  static store::Record record_of(uint32_t number, uint64_t nbytes);

  // Begins a write, whether or not there is room.
  Disk::Location write(uint32_t number, uint64_t nbytes, Disk::Location replaces = {});
  // Writes these numbers, each when there is room, and waits until all are durable.
  void fill(uint32_t begin, uint32_t end, uint64_t nbytes);
  void begin_read(uint32_t number);
  // Reads every value. Gives those that were not lost.
  std::set<uint32_t> read_all();
  void erase(uint32_t number, const std::string& note = "");
  // Says whether it is certain.
  bool sync(bool writes = true);
  uint64_t stat(const std::string& name) const { return disk.stats().at(name); }

  void take_news();
  template <class Condition>
  void wait_for(Condition&& condition) {
    while (!condition()) {
      pollfd readable{disk.fd(), POLLIN, 0};
      CHECK(::poll(&readable, 1, kTimeout * 1000) == 1);
      take_news();
    }
  }

  std::map<uint32_t, Value> values;
  std::vector<uint32_t> found;
  std::vector<std::string> warnings;
  uint64_t synced = 0, certain = 0;
  Disk disk;
};

std::set<uint32_t> numbers(uint32_t begin, uint32_t end);

void test_disk_damage();
void test_disk_folders();

}  // namespace kvflow::testing
