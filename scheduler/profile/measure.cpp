#include "scheduler/profile/measure.h"

#include <algorithm>
#include <cmath>

#include "cpu/products/dense.h"
#include "predictor/calibration/calibration.h"
#include "runtime/base/units.h"
#include "scheduler/observe/comparison.h"
#include "scheduler/observe/watched_steps.h"
#include "scheduler/plan/prefill_planner.h"

namespace hotrow {
namespace {

constexpr size_t batch_tokens = 64;
constexpr size_t sample_every = 8;  // tokens, for a neuron predictor's recall and precision
constexpr size_t samples_in_batch = batch_tokens / sample_every;

// At 4 bits each, more than the largest desktop caches hold.
constexpr size_t timed_weights = 400'000'000;
constexpr size_t longest_timed_history = 512, timed_prompt_tokens = 256;
constexpr size_t warm_up_passes = 3, least_passes = 9, most_passes = 41;
constexpr double timing_seconds = 0.3;

std::vector<double> settings_of(const Model& model) {
  if (!model.packing) return {-1, -0.5, 0, 0.5, 1};
  const double lambda = model.packing->lambda;
  return {lambda / 4, lambda / 2, lambda, 2 * lambda, 4 * lambda, 8 * lambda};
}

}  // namespace

Profiler::Profiler(cpu::Team& team, const Model& model, ModelIdentity identity, size_t context)
    : model_(model),
      device_(team, model, context, batch_tokens),
      rows_(model),
      neurons_(model),
      profile_(model, identity),
      logits_(batch_tokens * model.config.vocabulary),
      sample_inputs_(samples_in_batch, model.config.width),
      sample_scores_(samples_in_batch, model.config.max_over_layers(&LayerSpec::all_neurons)),
      sample_sums_(samples_in_batch, model.config.max_over_products(&ProductSpec::outputs)) {
  profile_.reads.clear();  // until finish() takes the counter's
  device_.set_observer(this);
}

void Profiler::observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) {
  rows_.observe(product, expert, uses);
}

void Profiler::observe_neurons(size_t layer, std::span<const float> input, std::span<const float> scores) {
  neurons_.observe_neurons(layer, input, scores);
  // The last of each run, since the first token of a sequence is unlike the rest.
  if (++seen_ % sample_every != 0) return;
  std::copy(input.begin(), input.end(), sample_inputs_[sampled_]);
  std::copy(scores.begin(), scores.end(), sample_scores_[sampled_++]);
}

void Profiler::check_expert(size_t layer, size_t first, size_t neurons) {
  const NeuronFfn& ffn = *model_.layers[layer].neurons;
  std::vector<size_t> samples;
  std::vector<MatrixUse> uses;
  for (size_t i = 0; i < sampled_; ++i) {
    if (sample_scores_[i][first] == -INFINITY) continue;
    samples.push_back(i);
    uses.push_back({sample_inputs_[i], sample_sums_[i]});
  }
  if (uses.empty()) return;
  SourceMatrix gate_up;
  for (const SourceMatrix::Part& part : ffn.gate_up.parts) gate_up.parts.push_back(part.range(first, neurons));
  cpu::multiply_source(device_.team(), gate_up, uses);
  NeuronReads::Totals& totals = profile_.neurons[layer].totals;
  for (const size_t i : samples) {
    const float* sums = sample_sums_[i];
    for (size_t n = 0; n < neurons; ++n) {
      const bool picked = sample_scores_[i][first + n] >= ffn.threshold;
      const bool fired = model_.config.neuron(sums[n], gate_up.parts.size() > 1 ? sums[neurons + n] : 1) != 0;
      totals.picked += static_cast<uint64_t>(picked);
      totals.fired += static_cast<uint64_t>(fired);
      totals.picked_and_fired += static_cast<uint64_t>(picked && fired);
    }
  }
}

