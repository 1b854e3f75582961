#include "disk_rig.h"

#include <sstream>

namespace kvflow::testing {
namespace {

// In uneven pieces, one of them empty.
Disk::Pieces pieces_of(std::string& memory) {
  const size_t cut = memory.size() / 3;
  return {{memory.data(), cut}, {nullptr, 0}, {memory.data() + cut, memory.size() - cut}};
}

}  // namespace

std::map<std::string, std::string> contents(const std::string& root) {
  std::map<std::string, std::string> all;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    std::ostringstream bytes;
    if (entry.is_regular_file()) bytes << std::ifstream(entry.path()).rdbuf();
    all[entry.path()] = bytes.str();
  }
  return all;
}

std::vector<std::string> files_in(const std::string& folder, const std::string& extension) {
  std::set<std::string> paths;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() == extension) paths.insert(entry.path());
  }
  return {paths.begin(), paths.end()};
}

void overwrite(const std::string& path, const std::string& bytes) {
  CHECK(bool(std::ofstream(path) << bytes));
}

std::set<uint32_t> numbers(uint32_t begin, uint32_t end) {
  std::set<uint32_t> all;
  while (begin < end) all.insert(begin++);
  return all;
}

DiskUser::DiskUser(const Disk::Options& options)
    : disk(options, [this](const store::Record& record, Disk::Location location) {
        const uint32_t number = record.key.low;
        const store::Record put = record_of(number, record.nbytes);
        CHECK(record.key == put.key && record.replicas == put.replicas);
        CHECK(record.label.text == put.label.text && record.label.stamp == put.label.stamp);
        CHECK(record.format->id == put.format->id && record.format->family == put.format->family);
        CHECK(record.format->description == put.format->description);
        values[number] = {location, std::string(record.nbytes, '\0')};
        found.push_back(number);
        return number;
      }) {}

std::string DiskUser::bytes_of(uint32_t number, uint64_t nbytes) {
  std::minstd_rand random(number + 1);
  std::string bytes(std::min<uint64_t>(nbytes, 251), '\0');
  for (char& byte : bytes) byte = random();
  while (bytes.size() < nbytes) bytes += bytes.substr(0, nbytes - bytes.size());
  return bytes;
}

store::Record DiskUser::record_of(uint32_t number, uint64_t nbytes) {
  const uint64_t id = number % 3;
  const auto format = std::make_shared<store::Format>(store::Format{id, id + 7, std::string(id * 700, 'f')});
  const store::Label label{std::string(number % 1000 == 7 ? 8300 : number % 4, 'l'), number * 5ull};
  return {{number, ~nbytes}, format, nbytes, static_cast<uint8_t>(number), label};
}

Disk::Location DiskUser::write(uint32_t number, uint64_t nbytes, Disk::Location replaces) {
  Value& value = values[number] = {{}, bytes_of(number, nbytes)};
  const auto location = disk.write(record_of(number, nbytes), pieces_of(value.memory), number, replaces);
  value.location = location;
  if (!location) values.erase(number);
  return location;
}

void DiskUser::fill(uint32_t begin, uint32_t end, uint64_t nbytes) {
  for (uint32_t number = begin; number < end; ++number) {
    wait_for([&] { return disk.has_room(); });
    CHECK(write(number, nbytes));
  }
  sync();
}

void DiskUser::begin_read(uint32_t number) {
  Value& value = values.at(number);
  if (!disk.release(value.location)) return void(values.erase(number));
  value.memory.assign(value.memory.size(), '?');
  value.loaded = false;
  disk.read(value.location, pieces_of(value.memory));
}

std::set<uint32_t> DiskUser::read_all() {
  for (auto next = values.begin(); next != values.end();) begin_read(next++->first);
  uint32_t awaited = 0;
  wait_for([&] {
    auto next = values.lower_bound(awaited);
    while (next != values.end() && next->second.loaded) ++next;
    if (next != values.end()) awaited = next->first;
    return next == values.end();
  });
  std::set<uint32_t> loaded;
  for (const auto& [number, value] : values) loaded.insert(number);
  return loaded;
}

void DiskUser::erase(uint32_t number, const std::string& note) {
  disk.erase({values.at(number).location}, note);
  values.erase(number);
}

bool DiskUser::sync(bool writes) {
  const uint64_t number = disk.sync(writes);
  wait_for([&] { return synced >= number; });
  return certain >= number;
}

void DiskUser::take_news() {
  const Disk::News news = disk.take_news();
  CHECK(news.synced >= synced && news.certain >= certain && news.certain <= news.synced);
  synced = news.synced;
  certain = news.certain;
  warnings.insert(warnings.end(), news.warnings.begin(), news.warnings.end());
  for (const Disk::Event& event : news.events) {
    CHECK(values.count(event.owner));
    Value& value = values[event.owner];
    CHECK(value.location == event.location);
    if (event.kind == Disk::Event::Kind::kLost) {
      values.erase(event.owner);
    } else {
      CHECK(!std::exchange(value.loaded, true));
      CHECK(value.memory == bytes_of(event.owner, value.memory.size()));
    }
  }
}

}  // namespace kvflow::testing
