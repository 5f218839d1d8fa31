#include "scheduler/split/split_backend.h"

#include <algorithm>

#include "runtime/decoder/decoder.h"
#include "scheduler/observe/watched_steps.h"

namespace hotrow {
namespace {

bool shares_work(const Model& model, const Placement& placement) {
  for (size_t layer = placement.first_gpu_layer; layer < placement.layers.size(); ++layer) {
    const LayerPlacement& placed = placement.layers[layer];
    const auto shared = [&](const ProductSpec& product) { return placed.leaves_rows_of(model.layers[layer], product); };
    const LayerSpec& spec = model.config.specs[layer];
    if ((spec.has_mixer() && !placed.attention_on_gpu) || std::ranges::any_of(spec.products, shared)) return true;
  }
  return false;
}

Placement with_sorted_neurons(Placement placement) {
  for (LayerPlacement& layer : placement.layers) std::ranges::sort(layer.neurons);
  return placement;
}

}  // namespace

SplitBackend::SplitBackend(gpu::Context& context, cpu::Team& team, const Model& model, Placement placement,
                           gpu::PrefillPath prefill)
    : model_(model),
      config_(model.config),
      placement_(with_sorted_neurons(std::move(placement))),
      handovers_(shares_work(model, placement_)),
      graphs_(context.launch_options().graphs),
      cpu_(team, model, placement_.capacity, placement_.largest_batch()),
      gpu_(context, model, placement_, cpu_.cache(), handovers_, std::move(prefill),
           [&team](size_t count, FunctionRef<void(size_t)> task) {
             team.run(count, [&](size_t index, size_t /*thread*/) { task(index); });
           }) {
  record_token();
  cpu_.follow_prices(&placement_);
  if (placement_.moves_experts(config_)) mover_.emplace(model, placement_, gpu_);
  if (streams_weights())
    shuttle_.emplace(cpu_, gpu_, gpu::CacheMemory::visitors_pinned_bytes(cache().layout(), placement_));
}

void SplitBackend::mirror_cache_of(std::span<const size_t> layers) {
  constexpr size_t staged_pages = 8;
  uint64_t pinned_bytes = streams_weights() ? gpu::CacheMemory::visitors_pinned_bytes(cache().layout(), placement_) : 0;
  for (const size_t layer : layers) {
    if (!placement_.layers[layer].attention_on_gpu) continue;
    mirrored_layers_.insert(layer);
    pinned_bytes = std::max(pinned_bytes, staged_pages * cache().layout().layers[layer].page_bytes());
  }
  if (!mirrored_layers_.empty()) shuttle_.emplace(cpu_, gpu_, pinned_bytes);
}

void SplitBackend::record_token() {
  streams_ = false;
  if (replays_graph()) gpu_.record_token([&] { queue_gpu_layers(1); });
}

void SplitBackend::follow_choices(const TokenChoices* choices) {
  cpu_.follow_choices(choices);
  gpu_.follow_choices(choices);
  record_token();
}

void SplitBackend::trace_into(Trace& trace) {
  trace_ = &trace;
  gpu_.start_timing();
}

Traffic SplitBackend::traffic() const {
  Traffic traffic = cpu_.traffic();
  const gpu::ByteCounters read = gpu_.bytes_read();
  traffic.layer_bytes += read.layers;
  traffic.other_bytes += read.others + uncounted_gpu_bytes_;
  traffic.gpu_bytes = read.layers + read.others + uncounted_gpu_bytes_;
  return traffic;
}

void SplitBackend::multiply(const ProductSpec& product) {
  const LayerSpec& spec = config_.specs[product.layer];
  const LayerPlacement& placed = placement_.layers[product.layer];
  const Layer& layer = model_.layers[product.layer];
  // Queueing ahead must not keep the CPU from work that is ready, nor fill the driver's queue, which would block.
  if (owed_experts_ && (product.layer > *owed_experts_ + 1 || gpu_.has_published_experts())) settle_experts();
  if (product.routed && product.to == Port::neurons && placed.leaves_experts_of(layer, spec))
    gpu_.offer_experts(spec.index);
  if (streams_ || product.routed || !placed.leaves_rows_of(layer, product)) {
    gpu_.multiply(product);
  } else {
    multiply_shared(product);
  }
  if (gpu_.awaits_experts_after(product)) add_experts(product);
}

void SplitBackend::multiply_shared(const ProductSpec& product) {
  const size_t layer = product.layer;
  Handover handover;
  await_gpu(layer, [&] { handover = gpu_.await_shared_product(product); });
  traced(product.name, layer, [&] { cpu_.multiply_share(product, handover, placement_.layers[layer].rows[product]); });
  gpu_.finish_shared_product(product);
}

// Behind the gate, the next layer is queued while the GPU is still on its way to this one's router. Then it goes on as
// soon as the CPU's sums are there, and no launch lies between the two.
void SplitBackend::add_experts(const ProductSpec& after) {
  settle_experts();
  if (gpu_.queues_ahead()) {
    owed_experts_ = after.layer;
    gpu_.gate().close();
  } else {
    multiply_experts(after.layer);
  }
  gpu_.add_host_experts(after);
}

void SplitBackend::multiply_experts(size_t layer) {
  ExpertHandover handover;
  traced(waiting, layer, [&] { handover = gpu_.await_experts(layer); });
  traced("experts", layer, [&] {
    cpu_.multiply_experts(layer, handover, [&](size_t expert) { return gpu_.leaves_to_cpu(layer, expert); });
  });
  if (mover_ && !holds_experts_) mover_->observe(layer, handover.choices);
}

void SplitBackend::settle_experts() {
  if (!owed_experts_) return;
  multiply_experts(*owed_experts_);
  owed_experts_.reset();
  gpu_.gate().open();
}

void SplitBackend::add_neurons(size_t layer) {
  const LayerPlacement& placed = placement_.layers[layer];
  if (!placed.leaves_rows_of(model_.layers[layer], config_.specs[layer].down())) return gpu_.add_neurons(layer);
  NeuronHandover handover;
  await_gpu(layer, [&] { handover = gpu_.await_shared_neurons(layer); });
  traced("neurons", layer, [&] { cpu_.multiply_neurons(layer, handover, placed.neurons); });
  gpu_.finish_shared_neurons(layer);
}

void SplitBackend::mix(size_t layer) {
  if (placement_.layers[layer].attention_on_gpu) return gpu_.mix(layer);
  if (visits_gpu(layer)) {
    traced("send the cache", layer, [&] { shuttle_->send(layer); });
    gpu_.mix(layer);
    return shuttle_->queue_return(layer);
  }
  gpu::Device::MixerHandover handover;
  await_gpu(layer, [&] { handover = gpu_.fetch_mixer_inputs(layer); });
  traced(config_.specs[layer].mixer_name(), layer, [&] { cpu_.mix(layer, handover.inputs, handover.outputs); });
  gpu_.finish_host_mixer(layer);
}

// The GPU applies a plain norm in the next product.
void SplitBackend::normalize(size_t layer, Branch branch) {
  if (config_.specs[layer].has_streams()) gpu_.mix_streams(layer, branch);
}

// Their convolution keeps its last inputs with the mixer's state, so they are added where the mixer runs.
void SplitBackend::add_ngrams(size_t layer) {
  if (placement_.layers[layer].attention_on_gpu) return gpu_.add_ngrams(layer);
  RowsView streams;
  await_gpu(layer, [&] { streams = gpu_.fetch_streams(); });
  traced("n-grams", layer, [&] {
    take_residuals(streams, cpu_.batch_tokens());
    cpu_.add_ngrams(layer);
    give_residuals(streams);
  });
  gpu_.finish_host_streams();
}

void SplitBackend::give_residuals(RowsView to) const {
  for (size_t token = 0; token < cpu_.batch_tokens(); ++token) std::ranges::copy(cpu_.residual(token), to[token]);
}

// Those of the last `count` tokens.
void SplitBackend::take_residuals(RowsView from, size_t count) const {
  for (size_t token = cpu_.batch_tokens() - count; token < cpu_.batch_tokens(); ++token)
    std::copy_n(from[token], config_.residual_floats(), cpu_.residual(token).data());
}

void SplitBackend::look_up_ngrams() {
  for (const LayerSpec& layer : config_.specs) {
    if (!layer.has_ngrams() || !placement_.layers[layer.index].attention_on_gpu) continue;
    traced("n-gram rows", layer.index, [&] { cpu_.look_up_ngrams(layer.index, gpu_.ngram_features(layer.index)); });
  }
}

void SplitBackend::queue_gpu_layers(size_t predictions) {
  gpu_.load_batch();
  run_layers(model_, *this, first_gpu_layer(), end_layer(predictions));
  gpu_.end(predictions);
}

void SplitBackend::run_cpu_layers(std::span<const Token> tokens, size_t end) {
  traced("embedding", no_layer, [&] {
    cpu_.embed();
    if (config_.per_layer.size == 0) return;
    cpu_.team().run(tokens.size(), [&](size_t index, size_t /*thread*/) {
      gpu_.set_embedding(index, tokens[index], cpu_.residual(index));
    });
  });
  const auto watch = [&](const CpuStep& step, FunctionRef<void()> work) { traced(step.name, step.layer, work); };
  WatchedSteps watched(cpu_, watch);
  run_layers(model_, trace_ != nullptr ? static_cast<LayerSteps&>(watched) : cpu_, 0, end);
}

void SplitBackend::run_steps(const Batch& batch) {
  const size_t tokens = batch.tokens.size(), predictions = batch.logits.size() / config_.vocabulary;
  run_cpu_layers(batch.tokens, std::min(first_gpu_layer(), end_layer(predictions)));
  const RowsView residuals = gpu_.begin(batch);
  give_residuals(residuals);
  look_up_ngrams();

  if (replays_graph() && tokens == 1 && predictions == 1 && batch.reading == Reading::selected) {
    gpu_.replay_token();
  } else {
    queue_gpu_layers(predictions);
  }
  if (wants_hidden_) gpu_.send_residuals(batch.hidden_tokens());
  await_gpu(no_layer, [&] { gpu_.await_batch(batch.logits); });
  if (streams_) shuttle_->finish_return();
  for (const size_t layer : mirrored_layers_) traced("fetch the cache", layer, [&] { shuttle_->mirror(layer); });
  if (wants_hidden_) {
    take_residuals(residuals, batch.hidden_tokens());
    cpu_.give_hidden_states();
  }
  if (predictions == 0) return;
  if (placement_.head_on_gpu) return cpu_.finish_logits();
  take_residuals(residuals, predictions);
  traced("head", no_layer, [&] { cpu_.predict(); });
}

void SplitBackend::run(const Batch& batch) {
  const size_t most = gpu_.streams(batch) ? placement_.largest_batch() : placement_.max_batch;
  batch.for_each_part(most, config_.vocabulary, [&](const Batch& part) { run_part(part); });
}

void SplitBackend::run_part(const Batch& batch) {
  cpu_.begin(batch);
  streams_ = gpu_.streams(batch);
  wants_hidden_ = !batch.hidden.empty();
  if (shuttle_) shuttle_->start_batch(batch);
  try {
    run_steps(batch);
  } catch (...) {
    if (owed_experts_) gpu_.gate().open();  // or freeing memory would wait for ever
    throw;
  }
  if (trace_ != nullptr) {
    gpu_.for_each_span([&](std::string_view name, size_t layer, double start, double end) {
      trace_->add(Trace::Lane::gpu, name, layer, start, end);
    });
  }

  for (size_t layer = first_gpu_layer(), end = end_layer(batch.logits.size()); layer < end; ++layer) {
    uncounted_gpu_bytes_ += batch.tokens.size() * bytes_in(model_.layers[layer].router);
    const bool mixes = placement_.layers[layer].attention_on_gpu || visits_gpu(layer);
    for (size_t token = 0; mixes && token < batch.tokens.size(); ++token) {
      uncounted_gpu_bytes_ += cache().layout().layers[layer].bytes_seen(batch.place(token).position);
    }
  }
  if (mover_ && !holds_experts_) traced("move experts", no_layer, [&] { mover_->after_batch(batch.tokens.size()); });
}

}  // namespace hotrow
