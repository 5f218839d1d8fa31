#include "runtime/hub/hub.h"

#include <fmt/core.h>

#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/files/model_folder.h"
#include "runtime/hub/cache.h"
#include "runtime/hub/client.h"
#include "runtime/hub/gguf_choice.h"

namespace hotrow {
namespace hub {
namespace {

constexpr const char* config_file = "config.json";
constexpr const char* tokenizer_file = "tokenizer.json";
constexpr const char* weights_file = "model.safetensors";
constexpr const char* index_file = "model.safetensors.index.json";

constexpr uint64_t weight_file_limit = 4096 * GiB;

bool has_safetensors(const Listing& listing) { return listing.contains(weights_file) || listing.contains(index_file); }

bool means_gguf(const ModelName& model, const Listing& listing) {
  return !model.tag.empty() || (!has_safetensors(listing) && has_gguf_models(listing));
}

// The first is the model's first part, which holds the tokenizer.
std::vector<std::string> needed_gguf_files(const Listing& listing, const ModelName& model, bool with_weights) {
  GgufChoice choice = choose_gguf(listing, model);
  if (!with_weights) return {choice.parts.front()};
  choice.parts.insert(choice.parts.end(), choice.activation_counts.begin(), choice.activation_counts.end());
  return choice.parts;
}

// The GGUF model that `model` names, if the cache has all of it.
std::optional<Path> find_cached_gguf(const Snapshot& snapshot, const ModelName& model, bool with_weights,
                                     Reporter& reporter) {
  const std::optional<Listing> recorded = snapshot.recorded_listing();
  // One file in a snapshot does not show that it is the repository's only one.
  if (!recorded && model.tag.empty() && !is_offline()) return std::nullopt;
  const Listing listing = recorded ? *recorded : snapshot.present_files();
  if (!means_gguf(model, listing)) return std::nullopt;
  std::vector<std::string> names;
  try {
    names = needed_gguf_files(listing, model, with_weights);
  } catch (const Error&) {
    if (recorded && is_offline()) throw;
    return std::nullopt;  // the Hub may have more
  }
  for (const std::string& name : names) {
    if (snapshot.has(name)) continue;
    // The download of another tag moves the revision to a new commit, in which this content has no link yet.
    const RemoteFile& file = listing.at(name);
    if (!is_hash(file.checksum) || !snapshot.has_content(file)) return std::nullopt;
    snapshot.add(
        file, [](const File&) {}, reporter);
  }
  return snapshot.folder() / names.front();
}

// The first file that the snapshot needs, or may need, and lacks. Nothing if it is complete.
std::optional<std::string> first_missing_file(const Snapshot& snapshot, bool with_weights) {
  if (!snapshot.has(config_file)) return config_file;
  for (const char* name : folder_document_names(snapshot.has(tokenizer_file))) {
    if (!snapshot.has(name) && !snapshot.is_known_absent(name)) return name;
  }
  if (!with_weights || snapshot.has(weights_file)) return std::nullopt;
  if (!snapshot.has(index_file)) return weights_file;
  for (const std::string& shard : read_shard_names(snapshot.folder() / index_file)) {
    if (!snapshot.has(shard)) return shard;
  }
  return std::nullopt;
}

[[noreturn]] void throw_offline(const HubRequest& request, const ModelName& model,
                                const std::optional<Snapshot>& cached) {
  const std::string fix = "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE";
  if (request.refresh) throw Error(fmt::format("cannot refresh {} in offline mode", request.name), fix);
  const bool is_folder = cached && !means_gguf(model, cached->recorded_listing().value_or(Listing{}));
  const auto missing = is_folder ? first_missing_file(*cached, request.weights) : std::nullopt;
  if (!missing) {
    throw Error(fmt::format("{} is not complete in {}, and offline mode is on", request.name, cache_root().string()),
                fix + " to download it");
  }
  throw Error(fmt::format("the cached {} lacks {}, and offline mode is on", request.name, *missing),
              fmt::format("{}; if the model has no such file, give the folder {} instead of its name", fix,
                          cached->folder().string()));
}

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
        "files";
    if (with_weights && !has_safetensors(listing_)) {
      throw Error(fmt::format("{} has neither {} nor {}", id_, weights_file, index_file), fix);
    }
    if (!listing_.contains(config_file)) throw Error(fmt::format("{} has no {}", id_, config_file), fix);
  }

