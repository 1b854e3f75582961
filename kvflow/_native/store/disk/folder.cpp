#include "store/disk/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <random>
#include <thread>

#include "core/status.h"

namespace kvflow::store::disk {
namespace {

constexpr uint64_t kMinShareNbytes = 256 << 10;
constexpr Seconds kMaxWaitForDescriptor = 60;

void check(int result, const std::string& doing) {
  if (result != 0) throw system_failure(Code::kInvalid, doing.c_str());
}

// Through a link, or another user's file, we would show or overwrite what is not ours.
void check_private(const struct stat& file, const std::string& name) {
  if (!S_ISREG(file.st_mode) || file.st_nlink > 1) {
    throw Failure(Code::kInvalid, name + " is a link, or is not a regular file");
  }
  if (file.st_uid != geteuid()) throw Failure(Code::kInvalid, name + " belongs to another user");
}

void lock(const File& file) {
  if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) return;
  if (errno == EWOULDBLOCK) throw Failure(Code::kInvalid, "it is in use by another store node");
  throw system_failure(Code::kInvalid, "locking it");
}

template <class Work>
void naming(const std::string& path, Work&& work) {
  const Status status = attempt(work);
  if (!status.ok()) throw Failure(status.code, "cannot use '" + path + "' as a disk folder: " + status.text);
}

}  // namespace

// Removes what was made, unless all folders turn out to be usable.
class Folder::Undo {
 public:
  ~Undo() {
    for (; !made_.empty(); made_.pop_back())
      unlinkat(made_.back().at, made_.back().name.c_str(), made_.back().flags);
  }
  void made(int at, std::string name, int flags) { made_.push_back({at, std::move(name), flags}); }
  void keep() { made_.clear(); }

 private:
  struct Made {
    int at;
    std::string name;
    int flags;
  };
  std::vector<Made> made_;
};

std::vector<std::unique_ptr<Folder>> Folder::open_all(const std::vector<std::string>& paths,
                                                      uint64_t capacity) {
  if (paths.empty()) throw Failure(Code::kInvalid, "a disk needs at least one folder");
  const uint64_t share = capacity / paths.size();
  std::vector<std::unique_ptr<Folder>> folders;
  Undo undo;
  for (const std::string& path : paths) {
    naming(path, [&] {
      if (share < kMinShareNbytes) {
        throw Failure(Code::kCapacity, "its share of the disk capacity is " + std::to_string(share) +
                                           " bytes, and must be at least " + std::to_string(kMinShareNbytes));
      }
      std::unique_ptr<Folder> folder(new Folder(path));
      folder->reach(undo);
      for (const auto& other : folders) {
        if (other->device_ != folder->device_ || other->inode_ != folder->inode_) continue;
        throw Failure(Code::kInvalid, "it is named twice, the first time as '" + other->path_ + "'");
      }
      folders.push_back(std::move(folder));
    });
  }
  // Only now would one folder that lies in another show.
  for (const auto& folder : folders) naming(folder->path_, [&] { folder->inspect(); });
  check_space(folders, share);
  for (const auto& folder : folders) {
    if (folder->header_) continue;
    naming(folder->path_, [&] {
      folder->open_header(O_CREAT | O_EXCL);
      undo.made(folder->directory_.get(), Header::kName, 0);
      folder->write_header();
    });
  }
  undo.keep();
  // A header that cannot be mended costs only the identity, so the node still starts.
  for (const auto& folder : folders) {
    if (folder->identity_ == 0) attempt([&] { folder->write_header(); });
  }
  return folders;
}

void Folder::reach(Undo& undo) {
  if (path_.empty() || path_.find('\0') != path_.npos) {
    throw Failure(Code::kInvalid, "the path is empty, or has a null byte");
  }
  for (size_t end = 0; end != path_.npos;) {
    end = path_.find('/', end + 1);
    const std::string part = path_.substr(0, end);
    if (access(part.c_str(), F_OK) == 0) continue;
    if (mkdir(part.c_str(), 0700) == 0) {
      undo.made(AT_FDCWD, part, AT_REMOVEDIR);
    } else if (errno != EEXIST) {
      throw system_failure(Code::kInvalid, "creating it");
    }
  }
  directory_ = File(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), "opening it");
  struct stat found;
  check(fstat(directory_.get(), &found), "examining it");
  device_ = found.st_dev;
  inode_ = found.st_ino;
}

