#include "cpu/device.h"

#include <algorithm>
#include <cmath>

#include "cpu/machine/limits.h"
#include "runtime/base/overloaded.h"
#include "runtime/base/units.h"
#include "runtime/decoder/decoder.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::cpu {
namespace {

size_t most_parts(const Model& model) {
  size_t most = 0;
  for (const Layer& layer : model.layers) {
    for (const std::vector<Matrix>& matrices : layer.matrices) {
      const auto* source = matrices.empty() ? nullptr : std::get_if<SourceMatrix>(&matrices.front());
      if (source != nullptr) most = std::max(most, source->parts.size());
    }
  }
  return most;
}

size_t widest_side_input(const Model& model) {
  return std::max({model.largest_rank(), model.mtp_input ? 2 * model.config.width : 0, model.assistant_in.inputs});
}

// `side_inputs` are those of the widest matrix that is no product, if they may be more.
ProductLimits product_limits(const ModelConfig& config, size_t side_inputs, size_t parts, size_t tokens) {
  return {.inputs = std::max(side_inputs, config.max_over_products(&ProductSpec::inputs)),
          .length = config.max_over_products([](const ProductSpec& product) { return padded_length(product.outputs); }),
          .products = config.most_experts(),
          .tokens = tokens,
          .uses_per_token = config.most_experts_used(),
          .parts = parts};
}

size_t mixer_output_floats(const LayerSpec& layer) { return layer.mixer_output().inputs; }

// A per-layer embedding follows the gates, in the place of an up projection.
size_t neuron_stride(const ModelConfig& config, const ProductSpec& gate_up) {
  return Rows::stride_for(gate_up.outputs * (config.specs[gate_up.layer].takes_embedding(gate_up) ? 2 : 1));
}

// For each token, in the FFN with that index.
size_t neuron_floats(const ModelConfig& config, size_t ffn) {
  return config.max_over_products([&](const ProductSpec& product) {
    const bool writes = product.to == Port::neurons && product.ffn == ffn;
    return writes ? product.uses_per_token * neuron_stride(config, product) : 0;
  });
}

void scale_floats(std::span<float> values, float scale) {
  float* first = values.data();
#pragma omp simd
  for (size_t i = 0; i < values.size(); ++i) first[i] *= scale;
}

// cap * tanh(x / cap), which is 2 * cap * sigmoid(2 * x / cap) - cap.
void soft_cap(const Kernels& kernels, std::span<float> values, float cap) {
  std::array<float, 1024> gates;
  for (size_t first = 0; first < values.size(); first += gates.size()) {
    float* run = &values[first];
    const size_t count = std::min(gates.size(), values.size() - first);
#pragma omp simd
    for (size_t i = 0; i < count; ++i) gates[i] = run[i] * (2 / cap);
    std::fill_n(run, count, 2 * cap);
    kernels.gate(run, gates.data(), count);
#pragma omp simd
    for (size_t i = 0; i < count; ++i) run[i] -= cap;
  }
}

}  // namespace

Device::Device(Team& team, const Model& model, const Capacity& capacity, size_t max_batch)
    : team_(team),
      model_(model),
      config_(model.config),
      cache_(CacheLayout(model, capacity, max_batch)),
      limits_(product_limits(config_, widest_side_input(model), most_parts(model), max_batch)),
      residual_(max_batch, config_.residual_floats()),
      normed_(max_batch, config_.width),
      routed_(max_batch, config_.width),
      joined_(model.mtp_input ? max_batch : 0, 2 * config_.width),
      qkv_(max_batch, config_.max_over_layers(&LayerSpec::mixer_input_floats)),
      attended_(max_batch, config_.max_over_layers(mixer_output_floats)),

      branch_(max_batch * limits_.uses_per_token, std::max({config_.width, limits_.products, model.largest_rank()})),
      sinks_(max_batch),
      choices_(max_batch * limits_.uses_per_token),
      shared_weights_(max_batch),
      token_uses_(max_batch),
      list_(limits_),
      pager_(team, model),
      gathered_(team, limits_),
      batched_(team, limits_),
      stored_(team, limits_, model.exact),
      neurons_(team, model, stored_, max_batch),
      vocabulary_(team, model),
      attention_(team, model, cache_, max_batch),
      latent_attention_(team, model, attention_, max_batch),
      delta_net_(team, model, cache_),
      mamba_(team, model, cache_),
      short_convolution_(team, model, cache_),
      per_layer_(team, model, vocabulary_, stored_, max_batch),
      streams_(team, model, max_batch),
      ngrams_(team, model, cache_, max_batch),
      trial_(team.threads()) {
  for (size_t ffn = 0; ffn < max_ffns; ++ffn)
    neuron_sums_[ffn] = Buffer<float>(max_batch * neuron_floats(config_, ffn));
  taken_uses_.reserve(choices_.size());
}