  void fetch_small_files() {
    for (const char* name : folder_document_names(listing_.contains(tokenizer_file))) {
      if (listing_.contains(name)) {
        fetch(listed(name, max_document_bytes));
      } else {
        snapshot_.record_absent(name);
      }
    }
  }

  // Fetches the index, if there is one.
  std::vector<RemoteFile> find_weight_files() {
    if (listing_.contains(weights_file)) return {listed(weights_file, weight_file_limit)};
    fetch(listed(index_file, max_document_bytes));
    std::vector<RemoteFile> shards;
    for (const std::string& name : read_shard_names(snapshot_.folder() / index_file)) {
      shards.push_back(listed(name, weight_file_limit));
    }
    return shards;
  }

  void fetch_weights(const HubRequest& request) {
    fetch_with_progress(find_weight_files(), [&](uint64_t total) {
      if (request.before_weights) request.before_weights(snapshot_.folder(), total);
    });
  }

  // Returns the first part.
  Path fetch_gguf(const ModelName& model, bool with_weights) {
    std::vector<RemoteFile> files;
    for (const std::string& name : needed_gguf_files(listing_, model, with_weights)) {
      files.push_back(listed(name, weight_file_limit));
    }
    snapshot_.record_listing(listing_);  // first, so that a partial download is known to be one
    make_directories(snapshot_.folder());
    fetch_with_progress(files, [](uint64_t) {});
    return snapshot_.folder() / files.front().name;
  }

 private:
  // Unless all is cached, `before_download` first gets the size of all the files.
  void fetch_with_progress(const std::vector<RemoteFile>& files, const std::function<void(uint64_t)>& before_download) {
    uint64_t total = 0, remaining = 0;  // bytes
    for (const RemoteFile& file : files) {
      total += file.size;
      remaining += snapshot_.bytes_to_download(file);
    }
    if (remaining > 0) {
      before_download(total);
      const std::string part = remaining < total ? fmt::format("the last {} of ", format_bytes(remaining)) : "";
      reporter_.note(
          fmt::format("downloading {}{} from {} into {}", part, format_bytes(total), id_, cache_root().string()));
      require_disk_space(snapshot_.folder(), remaining, "the download");
    }
    uint64_t done = 0;
    for (const RemoteFile& file : files) {
      fetch(file, [&](uint64_t size) {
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

Path fetch_model(const HubRequest& request, Reporter& reporter) {
  const auto model = hub::parse_model_name(request.name);
  if (!model) {
    throw UsageError(fmt::format("\"{}\" is not the name of a Hugging Face model", request.name),
                     "write it as OWNER/NAME, OWNER/NAME@REVISION or OWNER/NAME:TAG");
  }
  const auto cached = request.refresh ? std::nullopt : hub::Snapshot::find(hub::cache_root(), *model);
  if (cached) {
    if (auto file = hub::find_cached_gguf(*cached, *model, request.weights, reporter)) return *file;
    if (model->tag.empty() && !hub::first_missing_file(*cached, request.weights)) return cached->folder();
  }
  if (hub::is_offline()) hub::throw_offline(request, *model, cached);

  hub::Download download(*model, reporter);
  Path path = download.snapshot().folder();
  if (hub::means_gguf(*model, download.listing())) {
    path = download.fetch_gguf(*model, request.weights);
  } else {
    download.require_model_files(request.weights);
    download.fetch_small_files();
    if (request.weights) download.fetch_weights(request);
  }
  // Last, so that an interrupted refresh leaves the revision on the commit that works.
  download.snapshot().record_as(model->revision);
  return path;
}

}  // namespace hotrow