void Profiler::check_predictor(size_t layer) {
  const LayerSpec& spec = model_.config.specs[layer];
  for (size_t ffn = 0; ffn < spec.ffns.size(); ++ffn) {
    for (size_t expert = 0; expert < spec.down(ffn).matrices; ++expert) {
      check_expert(layer, spec.first_neuron(ffn, expert), spec.ffns[ffn].neurons);
    }
  }
  seen_ = sampled_ = 0;
}

void Profiler::run(std::span<const Token> tokens, FunctionRef<void(uint64_t tokens)> on_batch) {
  require_in_vocabulary(model_.config, tokens);
  Profile::Totals& totals = profile_.totals;
  const auto watch = [&](const CpuStep& step, FunctionRef<void()> work) {
    const uint64_t before = device_.traffic().bytes();
    work();
    const uint64_t bytes = device_.traffic().bytes() - before;
    if (step.kind == CpuStep::attention) totals.cache_bytes += bytes;
    if (step.kind == CpuStep::head) totals.head_bytes += bytes;
    if (step.kind != CpuStep::neurons) return;
    profile_.neurons[step.layer].totals.bytes += bytes;
    check_predictor(step.layer);
  };
  for (size_t first = 0; first < tokens.size(); first += batch_tokens) {
    const size_t count = std::min(batch_tokens, tokens.size() - first);
    const size_t predictions = model_.packing ? count : 1;  // a dense head reads the same for every token
    WatchedSteps(device_, watch)
        .run({tokens.subspan(first, count), first, Reading::selected,
              logits_.span().first(predictions * model_.config.vocabulary)},
             model_.config.layers);
    totals.head_tokens += predictions;
    on_batch(totals.tokens += count);
  }
}

Profile Profiler::finish() && {
  profile_.reads = std::move(rows_).reads();
  for (size_t layer = 0; layer < profile_.neurons.size(); ++layer)
    profile_.neurons[layer].picks = neurons_.picks(layer);
  return std::move(profile_);
}

size_t layers_to_time(const ModelConfig& config) {
  return std::min(config.layers, divide_up(timed_weights, config.active_layer_weights() / config.layers));
}

void measure_cpu_rates(cpu::Team& team, const Model& model, std::span<const Token> tokens, size_t position,
                       CostModel& costs) {
  const size_t layers = layers_to_time(model.config);
  position = std::min(std::clamp(position, sink_positions, longest_timed_history), model.config.max_context - 1);
  cpu::Device device(team, model, position + 1, batch_tokens);
  enum Kind : uint8_t { products, attention, head, other, kinds };
  std::array<double, kinds> seconds{}, bytes{};
  const auto watch = [&](const CpuStep& step, FunctionRef<void()> work) {
    Kind kind = step.kind <= CpuStep::router ? products : other;
    if (step.kind == CpuStep::attention) kind = attention;
    if (step.kind == CpuStep::head) kind = head;
    const uint64_t before = device.traffic().bytes();
    const double start = now_seconds();
    work();
    seconds[kind] += now_seconds() - start;
    bytes[kind] += static_cast<double>(device.traffic().bytes() - before);
  };
  WatchedSteps steps(device, watch);

  device.cache().sequence(0).expect(position + 1);
  device.cache().sequence(0).checkpoint(position);  // each pass goes back to it
  std::vector<Token> text(position + warm_up_passes + most_passes);
  for (size_t i = 0; i < text.size(); ++i) text[i] = tokens[i % tokens.size()];
  for (size_t first = 0; first < position; first += batch_tokens) {
    steps.run({std::span(text).subspan(first, std::min(batch_tokens, position - first)), first}, layers);
  }
  const Buffer<float> logits(model.config.vocabulary);
  std::array<std::vector<float>, kinds> results;
  const double end = now_seconds() + timing_seconds;
  for (size_t pass = 0; position + pass < text.size(); ++pass) {
    if (results[other].size() >= least_passes && now_seconds() > end) break;
    seconds = bytes = {};
    steps.run({{&text[position + pass], 1}, position, Reading::selected, logits.span()}, layers);
    if (pass < warm_up_passes) continue;
    for (const Kind kind : {products, attention, head}) results[kind].push_back(bytes[kind] / seconds[kind]);
    results[other].push_back(seconds[other] / static_cast<double>(layers));
  }
  costs.cpu_bytes_per_second = median(results[products]);
  costs.cpu_cache_bytes_per_second = median(results[attention]);
  costs.cpu_head_bytes_per_second = median(results[head]);
  costs.cpu_layer_seconds = median(results[other]);
}

