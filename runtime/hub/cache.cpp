#include "runtime/hub/cache.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/hub/checksum.h"
#include "runtime/hub/damage.h"

namespace hotrow::hub {
namespace {

std::string folder_name(const ModelName& model) { return fmt::format("models--{}--{}", model.owner, model.repository); }

// Nothing for a missing file or a dangling link.
std::optional<uint64_t> size_of(const Path& path) {
  std::error_code code;
  const uint64_t size = std::filesystem::file_size(path, code);
  return code ? std::nullopt : std::optional(size);
}

void remove_file(const Path& path) {
  if (unlink(path.c_str()) != 0 && errno != ENOENT) throw_file_error("remove", path, errno);
}

}  // namespace

Snapshot::Snapshot(const Path& cache_root, const ModelName& model, std::string commit)
    : model_folder_(cache_root / folder_name(model)),
      lock_folder_(cache_root / ".locks" / folder_name(model)),
      commit_(std::move(commit)) {}

std::optional<Snapshot> Snapshot::find(const Path& cache_root, const ModelName& model) {
  if (is_hash(model.revision)) return Snapshot(cache_root, model, model.revision);
  const Path ref = cache_root / folder_name(model) / "refs" / model.revision;
  if (!size_of(ref)) return std::nullopt;
  std::string commit = read_file(ref, 4 * KiB);
  if (!is_hash(commit)) return std::nullopt;
  return Snapshot(cache_root, model, std::move(commit));
}

bool Snapshot::has(const std::string& name) const { return size_of(folder() / name).has_value(); }

bool Snapshot::has_whole(const RemoteFile& file) const { return size_of(folder() / file.name) == file.size; }

bool Snapshot::has_content(const RemoteFile& file) const { return size_of(blob(file)) == file.size; }

bool Snapshot::is_known_absent(const std::string& name) const {
  return size_of(absence_marker(name)) || saved_listing_lacks(model_folder_ / "trees" / (commit_ + ".json"), name);
}

uint64_t Snapshot::bytes_to_download(const RemoteFile& file) const {
  if (has_whole(file) || has_content(file)) return 0;
  const uint64_t done = size_of(partial_blob(file)).value_or(0);
  return done <= file.size ? file.size - done : file.size;
}

std::optional<Listing> Snapshot::recorded_listing() const {
  try {
    return parse_listing(read_file(listing_path(), document_limit), listing_path().native());
  } catch (const Error&) {
    return std::nullopt;  // absent or damaged: the next download writes it
  }
}

Listing Snapshot::present_files() const {
  Listing files;
  std::error_code code;
  for (std::filesystem::recursive_directory_iterator entry(folder(), code), end; entry != end; entry.increment(code)) {
    const std::string name = entry->path().lexically_relative(folder());
    if (is_plain_path(name) && has(name)) files[name] = {name};
  }
  return files;
}

void Snapshot::record_listing(const Listing& listing) const {
  make_directories(listing_path().parent_path());
  write_file_atomically(listing_path(), bytes_of(format_listing(listing)));
}

void Snapshot::record_absent(const std::string& name) const {
  make_directories(absence_marker(name).parent_path());
  const File marker(absence_marker(name), O_RDONLY | O_CREAT);
}

void Snapshot::record_as(const std::string& revision) const {
  if (revision == commit_) return;
  const Path ref = model_folder_ / "refs" / revision;
  make_directories(ref.parent_path());
  write_file_atomically(ref, bytes_of(commit_));
}

FileLock Snapshot::lock(const RemoteFile& file, Reporter& reporter) const {
  make_directories(lock_folder_);
  return {lock_folder_ / (file.checksum + ".lock"), reporter};
}

void Snapshot::discard_if_damaged(const RemoteFile& file, Reporter& reporter) const {
  if (!has(file.name) && !size_of(blob(file))) return;
  const FileLock held = lock(file, reporter);
  for (const Path& path : {blob(file), folder() / file.name}) {
    if (!is_damaged(path, reporter)) continue;
    reporter.note(fmt::format("the cached {} does not match its checksum, and is downloaded again", file.name));
    remove_file(path);
  }
}

void Snapshot::fill_blob(const RemoteFile& file, const std::function<void(const File&)>& complete) const {
  File partial(partial_blob(file), O_WRONLY | O_CREAT);
  if (partial.size() > file.size) partial.resize(0);
  const bool resumes = partial.size() > 0;
  complete(partial);
  if (matches_checksum(partial.path(), file.checksum)) {
    partial.publish_as(blob(file));
    return record_sound(blob(file));
  }
  remove_file(partial.path());
  if (resumes) return fill_blob(file, complete);  // what an earlier run left may be to blame
  throw Error(fmt::format("the download of {} does not match its checksum, and was deleted", file.name),
              "run the command again; if it recurs, check HF_ENDPOINT, any proxy and the disk");
}

void Snapshot::add(const RemoteFile& file, const std::function<void(const File&)>& complete, Reporter& reporter) const {
  const Path link = folder() / file.name;
  for (const Path& needed : {blob(file).parent_path(), link.parent_path()}) make_directories(needed);
  const FileLock held = lock(file, reporter);
  if (has_whole(file)) return;  // the lock's last holder added it
  remove_file(link);
  if (!has_content(file)) fill_blob(file, complete);
  const Path target = blob(file).lexically_relative(link.parent_path());
  if (symlink(target.c_str(), link.c_str()) != 0) {
    if (errno != EPERM) throw_file_error("create", link, errno);
    throw Error(fmt::format("cannot create the symbolic link {}", link.string()),
                "set HF_HUB_CACHE to a folder on a file system that has symbolic links");
  }
}

}  // namespace hotrow::hub
