#include "runtime/hub/hub.h"

#include <fmt/core.h>

#include <utility>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/hub/cache.h"
#include "runtime/hub/client.h"
#include "runtime/hub/damage.h"
#include "runtime/hub/file_choice.h"
#include "runtime/loading/model_folder.h"

namespace hotrow {
namespace hub {
namespace {

constexpr const char* config_file = "config.json";
constexpr const char* tokenizer_file = "tokenizer.json";
constexpr const char* weights_file = "model.safetensors";
constexpr const char* index_file = "model.safetensors.index.json";

constexpr uint64_t weight_file_limit = 4096 * GiB;
constexpr double rate_sample_seconds = 5;

using State = CachedModel::State;

bool has_safetensors(const Listing& listing) { return listing.contains(weights_file) || listing.contains(index_file); }

bool means_files(const ModelName& model, const Listing& listing) {
  return !model.tag.empty() || (!has_safetensors(listing) && has_file_models(listing));
}

// The first is the model's first part, which holds the tokenizer.
std::vector<std::string> needed_files(FileChoice choice, bool with_weights) {
  if (!with_weights) return {choice.parts.front()};
  choice.parts.insert(choice.parts.end(), choice.activation_counts.begin(), choice.activation_counts.end());
  return choice.parts;
}

// The first of `names` that the snapshot lacks or holds damaged. Nothing if all are sound.
std::optional<CachedModel> first_fault(const Snapshot& snapshot, const std::vector<std::string>& names,
                                       Reporter& reporter) {
  for (const std::string& name : names) {
    if (!snapshot.has(name)) return CachedModel{State::incomplete, snapshot.folder(), "lacks " + name};
    if (is_damaged(snapshot.folder() / name, reporter)) {
      return CachedModel{State::damaged, snapshot.folder(), "has a damaged " + name};
    }
  }
  return std::nullopt;
}

// The GGUF model or pack that `model` names. Nothing if that is not known to be one.
std::optional<CachedModel> find_cached_files(const Snapshot& snapshot, const ModelName& model, bool with_weights,
                                             Reporter& reporter) {
  const std::optional<Listing> recorded = snapshot.recorded_listing();
  // One file in a snapshot does not show that it is the repository's only one.
  if (!recorded && model.tag.empty() && !is_offline()) return std::nullopt;
  const Listing listing = recorded ? *recorded : snapshot.present_files();
  if (!means_files(model, listing)) return std::nullopt;
  std::vector<std::string> names;
  try {
    names = needed_files(choose_files(listing, model), with_weights);
  } catch (const Error&) {
    if (recorded && is_offline()) throw;
    return CachedModel{};  // the Hub may have more
  }
  for (const std::string& name : names) {
    if (snapshot.has(name)) continue;
    // The download of another tag moves the revision to a new commit, in which this content has no link yet.
    const RemoteFile& file = listing.at(name);
    if (!is_hash(file.checksum) || !snapshot.has_content(file)) return CachedModel{};
    snapshot.add(
        file, [](const File&) {}, reporter);
  }
  return first_fault(snapshot, names, reporter).value_or(CachedModel{State::sound, snapshot.folder() / names.front()});
}

CachedModel find_cached_folder(const Snapshot& snapshot, bool with_weights, Reporter& reporter) {
  std::vector<std::string> names = {config_file};
  for (const char* name : folder_document_names(snapshot.has(tokenizer_file))) {
    if (snapshot.has(name) || !snapshot.is_known_absent(name)) names.emplace_back(name);
  }
  for (const auto& [name, file] : snapshot.present_files()) {
    if (is_extra_document_file(name)) names.push_back(name);
  }
  const bool is_sharded = with_weights && !snapshot.has(weights_file) && snapshot.has(index_file);
  if (with_weights) names.emplace_back(is_sharded ? index_file : weights_file);
  std::optional<CachedModel> fault = first_fault(snapshot, names, reporter);
  if (!fault && is_sharded) {
    const std::set<std::string> shards = read_shard_names(snapshot.folder() / index_file);
    fault = first_fault(snapshot, {shards.begin(), shards.end()}, reporter);
  }
  return fault.value_or(CachedModel{State::sound, snapshot.folder()});
}

[[noreturn]] void throw_offline(const HubRequest& request, Reporter& reporter) {
  std::string fix = "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE";
  if (request.refresh) throw Error(fmt::format("cannot refresh {} in offline mode", request.name), fix);
  const CachedModel cached = find_cached_model(request, reporter);
  if (cached.problem.empty()) {
    throw Error(fmt::format("{} is not complete in {}, and offline mode is on", request.name, cache_root().string()),
                fix + " to download it");
  }
  if (cached.state == State::incomplete) {
    fix += fmt::format("; if the model has no such file, give the folder {} instead of its name", cached.path.string());
  }
  throw Error(fmt::format("the cached {} {}, and offline mode is on", request.name, cached.problem), fix);
}

ModelName require_model_name(std::string_view text) {
  if (auto model = parse_model_name(text)) return std::move(*model);
  throw UsageError(fmt::format("\"{}\" is not the name of a Hugging Face model", text),
                   "write it as OWNER/NAME, OWNER/NAME@REVISION or OWNER/NAME:TAG");
}

// Reports a download's rate once, when it has run long enough to have one.
class RateSample {
 public:
  explicit RateSample(std::function<void(double)> report) : report_(std::move(report)) {}

