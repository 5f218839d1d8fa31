#include "scheduler/engine.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/model/documents.h"

namespace hotrow {
namespace {

size_t context_for(const EngineRequest& request, const ModelConfig& config) {
  if (request.context > config.max_context) {
    throw Error(fmt::format("a context of {} is over this model's limit of {}", request.context, config.max_context),
                fmt::format("use -c {} or less", config.max_context));
  }
  return request.context > 0 ? request.context : std::min(request.default_context, config.max_context);
}

}  // namespace

Engine::Engine(const EngineRequest& request, Reporter& reporter)
    : machine_(inspect_machine(request.machine)),
      team_(*machine_.kernels, machine_.threads),
      devices_(request.devices, request.model.exact) {
  ModelRequest model_request = request.model;
  model_request.pack.memory_bytes = machine_.limits.memory() + devices_.vram_budget();
  model_request.keep_pages = devices_.vram_budget() == 0;
  model_ = open_model(
      team_, model_request, [&](const ModelConfig& config) { context_for(request, config); }, reporter);
  tokenizer_ = read_tokenizer(model_);
  decoder_.emplace(model_.config,
                   devices_.load(model_, context_for(request, model_.config), machine_, team_, reporter));
}

}  // namespace hotrow
