// The Launcher's products with weights as their source stores them.
#include <algorithm>

#include "gpu/kernels/device.h"
#include "gpu/model/launcher.h"
#include "gpu/prefill/joined_parts.h"

namespace hotrow::gpu {

PreparedInput Launcher::prepare(const Input& input, size_t rows) {
  const PreparedInput out{work_.input_groups, work_.input_floats, narrow(divide_up(input.width, group_inputs)),
                          input.width, input.uses_per_row};
  stream_.launch(kernels_.prepare_input, {{divide_up(out.count, prepare_groups), rows}, block_threads, 0, true},
                 {input, out});
  return out;
}

StoredArgs Launcher::stored_args(const ProductSpec& product) const {
  const Uses uses = uses_of(product);
  return {.views = stored_views_of(product),
          .choices = uses.choices,
          .out = values_of(product),
          .stride = uses.length,
          .outputs = narrow(product.outputs),
          .counts = uses.choices != nullptr ? work_.expert_counts : nullptr,
          .lists = work_.expert_lists,
          .host_outputs = host_sums_of(product),
          .bytes_read = &work_.counters->layers};
}

// `part_outputs` are those of the largest part.
void Launcher::launch_stored(const StoredArgs& args, size_t part_outputs, bool only_floats, size_t uses,
                             size_t experts) {
  const bool has_mma = kernels_.gemm_stored_mma.has_mma() && !only_floats;
  const bool streamed = args.counts != nullptr && streamed_experts_ != nullptr;
  const bool has_views = !streamed && args.views != nullptr;  // or its rows have only just been sent
  if (has_views && (args.tokens <= (has_mma ? 1 : most_dot_tokens) || shares_few_rows(uses, experts))) {
    const Extent grid(divide_up(part_outputs, dot_rows), uses, args.parts);
    return stream_.launch(kernels_.dot_stored_int8, {grid, dot_threads, 0, true}, args);
  }
  // The warps follow from the matrix alone, so that a token's sums are the same in any short batch.
  constexpr size_t most_warps = mma_threads / warp_lanes;
  const size_t blocks = divide_up(part_outputs, mma_rows), steps = divide_up(args.input.count, mma_groups);
  const size_t wanted =
      std::clamp<size_t>(4 * most_warps * multiprocessors_ / (blocks * experts * args.parts), 2, most_warps);
  const size_t warps = divide_up(steps, divide_up(steps, wanted));
  // A popular expert has several times the usual uses.
  const size_t most_uses = std::min<size_t>(args.tokens, 2 * divide_up(uses, experts));
  // Blocks that run together should find their rows and their uses in L2, so few take the same rows.
  const size_t row_tiles = divide_up(part_outputs, wide_rows), all_row_tiles = row_tiles * experts * args.parts;
  const size_t use_tiles =
      std::min(divide_up(most_uses, wide_uses), std::max<size_t>(8, 8 * multiprocessors_ / all_row_tiles));
  const bool fills_tiles = uses >= std::max<size_t>(wide_uses, mma_uses * experts);
  for_each_run(streamed, experts, [&](uint32_t first, uint32_t count) {
    StoredArgs run = args;
    run.views += first;
    run.counts += first;
    run.lists += size_t{first} * args.tokens;
    if (!has_mma) {
      const Extent grid(divide_up(part_outputs, stored_tile), divide_up(args.tokens, stored_tile), count * args.parts);
      return stream_.launch(kernels_.gemm_stored_int8, {grid, block_threads}, run);
    }
    if (fills_tiles)
      return stream_.launch(kernels_.gemm_stored_prompt, {{use_tiles, row_tiles, count * args.parts}, block_threads},
                            run);
    const Extent grid(blocks, divide_up(most_uses, mma_uses), count * args.parts);
    stream_.launch(kernels_.gemm_stored_mma, {grid, warps * warp_lanes, warps * sizeof(MmaStep), has_views}, run);
  });
}

void Launcher::multiply_stored(StoredArgs args, const SourceMatrix& like, size_t uses, size_t experts) {
  size_t rows = 0;
  bool only_floats = true;
  args.parts = narrow(for_each_joined_part(like, [&](size_t /*index*/, const JoinedPart& joined) {
    rows = std::max<size_t>(rows, joined.outputs);
    only_floats &= is_float(joined.like().type);
  }));
  args.tokens = tokens_;
  launch_stored(args, rows, only_floats, uses, experts);
}

// By a matrix that is no product, cut into `heads`. Each token has an input for each, `stride` after the one before.
void Launcher::multiply_side(size_t first_view, const DenseMatrix& matrix, size_t heads, const float* inputs,
                             size_t stride, float* out) {
  const Input input = plain_input(inputs, stride, matrix.inputs);
  const size_t outputs = matrix.outputs / heads, uses = tokens_ * heads;
  launch_stored({.views = weights_.stored_view(first_view),
                 .heads = narrow(heads),
                 .parts = 1,
                 .input = prepare(input, uses),
                 .out = out,
                 .stride = narrow(outputs),
                 .tokens = tokens_,
                 .bytes_read = &work_.counters->others},
                outputs, is_float(matrix.type), uses, heads);
}

// By a view that joins such matrices. Those with no outputs come last.
void Launcher::multiply_joined(size_t view, std::initializer_list<DenseMatrix> parts, const Input& input, float* out,
                               size_t stride) {
  size_t count = 0, most_outputs = 0;
  bool only_floats = true;
  for (const DenseMatrix& part : parts) {
    if (part.outputs == 0) break;
    ++count;
    most_outputs = std::max(most_outputs, part.outputs);
    only_floats &= is_float(part.type);
  }
  launch_stored({.views = weights_.stored_view(view),
                 .parts = narrow(count),
                 .input = prepare(input, tokens_),
                 .out = out,
                 .stride = narrow(stride),
                 .tokens = tokens_,
                 .bytes_read = &work_.counters->others},
                most_outputs, only_floats, tokens_, 1);
}

void Launcher::sum_stored(const ProductSpec& product) {
  const std::vector<Matrix>& matrices = model_.matrices(product);
  const size_t uses = tokens_ * product.uses_per_token;
  const Input input = input_of(product);
  StoredArgs args = stored_args(product);
  args.input = prepare(input, uses / input.uses_per_row);
  multiply_stored(args, std::get<SourceMatrix>(matrices.front()), uses, matrices.size());
}

void Launcher::finish_stored(const ProductSpec& product, bool with_host_sums) {
  if (!with_host_sums) return;
  stream_.launch(kernels_.take_host_outputs, {{divide_up(product.outputs, block_threads), tokens_}, block_threads},
                 stored_args(product));
}

void Launcher::predict_stored(const Input& input, size_t count) {
  const uint32_t tokens = narrow(config_.vocabulary);
  launch_stored({.views = weights_.stored_head(),
                 .parts = 1,
                 .input = prepare(input, count),
                 .out = work_.coarse_logits,
                 .stride = tokens,
                 .tokens = narrow(count),
                 .bytes_read = &work_.counters->others},
                tokens, is_float(std::get<DenseMatrix>(model_.head).type), count, 1);
}

void Launcher::predict_neurons(size_t layer) {
  const LayerSpec& spec = config_.specs[layer];
  const NeuronFfn& neurons = *model_.layers[layer].neurons;
  const Weights::LayerMemory& memory = weights_.layer(layer);
  const uint32_t rank = narrow(neurons.rank());
  const Input input = neurons.trained ? residual_input({}, nullptr) : input_of(spec.gate_up(spec.ffns.size() - 1));
  multiply_stored({.views = weights_.stored_view(memory.reduce_view),
                   .input = prepare(input, tokens_),
                   .out = work_.neuron_values,
                   .stride = rank,
                   .bytes_read = &work_.counters->layers},
                  neurons.reduce, tokens_, 1);
  const PreparedInput reduced = prepare({.kind = neurons.trained ? Input::activated : Input::plain,
                                         .values = work_.neuron_values,
                                         .stride = rank,
                                         .width = rank,
                                         .uses_per_row = 1,
                                         .rule = {.activation = Activation::relu, .gated = false}},
                                        tokens_);
  for (size_t ffn = 0; ffn < spec.ffns.size(); ++ffn) {
    const ProductSpec& gate_up = spec.gate_up(ffn);
    StoredArgs args = stored_args(gate_up);
    args.views = weights_.stored_view(memory.expand_views[ffn]);
    args.parts = 1;
    args.input = reduced;
    args.input.uses_per_row = narrow(gate_up.uses_per_token);
    args.stride = narrow(spec.ffns[ffn].neurons);
    args.tokens = tokens_;
    launch_stored(args, args.stride, is_float(neurons.expand.parts.front().weights.type),
                  tokens_ * gate_up.uses_per_token, gate_up.matrices);
  }
}

uint32_t Launcher::neuron_parts(size_t layer) const {
  const size_t wanted = divide_up(weights_.layer(layer).neurons.candidates, block_threads);
  return narrow(std::clamp<size_t>(std::min<size_t>(wanted, max_neuron_parts / tokens_), 1, max_neuron_parts));
}

void Launcher::sum_neurons(size_t layer) {
  const LayerSpec& spec = config_.specs[layer];
  NeuronArgs args = weights_.layer(layer).neurons;
  args.input = prepare(input_of(spec.gate_up()), tokens_);
  args.choices = work_.choices;
  args.expert_scores = work_.neuron_sums.front();
  args.dense_scores = work_.neuron_sums[spec.ffns.size() - 1];
  args.values = work_.neuron_values;
  args.sums = work_.branch;
  args.stride = output_stride(spec.down());
  args.bytes_read = &work_.counters->layers;
  if (args.candidates > 0) {
    stream_.launch(kernels_.dot_neurons_int8,
                   {{divide_up(args.candidates, block_threads / warp_lanes), tokens_}, block_threads, 0, true}, args);
  }
  stream_.launch(kernels_.sum_neurons,
                 {{divide_up(args.input.count, warp_lanes), neuron_parts(layer), tokens_}, block_threads, 0, true},
                 args);
}

void Launcher::finish_neurons(size_t layer, bool with_host_sums) {
  const ProductSpec& down = config_.specs[layer].products.back();
  BranchArgs args = branch_of(down);
  args.per_token = neuron_parts(layer);
  args.host_sums = with_host_sums ? host_sums_of(down) : nullptr;
  args.bias = weights_.layer(layer).neurons.down.bias;
  add_branch(args);
}

}  // namespace hotrow::gpu