  void add(uint64_t bytes) {
    bytes_ += bytes;
    const double seconds = now_seconds() - start_;
    if (!report_ || bytes_ == 0 || seconds < rate_sample_seconds) return;
    std::exchange(report_, {})(static_cast<double>(bytes_) / seconds);
  }

 private:
  std::function<void(double)> report_;
  double start_ = now_seconds();
  uint64_t bytes_ = 0;
};

// Brings the current commit of a model into the cache.
class Download {
 public:
  Download(const ModelName& model, Reporter& reporter)
      : id_(model.id()),
        reporter_(reporter),
        client_(model, reporter),
        snapshot_(cache_root(), model, client_.find_commit()),
        listing_(client_.list_files(snapshot_.commit())) {}

  const Snapshot& snapshot() const { return snapshot_; }
  const Listing& listing() const { return listing_; }

  void require_model_files(bool with_weights) const {
    const std::string fix =
        "choose a repository in the transformers layout, with config.json and safetensors weights, or one of GGUF "
        "or .hotrow files";
    if (with_weights && !has_safetensors(listing_)) {
      throw Error(fmt::format("{} has neither {} nor {}", id_, weights_file, index_file), fix);
    }
    if (!listing_.contains(config_file)) throw Error(fmt::format("{} has no {}", id_, config_file), fix);
  }

  // The extra documents come first, since a snapshot counts as complete without them.
  void fetch_small_files() {
    for (const auto& [name, file] : listing_) {
      if (is_extra_document_file(name) && is_plain_path(name)) fetch_document(name);
    }
    for (const char* name : folder_document_names(listing_.contains(tokenizer_file))) {
      if (listing_.contains(name)) {
        fetch_document(name);
      } else {
        snapshot_.record_absent(name);
      }
    }
  }

  // Fetches the index, if there is one.
  std::vector<RemoteFile> find_weight_files() {
    if (listing_.contains(weights_file)) return {listed(weights_file, weight_file_limit)};
    fetch_document(index_file);
    std::vector<RemoteFile> shards;
    for (const std::string& name : read_shard_names(snapshot_.folder() / index_file)) {
      shards.push_back(listed(name, weight_file_limit));
    }
    return shards;
  }

  void fetch_weights(const HubRequest& request) { fetch_with_progress(find_weight_files(), request, {}); }

  // Returns the first part.
  Path fetch_chosen_files(const ModelName& model, const HubRequest& request) {
    const FileChoice choice = choose_files(listing_, model);
    std::vector<RemoteFile> files;
    for (const std::string& name : needed_files(choice, request.weights)) {
      files.push_back(listed(name, weight_file_limit));
    }
    snapshot_.record_listing(listing_);  // first, so that a partial download is known to be one
    fetch_with_progress(files, request, choice);
    return snapshot_.folder() / files.front().name;
  }

 private:
  void fetch_document(const std::string& name) {
    const RemoteFile& file = listed(name, max_document_bytes);
    snapshot_.discard_if_damaged(file, reporter_);
    fetch(file);
  }