uint64_t Device::activation_bytes(const ModelConfig& config, size_t tokens) {
  size_t floats = config.residual_floats() + config.width + config.max_over_layers(&LayerSpec::mixer_input_floats) +
                  config.max_over_layers(mixer_output_floats);
  for (size_t ffn = 0; ffn < max_ffns; ++ffn) floats += neuron_floats(config, ffn);
  floats += LatentAttention::floats_per_token(config) + StreamMixer::floats_per_token(config) +
            NgramFeatures::floats_per_token(config);
  if (config.per_layer.size > 0) floats += config.width + config.layers * config.per_layer.size;
  const ProductLimits limits = product_limits(config, 0, 0, tokens);
  const size_t for_each_use = config.width * sizeof(float) + 2 * limits.inputs;  // inputs in int8, with their scales
  return tokens * (floats * sizeof(float) + limits.uses_per_token * for_each_use);
}

Traffic Device::traffic() const {
  Traffic traffic = traffic_;
  if (model_.pages_experts) traffic.disk_bytes = bytes_read_from_disk();
  return traffic;
}

void Device::run(const Batch& batch) {
  begin(batch);
  embed();
  const StepIndex stateless = first_stateless_step(config_);
  run_steps(model_, *this, {}, stateless);
  if (batch.reading == Reading::every_row && observer_ == nullptr) {
    const size_t wanted = std::max(batch.logits.size() / config_.vocabulary, batch.hidden_tokens());
    if (wanted == 0) return;
    keep_last_tokens(std::max(wanted, least_gemm_uses));  // fewer would take other kernels, which round differently
  }
  run_steps(model_, *this, stateless, {config_.layers});
  give_hidden_states();
  if (!batch.logits.empty()) predict();
}

void Device::keep_last_tokens(size_t count) {
  if (count >= batch_.tokens.size()) return;
  const size_t first = batch_.tokens.size() - count;
  for (size_t token = 0; token < count; ++token) {
    std::ranges::copy(residual(first + token), residual_[token]);
    sinks_[token] = sinks_[first + token];
  }
  batch_.tokens = batch_.tokens.last(count);
  batch_.position += first;
  if (!batch_.places.empty()) batch_.places = batch_.places.last(count);
  attention_.start_batch(batch_);
  per_layer_.start_batch(batch_.tokens);
}

void Device::begin(const Batch& batch) {
  model_.require_unchanged();
  batch_ = batch;
  traffic_.tokens += batch.tokens.size();
  decodes_ = batch.tokens.size() == 1 && !batch.logits.empty();
  team_.use_at_most(decodes_ ? trial_.threads() : team_.threads());
  began_ = {team_.busy_seconds(), traffic_.bytes()};
  cache_.begin(batch);
  attention_.start_batch(batch);
  per_layer_.start_batch(batch.tokens);
  ngrams_.start_batch(batch);
}

void Device::end_decoding() {
  const double seconds = team_.busy_seconds() - began_.seconds;
  if (decodes_ && seconds > 0) trial_.record(static_cast<double>(traffic_.bytes() - began_.bytes) / seconds);
  team_.use_at_most(team_.threads());
}

void Device::for_each_token(size_t count, FunctionRef<void(size_t token, size_t thread)> action) {
  constexpr size_t usual_run = 8;
  const size_t tasks =
      std::max(divide_up(count, usual_run), std::min(count, tasks_for_floats(count * config_.width, team_.threads())));
  team_.run(tasks, [&](size_t task, size_t thread) {
    const auto [first, end] = part_of(count, task, tasks, 1);
    team_.note_shared_floats((end - first) * config_.width);
    for (size_t token = first; token < end; ++token) action(token, thread);
  });
}

std::span<const MatrixUse> Device::token_uses(RowsView inputs, RowsView outputs, size_t count) {
  for (size_t token = 0; token < count; ++token) token_uses_[token] = {inputs[token], outputs[token]};
  return std::span(token_uses_).first(count);
}

