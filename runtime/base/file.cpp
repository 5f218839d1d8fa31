#include "runtime/base/file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow {
namespace {

const char* fix_for(int code) {
  switch (code) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return "free some space on that disk, or choose a folder on another one, and run the command again";
    case ENOENT:
    case ENOTDIR:
      return "check the path";
    case EISDIR:
      return "give a file, not a folder";
    case EACCES:
    case EPERM:
    case EROFS:
      return "check the permissions of the file and its folder";
    default:
      return "check the file and its disk, and run the command again";
  }
}

File open_pending(const Path& target, const Path& temporary) {
  require_replaceable(target);
  int descriptor = open(absolute(target).parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor < 0) descriptor = open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) throw_file_error("write", target, errno);
  return {descriptor, target};
}

}  // namespace

void throw_file_error(std::string_view action, const Path& path, int code) {
  throw Error(fmt::format("cannot {} {}: {}", action, path.string(), std::strerror(code)), fix_for(code));
}

void require_replaceable(const Path& target) {
  if (!exists(target) || is_regular_file(target)) return;
  throw Error(fmt::format("cannot write {}: it is not a regular file", target.string()), "give the name of a file");
}

File::File(Path path, int open_flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), open_flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) throw_file_error("open", path_, errno);
}

File::File(File&& from) noexcept : path_(std::move(from.path_)), descriptor_(std::exchange(from.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

uint64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) throw_file_error("read", path_, errno);
  if (S_ISDIR(status.st_mode)) throw_file_error("read", path_, EISDIR);
  return static_cast<uint64_t>(status.st_size);
}

void File::write_at(uint64_t offset, Bytes bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw_file_error("write", path_, errno);
    bytes = bytes.subspan(static_cast<size_t>(written));
    offset += static_cast<uint64_t>(written);
  }
}

void File::resize(uint64_t size) const {
  if (ftruncate(descriptor_, static_cast<off_t>(size)) != 0) throw_file_error("write", path_, errno);
}

void File::sync() const {
  if (fsync(descriptor_) != 0) throw_file_error("write", path_, errno);
}

void File::publish_as(const Path& target) {
  sync();
  if (rename(path_.c_str(), target.c_str()) != 0) throw_file_error("write", target, errno);
  path_ = target;
}

PendingFile::PendingFile(Path target)
    : target_(std::move(target)),
      temporary_(fmt::format("{}.{}.tmp", target_.string(), getpid())),
      file_(open_pending(target_, temporary_)) {}

PendingFile::~PendingFile() { unlink(temporary_.c_str()); }

void PendingFile::append(Bytes bytes) {
  file_.write_at(size_, bytes);
  size_ += bytes.size();
}

void PendingFile::publish() {
  file_.sync();
  // Only rename replaces a file in one step, so a nameless file first gets the temporary name.
  struct stat status {};
  if (fstat(file_.descriptor(), &status) == 0 && status.st_nlink == 0) {
    unlink(temporary_.c_str());
    const std::string self = fmt::format("/proc/self/fd/{}", file_.descriptor());
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      throw_file_error("write", target_, errno);
    }
  }
  if (rename(temporary_.c_str(), target_.c_str()) != 0) throw_file_error("write", target_, errno);
}

FileLock::FileLock(const Path& path, Reporter& reporter) : file_(path, O_RDWR | O_CREAT) {
  if (flock(file_.descriptor(), LOCK_EX | LOCK_NB) == 0) return;
  if (errno == EWOULDBLOCK) reporter.note(fmt::format("waiting for another process that holds {}", path.string()));
  while (flock(file_.descriptor(), LOCK_EX) != 0) {
    if (errno != EINTR) throw_file_error("lock", path, errno);
  }
}

std::string read_file(const Path& path, uint64_t limit) {
  const File file(path, O_RDONLY);
  const auto require_within_limit = [&](uint64_t size) {
    if (size <= limit) return;
    throw Error(fmt::format("{} is larger than the limit of {}", path.string(), format_bytes(limit)),
                "check that it is the right file, or use a smaller one");
  };
  require_within_limit(file.size());
  std::string content;
  content.reserve(file.size());
  std::array<char, 64 * KiB> chunk{};
  while (const ssize_t count = read(file.descriptor(), chunk.data(), chunk.size())) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_file_error("read", path, errno);
    content.append(chunk.data(), static_cast<size_t>(count));
    require_within_limit(content.size());
  }
  return content;
}

void write_file_atomically(const Path& path, Bytes bytes) {
  PendingFile file(path);
  file.append(bytes);
  file.publish();
}

void make_directories(const Path& path) {
  std::error_code code;
  std::filesystem::create_directories(path, code);
  if (code) throw_file_error("create", path, code.value());
}

void require_disk_space(const Path& folder, uint64_t bytes, std::string_view purpose) {
  std::error_code code;
  const uint64_t available = std::filesystem::space(folder, code).available;
  if (code) throw_file_error("use", folder, code.value());
  if (available >= bytes) return;
  throw Error(fmt::format("not enough disk space in {}: {} needs {}, and {} is free", folder.string(), purpose,
                          format_bytes(bytes), format_bytes(available)),
              fix_for(ENOSPC));
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Path user_cache_folder() {
  if (std::string cache = environment("XDG_CACHE_HOME"); !cache.empty()) return cache;
  if (const std::string home = environment("HOME"); !home.empty()) return Path(home) / ".cache";
  throw Error("there is no cache folder, because neither HOME nor XDG_CACHE_HOME is set", "set one of them");
}

}  // namespace hotrow
