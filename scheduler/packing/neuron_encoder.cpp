#include "scheduler/packing/neuron_encoder.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "cpu/products/batched.h"
#include "cpu/products/dense.h"
#include "cpu/products/neurons.h"
#include "predictor/calibration/neuron_fit.h"
#include "runtime/base/units.h"
#include "runtime/loading/packed_file.h"
#include "runtime/weights/row_codec.h"
#include "scheduler/packing/matrix_encoder.h"

namespace hotrow {
namespace {

using Part = SourceMatrix::Part;

constexpr size_t block = 32;  // weights, in each of these types
constexpr WeightType row_types[] = {WeightType::q8_0, WeightType::q5_0, WeightType::q4_0};
constexpr size_t max_rank = 1024;
constexpr float lowest_threshold = -6, highest_threshold = 2;
constexpr int threshold_steps = 8;
constexpr size_t trial_stride = 4;  // in held-out tokens

std::vector<size_t> ranks_for(const LayerSpec& spec) {
  std::vector<size_t> ranks;
  for (const size_t divisor : {16, 8, 4}) {
    const size_t rank = std::min(round_up(std::min(spec.width, spec.ffns.front().neurons) / divisor, block), max_rank);
    if (ranks.empty() || rank > ranks.back()) ranks.push_back(rank);
  }
  return ranks;
}

DenseMatrix view_of(std::span<const float> values, size_t inputs) {
  return {std::as_bytes(values).data(), WeightType::f32, values.size() / inputs, inputs};
}

// A part for gate and one for up, even where the source fuses them.
std::vector<Part> separate(const SourceMatrix& gate_up, size_t neurons) {
  std::vector<Part> parts;
  for (const Part& part : gate_up.parts) {
    for (size_t first = 0; first < part.weights.outputs; first += neurons) {
      parts.push_back({part.name, output_range(part.weights, first, neurons)});
      if (!part.bias.empty()) parts.back().bias.assign(&part.bias[first], &part.bias[first] + neurons);
    }
  }
  return parts;
}

// [inputs, outputs]
std::vector<float> by_input(cpu::Team& team, const DenseMatrix& weights) {
  std::vector<float> rows(weights.inputs * weights.outputs);
  team.run(divide_up(weights.inputs, block), [&](size_t task, size_t /*thread*/) {
    const size_t first = task * block, count = std::min(block, weights.inputs - first);
    std::array<float, block> values{};
    for (size_t output = 0; output < weights.outputs; ++output) {
      read_weights(weights, output, first, count, values.data());
      for (size_t i = 0; i < count; ++i) rows[(first + i) * weights.outputs + output] = values[i];
    }
  });
  return rows;
}

std::vector<MatrixUse> uses_of(RowsView inputs, RowsView outputs, size_t tokens) {
  std::vector<MatrixUse> uses;
  uses.reserve(tokens);
  for (size_t token = 0; token < tokens; ++token) uses.push_back({inputs[token], outputs[token]});
  return uses;
}

Rows multiply(cpu::Team& team, const SourceMatrix& matrix, RowsView inputs, size_t tokens) {
  Rows outputs(tokens, matrix.outputs());
  cpu::multiply_source(team, matrix, uses_of(inputs, outputs, tokens));
  return outputs;
}

Rows scores_of(cpu::Team& team, const NeuronFfn& ffn, RowsView inputs, size_t tokens) {
  return multiply(team, ffn.expand, multiply(team, ffn.reduce, inputs, tokens), tokens);
}

struct Outcome {
  double error = 0;
  double bytes = INFINITY;  // read for a token
};

// Runs forms of one FFN on some of the held-out tokens, with the kernels that would run them in use.
class Bench {
 public:
  Bench(cpu::Team& team, const NeuronTask& task)
      : team_(team),
        task_(task),
        spec_(task.source.config.specs[task.layer]),
        neurons_(team, task.packed),
        inputs_(task.held_out.uses(), spec_.width) {
    const InputSamples& samples = task.held_out;
    for (size_t use = 0; use < samples.uses(); ++use) {
      const bool starts_text = samples.sinks[use] && (use == 0 || !samples.sinks[use - 1]);
      if (use % trial_stride != 0 && !starts_text) continue;
      std::copy_n(&samples.inputs[use * spec_.width], spec_.width, inputs_[tokens()]);
      sinks_.push_back(samples.sinks[use]);
    }
    expected_ = run_ffn([&](const ProductSpec& product, std::span<const MatrixUse> uses) {
      cpu::multiply_source(team, std::get<SourceMatrix>(task.source.matrices(product).front()), uses);
    });
    for (size_t token = 0; token < tokens(); ++token) {
      energies_.push_back(
          std::inner_product(expected_[token], expected_[token] + spec_.width, expected_[token], 1e-20F));
    }
    typical_energy_ = median(energies_);
  }