void Device::embed() {
  if (config_.is_assistant()) return project_assisted_states();
  const size_t tokens = batch_.tokens.size();
  const bool projected = model_.project_in.data != nullptr;
  for_each_token(tokens, [&](size_t token, size_t thread) {
    vocabulary_.embed(batch_.tokens[token], (projected ? normed_ : residual_)[token], thread);
    for (size_t stream = 1; stream < config_.streams.count; ++stream) {
      std::copy_n(residual_[token], config_.width, residual_[token] + stream * config_.width);
    }
  });
  if (projected) traffic_.other_bytes += stored_.multiply(model_.project_in, token_uses(normed_, residual_, tokens));
  if (model_.mtp_input) join_hidden_states(*model_.mtp_input);
  if (config_.positions != Positions::learned) return;
  for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
    read_weights(model_.positions, config_.architecture->position_offset + batch_.place(token).position, 0,
                 config_.width, normed_[token]);
    team_.kernels().add_scaled(residual_[token], normed_[token], 1, config_.width);
  });
}

Norm Device::norm_of(const std::vector<float>& weight, const std::vector<float>& bias) const {
  return {weight.data(), bias.empty() ? nullptr : bias.data(), config_.width, config_.norm_epsilon};
}

Norm Device::norm_of(size_t layer, Branch branch) const {
  const auto& vectors = model_.layers[layer].vectors;
  return norm_of(vectors[norms_of(branch).input], vectors[norms_of(branch).input_bias]);
}

void Device::normalize(size_t layer, Branch branch) {
  const Norm norm = norm_of(layer, branch);
  const bool starts_layer = branch == config_.specs[layer].products.front().branch();
  const bool mixes = config_.specs[layer].has_streams();
  if (mixes) traffic_.other_bytes += streams_.mix(layer, branch, residual_, batch_.tokens.size(), normed_);
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    const float length =
        mixes ? streams_.length(token) : team_.kernels().normalize(residual_[token], norm, normed_[token]);
    if (config_.norms_after) std::copy_n(residual_[token], config_.width, normed_[token]);
    if (starts_layer) sinks_[token] = is_sink(batch_.place(token).position, length, model_.layers[layer].sink_norm);
  });
}

uint64_t Device::compute(std::span<const Product> products) {
  if (!model_.packing) return stored_.multiply(products, always_gemm());
  const bool every_row = batch_.reading == Reading::every_row;
  const float lambda = every_row ? 0 : model_.packing->lambda;
  const size_t tokens = batch_.tokens.size();
  if (tokens == 1 || (!every_row && tokens <= max_shared_uses)) return gathered_.multiply(products, tokens, lambda);
  return batched_.multiply(products, lambda, every_row && model_.packing->prefill_merges_planes);
}

const uint8_t* Device::replay_of(const ProductSpec& product, size_t use) const {
  return replay_ != nullptr ? &replay_->rows()[replay_->rows_at(product) + use * product.inputs] : nullptr;
}

float Device::price_of(const ProductSpec& product, size_t expert) const {
  if (priced_ == nullptr) return 1;
  const bool on_cpu =
      priced_->layers[product.layer].rows[product][expert].leaves_rows_of(model_.matrices(product)[expert]);
  return on_cpu ? priced_->prices.cpu : priced_->prices.on_gpu(product);
}

void Device::multiply_groups(const ProductSpec& product, std::span<const Product> groups) {
  if (observer_ != nullptr) {
    const Matrix* first = model_.matrices(product).data();
    for (const Product& group : groups) observer_->observe(product, group.matrix - first, group.uses);
  }
  const auto compute_part = [&](std::span<const Product> part) { return compute(part); };
  if (!groups.empty())
    traffic_.layer_bytes += product.routed ? pager_.multiply(product, groups, compute_part) : compute(groups);
}

void Device::multiply_share(const ProductSpec& product, const Handover& handover, std::span<const RowSplit> splits) {
  const auto use_at = [&](size_t use) {
    const size_t token = use / product.uses_per_token;
    return MatrixUse{.input = handover.inputs[product.from == Port::neurons ? use : token],
                     .output = handover.sums[use],
                     .weight = product.routed ? handover.choices[use].weight : 1,
                     .sink = handover.sinks[token],
                     .price = price_of(product, product.routed ? handover.choices[use].expert : 0),
                     .replay = replay_of(product, use)};
  };
  const size_t uses = batch_.tokens.size() * product.uses_per_token;
  multiply_groups(product, list_.group(model_.matrices(product), splits, handover.choices, uses, use_at));
  if (observer_ != nullptr) observer_->observe_outputs(product, handover);
}

