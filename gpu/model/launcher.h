#pragma once

#include <optional>
#include <string>

#include "gpu/kernels/attention.h"
#include "gpu/kernels/branch.h"
#include "gpu/kernels/convolution.h"
#include "gpu/kernels/indexer.h"
#include "gpu/kernels/norms.h"
#include "gpu/kernels/streams.h"
#include "gpu/model/state_runs.h"
#include "gpu/model/streamed_experts.h"
#include "gpu/model/weights.h"
#include "gpu/model/workspace.h"
#include "gpu/prefill/tiled_products.h"
#include "predictor/placement/replay.h"
#include "runtime/decoder/backend.h"

namespace hotrow::gpu {

// Without tensor cores, reading stored rows again for each of so many tokens beats a GEMM whose tile is nearly empty.
constexpr size_t most_dot_tokens = 8;

// The lowest and the highest of a batch's positions, or bounds on them.
struct PositionRange {
  size_t lowest = 0;
  size_t highest = SIZE_MAX / 2;
};

// Why the kernels cannot run this model, if they cannot.
std::optional<std::string> missing_kernel(const Model& model);

// Turns each step of a batch into kernel launches. For one token it only queues, so that can be recorded in a graph.
// The products are in packed_launches.cpp, stored_launches.cpp and tiled_launches.cpp, and the mixers in
// attention_launches.cpp, indexer_launches.cpp and recurrent_launches.cpp. stream_launches.cpp has residual streams,
// and expert_launches.cpp the router and the experts that the card lacks.
class Launcher {
 public:
  // `mailbox` holds device addresses.
  Launcher(const Context& context, Stream& stream, const Model& model, const Weights& weights, const Workspace& work,
           const Mailbox& mailbox);

  // Long batches then go through `tiles`, unless that is null. `expert_counts` is pinned, and has room for a layer's.
  void set_tiles(TiledProducts* tiles, uint32_t* expert_counts) {
    tiles_ = tiles;
    expert_counts_ = expert_counts;
  }
  // With `streams`, the card computes every row, and those that it lacks are sent along.
  void set_batch(size_t tokens, Reading reading, bool streams, StateSchedule schedule = {},
                 PositionRange positions = {});
  // What such a prefill would ask of cuBLASLt. It replaces the batch.
  std::vector<Gemm> library_gemms(size_t first_layer, size_t tokens, bool streams);
  // The pointers are the card's view of a copy of `choices`. Nulls end the replay.
  void set_replay(const TokenChoices* choices, const uint8_t* rows, const uint32_t* experts);

  void load_batch();
  // With residual streams: the input of a branch, or of the head.
  void mix_streams(size_t layer, Branch branch);
  void mix_streams_for_head();
  // Adds the last branch to the streams, for the host to read them.
  void settle_streams();
  void add_ngrams(size_t layer);
  void publish_input(const ProductSpec& product) { publish_input(product, mailbox_.inputs); }
  void sum_rows(const ProductSpec& product);
  // Whether the CPU's share is so small that the card reads it from the mailbox. Otherwise the caller copies it first.
  bool reads_share_in_place(const ProductSpec& product) const;
  void finish_product(const ProductSpec& product, bool with_host_sums);
  void mix(size_t layer);
  void route(size_t layer);
  // The steps below hold for the layer that was routed last.
  std::span<const uint32_t> await_expert_counts(size_t layer);
  void stream_experts(StreamedExperts& experts) { streamed_experts_ = &experts; }
  // The CPU takes the experts that the card lacks. Their sum must be added after the product that awaits it.
  void publish_experts(size_t layer);
  bool awaits_host_experts(const ProductSpec& product) const;
  void add_host_experts(const ProductSpec& product);
  // Whether the batch's products are queued with no wait.
  bool only_queues() const {
    return !streams_ && is_short() && (tiles_ == nullptr || tokens_ < tiles_->path().least_tokens);
  }
  // Leaves each FFN's scores in its neuron_sums, as [uses, neurons].
  void predict_neurons(size_t layer);
  void sum_neurons(size_t layer);
  void finish_neurons(size_t layer, bool with_host_sums);
  // For up to head_queries tokens: into the mailbox from a packed head, and into coarse_logits from a stored one.
  void predict(size_t first_token, size_t count);

 private:
  static uint32_t narrow(size_t value) { return static_cast<uint32_t>(value); }
  // The choices are one token's. A batch may come in between, as when LongRoPE prefills a sequence again.
  bool is_replaying() const { return replay_ != nullptr && tokens_ == 1; }
  bool is_short() const { return tokens_ <= short_batch; }
  bool is_prompt() const { return tokens_ > 1 && (reading_ == Reading::every_row || !is_short()); }
  // Then each use of an expert reads for itself. A prompt's never do, so that its tokens come out alike in any batch.
  bool shares_few_rows(size_t uses, size_t experts) const {
    return is_short() && reading_ == Reading::selected && uses <= experts;
  }
  Uses uses_of(const ProductSpec& product) const;
  Uses weighted_uses_of(const ProductSpec& product) const;
  Norm norm_of(const ProductSpec& product) const;
  static Input plain_input(const float* values, size_t stride, size_t width);
  Input residual_input(const Norm& norm, const float* energy) const;
  Input input_of(const ProductSpec& product) const;
  Input normed_input_of(const ProductSpec& product) const;
  Input expert_latents_of(const LayerSpec& layer) const;
  void publish_input(const ProductSpec& product, float* to);
  bool is_streamed_expert(const ProductSpec& product) const { return product.routed && streamed_experts_ != nullptr; }
  const StoredView* stored_views_of(const ProductSpec& product) const;
  HeldExperts held_experts(const ProductSpec& product) const;
  // Calls `launch` for all of a product's matrices, or for each run of streamed experts as it arrives.
  void for_each_run(bool streamed, size_t matrices, FunctionRef<void(uint32_t first, uint32_t count)> launch);
  void add_output(const ProductSpec& product, const float* host_experts);
  void add_latent_experts(const ProductSpec& down);
  Selection selection_of(const ProductSpec& product) const;
  float* values_of(const ProductSpec& product) const;
  const float* host_sums_of(const ProductSpec& product) const;
  float* energy_after(const ProductSpec& product) const;
  BranchArgs branch_of(const ProductSpec& product) const;
  void add_branch(const BranchArgs& args);
  void embed_per_layer();
  MixerScratch scratch_of(size_t layer) const {
    return laid_over<MixerScratch>(work_.mixer_scratch, config_.specs[layer], tokens_);
  }

