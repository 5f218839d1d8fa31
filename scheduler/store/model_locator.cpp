#include "scheduler/store/model_locator.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "scheduler/store/pack_by_name.h"

namespace hotrow {
namespace {

Path source_path(const Path& given) {
  return given.extension() == ".safetensors" ? absolute(given).parent_path() : given;
}

}  // namespace

bool means_hub(const std::string& name) {
  const Path path = name;
  const bool names_file = path.extension() == ".hotrow" || path.extension() == ".gguf";
  return !exists(path) && is_hub_name(name) && (!names_file || name.find(':') != std::string::npos);
}

void require_use_for_pack(const std::string& name, const ModelRequest& request) {
  if (!request.exact && !request.pack.bits && request.pack_target.empty()) return;
  throw Error(fmt::format("{} is already packed, and {} needs the source weights", name,
                          request.exact ? "an exact run" : "packing"),
              "give the source model's folder or Hub name instead");
}

bool has_source(const ModelRequest& request, Reporter& reporter) {
  if (means_hub(request.model)) return find_cached_model({request.model}, reporter).state == CachedModel::State::sound;
  return !has_lost_weights(source_path(request.model));
}

Locator::Locator(const ModelRequest& request, size_t threads, Reporter& reporter, Examine examine)
    : request_(request),
      threads_(threads),
      reporter_(reporter),
      examine_(std::move(examine)),
      work_(request, reporter) {}

Locator::Found Locator::locate(bool takes_pack) {
  const Path path = source_path(request_.model);
  const bool on_hub = means_hub(request_.model);
  if (on_hub && request_.refresh) return locate_on_hub(false);
  if (takes_pack && has_lost_weights(path)) {
    if (auto pack = find_pack_of_path(path, request_, threads_, reporter_)) return without_source(std::move(*pack));
  }
  if (on_hub) return locate_on_hub(takes_pack);
  if (request_.refresh) reporter_.note("--refresh changes nothing, since the model is a path and no Hub name");
  if (exists(Path(request_.model))) return {path};
  if (takes_pack) mention_similar_packs(request_.model, reporter_);
  throw Error(fmt::format("the model {} does not exist", request_.model),
              "give a Hugging Face model folder, a GGUF or .hotrow file, or a Hub name such as OWNER/NAME");
}

Locator::Found Locator::without_source(Container pack) {
  reporter_.note(
      fmt::format("{} is not whole on this machine; using its pack, {}", request_.model, pack.file()->path().string()));
  return {.pack = std::move(pack)};
}

std::optional<Container> Locator::pack_of(std::optional<uint64_t> fingerprint) {
  return find_pack(fingerprint, request_, threads_, reporter_);
}

// A snapshot's path holds its commit, so it identifies the source even where the name was never recorded.
std::optional<Container> Locator::pack_of_snapshot(const Path& folder) {
  const std::optional<uint64_t> fingerprint = last_fingerprint(folder);
  std::optional<Container> pack = pack_of(fingerprint);
  if (pack) remember_hub_name(request_.model, *fingerprint);
  return pack;
}

Locator::Found Locator::locate_on_hub(bool takes_pack) {
  HubRequest hub{request_.model, examine_ != nullptr, request_.refresh};
  const CachedModel cached = request_.refresh ? CachedModel{} : find_cached_model(hub, reporter_);
  if (cached.state == CachedModel::State::sound) return {cached.path};
  // The last fingerprint of a damaged snapshot may be that of its damage.
  const bool trusts_snapshot = takes_pack && cached.state != CachedModel::State::damaged;
  std::optional<Container> pack;
  if (trusts_snapshot && !cached.path.empty()) pack = pack_of_snapshot(cached.path);
  if (takes_pack && !pack) pack = pack_of(fingerprint_of_hub_name(request_.model));
  if (pack) return without_source(std::move(*pack));
  if (trusts_snapshot && examine_) mention_similar_packs(request_.model, reporter_);
  hub.before_weights = [&](const HubDownload& download) {
    if (trusts_snapshot && download.is_folder()) pack = pack_of_snapshot(download.folder);
    if (pack) return false;
    if (download.is_pack) require_use_for_pack(request_.model, request_);
    work_.before_download(download, estimate_pack_after(download));
    return true;
  };
  hub.on_rate = [&](double bytes_per_second) { work_.on_download_rate(bytes_per_second); };
  const Path path = download_model(hub, reporter_);
  return pack ? without_source(std::move(*pack)) : Found{path};
}

std::optional<PackEstimate> Locator::estimate_pack_after(const HubDownload& download) const {
  if (!examine_ || download.is_pack) return std::nullopt;
  if (download.is_folder()) return examine_(download.folder);
  if (!request_.will_pack(true)) return std::nullopt;
  return estimate_gguf_pack(download, request_.pack);
}

}  // namespace hotrow