RowsView Device::neuron_rows(const ProductSpec& product) const {
  const ProductSpec& gate_up = config_.specs[product.layer].gate_up(product.ffn);
  return {neuron_sums_[product.ffn].data(), neuron_stride(config_, gate_up)};
}

RowsView Device::inputs_of(const ProductSpec& product) const {
  if (product.from == Port::neurons) return neuron_rows(product);
  if (product.from == Port::mixer) return attended_;
  const LayerSpec& spec = config_.specs[product.layer];
  if (spec.takes_embedding(product)) return residual_;
  return (spec.has_expert_norms && product.routed) || spec.in_latent_space(product) ? routed_ : normed_;
}

RowsView Device::outputs_of(const ProductSpec& product) const {
  if (product.to == Port::neurons) return neuron_rows(product);
  return product.to == Port::mixer ? qkv_ : branch_;
}

void Device::multiply(const ProductSpec& product) {
  const Handover whole{.inputs = inputs_of(product),
                       .choices = std::span(choices_).first(product.routed ? choices_.size() : 0),
                       .sinks = sinks_.data(),
                       .sums = outputs_of(product)};
  multiply_share(product, whole, {});
  if (product.to == Port::residual) add_branch(product);
}

// Of what a use adds to the residual.
float Device::weight_of(const ProductSpec& product, size_t use) const {
  if (product.routed) return choices_[use].weight;
  return config_.specs[product.layer].ffn_of(product).has_output_gate ? shared_weights_[use] : 1;
}

void Device::add_to_residual(size_t token, const float* branch, float weight, IndexRange columns) const {
  const size_t streams = config_.streams.count, width = config_.width;
  for (size_t stream = 0; stream < streams; ++stream) {
    const float injection = streams > 1 ? streams_.injection(token)[stream] : 1;
    team_.kernels().add_scaled(residual_[token] + stream * width + columns.first, branch + columns.first,
                               weight * injection, columns.end - columns.first);
  }
}

void Device::add_branch(const ProductSpec& product) {
  const LayerSpec& spec = config_.specs[product.layer];
  if (spec.has_expert_norms && product.routed) return sum_experts(product);
  if (spec.in_latent_space(product)) return add_latent_experts(product);
  const Kernels& kernels = team_.kernels();
  const auto& vectors = model_.layers[product.layer].vectors;
  const size_t per_token = product.uses_per_token;
  const std::vector<float>& branch_norm = vectors[spec.output_norm(product)];
  const bool joins_experts = spec.joins_experts(product), scales = spec.has_output_scale && spec.ends_with(product);
  if (!joins_experts && branch_norm.empty() && !config_.norms_after && !scales) {  // no step needs a whole row
    return for_each_slice(team_, batch_.tokens.size(), config_.width, per_token,
                          [&](size_t token, size_t first, size_t count) {
                            for (size_t use = token * per_token; use < (token + 1) * per_token; ++use)
                              add_to_residual(token, branch_[use], weight_of(product, use) * config_.residual_scale,
                                              {first, first + count});
                          });
  }
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    if (joins_experts) {
      kernels.normalize(branch_[token], norm_of(product.layer, Vector::shared_out_norm), branch_[token]);
      kernels.add_scaled(branch_[token], routed_[token], 1, config_.width);
    }
    for (size_t use = token * per_token; use < (token + 1) * per_token; ++use) {
      if (!branch_norm.empty()) kernels.normalize(branch_[use], norm_of(branch_norm, {}), branch_[use]);
      add_to_residual(token, branch_[use], weight_of(product, use) * config_.residual_scale, {0, config_.width});
    }
    if (config_.norms_after)
      kernels.normalize(residual_[token], norm_of(product.layer, product.branch()), residual_[token]);
    if (scales) scale_floats(residual(token), vectors[Vector::output_scale].front());
  });
}

std::span<float> Device::keys_and_values(size_t layer, size_t token) const {
  const AttentionSpec& attention = config_.specs[layer].attention();
  return {qkv_[token] + attention.queries(), 2 * attention.keys()};
}

