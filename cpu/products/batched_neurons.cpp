#include "cpu/products/batched_neurons.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace hotrow::cpu {
namespace {

constexpr size_t block_neurons = SparseTile::max_rows;

size_t most_neuron_blocks(const ModelConfig& config) {
  return config.neuron.is_rectified() ? divide_up(config.max_over_products(&ProductSpec::inputs), block_neurons) : 0;
}

}  // namespace

BatchedNeurons::BatchedNeurons(Team& team, const ModelConfig& config, StoredProducts& stored, size_t max_batch)
    : team_(team),
      config_(config),
      stored_(stored),
      matrix_uses_(max_batch),
      sums_(max_batch),
      values_(max_batch, 2 * most_neuron_blocks(config) * block_neurons),
      starts_(most_neuron_blocks(config) * (max_batch + 1)),
      rows_(most_neuron_blocks(config) * max_batch * block_neurons),
      coefficients_(rows_.size()),
      firing_(most_neuron_blocks(config)),
      tiles_(team.threads(), SparseTile::max_rows * SparseTile::stride) {}

// For the first of matrix_uses_.
uint64_t BatchedNeurons::multiply_range(const SourceMatrix::Part& part, const NeuronUse& neurons, size_t uses,
                                        bool always_gemm) {
  std::get<SourceMatrix>(range_).parts.front().weights = output_range(part.weights, neurons.first, neurons.count);
  const Product product{&range_, std::span(matrix_uses_).first(uses)};
  const uint64_t bytes = stored_.multiply({&product, 1}, always_gemm);
  if (part.bias.empty()) return bytes;
  team_.run(uses, [&](size_t use, size_t /*thread*/) {
    team_.kernels().add_scaled(matrix_uses_[use].output, &part.bias[neurons.first], 1, neurons.count);
  });
  return bytes;
}

uint64_t BatchedNeurons::score(const NeuronFfn& ffn, std::span<const NeuronUse> uses, bool always_gemm) {
  for (size_t use = 0; use < uses.size(); ++use) matrix_uses_[use] = {uses[use].input, uses[use].scores};
  return multiply_range(ffn.expand.parts.front(), uses.front(), uses.size(), always_gemm);
}

BatchedNeurons::Block BatchedNeurons::block(size_t index, size_t uses) const {
  const size_t first_entry = index * uses * block_neurons;
  return {&starts_[index * (uses + 1)], &rows_[first_entry], &coefficients_[first_entry]};
}

// Returns how many entries the block has.
size_t BatchedNeurons::list_firing(const NeuronFfn& ffn, std::span<const NeuronUse> uses, size_t index) {
  const Block entries = block(index, uses.size());
  const size_t neurons = uses.front().count, first = index * block_neurons,
               count = std::min(block_neurons, neurons - first);
  uint32_t end = 0;
  for (size_t use = 0; use < uses.size(); ++use) {
    float* values = values_[use] + first;
    const float* scores = uses[use].scores + first;
    team_.kernels().activate(config_.neuron, values, values + neurons, count);
    entries.starts[use] = end;
    for (size_t i = 0; i < count; ++i) {
      const float value = std::isnan(scores[i]) ? NAN : values[i];  // so that it is noticed
      entries.rows[end] = static_cast<uint8_t>(i);
      entries.coefficients[end] = value;
      end += static_cast<uint32_t>(value != 0) & static_cast<uint32_t>(!(scores[i] < ffn.threshold));
    }
  }
  entries.starts[uses.size()] = end;
  uint64_t firing = 0;
  for (uint32_t entry = 0; entry < end; ++entry) firing |= uint64_t{1} << entries.rows[entry];
  firing_[index] = firing;
  return end;
}

void BatchedNeurons::add_strip(const NeuronFfn& ffn, std::span<const NeuronUse> uses, size_t first_column,
                               float* tile) const {
  const Kernels& kernels = team_.kernels();
  const DenseMatrix& down = ffn.down.weights;
  const size_t columns = std::min(SparseTile::max_columns, down.inputs - first_column);
  for (const NeuronUse& use : uses) std::fill_n(use.sums + first_column, columns, 0.F);
  for (size_t index = 0; index < divide_up(uses.front().count, block_neurons); ++index) {
    for (uint64_t left = firing_[index]; left != 0; left &= left - 1) {
      const size_t row = std::countr_zero(left);
      const auto neuron = static_cast<uint32_t>(uses.front().first + index * block_neurons + row);
      const StoredRows part{
          down.data + bytes_for(down.type, first_column), down.type, columns, down.row_bytes(), 1, &neuron};
      constexpr float one = 1;
      std::fill_n(tile + row * SparseTile::stride, SparseTile::max_columns, 0.F);
      kernels.stored.add_rows(part, &one, tile + row * SparseTile::stride);
    }
    const Block entries = block(index, uses.size());
    kernels.add_sparse_tile({.weights = tile,
                             .columns = columns,
                             .uses = uses.size(),
                             .starts = entries.starts,
                             .rows = entries.rows,
                             .coefficients = entries.coefficients,
                             .sums = sums_.data(),
                             .first_column = first_column});
  }
}

uint64_t BatchedNeurons::multiply(const NeuronFfn& ffn, std::span<const NeuronUse> uses) {
  const size_t neurons = uses.front().count;
  uint64_t bytes = 0;
  for (size_t part = 0; part < ffn.gate_up.parts.size(); ++part) {
    for (size_t use = 0; use < uses.size(); ++use) matrix_uses_[use] = {uses[use].input, values_[use] + part * neurons};
    bytes += multiply_range(ffn.gate_up.parts[part], uses.front(), uses.size(), true);
  }
  std::atomic<uint64_t> entries = 0;
  team_.run(divide_up(neurons, block_neurons),
            [&](size_t index, size_t /*thread*/) { entries += list_firing(ffn, uses, index); });
  std::ranges::transform(uses, sums_.begin(), &NeuronUse::sums);
  team_.run(divide_up(config_.width, SparseTile::max_columns), [&](size_t strip, size_t thread) {
    add_strip(ffn, uses, strip * SparseTile::max_columns, tiles_[thread]);
  });
  return bytes + entries * ffn.down.weights.row_bytes();
}

}  // namespace hotrow::cpu