void Folder::inspect() {
  check(faccessat(directory_.get(), ".", W_OK | X_OK, AT_EACCESS), "it is not writable");
  // The folder's lock holds even if the header is removed, and the header's also between hosts.
  lock(directory_);
  if (struct stat found; fstatat(directory_.get(), Header::kName, &found, AT_SYMLINK_NOFOLLOW) == 0) {
    check_private(found, Header::kName);
    open_header(0);
    std::optional<Header> header;
    attempt([&] { header = Header::parse(header_.read_start(Header::kNbytes)); });
    if (header && header->version > Header::kVersion) {
      throw Failure(Code::kInvalid, "it has format version " + std::to_string(header->version) +
                                        ", from a later kvflow, and this one reads version " +
                                        std::to_string(Header::kVersion) +
                                        "; upgrade, or name another folder");
    }
    if (header) identity_ = header->identity;
  }
  list();
}

void Folder::list() {
  const int fd = openat(directory_.get(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const std::unique_ptr<DIR, int (*)(DIR*)> entries(fd < 0 ? nullptr : fdopendir(fd), closedir);
  if (!entries) throw system_failure(Code::kInvalid, "listing it");
  while (const dirent* entry = (errno = 0, readdir(entries.get()))) {
    const std::string text = entry->d_name;
    if (text == "." || text == ".." || text == "lost+found") continue;
    const auto name = FileName::parse(text);
    if (!name && text != Header::kName) {
      throw Failure(Code::kInvalid, "it holds '" + text + "', which is not a store's; name an empty folder");
    }
    struct stat file;
    check(fstatat(directory_.get(), text.c_str(), &file, AT_SYMLINK_NOFOLLOW), "examining " + text);
    check_private(file, text);
    occupied_nbytes_ += uint64_t{512} * file.st_blocks;
    if (name) listings_[name->kind][name->number] = file.st_size;
  }
  check(errno, "listing it");
}

void Folder::check_space(const std::vector<std::unique_ptr<Folder>>& folders, uint64_t share) {
  for (const auto& folder : folders) {
    naming(folder->path_, [&] {
      struct statvfs system;
      check(fstatvfs(folder->directory_.get(), &system), "measuring its file system");
      uint64_t needed = 0, available = uint64_t{system.f_bavail} * system.f_frsize;
      for (const auto& other : folders) {
        if (other->device_ != folder->device_) continue;
        needed += share;
        available += other->occupied_nbytes_;
      }
      if (needed <= available) return;
      throw Failure(Code::kCapacity, "the disk capacity needs " + std::to_string(needed) +
                                         " bytes of its file system, which has room for " +
                                         std::to_string(available));
    });
  }
}

void Folder::open_header(int flags) {
  header_ = open(Header::kName, flags, 0);
  lock(header_);
}

void Folder::write_header() {
  std::random_device random;
  identity_ = uint64_t{random()} << 32 | random() | 1;
  header_.write(Header{Header::kVersion, identity_}.encode(), 0);
  check(ftruncate(header_.get(), Header::kNbytes), "writing");
  header_.sync();
  sync();
}

File Folder::open(const std::string& name, int flags, Seconds patience) const {
  const std::string doing = "opening " + name;
  const Seconds deadline = now() + patience;
  int fd;
  // A process that is short of descriptors for a moment must not lose a segment for it.
  while ((fd = openat(directory_.get(), name.c_str(), flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0600)) < 0 &&
         (errno == EMFILE || errno == ENFILE) && now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  File file(fd, doing);
  struct stat found;
  check(fstat(file.get(), &found), doing);
  check_private(found, name);
  return file;
}

File Folder::create(FileName name) const {
  return open(name.text(), O_CREAT | O_EXCL, kMaxWaitForDescriptor);
}

File Folder::open(FileName name) const { return open(name.text(), 0, kMaxWaitForDescriptor); }

void Folder::remove(FileName name) const {
  const std::string text = name.text(), doing = "removing " + text;
  if (unlinkat(directory_.get(), text.c_str(), 0) != 0) check(errno != ENOENT, doing);
}

void Folder::sync() const {
  // Some file systems have no such call for a folder.
  if (fsync(directory_.get()) != 0) check(errno != EINVAL && errno != ENOENT, "syncing the folder");
}

bool Folder::lacks(FileName name) const {
  const std::string text = name.text();
  return faccessat(directory_.get(), text.c_str(), F_OK, 0) != 0 && errno == ENOENT;
}

bool Folder::has_vanished() const {
  struct stat found;
  return fstat(directory_.get(), &found) == 0 && found.st_nlink == 0;
}

void Folder::unlock() {
  for (File* file : {&header_, &directory_}) {
    // Closing is not enough while a process that is being spawned has the descriptor too.
    if (*file) flock(file->get(), LOCK_UN);
    *file = File();
  }
}

}  // namespace kvflow::store::disk