uint64_t Device::attend(size_t layer, RowsView qkv, RowsView attended) {
  const uint64_t bytes = attention_.attend(layer, qkv, attended);
  const AttentionSpec& spec = config_.specs[layer].attention();
  if (!spec.has_output_gate) return bytes;
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    team_.kernels().gate(attended[token], qkv[token] + spec.first_gate(), spec.queries());
  });
  return bytes;
}

void Device::mix(size_t layer, RowsView inputs, RowsView outputs) {
  const size_t tokens = batch_.tokens.size();
  traffic_.other_bytes +=
      std::visit(Overloaded{[&](const AttentionSpec&) { return attend(layer, inputs, outputs); },
                            [&](const LatentAttentionSpec&) {
                              return latent_attention_.attend(layer, tokens, always_gemm(), inputs, outputs);
                            },
                            [&](const DeltaNetSpec&) { return delta_net_.run(layer, inputs, outputs); },
                            [&](const MambaSpec&) { return mamba_.run(layer, inputs, outputs); },
                            [&](const ShortConvolutionSpec&) { return short_convolution_.run(layer, inputs, outputs); },
                            [](const NoMixer&) { return uint64_t{0}; }},
                 config_.specs[layer].mixer);
}

void Device::activate(const ProductSpec& gate_up) {
  const LayerSpec& spec = config_.specs[gate_up.layer];
  if (spec.takes_embedding(gate_up)) {
    traffic_.other_bytes +=
        per_layer_.embed(gate_up.layer, neuron_rows(gate_up).from_column(spec.ffn_of(gate_up).neurons));
  }
  activate_uses(gate_up, batch_.tokens.size() * gate_up.uses_per_token);
}

void Device::activate_uses(const ProductSpec& gate_up, size_t uses) {
  const size_t neurons = config_.specs[gate_up.layer].ffn_of(gate_up).neurons;
  const RowsView sums = neuron_rows(gate_up);
  for_each_slice(team_, uses, neurons, 2, [&](size_t use, size_t first, size_t count) {
    team_.kernels().activate(config_.neuron, sums[use] + first, sums[use] + neurons + first, count);
  });
}

RowsView Device::head_inputs(size_t count) {
  const size_t first = batch_.tokens.size() - count;
  if (config_.streams.count > 1) {
    traffic_.other_bytes += streams_.mix_for_head(last_residuals(count), count, normed_);
    return normed_;
  }
  for_each_token(count, [&](size_t i, size_t /*thread*/) {
    if (config_.has_final_norm) {
      team_.kernels().normalize(residual_[first + i], norm_of(model_.final_norm, model_.final_norm_bias), normed_[i]);
    } else {
      std::copy_n(residual_[first + i], config_.width, normed_[i]);
    }
  });
  if (model_.project_out.data == nullptr) return normed_;
  traffic_.other_bytes += stored_.multiply(model_.project_out, token_uses(normed_, branch_, count));
  return branch_;
}

void Device::predict() {
  const size_t count = batch_.logits.size() / config_.vocabulary;
  const auto uses = token_uses(head_inputs(count), {batch_.logits.data(), config_.vocabulary}, count);
  const auto* dense = std::get_if<DenseMatrix>(&model_.head);
  traffic_.other_bytes += dense != nullptr ? stored_.multiply(*dense, uses) : vocabulary_.predict(uses);
  finish_logits();
}

void Device::finish_logits() {
  // A packed head has applied the scale, since it picks the rows to refine by their distance in nats.
  const float scale = std::holds_alternative<DenseMatrix>(model_.head) ? config_.logit_scale : 1,
              cap = config_.logit_cap;
  std::atomic<bool> finite = true;
  const size_t tokens = batch_.logits.size() / config_.vocabulary;
  for_each_slice(team_, tokens, config_.vocabulary, 1, [&](size_t token, size_t first, size_t count) {
    float* logits = &batch_.logits[token * config_.vocabulary + first];
    float zero = 0;
#pragma omp simd reduction(+ : zero)
    for (size_t i = 0; i < count; ++i) {
      logits[i] *= scale;
      zero += logits[i] * 0;  // NaN unless it is finite
    }
    if (std::isnan(zero)) finite = false;
    if (cap > 0) soft_cap(team_.kernels(), {logits, count}, cap);
  });
  end_decoding();
  model_.require_unchanged();
  if (!finite) model_.refuse_damaged_weights();
}

}  // namespace hotrow::cpu
