#include "gpu/model/device.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "gpu/kernels/transfer.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

template <class Layout, class... Arguments>
Layout laid_over(void* memory, const Arguments&... arguments) {
  Arena arena(memory);
  return Layout(arena, arguments...);
}

}  // namespace

Device::Device(Context& context, const Model& model, const Placement& placement, bool handovers)
    : context_(context),
      config_(model.config),
      placement_(placement),
      weights_(context, model, placement),
      work_memory_(context, workspace_bytes(config_, placement.max_batch), "the activations"),
      mailbox_memory_(context, mailbox_bytes(config_, placement.max_batch, handovers),
                      "hand-overs between the devices"),
      work_(laid_over<Workspace>(work_memory_.device(), config_, placement.max_batch)),
      host_(laid_over<Mailbox>(mailbox_memory_.host(), config_, placement.max_batch, handovers)),
      mapped_(laid_over<Mailbox>(mailbox_memory_.device(), config_, placement.max_batch, handovers)),
      stream_(context),
      published_(context),
      launcher_(context, stream_, model, weights_, work_, mapped_, placement.context) {
  std::memset(mailbox_memory_.host(), 0, mailbox_memory_.size());
  stream_.memset(work_memory_.device(), 0, work_memory_.size());
  update_views();
  stream_.synchronize();
}

RowsView Device::begin(size_t tokens, size_t position, Reading reading) {
  tokens_ = tokens;
  launcher_.set_batch(tokens, reading);
  *host_.position = static_cast<uint32_t>(position);
  for (size_t token = 0; token < tokens; ++token) {
    config_.rope_angles(position + token, host_.angles + token * config_.head_size);
  }
  if (choices_ != nullptr) {
    const Bytes experts = std::as_bytes(choices_->experts());
    std::memcpy(choices_memory_.host(), experts.data(), experts.size());
    std::memcpy(choices_memory_.host(experts.size()), choices_->rows().data(), choices_->rows().size());
  }
  return {host_.residual, padded_length(config_.width)};
}

void Device::multiply(size_t layer, Role role) {
  launcher_.sum_rows(layer, role);
  launcher_.finish_product(layer, role, false);
}

Handover Device::await_shared_product(size_t layer, Role role) {
  launcher_.publish_input(layer, role);
  stream_.record(published_);
  launcher_.sum_rows(layer, role);
  published_.synchronize();
  return {{host_.inputs, config_.inputs(role)},
          {host_.choices, config_.routes(role) ? tokens_ * config_.experts_used : 0},
          host_.sinks,
          {host_.sums, padded_length(config_.outputs(role))}};
}

void Device::finish_shared_product(size_t layer, Role role) {
  const size_t values = tokens_ * config_.uses_per_token(role) * padded_length(config_.outputs(role));
  stream_.copy_to_device(work_.host_sums, host_.sums, values * sizeof(float));
  launcher_.finish_product(layer, role, true);
}

Device::AttentionHandover Device::fetch_qkv() {
  const size_t stride = padded_length(config_.outputs(Role::qkv));
  stream_.copy_to_host(host_.inputs, work_.qkv, tokens_ * stride * sizeof(float));
  stream_.synchronize();
  return {{host_.inputs, stride}, {host_.sums, config_.size(Dim::queries)}};
}

void Device::finish_host_attention() {
  stream_.copy_to_device(work_.attended, host_.sums, tokens_ * config_.size(Dim::queries) * sizeof(float));
}

void Device::end(size_t predictions) {
  const size_t first = tokens_ - predictions, stride = padded_length(config_.width);
  if (!placement_.head_on_gpu) {
    stream_.copy_to_host(host_.residual + first * stride, work_.residual + first * stride,
                         predictions * stride * sizeof(float));
  } else if (predictions > 0) {
    launcher_.predict(first, std::min(predictions, head_queries));
  }
  stream_.copy_to_host(host_.counters, work_.counters, sizeof(ByteCounters));
}

void Device::await_batch(std::span<float> logits) {
  stream_.synchronize();
  while (placement_.head_on_gpu && !logits.empty()) {
    const size_t count = std::min(logits.size(), head_queries * config_.vocabulary);
    std::copy_n(host_.logits, count, logits.data());
    logits = logits.subspan(count);
    if (logits.empty()) return;
    end(logits.size() / config_.vocabulary);
    stream_.synchronize();
  }
}

void Device::record_token(FunctionRef<void()> steps) {
  begin(1, 0, Reading::selected);
  graph_.emplace(stream_, steps);
}

void Device::follow_choices(const TokenChoices* choices) {
  choices_ = choices;
  if (choices == nullptr) return launcher_.set_replay(nullptr, nullptr, nullptr);
  const size_t experts = choices->experts().size_bytes();
  choices_memory_ = PinnedBuffer(context_, experts + choices->rows().size(), "replayed choices");
  launcher_.set_replay(choices, choices_memory_.device<uint8_t>(experts), choices_memory_.device<uint32_t>());
}

double Device::measure_bandwidth() {
  const Bytes memory = weights_.memory().first(std::min(weights_.memory().size(), 4 * GiB));
  Event start(context_, Event::Timing::on), stop(context_, Event::Timing::on);
  double fastest = INFINITY;
  for (int repeat = 0; repeat < 5; ++repeat) {
    stream_.record(start);
    stream_.launch(context_.kernels().read_memory, {8 * static_cast<size_t>(context_.facts().sm_count), block_threads},
                   {memory.data(), memory.size() / 16, work_.position});  // a word that each batch sets anew
    stream_.record(stop);
    stop.synchronize();
    fastest = std::min(fastest, stop.seconds_since(start));
  }
  return static_cast<double>(memory.size()) / fastest;
}

}  // namespace hotrow::gpu
