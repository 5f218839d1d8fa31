#include "scheduler/engine.h"

#include <fmt/core.h>

#include <algorithm>

#include "cpu/device.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"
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

uint64_t cache_bytes(const ModelConfig& config, size_t context) {
  return config.layers * cpu::CachedAttention::layer_cache_bytes(config, context);
}

// Larger batches unpack the weights less often, but activations should stay small beside the model.
size_t batch_size_for(const Model& model, size_t context) {
  const size_t affordable = model.file_bytes() / 20 / cpu::Device::activation_bytes(model.config, 1);
  return std::min(context, std::clamp<size_t>(affordable, 128, 512));
}

Model load_model(const EngineRequest& request, const Machine& machine, cpu::Team& team, Reporter& reporter) {
  ModelRequest model_request = request.model;
  model_request.pack.memory_bytes = machine.limits.memory();
  const auto check = [&](const ModelConfig& config) {
    const uint64_t bytes = cache_bytes(config, context_for(request, config));
    if (bytes <= machine.limits.memory()) return;
    throw Error(fmt::format("the KV cache would take {}, and this process may use {}", format_bytes(bytes),
                            format_bytes(machine.limits.memory())),
                "lower -c");
  };
  return open_model(team, model_request, check, reporter);
}

std::unique_ptr<Backend> make_backend(const EngineRequest& request, const Model& model, cpu::Team& team) {
  const size_t context = context_for(request, model.config);
  return std::make_unique<cpu::Device>(team, model, context, batch_size_for(model, context));
}

std::string describe_model(const Model& model) {
  const ModelConfig& config = model.config;
  const auto parameters = static_cast<double>(config.parameters());
  const std::string size =
      parameters < 1e9 ? fmt::format("{:.3g}M", parameters / 1e6) : fmt::format("{:.3g}B", parameters / 1e9);
  const std::string experts =
      config.has_router() ? fmt::format(", {} of {} experts", config.experts_used, config.experts) : "";
  return fmt::format("{} ({}, {} parameters, {} layers{})", model.name, config.architecture->name, size, config.layers,
                     experts);
}

std::string describe_quality(const Model& model) {
  if (!model.packing) return "exact: the source weights, nothing skipped";
  return fmt::format(
      "KL {:.4f} from the source, measured when packed; {:.2f} bits read and {:.2f} stored for each weight",
      model.packing->kl, model.packing->bits_read_per_weight, model.bits_stored_per_weight());
}

}  // namespace

Engine::Engine(const EngineRequest& request, Reporter& reporter)
    : machine_(inspect_machine(request.machine)),
      team_(std::make_unique<cpu::Team>(*machine_.kernels, machine_.threads)),
      model_(load_model(request, machine_, *team_, reporter)),
      tokenizer_(read_tokenizer(model_)),
      backend_(make_backend(request, model_, *team_)),
      decoder_(model_.config, *backend_) {}

std::vector<ReportLine> Engine::report() const {
  const ModelConfig& config = model_.config;
  const uint64_t cache = cache_bytes(config, backend_->context());
  const uint64_t activations = cpu::Device::activation_bytes(config, backend_->max_batch());
  std::vector<ReportLine> lines = {
      {"model", describe_model(model_)},
      {"quality", describe_quality(model_)},
      {"cpu", fmt::format("{}: {} ({}), {} threads ({})", machine_.topology.name, machine_.kernels->description,
                          machine_.kernels_reason, machine_.threads, machine_.threads_reason)},
      {"kernels", model_.packing
                      ? "cpu: sparse int8 gather to decode, int8 GEMM to prefill, two-pass head, f16 KV cache"
                      : "cpu: dense float products, f16 KV cache"},
      {"memory", fmt::format("{} of weights mapped, {} of KV cache for {} tokens, {} of activations",
                             format_bytes(model_.file_bytes()), format_bytes(cache), backend_->context(),
                             format_bytes(activations))}};
  if (model_.file_bytes() + cache + activations > machine_.limits.memory()) {
    lines.push_back(
        {"notice", fmt::format("that is over the {} that this process may use, so weights will be read from "
                               "disk again and again; a lower --bits or -c would help",
                               format_bytes(machine_.limits.memory()))});
  }
  return lines;
}

}  // namespace hotrow
