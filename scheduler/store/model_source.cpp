#include "scheduler/store/model_source.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/base/mapped_file.h"
#include "runtime/formats/gguf_header.h"
#include "runtime/hub/damage.h"
#include "runtime/loading/gguf_model.h"
#include "runtime/loading/model_folder.h"
#include "runtime/loading/mtp_head.h"
#include "runtime/loading/packed_file.h"
#include "runtime/model/documents.h"
#include "scheduler/store/model_locator.h"
#include "scheduler/store/pack_by_name.h"
#include "scheduler/store/pack_check.h"

namespace hotrow {
namespace {

bool is_gguf_file(const Path& path) { return !is_directory(path) && is_gguf(MappedFile(path).bytes()); }

Model open_packed_file(const Path& path, const ModelRequest& request, size_t threads) {
  const Container container(path);
  require_use_for_pack(path, request);
  check_pack(container, request, threads);
  Model model = open_packed_model(container);
  if (request.pack.max_kl && model.packing->kl > *request.pack.max_kl) {
    throw Error(fmt::format("{} was packed to KL {:.4f}, which is over --max-kl {}", path.string(), model.packing->kl,
                            *request.pack.max_kl),
                "give the model's folder or Hub name, to pack it to that budget");
  }
  return model;
}

Model open_source_or_pack(const Path& path, const ModelRequest& request, size_t threads) {
  if (is_gguf_file(path))
    return (request.may_be_head ? open_gguf_model_or_head : open_gguf_model)(path, request.activation);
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
  const auto check_config = [&](const ModelConfig& config) {
    if (config.is_assistant() && !request.may_be_head) refuse_head_as_model(request.model);
    check(config);
  };
  Locator locator(request, team.threads(), reporter, [&](const Path& folder) -> std::optional<PackEstimate> {
    const Model documents = open_folder_documents(folder);
    const ModelConfig config = read_config(documents);
    read_tokenizer(documents);
    check_config(config);
    if (request.exact || config.is_assistant()) return std::nullopt;
    return estimate_pack(team, config, request.pack);
  });
  const auto open = [&] {
    const Locator::Found found = locator.locate(!request.exact && request.pack_target.empty());
    Model model =
        found.pack ? open_packed_model(*found.pack) : open_source_or_pack(found.source, request, team.threads());
    check_config(model.config);
    if (model.packing) return model;
    // An assistant cannot run alone, so nothing could calibrate it.
    const bool packs = request.will_pack(model.documents.contains(gguf_document)) && !model.config.is_assistant();
    model.exact = request.exact || packs;
    if (packs) {
      Model packed = open_packed_model(find_or_make_pack(team, model, request, locator.work(), reporter));
      copy_extra_documents(model, packed);
      return packed;
    }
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