  void fetch_with_progress(const std::vector<RemoteFile>& files, const HubRequest& request, const FileChoice& choice) {
    uint64_t total = 0, remaining = 0;  // bytes
    for (const RemoteFile& file : files) {
      snapshot_.discard_if_damaged(file, reporter_);
      total += file.size;
      remaining += snapshot_.bytes_to_download(file);
    }
    if (remaining > 0) {
      const HubDownload download{.repository = id_,
                                 .folder = snapshot_.folder(),
                                 .total_bytes = total,
                                 .remaining_bytes = remaining,
                                 .gguf_bits_per_weight = choice.bits_per_weight,
                                 .smaller_tag = smaller_gguf_tag(listing_, total),
                                 .is_pack = choice.is_pack};
      if (!request.before_weights(download)) return;
      const std::string part = remaining < total ? fmt::format("the last {} of ", format_bytes(remaining)) : "";
      reporter_.note(
          fmt::format("downloading {}{} from {} into {}", part, format_bytes(total), id_, cache_root().string()));
    }
    RateSample rate(request.on_rate);
    uint64_t done = 0;
    for (const RemoteFile& file : files) {
      uint64_t last_size = file.size - snapshot_.bytes_to_download(file);
      fetch(file, [&](uint64_t size) {
        rate.add(size - std::min(size, last_size));
        last_size = size;
        if (done + size < total) reporter_.progress("downloading", done + size, total);
      });
      done += file.size;
    }
    if (remaining > 0) reporter_.progress("downloading", total, total);  // only now is the last checksum known good
  }

  // Checked on use, since a gated repository may mask its weights' checksums: its first file then gives the real error.
  const RemoteFile& listed(const std::string& name, uint64_t size_limit) const {
    const auto found = listing_.find(name);
    if (found == listing_.end()) {
      throw Error(fmt::format("{} lacks {}, which its {} names", id_, name, index_file),
                  "choose another revision, or ask the model's author to upload it");
    }
    const RemoteFile& file = found->second;
    if (!is_hash(file.checksum)) {
      throw Error(fmt::format("{} of {} has an invalid checksum, \"{}\"", name, id_, printable(file.checksum)),
                  fmt::format("if the model is gated, set HF_TOKEN; otherwise {}", bad_reply_fix));
    }
    if (file.size > size_limit) {
      throw Error(fmt::format("{} of {} is larger than the limit of {}", name, id_, format_bytes(size_limit)),
                  "check that it is the right repository");
    }
    return file;
  }

  void fetch(
      const RemoteFile& file, const std::function<void(uint64_t)>& on_size = [](uint64_t) {}) {
    if (snapshot_.has_whole(file)) return;
    const auto complete = [&](const File& partial) { client_.download(snapshot_.commit(), file, partial, on_size); };
    snapshot_.add(file, complete, reporter_);
  }

  std::string id_;
  Reporter& reporter_;
  Client client_;
  Snapshot snapshot_;
  Listing listing_;
};

}  // namespace
}  // namespace hub

bool is_hub_name(std::string_view text) { return hub::parse_model_name(text).has_value(); }

std::string normal_hub_name(std::string_view text) {
  const hub::ModelName model = hub::require_model_name(text);
  return fmt::format("{}@{}:{}", model.id(), model.revision, model.tag);
}

CachedModel find_cached_model(const HubRequest& request, Reporter& reporter) {
  const hub::ModelName model = hub::require_model_name(request.name);
  const auto snapshot = hub::Snapshot::find(hub::cache_root(), model);
  if (!snapshot) return {};
  if (auto gguf = hub::find_cached_files(*snapshot, model, request.weights, reporter)) return std::move(*gguf);
  return hub::find_cached_folder(*snapshot, request.weights, reporter);
}

std::string find_mtp_head_beside(std::string_view name) {
  const hub::ModelName model = hub::require_model_name(name);
  const auto snapshot = hub::Snapshot::find(hub::cache_root(), model);
  if (!snapshot) return "";
  const hub::Listing listing = snapshot->recorded_listing().value_or(snapshot->present_files());
  const std::string file = hub::means_files(model, listing) ? hub::choose_mtp_head(listing, model) : "";
  return file.empty() ? "" : fmt::format("{}@{}:{}", model.id(), snapshot->commit(), file);
}

Path download_model(const HubRequest& request, Reporter& reporter) {
  const hub::ModelName model = hub::require_model_name(request.name);
  if (hub::is_offline()) hub::throw_offline(request, reporter);

  hub::Download download(model, reporter);
  Path path = download.snapshot().folder();
  if (hub::means_files(model, download.listing())) {
    path = download.fetch_chosen_files(model, request);
  } else {
    download.require_model_files(request.weights);
    download.fetch_small_files();
    if (request.weights) download.fetch_weights(request);
  }
  // Last, so that an interrupted refresh leaves the revision on the commit that works.
  download.snapshot().record_as(model.revision);
  return path;
}

}  // namespace hotrow
