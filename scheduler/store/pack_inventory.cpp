#include "scheduler/store/pack_inventory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <strings.h>
#include <sys/file.h>

#include <algorithm>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/base/memo.h"
#include "runtime/base/units.h"
#include "runtime/tokenizer/pattern.h"
#include "runtime/tokenizer/utf8.h"
#include "scheduler/store/pack_cache.h"

namespace hotrow {
namespace {

namespace fs = std::filesystem;

// The lock that packing holds, unless another process has it.
std::optional<File> try_lock(const Path& pack, int open_flags, int kind) {
  File lock(pack_lock_path(pack), open_flags);
  if (flock(lock.descriptor(), kind | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) throw_file_error("lock", lock.path(), errno);
  return std::nullopt;
}

bool is_being_packed(const Path& pack) { return exists(pack_lock_path(pack)) && !try_lock(pack, O_RDONLY, LOCK_SH); }

bool is_work_folder(const Path& path) {
  const Path label = path / "identity";
  return is_directory(symlink_status(path)) && (is_empty(path) || (is_regular_file(label) && file_size(label) < KiB &&
                                                                   read_file(label, KiB).starts_with("hotrow ")));
}

// Files come and go in a folder that is being packed.
uint64_t bytes_in(const Path& path) {
  std::error_code gone;
  uint64_t bytes = is_regular_file(path, gone) ? file_size(path, gone) : 0;
  if (gone) return 0;
  for (const fs::directory_entry& file : fs::directory_iterator(path, gone)) {
    const uint64_t size = file.file_size(gone);
    bytes += gone ? 0 : size;
  }
  return bytes;
}

// A pack's name is the model's, the source's fingerprint, and the settings.
std::optional<CacheEntry> describe(const Path& path) {
  static const Pattern ending =
      Pattern::regex(R"(-[0-9a-f]{16}-(default|(bits|kl)[0-9])[\w.-]*\.hotrow(\.work|\.[0-9]+\.tmp)?\z)");
  std::string name = path.filename();
  for (size_t valid = 0; (valid = valid_utf8_length(name)) < name.size();) name[valid] = '?';
  const std::string model = ending.replace(name, "");
  if (model == name) return std::nullopt;
  if (path.extension() == ".work" ? !is_work_folder(path) : !is_regular_file(symlink_status(path))) return std::nullopt;

  CacheEntry entry{.path = path, .pack = path, .model = model, .bytes = bytes_in(path)};
  while (entry.pack.extension() != ".hotrow") entry.pack.replace_extension();
  if (entry.pack != path)
    entry.state = is_being_packed(entry.pack) ? CacheEntry::State::packing : CacheEntry::State::unfinished;
  return entry;
}

std::vector<CacheEntry> list_entries(bool (*is_wanted)(const Path&)) {
  std::vector<CacheEntry> entries;
  if (!exists(own_cache_folder())) return entries;
  for (const fs::directory_entry& file : fs::directory_iterator(own_cache_folder())) {
    if (!is_wanted(file.path())) continue;
    if (std::optional<CacheEntry> entry = describe(file.path())) entries.push_back(std::move(*entry));
  }
  std::sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) { return a.path < b.path; });
  return entries;
}

}  // namespace

bool CacheEntry::has_name(std::string name) const {
  while (name.ends_with('/')) name.pop_back();
  const Path given = name;
  if (given.extension() == ".hotrow" || given.extension() == ".work" || given.extension() == ".tmp") {
    return weakly_canonical(given.has_parent_path() ? given : own_cache_folder() / given) == weakly_canonical(path);
  }
  const Path last = given.extension() == ".gguf" ? given.stem() : given.filename();
  return strcasecmp(pack_name_start(last.native()).c_str(), model.c_str()) == 0;
}

std::vector<CacheEntry> list_pack_cache() {
  return list_entries([](const Path&) { return true; });
}

std::vector<CacheEntry> list_ready_packs() {
  try {
    return list_entries([](const Path& path) { return path.extension() == ".hotrow"; });
  } catch (const std::runtime_error&) {
    return {};  // a model that needs no pack must run without a home folder
  }
}

void remove_from_pack_cache(const CacheEntry& entry) {
  make_directories(pack_lock_path(entry.pack).parent_path());
  const std::optional<File> lock = try_lock(entry.pack, O_RDWR | O_CREAT, LOCK_EX);
  if (!lock) {
    throw Error(fmt::format("another process is packing {}", entry.pack.string()), "wait for it to finish, or stop it");
  }
  // The label goes last, so that a folder that is only partly removed is still recognized.
  if (is_directory(entry.path)) {
    for (const fs::directory_entry& file : fs::directory_iterator(entry.path)) {
      if (file.path().filename() != "identity") fs::remove(file.path());
    }
  }
  remove_all(entry.path);
}

}  // namespace hotrow
