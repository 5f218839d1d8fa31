#include "runtime/base/memo.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/units.h"

namespace hotrow {
namespace {

template <class Action>
void attempt(Action action) {
  try {
    action();
  } catch (const std::runtime_error&) {  // an Error, or one from std::filesystem
    return;
  }
}

}  // namespace

Path own_cache_folder() { return user_cache_folder() / "hotrow"; }

Path cache_file_for(std::string_view kind, std::string_view key) {
  return own_cache_folder() / kind / fmt::format("{:016x}", hash_bytes(bytes_of(key)));
}

std::string Memo::read() const {
  std::string content;
  attempt([&] { content = read_file(cache_file_for(kind, key), KiB); });
  return content;
}

void Memo::write(std::string_view content) const {
  if (read() == content) return;
  attempt([&] {
    const Path path = cache_file_for(kind, key);
    make_directories(path.parent_path());
    write_file_atomically(path, bytes_of(content));
  });
}

void Memo::erase() const {
  attempt([&] { remove(cache_file_for(kind, key)); });
}

// The change time is included because a copy can keep a file's size and modification time.
std::string describe_status(const Path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) throw_file_error("read", path, errno);
  return fmt::format("{} {} {} {}.{} {}.{}\n", path.filename().string(), status.st_size, status.st_ino,
                     status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

}  // namespace hotrow
