#include "scheduler/model_source.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/base/gguf_header.h"
#include "runtime/base/mapped_file.h"
#include "runtime/files/gguf_model.h"
#include "runtime/files/model_folder.h"
#include "runtime/files/packed_file.h"
#include "runtime/hub/damage.h"
#include "runtime/hub/hub.h"
#include "runtime/model/documents.h"
#include "scheduler/long_work.h"
#include "scheduler/pack_by_name.h"

namespace hotrow {
namespace {

// A path that exists wins over a Hub name. So does one that looks like a mistyped path.
bool means_hub(const std::string& name) {
  const Path path = name;
  return !exists(path) && is_hub_name(name) && path.extension() != ".hotrow" &&
         (path.extension() != ".gguf" || name.find(':') != std::string::npos);
}

Path source_path(const Path& given) {
  return given.extension() == ".safetensors" ? absolute(given).parent_path() : given;
}

bool is_gguf_file(const Path& path) { return !is_directory(path) && is_gguf(MappedFile(path).bytes()); }

Model open_packed_file(const Path& path, const ModelRequest& request, size_t threads) {
  const Container container(path);
  if (request.exact || request.pack.bits || !request.pack_target.empty()) {
    throw Error(fmt::format("{} is already packed, and {} needs the source weights", path.string(),
                            request.exact ? "an exact run" : "packing"),
                "give the model's folder or Hub name instead");
  }
  container.verify(threads, request.keep_pages);
  Model model = open_packed_model(container);
  if (request.pack.max_kl && model.packing->kl > *request.pack.max_kl) {
    throw Error(fmt::format("{} was packed to KL {:.4f}, which is over --max-kl {}", path.string(), model.packing->kl,
                            *request.pack.max_kl),
                "give the model's folder or Hub name, to pack it to that budget");
  }
  return model;
}

bool will_pack(const ModelRequest& request, bool gguf) {
  return !request.exact && (!gguf || request.must_pack || request.pack.max_kl || request.pack.bits);
}

// Takes what -m gave to a source on this machine, or to a ready pack if the source is gone.
class Locator {
 public:
  struct Found {
    Path source;  // if there is no pack
    std::optional<Container> pack;
  };
  // Sees a folder's documents before its weights are downloaded. Returns its pack's estimate, if it will be packed.
  using Examine = std::function<std::optional<PackEstimate>(const Path& folder)>;

  // Without `examine`, no weights are needed.
  Locator(const ModelRequest& request, size_t threads, Reporter& reporter, Examine examine = {})
      : request_(request),
        threads_(threads),
        reporter_(reporter),
        examine_(std::move(examine)),
        work_(request, reporter) {}

  LongWork& work() { return work_; }

  Found locate(bool takes_pack) {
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

 private:
  Found without_source(Container pack) {
    reporter_.note(fmt::format("{} is not whole on this machine; using its pack, {}", request_.model,
                               pack.file()->path().string()));
    return {.pack = std::move(pack)};
  }

  std::optional<Container> pack_of(std::optional<uint64_t> fingerprint) {
    return find_pack(fingerprint, request_, threads_, reporter_);
  }

  // A snapshot's path holds its commit, so it identifies the source even where the name was never recorded.
  std::optional<Container> pack_of_snapshot(const Path& folder) {
    const std::optional<uint64_t> fingerprint = last_fingerprint(folder);
    std::optional<Container> pack = pack_of(fingerprint);
    if (pack) remember_hub_name(request_.model, *fingerprint);
    return pack;
  }

  Found locate_on_hub(bool takes_pack) {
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
      if (trusts_snapshot && !download.is_gguf()) pack = pack_of_snapshot(download.folder);
      if (pack) return false;
      work_.before_download(download, estimate_pack_after(download));
      return true;
    };
    hub.on_rate = [&](double bytes_per_second) { work_.on_download_rate(bytes_per_second); };
    const Path path = download_model(hub, reporter_);
    return pack ? without_source(std::move(*pack)) : Found{path};
  }

  std::optional<PackEstimate> estimate_pack_after(const HubDownload& download) const {
    if (!examine_) return std::nullopt;
    if (!download.is_gguf()) return examine_(download.folder);
    if (!will_pack(request_, true)) return std::nullopt;
    return estimate_gguf_pack(download, request_.pack);
  }

