// What a healthy disk does with values, erasures and notes.
#include "disk_rig.h"
#include "store/disk/crc32c.h"

namespace kvflow::testing {
namespace {

uint64_t nbytes_in(const std::string& root) {
  uint64_t nbytes = 0;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    if (entry.is_regular_file()) nbytes += entry.file_size();
  }
  return nbytes;
}

void check_checksums() {
  using namespace store::disk;
  std::string ascending;
  for (char byte = 0; byte < 32; ++byte) ascending += byte;
  for (const auto crc : {crc32c, portable_crc32c}) {
    CHECK(crc("", 0) == 0 && crc("123456789", 0) == 0xe3069283);
    CHECK(crc(std::string(32, '\0'), 0) == 0x8a9136aa && crc(std::string(32, '\xff'), 0) == 0x62a8ab43);
    CHECK(crc(ascending, 0) == 0x46dd794e);
  }
  const std::string bytes = DiskUser::bytes_of(1, 20000);
  for (size_t cut = 0; cut < bytes.size(); cut += 1 + cut / 7) {
    const std::string_view head = std::string_view(bytes).substr(0, cut),
                           tail = std::string_view(bytes).substr(cut);
    const uint32_t whole = portable_crc32c(bytes);
    CHECK(crc32c(tail, crc32c(head)) == whole);
    CHECK((crc32c_share(crc32c(head), tail.size()) ^ crc32c(tail)) == whole);
  }
}

void check_round_trips_and_restart() {
  const TempFolder root;
  const Disk::Options options{{root / "made/\xff\n"}, 32 * kMiB};
  const std::vector<uint64_t> sizes = {0, 1, 4095, 4096, 4097, 0, 256, 70000, kMiB + 1, 9 * kMiB + 5, 7};
  uint64_t identity;
  {
    DiskUser user(options);
    identity = user.disk.identity();
    for (uint32_t number = 0; number < sizes.size(); ++number) CHECK(user.write(number, sizes[number]));
    const std::string early = DiskUser::bytes_of(20, 5000);
    auto& value = user.values[20] = {{}, std::string(5000, '?')};
    value.location =
        user.disk.write(DiskUser::record_of(20, 5000), {{const_cast<char*>(early.data()), 5000}}, 20, {});
    user.disk.read(value.location, {{value.memory.data(), 5000}});
    user.wait_for([&] { return user.values.at(20).loaded; });
    user.erase(20);
    CHECK(user.sync() && user.read_all() == numbers(0, sizes.size()) && user.warnings.empty());
  }
  DiskUser user(options);
  CHECK(user.disk.identity() == identity && user.stat("read_nbytes") == 0);
  CHECK(user.read_all() == numbers(0, sizes.size()));
  for (const auto& entry : fs::recursive_directory_iterator(root.path)) {
    CHECK(entry.status().permissions() == fs::perms(entry.is_directory() ? 0700 : 0600));
  }
}

void check_oldest_make_way(uint64_t nbytes, uint32_t kept) {
  const TempFolder root;
  const uint32_t count = 2 * kept;
  std::set<uint32_t> held;
  {
    DiskUser user({{root.path}, kMiB});
    CHECK(!user.write(0, kMiB));
    user.fill(0, count, nbytes);
    held = user.read_all();
    CHECK(held.size() >= kept && *held.begin() > 0 && held == numbers(*held.begin(), count));
    CHECK(user.disk.is_old(user.values.begin()->second.location));
    CHECK(!user.disk.is_old(user.values.at(count - kept / 3).location));
    CHECK(nbytes_in(root.path) <= user.stat("used_nbytes") && user.stat("used_nbytes") <= kMiB);
  }
  DiskUser user({{root.path}, kMiB / 2});
  CHECK(nbytes_in(root.path) <= kMiB / 2 && user.found.size() >= kept / 3);
  CHECK(user.read_all() == numbers(count - user.found.size(), count));
}

void check_folders_come_and_go() {
  const TempFolder root;
  uint64_t identity;
  {
    DiskUser user({{root / "a", root / "b"}, 2 * kMiB});
    identity = user.disk.identity();
    user.fill(0, 100, 3000);
  }
  {
    DiskUser user({{root / "b", root / "a"}, 2 * kMiB});
    CHECK(user.disk.identity() == identity && std::is_sorted(user.found.begin(), user.found.end()));
  }
  CHECK(DiskUser({{root / "c", root / "a", root / "b"}, 2 * kMiB}).read_all() == numbers(0, 100));
  const size_t in_a = DiskUser({{root / "a"}, kMiB}).read_all().size();
  CHECK(in_a > 0 && in_a < 100 && in_a + DiskUser({{root / "b"}, kMiB}).read_all().size() == 100);
}

// Memory is freed as soon as it is released, so the sanitizers see any later use.
void check_calls_overtake_the_threads() {
  const TempFolder root;
  const Disk::Options options{{root / "a", root / "b"}, 4 * kMiB};
  std::set<uint32_t> held;
  {
    DiskUser user(options);
    std::mt19937 random(1);
    for (uint32_t number = 0; number < 600; ++number) {
      user.wait_for([&] { return user.disk.has_room(); });
      user.write(number, random() % (number % 20 ? 5000 : 600000));
      const auto recent = user.values.lower_bound(number - random() % std::min(number + 1, 30u));
      const uint32_t chosen = recent->first, action = random() % 4;
      if (action == 0) user.erase(chosen);
      if (action == 1) user.begin_read(chosen);
      if (action == 2) {
        if (user.disk.release(recent->second.location)) {
          recent->second.memory = std::string(recent->second.memory.size(), '!');
        } else {
          user.values.erase(recent);
        }
      }
      if (number % 8 == 0) user.take_news();
    }
    CHECK(user.sync() && user.warnings.empty());
    held = user.read_all();
  }
  CHECK(!held.empty() && DiskUser(options).read_all() == held);
}

void check_replaced_values_go() {
  const TempFolder root;
  {
    DiskUser user({{root.path}, kMiB});
    user.fill(0, 4, 1000);
    CHECK(user.write(4, 1000, user.values.at(0).location));
    CHECK(!user.write(5, kMiB, user.values.at(1).location));
    CHECK(user.write(6, 1000, user.write(7, 1000, user.values.at(2).location)));
    user.erase(6);
    CHECK(user.sync());
  }
  CHECK(DiskUser({{root.path}, kMiB}).read_all() == numbers(3, 5));
}

void check_latest_notes_are_kept() {
  const TempFolder root;
  std::vector<std::string> notes;
  for (int run = 0; run < 3; ++run) {
    DiskUser user({{root.path}, kMiB});
    const auto kept = user.disk.take_notes();
    CHECK(kept.size() >= std::min<size_t>(notes.size(), 80) && kept.size() <= notes.size());
    CHECK(std::equal(kept.rbegin(), kept.rend(), notes.rbegin()));
    user.fill(run * 100, run * 100 + 100, 8000);
    for (int i = 0; i < 100; ++i) {
      user.disk.erase({}, notes.emplace_back(DiskUser::bytes_of(notes.size(), 1000)));
      if (i % 33 == 0) CHECK(user.sync(false));
    }
    CHECK(nbytes_in(root.path) <= kMiB);
  }
}

void check_rate_bounds_writes_but_not_erasures() {
  const TempFolder root;
  {
    DiskUser user({{root.path}, kMiB, 1});
    user.write(0, 10000);
    user.write(1, 10000);
    CHECK(user.sync());
    user.erase(0);
    CHECK(user.sync(false) && !user.disk.has_room());
  }
  // Room comes back with nothing but time, and no sooner than the rate allows after its first burst.
  DiskUser user({{root.path}, kMiB, kMiB});
  const Seconds began = now();
  user.fill(2, 28, 10 << 10);
  CHECK(now() - began > 0.1);
}

}  // namespace

void test_disk() {
  check_checksums();
  check_round_trips_and_restart();
  check_oldest_make_way(4096, 200);
  check_oldest_make_way(256, 2500);
  check_folders_come_and_go();
  check_calls_overtake_the_threads();
  check_replaced_values_go();
  check_latest_notes_are_kept();
  check_rate_bounds_writes_but_not_erasures();
  test_disk_damage();
  test_disk_folders();
}

}  // namespace kvflow::testing
