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
  return {.views = weights_.stored_view(weights_.product(product).first_view),
          .choices = uses.choices,
          .out = values_of(product),
          .stride = uses.length,
          .outputs = narrow(product.outputs),
          .counts = uses.choices != nullptr ? work_.expert_counts : nullptr,
          .lists = work_.expert_lists,
          .host_outputs = work_.host_sums,
          .bytes_read = &work_.counters->layers};
}

void Launcher::multiply_stored(StoredArgs args, const SourceMatrix& like, size_t uses, size_t experts) {
  size_t rows = 0;
  args.parts = narrow(for_each_joined_part(
      like, [&](size_t /*index*/, const JoinedPart& joined) { rows = std::max<size_t>(rows, joined.outputs); }));
  args.tokens = tokens_;
  if (tokens_ <= most_dot_tokens) {
    return stream_.launch(kernels_.dot_stored_int8,
                          {{divide_up(rows, dot_rows), uses, args.parts}, dot_threads, 0, true}, args);
  }
  const Extent grid(divide_up(rows, stored_tile), divide_up(tokens_, stored_tile), experts * args.parts);
  stream_.launch(kernels_.gemm_stored_int8, {grid, block_threads}, args);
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
  if (with_host_sums) {
    const StoredArgs args = stored_args(product);
    const Extent grid(divide_up(args.outputs, block_threads), tokens_ * product.uses_per_token);
    stream_.launch(kernels_.take_host_outputs, {grid, block_threads}, args);
  }
  if (product.to == Port::residual) add_branch(branch_of(product));
}

void Launcher::predict_stored(const Input& input, size_t count) {
  const uint32_t tokens = narrow(config_.vocabulary);
  const PreparedInput prepared = prepare(input, count);
  stream_.launch(kernels_.dot_stored_int8, {{divide_up(tokens, dot_rows), count}, dot_threads, 0, true},
                 {.views = weights_.stored_head(),
                  .parts = 1,
                  .input = prepared,
                  .out = work_.coarse_logits,
                  .stride = tokens,
                  .bytes_read = &work_.counters->head});
}

void Launcher::predict_neurons(size_t layer) {
  const NeuronFfn& ffn = *model_.layers[layer].neurons;
  const auto multiply = [&](size_t view, const SourceMatrix& matrix, const Input& input, float* out) {
    multiply_stored({.views = weights_.stored_view(weights_.layer(layer).predictor_view + view),
                     .input = prepare(input, tokens_),
                     .out = out,
                     .stride = narrow(matrix.outputs()),
                     .bytes_read = &work_.counters->layers},
                    matrix, tokens_, 1);
  };
  const uint32_t rank = narrow(ffn.rank());
  multiply(0, ffn.reduce, ffn.trained ? residual_input({}, nullptr) : input_of(config_.specs[layer].gate_up()),
           work_.neuron_values);
  multiply(1, ffn.expand,
           {.kind = ffn.trained ? Input::activated : Input::plain,
            .values = work_.neuron_values,
            .stride = rank,
            .width = rank,
            .uses_per_row = 1,
            .rule = {.activation = Activation::relu, .gated = false}},
           work_.neuron_sums.front());
}

uint32_t Launcher::neuron_parts(size_t layer) const {
  const size_t wanted = divide_up(weights_.layer(layer).neurons.count, block_threads);
  return narrow(std::clamp<size_t>(std::min<size_t>(wanted, max_neuron_parts / tokens_), 1, max_neuron_parts));
}

void Launcher::sum_neurons(size_t layer) {
  NeuronArgs args = weights_.layer(layer).neurons;
  args.input = prepare(input_of(config_.specs[layer].gate_up()), tokens_);
  args.scores = work_.neuron_sums.front();
  args.score_stride = narrow(config_.specs[layer].ffns.front().neurons);
  args.values = work_.neuron_values;
  args.sums = work_.branch;
  args.stride = output_stride(config_.specs[layer].down());
  args.bytes_read = &work_.counters->layers;
  if (args.count > 0) {
    stream_.launch(kernels_.dot_neurons_int8,
                   {{divide_up(args.count, block_threads / warp_lanes), tokens_}, block_threads, 0, true}, args);
  }
  stream_.launch(kernels_.sum_neurons,
                 {{divide_up(args.input.count, warp_lanes), neuron_parts(layer), tokens_}, block_threads, 0, true},
                 args);
}

void Launcher::finish_neurons(size_t layer, bool with_host_sums) {
  BranchArgs args = branch_of(config_.specs[layer].down());
  args.per_token = neuron_parts(layer);
  args.host_sums = with_host_sums ? work_.host_sums : nullptr;
  args.bias = weights_.layer(layer).neurons.down.bias;
  add_branch(args);
}

}  // namespace hotrow::gpu
