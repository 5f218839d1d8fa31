#include "scheduler/model_source.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/base/gguf_header.h"
#include "runtime/base/mapped_file.h"
#include "runtime/base/units.h"
#include "runtime/files/gguf_model.h"
#include "runtime/files/model_folder.h"
#include "runtime/files/packed_file.h"
#include "runtime/hub/hub.h"
#include "runtime/model/documents.h"
#include "scheduler/pack_cache.h"

namespace hotrow {
namespace {

// A path that exists wins over a Hub name. So does one that looks like a mistyped path.
Path locate(const HubRequest& hub, Reporter& reporter) {
  Path path = hub.name;
  if (exists(path)) return path.extension() == ".safetensors" ? absolute(path).parent_path() : path;
  if (is_hub_name(hub.name) && path.extension() != ".hotrow" &&
      (path.extension() != ".gguf" || hub.name.find(':') != std::string::npos))
    return fetch_model(hub, reporter);
  throw Error(fmt::format("the model {} does not exist", hub.name),
              "give a Hugging Face model folder, a GGUF or .hotrow file, or a Hub name such as OWNER/NAME");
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

}  // namespace

Model open_model(cpu::Team& team, const ModelRequest& request, FunctionRef<void(const ModelConfig&)> check,
                 Reporter& reporter) {
  const auto before_weights = [&](const Path& folder, uint64_t weight_bytes) {
    const Model documents = open_folder_documents(folder);
    const ModelConfig config = read_config(documents);
    read_tokenizer(documents);
    check(config);
    if (request.exact) return;
    const PackEstimate estimate = estimate_pack(team, config, request.pack);
    reporter.note(fmt::format("after a download of {}, {}", format_bytes(weight_bytes), describe(estimate)));
  };
  const Path path = locate({request.model, true, request.refresh, before_weights}, reporter);
  const bool gguf = is_gguf_file(path);
  if (!gguf && !request.activation.empty()) {
    throw UsageError("--activation is for GGUF files, which do not record theirs",
                     "leave it out: config.json has hidden_act");
  }
  Model model = gguf                 ? open_gguf_model(path, request.activation)
                : is_directory(path) ? open_model_folder(path)
                                     : open_packed_file(path, request, team.threads());
  check(model.config);
  if (model.packing) return model;
  const bool packs = !request.exact && (!gguf || request.must_pack || request.pack.max_kl || request.pack.bits);
  model.exact = request.exact || packs;
  if (!packs) return model;
  if (model.largest_rank() > 0) {
    throw Error(fmt::format("{} is a PowerInfer file, which is sparse already and cannot be packed", path.string()),
                "run it as it is, without --max-kl or --bits; or pack the model's Hugging Face folder");
  }
  model.release_pages();  // reading its norms mapped whole huge pages around them
  return open_packed_model(request.pack_target.empty() ? cached_pack(team, model, request, reporter)
                                                       : pack_to(team, model, request, reporter));
}

Path locate_without_weights(const ModelRequest& request, Reporter& reporter) {
  return locate({request.model, false, request.refresh}, reporter);
}

Tokenizer open_tokenizer(const ModelRequest& request, Reporter& reporter) {
  const Path path = locate_without_weights(request, reporter);
  if (is_directory(path)) return read_tokenizer(open_folder_documents(path));
  if (is_gguf_file(path)) return read_tokenizer(open_gguf_documents(path), reporter);
  const Container container(path);
  container.verify(1, false);
  return read_tokenizer(open_packed_documents(container));
}

}  // namespace hotrow
