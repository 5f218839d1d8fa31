#include "scheduler/store/pack_cache.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/memo.h"
#include "runtime/base/units.h"
#include "runtime/loading/packed_file.h"
#include "scheduler/store/pack_check.h"

namespace hotrow {
namespace {

// What is remembered of a source folder.
struct Stamp {
  uint64_t status = 0;
  uint64_t fingerprint = 0;
};

uint64_t hash_of_status(const Model& source) {
  std::string description;
  for (const auto& file : source.files) description += describe_status(file->path());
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

// What canonical() gave while `given` still existed, also if it is a link whose target has been deleted.
Path former_canonical(const Path& given) {
  constexpr int link_limit = 40;
  Path path = absolute(given);
  for (int links = 0; links < link_limit; ++links) {
    path = weakly_canonical(path);
    if (!path.has_filename()) path = path.parent_path();
    if (!is_symlink(path)) break;
    path = path.parent_path() / read_symlink(path);
  }
  return path;
}

Memo stamp_memo(const Path& source) { return {"sources", former_canonical(source)}; }

std::optional<Stamp> read_stamp(const Path& source) {
  const std::string content = stamp_memo(source).read();
  if (content.size() != sizeof(Stamp)) return std::nullopt;
  Stamp stamp;
  std::memcpy(&stamp, content.data(), sizeof stamp);
  return stamp;
}

Container verified(const Path& path, const ModelRequest& request, size_t threads) {
  Container container(path);
  check_pack(container, request, threads);
  return container;
}

void require_own_target(const Path& target, const Model& source) {
  if (is_directory(target)) throw_file_error("write", target, EISDIR);
  for (const auto& file : source.files) {
    if (!exists(target) || !equivalent(target, file->path())) continue;
    throw Error(fmt::format("{} is one of the model's own files", target.string()),
                "give -o a new name ending in .hotrow");
  }
}

// A pack is a copy of the weights, so it is closed to whoever cannot read them.
void restrict_like_source(const Path& pack, const Model& source) {
  using std::filesystem::perms;
  perms allowed = status(pack).permissions();
  for (const auto& file : source.files) allowed &= status(file->path()).permissions() | perms::owner_all;
  std::error_code unsupported;  // FAT and the like have no permissions
  permissions(pack, allowed, unsupported);
}

// What the name of a pack ends with: the source's fingerprint, and the request's settings.
std::string pack_name_ending(uint64_t fingerprint, const ModelRequest& request) {
  const PackOptions& options = request.pack;
  std::string settings = options.is_default() ? "-default" : "";
  if (options.bits) settings += fmt::format("-bits{}", *options.bits);
  if (options.max_kl) settings += fmt::format("-kl{}", *options.max_kl);
  if (!request.activation.empty()) settings += "-" + request.activation;
  return fmt::format("-{:016x}{}.hotrow", fingerprint, settings);
}

Path new_pack_path(const Model& source, uint64_t fingerprint, const ModelRequest& request) {
  return own_cache_folder() / (pack_name_start(source.name) + pack_name_ending(fingerprint, request));
}

// Default packs of that version are named by the fixed budget that they had.
ModelRequest as_in_version_2(ModelRequest request) {
  if (request.pack.is_default()) request.pack.max_kl = 0.05;
  return request;
}

}  // namespace

Path pack_lock_path(const Path& pack) { return cache_file_for("locks", weakly_canonical(absolute(pack)).native()); }

std::string pack_name_start(std::string_view model_name) { return fmt::format("{:.40}", model_name); }

bool has_settings_of(const Path& pack, uint64_t fingerprint, const ModelRequest& request) {
  if (pack.native().ends_with(pack_name_ending(fingerprint, request))) return true;
  if (!request.pack.is_default() || !pack.native().ends_with(pack_name_ending(fingerprint, as_in_version_2(request))))
    return false;
  try {
    return Container(pack).version() == 2;
  } catch (const Error&) {
    return false;
  }
}

Path cached_pack_path(const Model& source, uint64_t fingerprint, const ModelRequest& request) {
  const Path own = new_pack_path(source, fingerprint, request);
  const Path earlier = new_pack_path(source, fingerprint, as_in_version_2(request));
  return !exists(own) && has_settings_of(earlier, fingerprint, request) ? earlier : own;
}

uint64_t source_fingerprint(cpu::Team& team, const Model& source, Reporter& reporter) {
  const std::optional<Stamp> known = read_stamp(source.path);
  const uint64_t status = hash_of_status(source);
  if (known && known->status == status) return known->fingerprint;

  const Stamp stamp{status, hash_of_content(team, source)};
  if (known && known->fingerprint != stamp.fingerprint) {
    stamp_memo(source.path).erase();  // which works on a full disk too
    reporter.note(fmt::format("{} has changed; packs of its earlier content (*-{:016x}-* in {}) can be deleted",
                              source.path.string(), known->fingerprint, own_cache_folder().string()));
  }
  stamp_memo(source.path).write(text_of(std::as_bytes(std::span(&stamp, 1))));
  return stamp.fingerprint;
}

std::optional<uint64_t> last_fingerprint(const Path& path) {
  const std::optional<Stamp> stamp = read_stamp(path);
  return stamp ? std::optional(stamp->fingerprint) : std::nullopt;
}

void refresh_fingerprint(cpu::Team& team, const Model& source, Reporter& reporter) {
  if (read_stamp(source.path)) source_fingerprint(team, source, reporter);
}

std::optional<Container> open_ready_pack(const Path& path, const Model* source, const ModelRequest& request,
                                         size_t threads, Reporter& reporter) {
  if (!exists(path)) return std::nullopt;
  try {
    Container pack = verified(path, request, threads);
    require_packed_for(pack, source != nullptr ? *source : open_packed_documents(pack));
    return pack;
  } catch (const Error& error) {
    reporter.note(fmt::format("{}; packing again", error.what()));
    return std::nullopt;
  }
}

Container make_pack(cpu::Team& team, const Model& source, uint64_t fingerprint, const ModelRequest& request,
                    Reporter& reporter) {
  const bool into_cache = request.pack_target.empty();
  const Path target = into_cache ? new_pack_path(source, fingerprint, request) : request.pack_target;
  require_own_target(target, source);
  make_directories(pack_lock_path(target).parent_path());
  const FileLock lock(pack_lock_path(target), reporter);
  if (into_cache) {
    Reporter silent;
    if (auto pack = open_ready_pack(target, &source, request, team.threads(), silent)) return std::move(*pack);
  }
  pack_model(team, source, fingerprint, request.pack, target, reporter);
  restrict_like_source(target, source);
  return verified(target, request, team.threads());
}

}  // namespace hotrow
