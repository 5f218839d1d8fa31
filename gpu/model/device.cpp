#include "gpu/model/device.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "gpu/driver/bandwidth.h"
#include "gpu/driver/error.h"

namespace hotrow::gpu {

namespace {

PositionRange positions_of(const Batch& batch) {
  if (batch.tokens.size() == 1) return {};  // as in the graph, which serves any position
  PositionRange range{.lowest = SIZE_MAX, .highest = 0};
  for (size_t token = 0; token < batch.tokens.size(); ++token) {
    range.lowest = std::min<size_t>(range.lowest, batch.place(token).position);
    range.highest = std::max<size_t>(range.highest, batch.place(token).position);
  }
  return range;
}

}  // namespace

Device::Device(Context& context, const Model& model, const Placement& placement, const KvCache& cache, bool handovers,
               PrefillPath prefill, Streamer::Parallel parallel)
    : context_(context),
      model_(model),
      config_(model.config),
      placement_(placement),
      cache_(cache),
      prefill_(std::move(prefill)),
      weights_(context, model, placement, cache, prefill_.streams()),
      work_memory_(context, workspace_bytes(model, placement.max_batch, placement.streamed_batch), "the activations"),
      mailbox_memory_(context, mailbox_bytes(model, placement, handovers || prefill_.streams()),
                      "hand-overs between the devices"),
      work_(laid_over<Workspace>(work_memory_.device(), model, placement.max_batch, placement.largest_batch())),
      host_(laid_over<Mailbox>(mailbox_memory_.host(), model, placement, handovers || prefill_.streams())),
      mapped_(laid_over<Mailbox>(mailbox_memory_.device(), model, placement, handovers || prefill_.streams())),
      stream_(context),
      published_(context),
      experts_published_{Event(context), Event(context)},
      launcher_(context, stream_, model, weights_, work_, mapped_) {
  std::memset(mailbox_memory_.host(), 0, mailbox_memory_.size());
  stream_.memset(work_memory_.device(), 0, work_memory_.size());
  update_views();
  stream_.synchronize();
  if (prefill_.library || prefill_.streams()) prepare_tiles(std::move(parallel));
  const auto leaves_experts = [&](const LayerSpec& spec) {
    return placement.layers[spec.index].leaves_experts_of(model.layers[spec.index], spec);
  };
  if (std::ranges::any_of(std::span(config_.specs).subspan(placement.first_gpu_layer), leaves_experts)) prepare_gate();
}

void Device::prepare_gate() {
  if (!context_.launch_options().queue_ahead) {
    why_no_gate_ = "--no-queue-ahead";
    return;
  }
  why_no_gate_ = gate_.emplace(context_, stream_).find_obstacle().value_or("");
  if (!why_no_gate_.empty()) gate_.reset();
}

// Asks the library for every product now, so that none can turn out to be missing later.
void Device::prepare_tiles(Streamer::Parallel parallel) {
  tiles_.emplace(context_, stream_, prefill_, TiledProducts::limits_for(model_, placement_.largest_batch()),
                 std::move(parallel));
  launcher_.set_tiles(&*tiles_, host_.expert_counts);
  std::set<Gemm> gemms;
  try {
    for (const bool streams : {false, true}) {
      const size_t most = streams ? placement_.largest_batch() : placement_.max_batch;
      for (size_t bucket = prefill_.least_tokens; prefill_.library && bucket < 2 * most; bucket *= 2) {
        const size_t tokens = std::min(bucket, most);
        if (streams ? tokens < prefill_.streams_from : bucket / 2 + 1 >= prefill_.streams_from) continue;
        for (const Gemm& gemm : launcher_.library_gemms(streams ? 0 : placement_.first_gpu_layer, tokens, streams))
          gemms.insert(gemm);
      }
    }
  } catch (const DriverError& error) {
    if (prefill_.forced || error.code() != code::not_supported) throw;
    launcher_.set_tiles(nullptr, nullptr);
    tiles_.reset();
    prefill_ = {.reason = error.what()};
    return;
  }
  gemms_.assign(gemms.begin(), gemms.end());
  if (prefill_.streams() && config_.has_router())
    streamed_experts_.emplace(context_, stream_, model_, placement_, weights_, *tiles_);
}

size_t Device::tuned_gemms() const {
  return static_cast<size_t>(
      std::count_if(gemms_.begin(), gemms_.end(), [&](const Gemm& gemm) { return tiles_->is_tuned(gemm); }));
}

void Device::set_places(const Batch& batch) {
  const size_t block = config_.max_over_layers(
      [](const LayerSpec& layer) { return layer.attention().indexer.heads > 0 ? layer.attention().indexer.block : 0; });
  for (size_t token = 0; token < tokens_; ++token) {
    const Place place = batch.place(token);
    const bool long_rope = cache_.sequence(place.sequence).has_long_rope();
    host_.places[token] = place;
    config_.rope_angles(place.position, long_rope, host_.angles + token * config_.angle_count());
    if (block > 0 && (place.position + 1) % block == 0)
      config_.rope_angles(place.position + 1 - block, long_rope, host_.block_angles + token * config_.angle_count());
  }
}

RowsView Device::begin(const Batch& batch) {
  tokens_ = batch.tokens.size();
  streams_ = streams(batch);
  if (timer_) timer_->start_batch();
  launcher_.set_batch(tokens_, batch.reading, streams_, schedule_states(cache_.state_updates(), host_.state_runs),
                      positions_of(batch));
  set_places(batch);
  weights_.cache().begin(batch, stream_);
  if (choices_ != nullptr) {
    const Bytes experts = std::as_bytes(choices_->experts());
    std::memcpy(choices_memory_.host(), experts.data(), experts.size());
    std::memcpy(choices_memory_.host(experts.size()), choices_->rows().data(), choices_->rows().size());
  }
  return {host_.residual, residual_stride(config_)};
}

RowsView Device::ngram_features(size_t layer) const {
  return {host_.ngram_features + tokens_ * earlier_ngram_features(config_, layer),
          config_.specs[layer].ngrams.features()};
}

void Device::set_embedding(size_t index, Token token, std::span<const float> embedding) {
  const DenseMatrix& table = model_.per_layer_table;
  std::ranges::copy(embedding, host_.embeddings + index * config_.width);
  const std::span row(host_.table_rows + index * table.inputs, table.inputs);
  read_weights(table, static_cast<size_t>(token), 0, row.size(), row.data());
  const float scale = model_.per_layer_table_scale();
  for (float& value : row) value *= scale;
}

void Device::multiply(const ProductSpec& product) {
  timed(product.name, product.layer, [&] {
    launcher_.sum_rows(product);
    launcher_.finish_product(product, false);
  });
}

Handover Device::await_shared_product(const ProductSpec& product) {
  timed("send the input", product.layer, [&] { launcher_.publish_input(product); });
  stream_.record(published_);
  timed(product.name, product.layer, [&] { launcher_.sum_rows(product); });
  published_.synchronize();
  return {.inputs = {host_.inputs, product.inputs}, .sinks = host_.sinks, .sums = {host_.sums, output_stride(product)}};
}

void Device::send_sums(const ProductSpec& product, const float* sums) {
  if (launcher_.reads_share_in_place(product)) return;
  stream_.copy_to_device(work_.host_sums, sums, tokens_ * output_stride(product) * sizeof(float));
}

void Device::finish_shared_product(const ProductSpec& product) {
  timed("add the CPU's share", product.layer, [&] {
    send_sums(product, host_.sums);
    launcher_.finish_product(product, true);
  });
}

void Device::offer_experts(size_t layer) {
  if (streams_) {
    launcher_.stream_experts(*streamed_experts_);
    streamed_experts_->send_ahead(layer, tokens_);
    if (!streamed_experts_->share_out(layer, tokens_, launcher_.await_expert_counts(layer))) return;
  }
  timed("send the input", layer, [&] { launcher_.publish_experts(layer); });
  stream_.record(experts_published_.at(offers_ % 2));
  ++offers_;
}

ExpertHandover Device::await_experts(size_t layer) {
  experts_published_.at(offers_taken_ % 2).synchronize();
  ++offers_taken_;
  const LayerSpec& spec = config_.specs[layer];
  return {.inputs = {host_.expert_inputs, spec.gate_up().inputs},
          .choices = {host_.choices, tokens_ * spec.router().used},
          .sinks = host_.sinks,
          .sums = {host_.expert_sums, output_stride(spec.down())}};
}

bool Device::leaves_to_cpu(size_t layer, size_t expert) const {
  if (streams_) return streamed_experts_->is_on_cpu(expert);
  return !placement_.layers[layer].is_resident(config_.specs[layer], expert);
}

void Device::add_host_experts(const ProductSpec& product) {
  timed("add the CPU's experts", product.layer, [&] {
    send_sums(config_.specs[product.layer].down(), host_.expert_sums);
    launcher_.add_host_experts(product);
  });
}

void Device::add_neurons(size_t layer) {
  timed("neurons", layer, [&] {
    launcher_.sum_neurons(layer);
    launcher_.finish_neurons(layer, false);
  });
}

NeuronHandover Device::await_shared_neurons(size_t layer) {
  const LayerSpec& spec = config_.specs[layer];
  const ProductSpec& gate_up = spec.gate_up();
  NeuronHandover handover{.inputs = {host_.inputs, spec.width},
                          .choices = {host_.choices, gate_up.routed ? tokens_ * gate_up.uses_per_token : 0},
                          .sums = {host_.sums, output_stride(spec.down())}};
  timed("send the input", layer, [&] {
    launcher_.publish_input(gate_up);
    float* scores = host_.scores;
    for (size_t ffn = 0; ffn < spec.ffns.size(); ++ffn) {
      const size_t neurons = spec.ffns[ffn].neurons, count = tokens_ * spec.down(ffn).uses_per_token * neurons;
      stream_.copy_to_host(scores, work_.neuron_sums[ffn], count * sizeof(float));
      handover.scores[ffn] = {scores, neurons};
      scores += count;
    }
  });
  stream_.record(published_);
  timed("neurons", layer, [&] { launcher_.sum_neurons(layer); });
  published_.synchronize();
  return handover;
}

void Device::finish_shared_neurons(size_t layer) {
  timed("add the CPU's share", layer, [&] {
    send_sums(config_.specs[layer].products.back(), host_.sums);
    launcher_.finish_neurons(layer, true);
  });
}

Device::MixerHandover Device::fetch_mixer_inputs(size_t layer) {
  const LayerSpec& spec = config_.specs[layer];
  const size_t stride = output_stride(spec.mixer_input());
  timed("send the input", no_layer,
        [&] { stream_.copy_to_host(host_.inputs, work_.qkv, tokens_ * stride * sizeof(float)); });
  stream_.synchronize();
  // The CPU wants room in each row for values that come from the keys.
  const RowsView inputs{host_.inputs, std::max(stride, spec.mixer_input_floats())};
  for (size_t token = tokens_ - 1; inputs.stride > stride && token > 0; --token) {
    std::memmove(inputs[token], host_.inputs + token * stride, stride * sizeof(float));
  }
  return {.inputs = inputs, .outputs = {host_.sums, spec.mixer_output().inputs}};
}

void Device::finish_host_mixer(size_t layer) {
  const size_t values = tokens_ * config_.specs[layer].mixer_output().inputs;
  timed("take the CPU's mixer output", no_layer,
        [&] { stream_.copy_to_device(work_.attended, host_.sums, values * sizeof(float)); });
}

void Device::send_residuals(size_t count) {
  const size_t stride = residual_stride(config_), first = (tokens_ - count) * stride;
  const float* residuals = config_.streams.count > 1 ? work_.streams : work_.residual;
  launcher_.settle_streams();
  stream_.copy_to_host(host_.residual + first, residuals + first, count * stride * sizeof(float));
}

RowsView Device::fetch_streams() {
  timed("send the residual", no_layer, [&] { send_residuals(tokens_); });
  stream_.synchronize();
  return {host_.residual, residual_stride(config_)};
}

void Device::finish_host_streams() {
  const size_t bytes = tokens_ * residual_stride(config_) * sizeof(float);
  timed("take the CPU's residual", no_layer, [&] { stream_.copy_to_device(work_.streams, host_.residual, bytes); });
}

void Device::end(size_t predictions) {
  timed(placement_.head_on_gpu ? "head" : "send the residual", no_layer, [&] {
    if (predictions > 0 && !placement_.head_on_gpu) send_residuals(predictions);
    if (predictions > 0 && placement_.head_on_gpu) {
      if (config_.streams.count > 1) launcher_.mix_streams_for_head();
      send_logits(predictions);
    }
    send_counters();
  });
}

// Of as many of the last `predictions` tokens as fit the mailbox.
void Device::send_logits(size_t predictions) {
  const size_t count = std::min(predictions, head_queries);
  launcher_.predict(tokens_ - predictions, count);
  if (!model_.has_packed_head())
    stream_.copy_to_host(host_.logits, work_.coarse_logits, count * config_.vocabulary * sizeof(float));
}

void Device::await_batch(std::span<float> logits) {
  stream_.synchronize();
  while (placement_.head_on_gpu && !logits.empty()) {
    const size_t count = std::min(logits.size(), head_queries * config_.vocabulary);
    std::copy_n(host_.logits, count, logits.data());
    logits = logits.subspan(count);
    if (logits.empty()) return;
    timed("head", no_layer, [&] {
      send_logits(logits.size() / config_.vocabulary);
      send_counters();
    });
    stream_.synchronize();
  }
}

void Device::record_token(FunctionRef<void()> steps) {
  tokens_ = 1;
  launcher_.set_batch(tokens_, Reading::selected, false);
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
  return read_bandwidth(context_, stream_, memory, work_.spare_word);
}

}  // namespace hotrow::gpu
