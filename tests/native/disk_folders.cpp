// A folder that cannot be used is refused untouched. One that fails later costs misses and one warning.
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>

#include "disk_rig.h"
#include "store/disk/format.h"

namespace kvflow::testing {
namespace {

void check_refusals() {
  const TempFolder root;
  DiskUser({{root / "good"}, kMiB}).fill(0, 5, 1000);
  const auto refused = [&](const std::string& path, const char* cause, Code code = Code::kInvalid,
                           uint64_t capacity = 3 * kMiB) {
    const auto before = contents(root.path);
    const Status status =
        attempt([&] { DiskUser user({{root / "new/folder", root / "good", path}, capacity}); });
    CHECK(status.code == code && status.text.find(cause) != std::string::npos);
    CHECK(status.text.find(code == Code::kInvalid ? path : root.path) != std::string::npos);
    CHECK(contents(root.path) == before);
  };
  for (const char* name : {"other", "later", "linked", "hard", "theirs"}) fs::create_directory(root / name);
  overwrite(root / "other/letter", "precious");
  refused(root / "other", "holds 'letter'");
  refused(root / "other/letter", "Not a directory");
  refused(root / "other/letter/below", "Not a directory");
  refused("", "empty");
  refused(root / "good/../good/", "named twice");
  refused(root / "new/folder", "named twice");
  refused(root / "new", "holds 'folder'");
  refused(root / "third", "at least", Code::kCapacity, 1000);
  // Each share would fit by itself.
  refused(root / "third", "has room for", Code::kCapacity, 2 * fs::space(root.path).available);

  overwrite(root / "later/kvflow.header", store::disk::Header{2, 1}.encode());
  overwrite(root / "later/unheard-of", "");
  refused(root / "later", "format version 2");
  fs::create_symlink(root / "other/letter", root / "linked/kvflow.header");
  refused(root / "linked", "is a link");
  fs::create_hard_link(root / "other/letter", root / "hard/kvflow.header");
  refused(root / "hard", "is a link");
  if (geteuid() == 0) {
    overwrite(root / "theirs/kvflow-0000000001.index", "precious");
    if (chown((root / "theirs/kvflow-0000000001.index").c_str(), 1, 1) == 0)
      refused(root / "theirs", "another user");
  } else {
    fs::permissions(root / "theirs", fs::perms(0500));
    refused(root / "theirs", "not writable");
  }

  fs::create_directories(root / "busy/lost+found");
  const DiskUser first({{root / "busy"}, kMiB});
  refused(root / "busy", "another store node");
}

void check_full_disk() {
  const TempFolder root;
  DiskUser user({{root.path}, kMiB});
  user.fill(0, 5, 4000);
  rlimit usual;
  CHECK(getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const rlimit full{0, usual.rlim_max};
  CHECK(setrlimit(RLIMIT_FSIZE, &full) == 0);
  user.fill(5, 6, 4000);
  user.fill(6, 7, 4000);
  CHECK(setrlimit(RLIMIT_FSIZE, &usual) == 0);
  user.fill(7, 10, 4000);
  CHECK(user.read_all() == (std::set<uint32_t>{0, 1, 2, 3, 4, 7, 8, 9}));
  CHECK(user.stat("write_errors") == 2 && user.warnings.size() == 1);
}

void check_vanished_folder() {
  const TempFolder root;
  DiskUser user({{root / "a", root / "b"}, 2 * kMiB});
  user.fill(0, 20, 4096);
  fs::remove_all(root / "a");
  user.erase(0, "a note");
  user.erase(1);
  CHECK(user.sync(false));
  // One of those two was in the folder, and its other values are given up without being asked for.
  user.wait_for([&] { return user.values.size() < 12; });
  user.fill(20, 40, 4096);
  const auto held = user.read_all();
  CHECK(held.size() >= 8 && !fs::exists(root / "a"));
  CHECK(user.warnings.size() == 1 && user.warnings[0].find(root / "a") != std::string::npos);
  user.disk.close(kTimeout);
  DiskUser next({{root / "b"}, kMiB});
  CHECK(next.read_all() == held && next.disk.take_notes() == std::vector<std::string>{"a note"});
}

void check_failed_erasure_is_not_certain() {
  const TempFolder root;
  {
    DiskUser user({{root / "a"}, kMiB});
    user.fill(0, 5, 4000);
    // A folder in the index's place can be neither written nor removed as a file.
    const std::string index = files_in(root / "a", ".index").at(0);
    fs::rename(index, root / "aside");
    fs::create_directory(index);
    user.erase(0, "a note");
    CHECK(!user.sync(false) && !user.sync(false) && files_in(root / "a", ".notes").empty());
    fs::remove(index);
    user.wait_for([&] { return user.certain == user.synced; });
    CHECK(user.sync(false) && user.warnings.size() == 1);
    fs::rename(root / "aside", index);
  }
  DiskUser user({{root / "a"}, kMiB});
  CHECK(user.found.empty() && user.disk.take_notes().size() == 1);
}

// Opening a file waits for as long as somebody holds a lease on it, as it would for a disk that hangs.
void check_hung_folder() {
  const TempFolder root;
  const Disk::Options options{{root / "a", root / "b"}, 2 * kMiB};
  const int64_t alive = Counted::alive();
  const auto usual = signal(SIGIO, SIG_IGN);
  Fd leased;
  {
    DiskUser user(options);
    user.fill(0, 2, 4096);
    leased = Fd(open(files_in(root / "a", ".data").at(0).c_str(), O_RDONLY), "opening");
    CHECK(fcntl(leased.get(), F_SETLEASE, F_RDLCK) == 0);
    user.begin_read(0);
    // More than the hung folder queues.
    for (uint32_t number = 2; number < 200; ++number) {
      user.wait_for([&] { return user.disk.has_room(); });
      user.write(number, 4096);
    }
    user.erase(1);
    CHECK(user.sync(false) && !user.values.at(0).loaded);
    user.disk.close(0);
    CHECK(attempt([&] { DiskUser second(options); }).code == Code::kInvalid);
    leased.close();
  }
  signal(SIGIO, usual);
  // The threads that were left behind end by themselves.
  for (const Seconds deadline = now() + kTimeout; Counted::alive() > alive; sched_yield())
    CHECK(now() < deadline);
  CHECK(DiskUser(options).read_all().count(0));
}

}  // namespace

void test_disk_folders() {
  check_refusals();
  check_full_disk();
  check_vanished_folder();
  check_failed_erasure_is_not_certain();
  check_hung_folder();
}

}  // namespace kvflow::testing
