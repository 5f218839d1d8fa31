#include "scheduler/pack_cache.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/units.h"
#include "runtime/files/packed_file.h"

namespace hotrow {
namespace {

// What is remembered of a source folder.
struct Stamp {
  uint64_t status = 0;
  uint64_t fingerprint = 0;
};

// The change time is included because a copy can keep a file's size and modification time.
uint64_t hash_of_status(const Model& source) {
  std::string description;
  for (const auto& file : source.files) {
    struct stat status {};
    if (stat(file->path().c_str(), &status) != 0) throw_file_error("read", file->path(), errno);
    description +=
        fmt::format("{} {} {} {}.{} {}.{}\n", file->path().filename().string(), status.st_size, status.st_ino,
                    status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  }
  return hash_bytes(bytes_of(description));
}

uint64_t hash_of_content(cpu::Team& team, const Model& source) {
  constexpr size_t piece = 16 * MiB;
  uint64_t fingerprint = 0;
  for (const auto& file : source.files) {
    const Bytes bytes = file->bytes();
    std::vector<uint64_t> hashes(divide_up(bytes.size(), piece));
    team.run(hashes.size(), [&](size_t i, size_t /*thread*/) {
      const Bytes part = bytes.subspan(i * piece, std::min(piece, bytes.size() - i * piece));
      hashes[i] = hash_bytes(part);
      release_pages(part);
    });
    fingerprint = hash_bytes(std::as_bytes(std::span(hashes)), fingerprint);
  }
  return fingerprint;
}

// A file in the cache that stands for `path`.
Path cache_file_for(const Path& path, std::string_view kind) {
  const Path folder = pack_cache_folder() / kind;
  make_directories(folder);
  return folder / fmt::format("{:016x}", hash_bytes(bytes_of(weakly_canonical(absolute(path)).native())));
}

Container verified(const Path& path, size_t threads, bool keep_pages) {
  Container container(path);
  container.verify(threads, keep_pages);
  return container;
}

}  // namespace

Path pack_cache_folder() { return user_cache_folder() / "hotrow"; }

Path pack_lock_path(const Path& pack) { return cache_file_for(pack, "locks"); }

uint64_t source_fingerprint(cpu::Team& team, const Model& source, Reporter& reporter) {
  const Path path = cache_file_for(source.path, "sources");
  Stamp known;
  const bool seen = exists(path) && file_size(path) == sizeof known;
  if (seen) std::memcpy(&known, read_file(path, sizeof known).data(), sizeof known);
  const uint64_t status = hash_of_status(source);
  if (seen && known.status == status) return known.fingerprint;

  const Stamp stamp{status, hash_of_content(team, source)};
  if (seen && known.fingerprint != stamp.fingerprint) {
    reporter.note(fmt::format("{} has changed; packs of its earlier content (*-{:016x}-* in {}) can be deleted",
                              source.path.string(), known.fingerprint, pack_cache_folder().string()));
  }
  write_file_atomically(path, std::as_bytes(std::span(&stamp, 1)));
  return stamp.fingerprint;
}

Container cached_pack(cpu::Team& team, const Model& source, const ModelRequest& request, Reporter& reporter) {
  const PackOptions& options = request.pack;
  const uint64_t fingerprint = source_fingerprint(team, source, reporter);
  std::string settings = options.bits ? fmt::format("-bits{}", *options.bits) : "";
  if (options.max_kl || !options.bits) settings += fmt::format("-kl{}", options.max_kl.value_or(default_max_kl));
  if (!request.activation.empty()) settings += "-" + request.activation;
  const Path path = pack_cache_folder() / fmt::format("{:.40}-{:016x}{}.hotrow", source.name, fingerprint, settings);

  const FileLock lock(pack_lock_path(path), reporter);
  if (exists(path)) {
    try {
      Container pack = verified(path, team.threads(), request.keep_pages);
      require_packed_for(pack, source);
      return pack;
    } catch (const Error& error) {
      reporter.note(fmt::format("{}; packing again", error.what()));
    }
  }
  pack_model(team, source, fingerprint, options, path, reporter);
  return verified(path, team.threads(), request.keep_pages);
}

Container pack_to(cpu::Team& team, const Model& source, const ModelRequest& request, Reporter& reporter) {
  const Path& target = request.pack_target;
  if (is_directory(target)) throw_file_error("write", target, EISDIR);
  for (const auto& file : source.files) {
    if (!exists(target) || !equivalent(target, file->path())) continue;
    throw Error(fmt::format("{} is one of the model's own files", target.string()),
                "give -o a new name ending in .hotrow");
  }
  const FileLock lock(pack_lock_path(target), reporter);
  pack_model(team, source, source_fingerprint(team, source, reporter), request.pack, target, reporter);
  return verified(target, team.threads(), request.keep_pages);
}

}  // namespace hotrow
