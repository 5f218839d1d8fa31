#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "runtime/base/reporter.h"

namespace hotrow {

using Path = std::filesystem::path;
using Bytes = std::span<const std::byte>;

inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

// Throws an Error for the system error `code`, with a fix that suits it. `action` is a verb: "open", "write".
[[noreturn]] void throw_file_error(std::string_view action, const Path& path, int code);

// Publishing by rename would remove a device or a pipe of that name, such as /dev/null, so those are an Error.
void require_replaceable(const Path& target);

// An open file. Every failure is an Error that names it.
class File {
 public:
  File(Path path, int open_flags);
  // Takes over an open descriptor. `path` names it in errors.
  File(int descriptor, Path path) : path_(std::move(path)), descriptor_(descriptor) {}
  File(File&& from) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const Path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  uint64_t size() const;
  void write_at(uint64_t offset, Bytes bytes) const;
  void resize(uint64_t size) const;
  void sync() const;
  // Makes the content durable, then gives it the name `target` in one step.
  void publish_as(const Path& target);

 private:
  Path path_;
  int descriptor_;
};

// A file that takes the name `target` only in publish(). Until then it has no name at all where the file system
// allows that, so that even a killed process leaves nothing behind.
class PendingFile {
 public:
  explicit PendingFile(Path target);
  PendingFile(const PendingFile&) = delete;
  ~PendingFile();

  uint64_t size() const { return size_; }
  void append(Bytes bytes);
  void overwrite(uint64_t offset, Bytes bytes) const { file_.write_at(offset, bytes); }
  void publish();

 private:
  Path target_;
  Path temporary_;
  File file_;
  uint64_t size_ = 0;
};

// An exclusive lock between processes, which the system releases if its holder dies. Says so if it has to wait.
class FileLock {
 public:
  FileLock(const Path& path, Reporter& reporter);

 private:
  File file_;
};

// Also reads pipes. More than `limit` bytes is an Error.
std::string read_file(const Path& path, uint64_t limit);
void write_file_atomically(const Path& path, Bytes bytes);
void make_directories(const Path& path);
// `purpose` completes "... needs 2 GiB", as in "packing".
void require_disk_space(const Path& folder, uint64_t bytes, std::string_view purpose);

// The variable's value; empty if it is not set.
std::string environment(const char* name);
// $XDG_CACHE_HOME, or ~/.cache.
Path user_cache_folder();

}  // namespace hotrow