  Outcome run_packed() const {
    const size_t length = padded_length(std::max(spec_.width, spec_.gate_up().outputs));
    cpu::BatchedProducts products(team_, {std::max(spec_.width, spec_.ffns.front().neurons), length, 1, tokens(), 1});
    uint64_t bytes = 0;
    const Rows outputs = run_ffn([&](const ProductSpec& product, std::span<const MatrixUse> uses) {
      const cpu::Product work{&task_.packed.matrices(product).front(), uses};
      bytes += products.multiply({&work, 1}, task_.packed.packing->lambda, false);
    });
    return {error_of(outputs), static_cast<double>(bytes) / static_cast<double>(tokens())};
  }

  Rows scores(const NeuronFfn& ffn) const { return scores_of(team_, ffn, inputs_, tokens()); }

  Outcome run_neurons(const NeuronFfn& ffn, RowsView scores) {
    const Rows outputs(tokens(), spec_.width);
    const uint64_t bytes = neurons_.multiply(ffn, {inputs_, scores, outputs}, tokens(), {});
    for (size_t token = 0; token < tokens(); ++token) {
      team_.kernels().add_scaled(outputs[token], ffn.down.bias.data(), 1, ffn.down.bias.size());
    }
    return {error_of(outputs),
            static_cast<double>(bytes + tokens() * ffn.predictor_bytes()) / static_cast<double>(tokens())};
  }

 private:
  size_t tokens() const { return sinks_.size(); }

  Rows run_ffn(FunctionRef<void(const ProductSpec&, std::span<const MatrixUse>)> multiply_uses) const {
    const Rows hidden(tokens(), spec_.gate_up().outputs);
    Rows outputs(tokens(), spec_.width);
    const auto step = [&](const ProductSpec& product, RowsView from, RowsView to) {
      std::vector<MatrixUse> uses = uses_of(from, to, tokens());
      for (size_t token = 0; token < tokens(); ++token) uses[token].sink = sinks_[token];
      multiply_uses(product, uses);
    };
    step(spec_.gate_up(), inputs_, hidden);
    for (size_t token = 0; token < tokens(); ++token) {
      team_.kernels().activate(task_.source.config.neuron, hidden[token], hidden[token] + spec_.ffns.front().neurons,
                               spec_.ffns.front().neurons);
    }
    step(spec_.down(), hidden, outputs);
    return outputs;
  }

  // Squared, and relative to each token's own output, so that a sink's huge one does not drown the rest.
  double error_of(RowsView outputs) const {
    double total = 0;
    for (size_t token = 0; token < tokens(); ++token) {
      const float error = std::inner_product(outputs[token], outputs[token] + spec_.width, expected_[token], 0.F,
                                             std::plus<>(), [](float a, float b) { return (a - b) * (a - b); });
      total += error / std::max(energies_[token], typical_energy_);
    }
    return total;
  }

  cpu::Team& team_;
  const NeuronTask& task_;
  const LayerSpec& spec_;
  cpu::NeuronProducts neurons_;
  Rows inputs_;  // [tokens, width]
  std::vector<bool> sinks_;
  Rows expected_;                // [tokens, width]
  std::vector<float> energies_;  // [tokens] of those
  float typical_energy_ = 0;
};

// Owns what the parts that it makes point to.
class Encoder {
 public:
  explicit Encoder(cpu::Team& team) : team_(team) {}

  Part encode(Part part, WeightType type) {
    const DenseMatrix from = part.weights;
    part.weights = {nullptr, type, from.outputs, from.inputs};
    std::byte* out = storage_.emplace_back(bytes_in(part.weights)).data();
    part.weights.data = out;
    const Rows floats(team_.threads(), from.inputs);
    team_.run(from.outputs, [&](size_t row, size_t thread) {
      read_weights(from, row, 0, from.inputs, floats[thread]);
      from_floats(type, {floats[thread], from.inputs}, out + row * part.weights.row_bytes());
    });
    return part;
  }

  // A NeuronFfn without its rows.
  NeuronFfn encode(const NeuronPredictor& predictor) {
    Part reduce = encode({"reduce", view_of(predictor.reduce, predictor.mean.size())}, WeightType::q8_0);
    reduce.bias.resize(predictor.rank);
    const MatrixUse centre{predictor.mean.data(), reduce.bias.data()};
    cpu::multiply_dense(team_, reduce.weights, {&centre, 1});
    for (float& value : reduce.bias) value = -value;
    return {{{reduce}},
            {{encode({"expand", view_of(predictor.expand, predictor.rank), predictor.bias}, WeightType::q4_0)}}};
  }

