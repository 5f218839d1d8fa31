#include "scheduler/packing/neuron_encoder.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "cpu/products/dense.h"
#include "predictor/calibration/neuron_fit.h"
#include "runtime/base/units.h"
#include "runtime/loading/packed_file.h"
#include "scheduler/packing/matrix_encoder.h"
#include "scheduler/packing/neuron_bench.h"

namespace hotrow {
namespace {

using Part = SourceMatrix::Part;

constexpr size_t block = 32;  // weights, in each of these types
constexpr WeightType row_types[] = {WeightType::q8_0, WeightType::q5_0, WeightType::q4_0};
constexpr size_t max_rank = 1024;
constexpr float lowest_threshold = -6, highest_threshold = 2;
constexpr int threshold_steps = 8;

std::vector<size_t> ranks_for(const LayerSpec& spec) {
  std::vector<size_t> ranks;
  for (const size_t divisor : {16, 8, 4}) {
    const size_t rank = std::min(round_up(std::min(spec.width, spec.all_neurons()) / divisor, block), max_rank);
    if (ranks.empty() || rank > ranks.back()) ranks.push_back(rank);
  }
  return ranks;
}

DenseMatrix view_of(std::span<const float> values, size_t inputs) {
  return {std::as_bytes(values).data(), WeightType::f32, values.size() / inputs, inputs};
}

// The weights of one expert, or of an FFN without any.
struct SourceExpert {
  std::vector<Part> gate_up;  // a part for gate and one for up, even where the source fuses them
  Part down;
};

SourceExpert source_expert(const NeuronTask& task, size_t ffn, size_t index) {
  const LayerSpec& spec = task.source.config.specs[task.layer];
  const auto parts = [&](const ProductSpec& product) {
    return std::get<SourceMatrix>(task.source.matrices(product)[index]).parts;
  };
  SourceExpert expert{.down = parts(spec.down(ffn)).front()};
  const size_t neurons = spec.ffns[ffn].neurons;
  for (const Part& part : parts(spec.gate_up(ffn))) {
    for (size_t first = 0; first < part.weights.outputs; first += neurons)
      expert.gate_up.push_back(part.range(first, neurons));
  }
  return expert;
}

// In the order of LayerSpec::first_neuron().
std::vector<SourceExpert> source_experts(const NeuronTask& task) {
  const LayerSpec& spec = task.source.config.specs[task.layer];
  std::vector<SourceExpert> experts;
  for (size_t ffn = 0; ffn < spec.ffns.size(); ++ffn) {
    for (size_t index = 0; index < spec.down(ffn).matrices; ++index) experts.push_back(source_expert(task, ffn, index));
  }
  return experts;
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

// Owns what the parts that it makes point to.
class Encoder {
 public:
  explicit Encoder(cpu::Team& team) : team_(team) {}

  Part encode(Part part, WeightType type) {
    const DenseMatrix from = part.weights;
    part.weights = allocate(type, from.outputs, from.inputs);
    round(from, part.weights, 0);
    return part;
  }

  // Sets gate_up and down.
  void encode_rows(const LayerSpec& spec, std::span<const SourceExpert> experts, WeightType type, NeuronFfn& ffn) {
    const size_t neurons = spec.all_neurons();
    ffn.gate_up.parts.assign(experts.front().gate_up.size(), Part());
    for (Part& part : ffn.gate_up.parts) part.weights = allocate(type, neurons, spec.width);
    ffn.down = {.weights = allocate(type, neurons, spec.width), .bias = experts.back().down.bias};
    size_t first = 0;
    for (const SourceExpert& expert : experts) {
      for (size_t index = 0; index < expert.gate_up.size(); ++index) {
        const Part& from = expert.gate_up[index];
        Part& to = ffn.gate_up.parts[index];
        round(from.weights, to.weights, first);
        if (from.bias.empty()) continue;
        to.bias.resize(neurons);
        std::ranges::copy(from.bias, &to.bias[first]);
      }
      round(view_of(by_input(team_, expert.down.weights), spec.width), ffn.down.weights, first);
      first += expert.down.weights.inputs;
    }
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
  DenseMatrix allocate(WeightType type, size_t outputs, size_t inputs) {
    return {storage_.emplace_back(outputs * bytes_for(type, inputs)).data(), type, outputs, inputs};
  }

  // Writes the rows of `to` from `first` on.
  void round(const DenseMatrix& from, const DenseMatrix& to, size_t first) {
    round_rows(team_, from, to.type, &writable(Bytes(to.data, bytes_in(to)))[first * to.row_bytes()]);
  }

  cpu::Team& team_;
  std::vector<Buffer<std::byte>> storage_;
};

struct Candidate {
  NeuronFfn ffn;
  NeuronBench::Outcome outcome;
};

// Bisects for the highest threshold within `allowed_error`, for as long as that could improve on `best`.
void try_thresholds(NeuronBench& bench, NeuronFfn ffn, const std::vector<Rows>& scores, double allowed_error,
                    Candidate& best) {
  float low = lowest_threshold, high = highest_threshold;
  for (int step = 0; step < threshold_steps; ++step) {
    ffn.threshold = (low + high) / 2;
    const NeuronBench::Outcome outcome = bench.run_neurons(ffn, scores);
    const bool accurate = outcome.error <= allowed_error, cheaper = outcome.bytes < best.outcome.bytes;
    if (!accurate && !cheaper) return;
    if (accurate && cheaper) best = {ffn, outcome};
    (accurate ? low : high) = ffn.threshold;
  }
}

// Over all the held-out tokens: fills in the frequencies, the recall and the share.
void count_picks(cpu::Team& team, const NeuronTask& task, NeuronFfn& ffn, PredictorScore& score) {
  const LayerSpec& spec = task.source.config.specs[task.layer];
  const FfnInputs inputs(team, task, 1);
  const auto first_part = [&](const FfnInputs::Group& group) {
    return source_expert(task, group.ffn, group.expert).gate_up.front();
  };
  const std::vector<Rows> scores = inputs.scores(ffn), sums = inputs.sums(first_part);
  ffn.frequency.assign(spec.all_neurons(), 0);
  double scored = 0, fired = 0, missed = 0;
  for (const FfnInputs::Group& group : inputs.groups()) {
    const size_t first = spec.first_neuron(group.ffn, group.expert), neurons = spec.ffns[group.ffn].neurons;
    for (const size_t use : group.uses) {
      for (size_t n = 0; n < neurons; ++n) {
        const bool picked = scores[group.ffn][use][n] >= ffn.threshold, fires = sums[group.ffn][use][n] > 0;
        ffn.frequency[first + n] += static_cast<float>(picked);
        fired += static_cast<double>(fires);
        missed += static_cast<double>(fires && !picked);
      }
      scored += static_cast<double>(neurons);
    }
  }
  score.recall = 1 - missed / std::max(fired, 1.0);
  score.share = std::accumulate(ffn.frequency.begin(), ffn.frequency.end(), 0.0) / scored;
  score.firing_share = fired / scored;
  for (float& count : ffn.frequency) count /= static_cast<float>(inputs.tokens());
}

std::vector<NeuronPredictor> fit(cpu::Team& team, const NeuronTask& task, std::span<const SourceExpert> experts) {
  const LayerSpec& spec = task.source.config.specs[task.layer];
  std::vector<Part> first_parts;
  std::vector<float> worth;
  for (const SourceExpert& expert : experts) {
    first_parts.push_back(expert.gate_up.front());
    std::vector<float> norms =
        output_norms(team, view_of(by_input(team, expert.down.weights), spec.width), expert.down.name);
    if (expert.gate_up.size() > 1) {
      const std::vector<float> up = output_norms(team, expert.gate_up.back().weights, expert.gate_up.back().name);
      std::transform(norms.begin(), norms.end(), up.begin(), norms.begin(), std::multiplies<>());
    }
    worth.insert(worth.end(), norms.begin(), norms.end());
  }
  return fit_neuron_predictors(
      {first_parts, worth, task.calibration.inputs}, ranks_for(spec),
      [&](const DenseMatrix& weights, std::span<const MatrixUse> uses) { cpu::multiply_dense(team, weights, uses); });
}

}  // namespace

bool can_predict_neurons(const ModelConfig& config, size_t layer) {
  const LayerSpec& spec = config.specs[layer];
  return config.can_predict_neurons(layer) && spec.width % block == 0 && spec.all_neurons() >= block;
}

PredictorScore encode_neurons(cpu::Team& team, const NeuronTask& task, ContainerWriter& writer) {
  const LayerSpec& spec = task.source.config.specs[task.layer];
  const std::vector<SourceExpert> experts = source_experts(task);
  PredictorScore score{.layer = static_cast<uint32_t>(task.layer)};
  if (spec.has_router() && !experts.front().down.bias.empty()) return score;  // a NeuronFfn has only one such bias

  NeuronBench bench(team, task);
  Encoder encoder(team);
  std::vector<std::pair<NeuronFfn, std::vector<Rows>>> predictors;  // with their scores
  for (const NeuronPredictor& predictor : fit(team, task, experts)) {
    NeuronFfn ffn = encoder.encode(predictor);
    ffn.scored_share = spec.active_neuron_share();
    predictors.emplace_back(ffn, bench.scores(ffn));
  }

  const NeuronBench::Outcome packed = bench.run_packed();
  Candidate best;
  for (const WeightType type : row_types) {
    const uint64_t row_bytes = (experts.front().gate_up.size() + 1) * spec.all_neurons() * bytes_for(type, spec.width);
    if (row_bytes > task.most_bytes) continue;
    NeuronFfn rows;
    encoder.encode_rows(spec, experts, type, rows);
    for (auto& [ffn, scores] : predictors) {
      if (row_bytes + ffn.predictor_bytes() > task.most_bytes) break;
      ffn.gate_up = rows.gate_up;
      ffn.down = rows.down;
      try_thresholds(bench, ffn, scores, packed.error, best);
    }
  }

  if (std::isinf(best.outcome.bytes)) return score;
  score.rank = static_cast<uint32_t>(best.ffn.rank());
  score.reads = best.outcome.bytes / packed.bytes;
  count_picks(team, task, best.ffn, score);
  if (score.saves_reads()) write_neurons(writer, best.ffn, task.layer);
  return score;
}

}  // namespace hotrow
