#include "scheduler/store/pack_by_name.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "runtime/base/memo.h"
#include "runtime/hub/hub.h"
#include "runtime/loading/model_folder.h"
#include "runtime/loading/packed_file.h"

namespace hotrow {
namespace {

Memo hub_name_memo(const std::string& name) { return {"names", normal_hub_name(name)}; }

bool is_weight_file(const std::filesystem::directory_entry& file) {
  const std::string name = file.path().filename();
  return file.exists() && (name.ends_with(".safetensors") || name.starts_with("pytorch_model"));
}

bool has_documents_of(const Container& pack, const Path& folder) {
  const Model left = open_folder_documents(folder), packed = open_packed_documents(pack);
  return std::includes(packed.documents.begin(), packed.documents.end(), left.documents.begin(), left.documents.end());
}

}  // namespace

void remember_hub_name(const std::string& name, uint64_t fingerprint) {
  if (fingerprint_of_hub_name(name) == fingerprint) return;
  hub_name_memo(name).erase();  // which works on a full disk too
  hub_name_memo(name).write(std::to_string(fingerprint));
}

std::optional<uint64_t> fingerprint_of_hub_name(const std::string& name) {
  const std::string text = hub_name_memo(name).read();
  uint64_t fingerprint = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), fingerprint).ec != std::errc{}) return std::nullopt;
  return fingerprint;
}

std::optional<Container> find_pack(std::optional<uint64_t> fingerprint, const ModelRequest& request, size_t threads,
                                   Reporter& reporter) {
  if (!fingerprint) return std::nullopt;
  // Copies of one source have packs that differ only in the model's name.
  std::vector<CacheEntry> entries = list_ready_packs();
  std::stable_partition(entries.begin(), entries.end(),
                        [&](const auto& entry) { return entry.has_name(request.model); });
  for (const CacheEntry& entry : entries) {
    if (!has_settings_of(entry.path, *fingerprint, request)) continue;
    if (auto pack = open_ready_pack(entry.path, nullptr, request, threads, reporter)) return pack;
  }
  return std::nullopt;
}

bool has_lost_weights(const Path& path) {
  if (!is_directory(path)) return !exists(path);
  const std::filesystem::directory_iterator files(path);
  return std::none_of(begin(files), end(files), is_weight_file);
}

std::optional<Container> find_pack_of_path(const Path& path, const ModelRequest& request, size_t threads,
                                           Reporter& reporter) {
  std::optional<Container> pack = find_pack(last_fingerprint(path), request, threads, reporter);
  if (pack && is_directory(path) && !has_documents_of(*pack, path)) return std::nullopt;
  return pack;
}

bool is_named(const CacheEntry& entry, const std::string& name) {
  if (!entry.has_name(name)) return false;
  if (name.find('/') == name.npos) return true;
  std::optional<uint64_t> fingerprint = last_fingerprint(name);
  if (!fingerprint && is_hub_name(name)) fingerprint = fingerprint_of_hub_name(name);
  return !fingerprint || entry.path.native().find(fmt::format("-{:016x}-", *fingerprint)) != std::string::npos;
}

void mention_similar_packs(const std::string& name, Reporter& reporter) {
  for (const CacheEntry& entry : list_ready_packs()) {
    if (!entry.has_name(name)) continue;
    reporter.note(fmt::format(
        "{} has that name, but other settings or a source that is not known to be this one; -m takes its path",
        entry.path.string()));
  }
}

}  // namespace hotrow