 private:
  cpu::Team& team_;
  std::vector<Buffer<std::byte>> storage_;
};

struct Candidate {
  NeuronFfn ffn;
  Outcome outcome;
};

// Bisects for the highest threshold within `allowed_error`, for as long as that could improve on `best`.
void try_thresholds(Bench& bench, NeuronFfn ffn, RowsView scores, double allowed_error, Candidate& best) {
  float low = lowest_threshold, high = highest_threshold;
  for (int step = 0; step < threshold_steps; ++step) {
    ffn.threshold = (low + high) / 2;
    const Outcome outcome = bench.run_neurons(ffn, scores);
    const bool accurate = outcome.error <= allowed_error, cheaper = outcome.bytes < best.outcome.bytes;
    if (!accurate && !cheaper) return;
    if (accurate && cheaper) best = {ffn, outcome};
    (accurate ? low : high) = ffn.threshold;
  }
}

// Over all the held-out tokens: fills in the frequencies, the recall and the share.
void count_picks(cpu::Team& team, const InputSamples& samples, const Part& first, NeuronFfn& ffn,
                 PredictorScore& score) {
  const size_t tokens = samples.uses(), neurons = first.weights.outputs;
  const RowsView inputs{writable(std::span(samples.inputs)).data(), first.weights.inputs};
  const Rows scores = scores_of(team, ffn, inputs, tokens), sums = multiply(team, {{first}}, inputs, tokens);
  ffn.frequency.assign(neurons, 0);
  double fired = 0, missed = 0;
  for (size_t token = 0; token < tokens; ++token) {
    for (size_t n = 0; n < neurons; ++n) {
      const bool picked = scores[token][n] >= ffn.threshold, fires = sums[token][n] > 0;
      ffn.frequency[n] += static_cast<float>(picked);
      fired += static_cast<double>(fires);
      missed += static_cast<double>(fires && !picked);
    }
  }
  for (float& count : ffn.frequency) count /= static_cast<float>(tokens);
  score.recall = 1 - missed / std::max(fired, 1.0);
  score.share = std::accumulate(ffn.frequency.begin(), ffn.frequency.end(), 0.0) / neurons;
  score.firing_share = fired / (tokens * neurons);
}

std::vector<NeuronPredictor> fit(cpu::Team& team, const NeuronTask& task, std::span<const Part> gate_up,
                                 const Part& down) {
  std::vector<float> worth = output_norms(down.weights, down.name);
  if (gate_up.size() > 1) {
    const std::vector<float> up = output_norms(gate_up.back().weights, gate_up.back().name);
    std::transform(worth.begin(), worth.end(), up.begin(), worth.begin(), std::multiplies<>());
  }
  return fit_neuron_predictors(
      {gate_up.front(), worth, task.calibration.inputs}, ranks_for(task.source.config.specs[task.layer]),
      [&](const DenseMatrix& weights, std::span<const MatrixUse> uses) { cpu::multiply_dense(team, weights, uses); });
}

}  // namespace

bool can_predict_neurons(const ModelConfig& config, size_t layer) {
  const LayerSpec& spec = config.specs[layer];
  return config.neuron.is_rectified() && !spec.has_router() && spec.ffns.size() == 1 && spec.width % block == 0 &&
         spec.ffns.front().neurons >= block;
}

PredictorScore encode_neurons(cpu::Team& team, const NeuronTask& task, ContainerWriter& writer) {
  const LayerSpec& spec = task.source.config.specs[task.layer];

  const std::vector<Part> gate_up =
      separate(std::get<SourceMatrix>(task.source.matrices(spec.gate_up()).front()), spec.ffns.front().neurons);
  Part down = std::get<SourceMatrix>(task.source.matrices(spec.down()).front()).parts.front();
  const std::vector<float> down_rows = by_input(team, down.weights);
  down.weights = view_of(down_rows, spec.width);

  Bench bench(team, task);
  Encoder encoder(team);
  std::vector<std::pair<NeuronFfn, Rows>> predictors;  // with their scores
  for (const NeuronPredictor& predictor : fit(team, task, gate_up, down)) {
    const NeuronFfn ffn = encoder.encode(predictor);
    predictors.emplace_back(ffn, bench.scores(ffn));
  }

  const Outcome packed = bench.run_packed();
  Candidate best;
  for (const WeightType type : row_types) {
    const uint64_t row_bytes = (gate_up.size() + 1) * spec.ffns.front().neurons * bytes_for(type, spec.width);
    if (row_bytes > task.most_bytes) continue;
    SourceMatrix encoded_gate_up;
    for (const Part& part : gate_up) encoded_gate_up.parts.push_back(encoder.encode(part, type));
    const Part encoded_down = encoder.encode(down, type);
    for (auto& [ffn, scores] : predictors) {
      if (row_bytes + ffn.predictor_bytes() > task.most_bytes) break;
      ffn.gate_up = encoded_gate_up;
      ffn.down = encoded_down;
      try_thresholds(bench, ffn, scores, packed.error, best);
    }
  }

  PredictorScore score{.layer = static_cast<uint32_t>(task.layer)};
  if (std::isinf(best.outcome.bytes)) return score;
  score.rank = static_cast<uint32_t>(best.ffn.rank());
  score.reads = best.outcome.bytes / packed.bytes;
  count_picks(team, task.held_out, gate_up.front(), best.ffn, score);
  if (score.saves_reads()) write_neurons(writer, best.ffn, task.layer);
  return score;
}

}  // namespace hotrow