double measure_prefill_products(cpu::Team& team, const Model& model, std::span<const Token> tokens) {
  ModelConfig timed = model.config;
  timed.layers = layers_to_time(model.config);
  timed.specs.resize(timed.layers);
  std::vector<Token> prompt(std::min(timed_prompt_tokens, timed.max_context));
  for (size_t i = 0; i < prompt.size(); ++i) prompt[i] = tokens[i % tokens.size()];
  double fastest = INFINITY;
  for (int pass = 0; pass < 2; ++pass) {
    cpu::Device device(team, model, prompt.size(), prompt.size());
    device.cache().sequence(0).expect(prompt.size());
    const auto unwatched = [](const CpuStep& /*step*/, FunctionRef<void()> work) { work(); };
    const double start = now_seconds();
    WatchedSteps(device, unwatched).run({prompt, 0}, timed.layers);
    fastest = std::min(fastest, now_seconds() - start);
  }
  return prefill_products(timed, prompt.size()) * static_cast<double>(prompt.size()) / fastest;
}

bool has_quality_dial(const Model& model) { return model.packing || model.largest_rank() > 0; }

Model with_setting(const Model& model, double setting) {
  Model changed = model;
  if (model.packing) changed.packing->lambda = static_cast<float>(std::max(0.0, setting));
  for (Layer& layer : changed.layers) {
    if (layer.neurons && (!model.packing || std::isinf(setting)))
      layer.neurons->threshold += static_cast<float>(setting);
  }
  return changed;
}

std::vector<QualityPoint> measure_quality(cpu::Team& team, const Model& model, const Model& reference,
                                          std::span<const std::vector<Token>> sequences, Reporter& reporter) {
  const size_t vocabulary = model.config.vocabulary;
  // The first tokens are easier than real use: they are sinks, or attend mostly to sinks.
  const auto logits_of = [&](const std::vector<Token>& tokens) { return scored_tokens(tokens.size()) * vocabulary; };
  size_t longest = 0, total = 0;
  for (const std::vector<Token>& tokens : sequences) {
    longest = std::max(longest, tokens.size());
    total += logits_of(tokens);
  }
  const auto run = [&](const Model& variant, std::span<float> logits) {
    cpu::Device device(team, variant, longest, std::min(longest, 2 * batch_tokens));
    for (const std::vector<Token>& tokens : sequences) {
      Decoder(variant.config, device).feed(tokens, Reading::selected, logits.first(logits_of(tokens)));
      logits = logits.subspan(logits_of(tokens));
    }
    return device.traffic();
  };

  constexpr auto task = "measuring quality";
  const std::vector<double> settings = settings_of(model);
  const Buffer<float> expected(total), actual(total);
  reporter.progress(task, 0, settings.size() + 1);
  run(reference, expected.span());
  if (reference.path != model.path) reference.release_pages();
  std::vector<QualityPoint> points;
  for (const double setting : settings) {
    reporter.progress(task, points.size() + 1, settings.size() + 1);
    const Traffic traffic = run(with_setting(model, setting), actual.span());
    const Comparison comparison = compare_logits(team, expected.span(), actual.span(), vocabulary);
    points.push_back({setting, setting == (model.packing ? model.packing->lambda : 0),
                      std::max(0.0, comparison.mean_kl()),
                      static_cast<double>(comparison.same_best) / static_cast<double>(comparison.tokens),
                      static_cast<double>(traffic.layer_bytes) / static_cast<double>(traffic.tokens)});
  }
  reporter.progress(task, 1, 1);
  return points;
}

}  // namespace hotrow