  Streams residual_streams() const;
  StreamScratch stream_scratch() const { return laid_over<StreamScratch>(work_.mixer_scratch, config_, tokens_); }
  LaunchShape block_for_each_stream() const;
  void normalize_streams(const float* weight, float* energy);
  void mix_normed_streams(Weights::StreamViews views, const StreamMatrices& matrices);

  void normalize_runs(const NormArgs& args);
  size_t attention_splits(size_t blocks) const;
  AttentionArgs attention_args(size_t layer) const;
  void attend_over_cache(const AttentionArgs& args);
  void append_to_cache(const AttentionArgs& args);
  void attend(size_t layer);
  IndexerArgs indexer_args(size_t layer) const;
  void list_positions(IndexerArgs args);
  void attend_with_indexer(size_t layer, AttentionArgs args);
  void attend_to_latents(size_t layer);

  RecurrentStates states_of(size_t layer) const;
  void convolve(size_t layer, const ConvolutionSpec& filter, ConvolutionArgs args);
  void convolve_mixer_inputs(size_t layer, ConvolutionArgs args);
  void run_delta_net(size_t layer);
  void run_mamba(size_t layer);
  void run_short_convolution(size_t layer);

  // What sums a packed product's rows.
  enum class Summing { gather, shared_sum, gemm, tiles };
  Summing summing_of(const ProductSpec& product) const;
  uint32_t chunk_of(const ProductSpec& product) const;
  PartialSums sums_of(const ProductSpec& product) const;
  void sum_packed(const ProductSpec& product);
  void gather(const ProductSpec& product);
  void gemm(const ProductSpec& product);
  void finish_packed(const ProductSpec& product, bool with_host_sums);
  void predict_packed(const Input& input, size_t count);

  PreparedInput prepare(const Input& input, size_t rows);
  StoredArgs stored_args(const ProductSpec& product) const;
  void multiply_stored(StoredArgs args, const SourceMatrix& like, size_t uses, size_t experts);
  void launch_stored(const StoredArgs& args, size_t part_outputs, bool only_floats, size_t uses, size_t experts);
  void multiply_side(size_t first_view, const DenseMatrix& matrix, size_t heads, const float* inputs, size_t stride,
                     float* out);
  void multiply_joined(size_t view, std::initializer_list<DenseMatrix> parts, const Input& input, float* out,
                       size_t stride);
  void sum_stored(const ProductSpec& product);
  void finish_stored(const ProductSpec& product, bool with_host_sums);
  void predict_stored(const Input& input, size_t count);
  uint32_t neuron_parts(size_t layer) const;

  bool is_tiled(const ProductSpec& product) const;
  bool finishes_by_token(const ProductSpec& product) const;
  TiledProduct tiled_product(const ProductSpec& product, size_t expert) const;
  void sum_tiled(const ProductSpec& product);
  void sum_tiled_experts(const ProductSpec& product);
  void stream_stored(const ProductSpec& product, const TiledProduct& tiled);
  void finish_tiled(const ProductSpec& product, bool with_host_sums);

  const Kernels& kernels_;
  size_t multiprocessors_;
  Stream& stream_;
  const Model& model_;
  const ModelConfig& config_;
  const Weights& weights_;
  const Workspace& work_;
  const Mailbox& mailbox_;
  uint32_t tokens_ = 1;
  Reading reading_ = Reading::selected;
  StateSchedule schedule_;
  PositionRange positions_;
  bool streams_lack_branch_ = false;  // a branch has begun since the residual's streams were last added to
  const TokenChoices* replay_ = nullptr;
  const uint8_t* replay_rows_ = nullptr;
  const uint32_t* replay_experts_ = nullptr;

  TiledProducts* tiles_ = nullptr;
  uint32_t* expert_counts_ = nullptr;
  bool streams_ = false;
  // Of the layer that was routed last.
  bool has_expert_counts_ = false;
  bool host_has_experts_ = false;  // whose sum has not been added yet
  StreamedExperts* streamed_experts_ = nullptr;
  // What one step of a tiled product leaves for a later one.
  FinishTokensArgs unfinished_{};
  std::array<bool, max_ffns> activated_{};  // whether neuron_sums holds the neurons' values, not their sums
  bool next_is_quantized_ = false;
};

}  // namespace hotrow::gpu