  const ModelRequest& request_;
  size_t threads_;
  Reporter& reporter_;
  Examine examine_;
  LongWork work_;
};

Model open_source_or_pack(const Path& path, const ModelRequest& request, size_t threads) {
  if (is_gguf_file(path)) return open_gguf_model(path, request.activation);
  if (!request.activation.empty()) {
    throw UsageError("--activation is for GGUF files, which do not record theirs",
                     "leave it out: config.json has hidden_act");
  }
  return is_directory(path) ? open_model_folder(path) : open_packed_file(path, request, threads);
}

// A pack would keep the damage for good, so the downloaded weights are read again even if they were sound before.
std::optional<Path> find_damaged_weights(const Model& source, Reporter& reporter) {
  for (const auto& file : source.files) {
    const Path& path = file->path();
    if (!source.documents.contains(path.filename().native()) && hub::is_damaged(path, reporter, true)) return path;
  }
  return std::nullopt;
}

class DamagedDownload : public Error {
 public:
  explicit DamagedDownload(const Path& path)
      : Error(fmt::format("{} is damaged: it does not match its checksum", path.string()),
              "give the model's Hub name, which downloads that file again; if it recurs, check the disk") {}
};

Container find_or_make_pack(cpu::Team& team, const Model& source, ModelRequest request, LongWork& work,
                            Reporter& reporter) {
  if (source.largest_rank() > 0) {
    throw Error(
        fmt::format("{} is a PowerInfer file, which is sparse already and cannot be packed", source.path.string()),
        "run it as it is, without --max-kl or --bits; or pack the model's Hugging Face folder");
  }
  source.release_pages();  // reading its norms mapped whole huge pages around them
  const uint64_t fingerprint = source_fingerprint(team, source, reporter);
  std::optional<Container> pack;
  if (request.pack_target.empty()) {
    pack = open_ready_pack(cached_pack_path(source, fingerprint, request), &source, request, team.threads(), reporter);
  }
  if (!pack) {
    if (const auto damaged = find_damaged_weights(source, reporter)) throw DamagedDownload(*damaged);
    request.pack.before_work = [&](const PackEstimate& estimate) {
      work.before_pack(estimate, source.documents.contains(gguf_document));
    };
    pack = make_pack(team, source, fingerprint, request, reporter);
  }
  if (means_hub(request.model)) remember_hub_name(request.model, fingerprint);
  return std::move(*pack);
}

}  // namespace

Model open_model(cpu::Team& team, const ModelRequest& request, FunctionRef<void(const ModelConfig&)> check,
                 Reporter& reporter) {
  Locator locator(request, team.threads(), reporter, [&](const Path& folder) -> std::optional<PackEstimate> {
    const Model documents = open_folder_documents(folder);
    const ModelConfig config = read_config(documents);
    read_tokenizer(documents);
    check(config);
    if (request.exact) return std::nullopt;
    return estimate_pack(team, config, request.pack);
  });
  const auto open = [&] {
    const Locator::Found found = locator.locate(!request.exact && request.pack_target.empty());
    Model model =
        found.pack ? open_packed_model(*found.pack) : open_source_or_pack(found.source, request, team.threads());
    check(model.config);
    if (model.packing) return model;
    const bool packs = will_pack(request, model.documents.contains(gguf_document));
    model.exact = request.exact || packs;
    if (packs) return open_packed_model(find_or_make_pack(team, model, request, locator.work(), reporter));
    refresh_fingerprint(team, model, reporter);
    return model;
  };
  try {
    return open();
  } catch (const DamagedDownload&) {
    if (!means_hub(request.model)) throw;
    return open();  // the cache now knows of the damage, so that file is downloaded again
  }
}

bool has_source(const ModelRequest& request, Reporter& reporter) {
  if (means_hub(request.model)) return find_cached_model({request.model}, reporter).state == CachedModel::State::sound;
  return !has_lost_weights(source_path(request.model));
}

Path locate_without_weights(const ModelRequest& request, Reporter& reporter) {
  return Locator(request, 1, reporter).locate(false).source;
}

Tokenizer open_tokenizer(const ModelRequest& request, Reporter& reporter) {
  const auto [path, pack] = Locator(request, 1, reporter).locate(true);
  if (pack) return read_tokenizer(open_packed_documents(*pack));
  if (is_directory(path)) return read_tokenizer(open_folder_documents(path));
  if (is_gguf_file(path)) return read_tokenizer(open_gguf_documents(path), reporter);
  const Container container(path);
  container.verify(1, false);
  return read_tokenizer(open_packed_documents(container));
}

}  // namespace hotrow
