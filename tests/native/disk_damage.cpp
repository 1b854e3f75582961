// After a kill or any damage a disk starts, gives no wrong byte, and has no erased value.
#include <signal.h>
#include <sys/wait.h>

#include "disk_rig.h"

namespace kvflow::testing {
namespace {

// It reports each round once that is durable, and is busy with the next when it is killed.
[[noreturn]] void write_until_killed(const Disk::Options& options, uint32_t first_round, int reports) {
  alarm(kTimeout);
  CHECK(write(reports, "", 1) == 1);
  DiskUser user(options);
  for (uint32_t round = first_round;; ++round) {
    for (uint32_t number = round * 4; number < round * 4 + 4; ++number) user.write(number, 3000 + number);
    if (round % 2) CHECK(user.sync());
    user.erase(round * 4, std::to_string(round));
    CHECK(user.sync() && write(reports, "", 1) == 1);
  }
}

void check_kills() {
  const TempFolder root;
  const Disk::Options options{{root / "a", root / "b"}, 64 * kMiB};
  std::mt19937 random(2);
  std::vector<uint32_t> durable;
  for (uint32_t run = 0; run < 8; ++run) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    const pid_t child = fork();
    if (child == 0) write_until_killed(options, run * 1000, ends[1]);
    close(ends[1]);
    // The first report comes before the folders are opened.
    for (uint32_t reports = 0, wanted = run < 2 ? 0 : random() % 6; reports <= wanted; ++reports) {
      char byte;
      CHECK(read(ends[0], &byte, 1) == 1);
      if (reports > 0) durable.push_back(run * 1000 + reports - 1);
    }
    usleep(random() % 2000);  // Not to wait for anything: it varies where the kill lands.
    int status;
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child && WTERMSIG(status) == SIGKILL);
    close(ends[0]);

    DiskUser user(options);
    const auto held = user.read_all();
    const auto notes = user.disk.take_notes();
    CHECK(held.size() == user.found.size());
    for (const std::string& note : notes) CHECK(!held.count(std::stoul(note) * 4));
    for (const uint32_t round : durable) {
      CHECK(std::count(notes.begin(), notes.end(), std::to_string(round)) == 1);
      for (uint32_t i = 1; i < 4; ++i) CHECK(held.count(round * 4 + i));
    }
  }
}

enum Damage { kCut, kZero, kFlip, kRemove, kDamages };

void damage(const std::string& path, std::string bytes, Damage kind, std::mt19937& random) {
  const size_t at = random() % bytes.size(), nbytes = std::min<size_t>(1 + random() % 600, bytes.size() - at);
  if (kind == kCut) bytes.resize(at);
  if (kind == kZero) bytes.replace(at, nbytes, nbytes, '\0');
  if (kind == kFlip) bytes[at] ^= 1 << random() % 8;
  kind == kRemove ? void(fs::remove(path)) : overwrite(path, bytes);
}

void check_damaged_files() {
  const TempFolder root;
  const Disk::Options options{{root.path}, kMiB};
  {
    DiskUser user(options);
    user.fill(0, 60, 3000);
    for (uint32_t number = 0; number < 60; number += 3)
      user.erase(number, "erased " + std::to_string(number));
    CHECK(user.sync());
  }
  const auto sound = contents(root.path);
  const auto restore = [&] {
    for (const auto& [path, bytes] : sound) {
      fs::remove(path);
      overwrite(path, bytes);
    }
  };
  std::mt19937 random(3);
  for (const std::string extension : {".header", ".index", ".data", ".notes"}) {
    for (int trial = 0; trial < 2 * kDamages; ++trial) {
      restore();
      const auto paths = files_in(root.path, extension);
      const std::string path = paths.at(random() % paths.size());
      damage(path, sound.at(path), Damage(trial % kDamages), random);
      DiskUser user(options);
      for (const uint32_t number : user.found) CHECK(number % 3 != 0);
      for (const std::string& note : user.disk.take_notes()) CHECK(std::stoul(note.substr(7)) % 3 == 0);
      // Of three segments, only the damaged one loses anything.
      CHECK(user.read_all().size() >= (extension == ".header" || extension == ".notes" ? 40 : 26));
    }
  }

  restore();
  const std::string header = root / "kvflow.header", data = files_in(root.path, ".data").front();
  const auto flip = [&](const std::string& path, size_t at) {
    std::string bytes = contents(root.path).at(path);
    bytes[at] ^= 2;
    overwrite(path, bytes);
  };
  flip(header, 8);  // The version.
  flip(data, 3000);
  flip(data, 6000);
  {
    DiskUser user(options);
    CHECK(user.read_all().size() == 38 && user.stat("checksum_errors") == 2 && user.warnings.size() == 1);
  }
  CHECK(DiskUser(options).found.size() == 38);
}

}  // namespace

void test_disk_damage() {
  check_kills();
  check_damaged_files();
}

}  // namespace kvflow::testing
