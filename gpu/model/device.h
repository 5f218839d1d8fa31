#pragma once

#include <optional>

#include "gpu/driver/gate.h"
#include "gpu/model/launcher.h"
#include "gpu/model/stream_timer.h"
#include "runtime/base/function_ref.h"

namespace hotrow::gpu {

// The GPU's part of a placed model. Everything is allocated here, for the worst case. Failures are DriverErrors.
// Steps only queue work, unless they are named await_ or fetch_.
class Device {
 public:
  // With `handovers`, the CPU has a share of some product or mixer in the layers that the GPU leads.
  Device(Context& context, const Model& model, const Placement& placement, const KvCache& cache, bool handovers,
         PrefillPath prefill, Streamer::Parallel parallel);
  Device(const Device&) = delete;

  const PrefillPath& prefill_path() const { return prefill_; }
  // Whether the card computes all of this batch's products, in every layer.
  bool streams(const Batch& batch) const {
    return batch.tokens.size() >= prefill_.streams_from && (!model_.packing || batch.reading == Reading::every_row);
  }
  uint64_t bytes_streamed() const { return tiles_ ? tiles_->bytes_streamed() : 0; }
  // What prefill asks of cuBLASLt, with a batch size for each bucket; and how many of those have a tuned algorithm.
  const std::vector<Gemm>& library_gemms() const { return gemms_; }
  size_t tuned_gemms() const;
  std::vector<TunedGemm> tune(bool exhaustive, Reporter& reporter) {
    return tiles_->tune(gemms_, exhaustive, reporter);
  }

  Context& context() const { return context_; }
  Stream& stream() { return stream_; }
  Weights& weights() { return weights_; }
  void update_views() { weights_.update_views(stream_); }
  // The bytes that kernels have read, as of the last await_batch(). The KV cache and routers are not counted.
  ByteCounters bytes_read() const { return *host_.counters; }

  // A batch starts here, once the cache has begun it. The caller then fills in the residuals, and calls load_batch().
  RowsView begin(const Batch& batch);
  // If the model has per-layer embeddings, the caller also gives each token's own embedding. Any thread may.
  void set_embedding(size_t index, Token token, std::span<const float> embedding);
  // Likewise the features of the n-grams, in each layer that has them and whose mixer is on the GPU.
  RowsView ngram_features(size_t layer) const;
  void load_batch() {
    timed("load the batch", no_layer, [&] { launcher_.load_batch(); });
  }

  // Norms and activations have no step: they are applied as a product reads its input. But streams have to be mixed.
  void mix_streams(size_t layer, Branch branch) {
    timed("streams", layer, [&] { launcher_.mix_streams(layer, branch); });
  }
  void add_ngrams(size_t layer) {
    timed("n-grams", layer, [&] { launcher_.add_ngrams(layer); });
  }
  void route(size_t layer) {
    timed("router", layer, [&] { launcher_.route(layer); });
  }
  void mix(size_t layer) {
    timed(config_.specs[layer].mixer_name(), layer, [&] { launcher_.mix(layer); });
  }
  void multiply(const ProductSpec& product);
  void predict_neurons(size_t layer) {
    timed("predictor", layer, [&] { launcher_.predict_neurons(layer); });
  }
  void add_neurons(size_t layer);

  // A product that the CPU has a share of. The GPU works on its own rows between the two calls.
  Handover await_shared_product(const ProductSpec& product);
  void finish_shared_product(const ProductSpec& product);
  NeuronHandover await_shared_neurons(size_t layer);
  void finish_shared_neurons(size_t layer);

  // The experts that the card lacks, once their layer is routed. In a streamed batch it waits for the router, and may
  // leave the CPU none.
  void offer_experts(size_t layer);
  bool has_published_experts() const { return experts_published_.at(offers_taken_ % 2).query(); }
  ExpertHandover await_experts(size_t layer);
  bool leaves_to_cpu(size_t layer, size_t expert) const;
  bool awaits_experts_after(const ProductSpec& product) const { return launcher_.awaits_host_experts(product); }
  void add_host_experts(const ProductSpec& product);
  // If so, that and what follows may be queued behind the gate, before the CPU has begun.
  bool queues_ahead() const { return gate_.has_value() && launcher_.only_queues(); }
  Gate& gate() { return *gate_; }
  // Why nothing is, though the CPU has experts; or empty.
  const std::string& why_no_gate() const { return why_no_gate_; }

  // A mixer on the CPU, which writes to `outputs`.
  struct MixerHandover {
    RowsView inputs;
    RowsView outputs;
  };
  MixerHandover fetch_mixer_inputs(size_t layer);
  void finish_host_mixer(size_t layer);
  // The streams, for the CPU to change between the two calls.
  RowsView fetch_streams();
  void finish_host_streams();

  // Ends the batch. With the head on the GPU, it computes the logits of the last `predictions` tokens, as far as they
  // fit the mailbox. Otherwise it sends their residuals back to where begin() pointed.
  void end(size_t predictions);
  // Those of the last `count` tokens, to where begin() said.
  void send_residuals(size_t count);
  // Waits for the batch, and delivers the logits if the head is on the GPU.
  void await_batch(std::span<float> logits);

  // Records the steps of one decoded token, from load_batch() to end(), for replay_token() to queue with one call.
  void record_token(FunctionRef<void()> steps);
  void replay_token() {
    timed("the token's graph", no_layer, [&] { graph_->replay(stream_); });
  }

  // Tokens take these choices in place of their own, as they stand at each begin(). Call record_token() again.
  void follow_choices(const TokenChoices* choices);

  // Bytes a second for a plain read of the card's memory.
  double measure_bandwidth();

  // From now on each step is timed by events, which slows it. Record no token after this.
  void start_timing() { timer_.emplace(context_, stream_); }
  // The steps of the batch, after await_batch().
  void for_each_span(StreamTimer::Visit visit) const { timer_->for_each_span(visit); }

 private:
  static constexpr size_t no_layer = SIZE_MAX;

  template <class Queue>
  void timed(std::string_view name, size_t layer, const Queue& queue) {
    if (timer_) return timer_->time(name, layer, queue);
    queue();
  }
  void send_logits(size_t predictions);
  void send_counters() { stream_.copy_to_host(host_.counters, work_.counters, sizeof(ByteCounters)); }
  void set_places(const Batch& batch);
  void prepare_tiles(Streamer::Parallel parallel);
  void prepare_gate();
  void send_sums(const ProductSpec& product, const float* sums);

  Context& context_;
  const Model& model_;
  const ModelConfig& config_;
  const Placement& placement_;
  const KvCache& cache_;
  PrefillPath prefill_;
  Weights weights_;
  DeviceBuffer work_memory_;
  PinnedBuffer mailbox_memory_;
  PinnedBuffer choices_memory_;
  Workspace work_;
  Mailbox host_;
  Mailbox mapped_;
  Stream stream_;
  Event published_;
  std::array<Event, 2> experts_published_;  // a layer's may be recorded before that of the one before is awaited
  size_t offers_ = 0;
  size_t offers_taken_ = 0;
  std::optional<Gate> gate_;
  std::string why_no_gate_;
  std::optional<TiledProducts> tiles_;
  std::optional<StreamedExperts> streamed_experts_;
  std::vector<Gemm> gemms_;
  Launcher launcher_;
  std::optional<Graph> graph_;
  std::optional<StreamTimer> timer_;
  const TokenChoices* choices_ = nullptr;
  size_t tokens_ = 1;
  bool streams_ = false;  // in this batch
};

}  // namespace hotrow::gpu
