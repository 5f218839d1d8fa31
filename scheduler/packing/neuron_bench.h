#pragma once

#include "cpu/predicted_ffn.h"
#include "scheduler/packing/neuron_encoder.h"

namespace hotrow {

// Inputs of a layer's FFNs, with the experts that each token uses.
class FfnInputs {
 public:
  // One expert, or an FFN without any, and its uses.
  struct Group {
    size_t ffn = 0;
    size_t expert = 0;
    std::vector<size_t> uses;
  };

  // It takes every `stride`-th token, and the first of each text.
  FfnInputs(cpu::Team& team, const NeuronTask& task, size_t stride);

  size_t tokens() const { return sinks_.size(); }
  const std::vector<Group>& groups() const { return groups_; }
  size_t token_of(const Group& group, size_t use) const { return use / spec_.down(group.ffn).uses_per_token; }
  float weight_of(size_t ffn, size_t use) const { return spec_.down(ffn).routed ? choices_[use].weight : 1; }
  // With a row of `outputs` for each of the FFN's uses.
  std::vector<MatrixUse> uses_of(const Group& group, RowsView outputs) const;
  cpu::NeuronWork work(size_t ffn, RowsView scores, RowsView sums) const;

  // For each FFN, [uses, neurons]: the predictor's scores; or each expert's outputs of a matrix of all the neurons.
  std::vector<Rows> scores(const NeuronFfn& ffn) const;
  std::vector<Rows> sums(FunctionRef<SourceMatrix::Part(const Group&)> part_of) const {
    return multiply(part_of, inputs_);
  }

 private:
  void route(const Layer& layer);
  std::vector<Rows> multiply(FunctionRef<SourceMatrix::Part(const Group&)> part_of, RowsView inputs) const;

  cpu::Team& team_;
  const LayerSpec& spec_;
  Rows inputs_;  // [tokens, width]
  std::vector<bool> sinks_;
  std::vector<ExpertChoice> choices_;
  std::vector<Group> groups_;  // those that are used
};

// Runs forms of a layer's FFNs on some of the held-out tokens, with the kernels that would run them in use.
class NeuronBench {
 public:
  struct Outcome {
    double error = 0;
    double bytes = INFINITY;  // read for a token
  };

  NeuronBench(cpu::Team& team, const NeuronTask& task);

  std::vector<Rows> scores(const NeuronFfn& ffn) const { return inputs_.scores(ffn); }
  Outcome run_packed() const;
  Outcome run_neurons(const NeuronFfn& ffn, const std::vector<Rows>& scores);

 private:
  using Multiply = FunctionRef<void(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses)>;

  size_t tokens() const { return inputs_.tokens(); }
  Rows run_products(Multiply multiply) const;
  void add_uses(size_t ffn, RowsView sums, RowsView outputs) const;
  double error_of(RowsView outputs) const;

  cpu::Team& team_;
  const NeuronTask& task_;
  const LayerSpec& spec_;
  FfnInputs inputs_;
  cpu::NeuronProducts neurons_;
  Rows expected_;                // [tokens, width]
  std::vector<float> energies_;  // [tokens] of those
  float typical_energy_ = 0;
};

}  // namespace hotrow
