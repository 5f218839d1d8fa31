#include "apps/profile/document.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/json.h"
#include "runtime/weights/codes.h"

namespace hotrow {
namespace {

constexpr size_t coverage_steps = 20;
constexpr size_t most_map_columns = 192;

double share(double part, double whole) { return whole > 0 ? std::round(1e6 * part / whole) / 1e6 : 0; }

template <class T>
double sum(std::span<const T> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

// Stored bytes by how often they are read.
class Heat {
 public:
  void add(double bytes, double frequency) {
    Bucket& bucket = buckets_[static_cast<size_t>(std::clamp(frequency, 0.0, 1.0) * (bucket_count - 1))];
    bucket.bytes += bytes;
    bucket.reads += bytes * frequency;
  }
  void add(const Heat& other) {
    for (size_t i = 0; i < bucket_count; ++i) {
      buckets_[i].bytes += other.buckets_[i].bytes;
      buckets_[i].reads += other.buckets_[i].reads;
    }
  }
  double bytes() const { return total(&Bucket::bytes); }

  // The share of the reads that the hottest 0%, 5%, ... 100% of the bytes get.
  std::vector<double> coverage() const {
    const double all_bytes = bytes(), all_reads = total(&Bucket::reads);
    std::vector<double> curve;
    for (size_t step = 0; step <= coverage_steps; ++step) {
      double left = all_bytes * static_cast<double>(step) / coverage_steps, reads = 0;
      for (auto bucket = buckets_.rbegin(); bucket != buckets_.rend() && left > 0; ++bucket) {
        if (bucket->bytes > 0) reads += bucket->reads * std::min(1.0, left / bucket->bytes);
        left -= bucket->bytes;
      }
      curve.push_back(share(reads, all_reads));
    }
    return curve;
  }

 private:
  static constexpr size_t bucket_count = 512;
  struct Bucket {
    double bytes = 0;
    double reads = 0;
  };
  double total(double Bucket::*field) const {
    return std::accumulate(buckets_.begin(), buckets_.end(), 0.0,
                           [&](double so_far, const Bucket& b) { return so_far + b.*field; });
  }
  std::array<Bucket, bucket_count> buckets_{};
};

// One token's reads of one matrix or of many. Rows are weighed by their bytes, and experts by their use.
struct Tally {
  Heat heat;
  double read = 0;   // bytes
  double dense = 0;  // what reading each weight once would take: of a pack, the coarse plane
  double dense_read = 0;
  double used = 0;  // the part of `dense` that is in packed matrices which the token uses
  double used_read = 0;
  double fine_read = 0;
  double energy_read = 0;  // times `used`
  NeuronReads::Totals checked;

  void add(const Tally& other) {
    heat.add(other.heat);
    for (const auto field : {&Tally::read, &Tally::dense, &Tally::dense_read, &Tally::used, &Tally::used_read,
                             &Tally::fine_read, &Tally::energy_read}) {
      this->*field += other.*field;
    }
    checked.picked += other.checked.picked;
    checked.fired += other.checked.fired;
    checked.picked_and_fired += other.checked.picked_and_fired;
  }

  Json describe() const {
    Json fields = {{"stored_bytes", heat.bytes()},
                   {"bytes_per_token", read},
                   {"skipped", share(dense - dense_read, dense)},
                   {"coverage", heat.coverage()}};
    if (used > 0) fields.update({{"coarse_read", share(used_read, used)}, {"fine_read", share(fine_read, used)}});
    if (energy_read > 0) fields["energy_read"] = share(energy_read, used);
    if (checked.fired > 0) fields["recall"] = share(checked.picked_and_fired, checked.fired);
    if (checked.picked > 0) fields["precision"] = share(checked.picked_and_fired, checked.picked);
    return fields;
  }
};

// `reads` is null if nothing was counted. Counts are exact, where the model's frequencies are rounded.
void add_matrix(Tally& tally, const Matrix& matrix, const MatrixReads* reads) {
  const double use = use_frequency(matrix);
  const auto* packed = std::get_if<PackedMatrix>(&matrix);
  if (packed == nullptr) {
    const auto bytes = static_cast<double>(std::get<SourceMatrix>(matrix).bytes());
    tally.heat.add(bytes, use);
    tally.dense += bytes;
    tally.dense_read += use * bytes;
    tally.read += use * bytes;
    return;
  }
  const auto plane_bytes = static_cast<double>(packed->plane_rows(codes::coarse, 0, packed->rows()).size());
  const bool counted = reads != nullptr && reads->uses > 0;
  const auto add_plane = [&](codes::Plane plane, const std::vector<uint32_t>* counts) {
    const std::span<const uint8_t> rounded = packed->frequency(plane);
    double bytes = 0;
    for (size_t row = 0; row < rounded.size(); ++row) {
      const double frequency = use * (counted ? 1.0 * (*counts)[row] / reads->uses : rounded[row] / 255.0);
      const auto row_bytes = static_cast<double>(packed->rows_from(plane, row).row_bytes);
      tally.heat.add(row_bytes, frequency);
      bytes += frequency * row_bytes;
    }
    return bytes;
  };
  const double coarse = add_plane(codes::coarse, counted ? &reads->coarse : nullptr);
  const double fine = add_plane(codes::fine, counted ? &reads->fine : nullptr);
  tally.heat.add(static_cast<double>(packed->fixed_bytes()), use);
  tally.read += coarse + fine + use * static_cast<double>(packed->fixed_bytes());
  tally.dense += plane_bytes;
  tally.dense_read += coarse;
  tally.used += use * plane_bytes;
  tally.used_read += coarse;
  tally.fine_read += fine;
  if (counted) tally.energy_read += use * plane_bytes * reads->energy_read / reads->uses;
}

std::vector<float> neuron_frequencies(const NeuronFfn& ffn) {
  return ffn.frequency.empty() ? std::vector<float>(ffn.down.weights.outputs, usual_neuron_share) : ffn.frequency;
}

// With the predictor, which every token reads.
Tally tally_neurons(const Study& study, size_t layer) {
  const NeuronFfn& ffn = *study.model.layers[layer].neurons;
  const auto bytes = static_cast<double>(ffn.neuron_bytes()), predictor = static_cast<double>(ffn.predictor_bytes());
  const double row_share = study.workload.neuron_rows_in(layer);
  Tally tally;
  for (const float frequency : neuron_frequencies(ffn)) {
    tally.heat.add(bytes, frequency * row_share);
    tally.dense += bytes;
    tally.dense_read += bytes * frequency * row_share;
  }
  tally.heat.add(predictor, 1);
  tally.read = tally.dense_read + predictor;
  if (study.profile) tally.checked = study.profile->neurons[layer].totals;
  return tally;
}

using Tallies = std::map<std::string, Tally>;

Json describe_layer(const Study& study, size_t index, bool with_rows, Tallies& totals) {
  const Layer& layer = study.model.layers[index];
  const Profile* profile = study.profile ? &*study.profile : nullptr;
  Json fields = Json::object();
  const auto add = [&](std::string_view name, const Tally& tally) -> Json& {
    totals[std::string(name)].add(tally);
    totals["all"].add(tally);
    return fields[std::string(name)] = tally.describe();
  };
  for (const ProductSpec& product : study.model.config.specs[index].products) {
    const std::vector<Matrix>& matrices = layer.matrices[product];
    if (matrices.empty()) continue;
    Tally tally;
    for (size_t expert = 0; expert < matrices.size(); ++expert) {
      add_matrix(tally, matrices[expert], profile != nullptr ? &profile->reads[index][product][expert] : nullptr);
    }
    Json& entry = add(product.name, tally);
    for (size_t expert = 0; profile != nullptr && expert < matrices.size(); ++expert) {
      const MatrixReads& reads = profile->reads[index][product][expert];
      if (product.routed && product.to == Port::neurons) fields["expert_uses"].push_back(reads.uses);
      const auto* packed = std::get_if<PackedMatrix>(&matrices[expert]);
      if (!with_rows || packed == nullptr) continue;
      entry["rows"].push_back(
          {{"input", std::vector(packed->row_input.begin(), packed->row_input.end())},
           {"coarse", reads.coarse},
           {"fine", std::vector(reads.fine.begin(), reads.fine.begin() + packed->header.fine_rows)}});
    }
  }
  if (!layer.neurons) return fields;
  Json& entry = add("neurons", tally_neurons(study, index));
  const std::vector<float> frequencies = neuron_frequencies(*layer.neurons);
  entry["picked"] = share(sum<float>(frequencies), frequencies.size());
  if (with_rows && profile != nullptr) entry["picks"] = profile->neurons[index].picks;
  return fields;
}

// From the counts of the rows. Only the head and the KV cache are taken from the kernels.
Json describe_measurement(const Study& study, double layer_bytes) {
  const Profile::Totals& totals = study.profile->totals;
  const Model& model = study.model;
  double other = static_cast<double>(totals.head_bytes) / static_cast<double>(totals.head_tokens) +
                 static_cast<double>(totals.cache_bytes) / static_cast<double>(totals.tokens) +
                 static_cast<double>(bytes_in(model.project_in));
  for (const Layer& layer : model.layers) other += static_cast<double>(bytes_in(layer.router));
  return {{"text", study.text},
          {"tokens", totals.tokens},
          {"bytes_per_token", layer_bytes + other},
          {"fingerprint", fmt::format("{:016x}", study.profile->identity.source)}};
}

Json describe_outcome(const Outcome& outcome) {
  const Placement& placement = outcome.placement;
  return {{"vram_bytes", outcome.vram_bytes},
          {"host_bytes", outcome.host_bytes},
          {"cpu_bytes_per_token", std::round(outcome.forecast.cpu_bytes_per_token)},
          {"gpu_bytes_per_token", std::round(outcome.forecast.gpu_bytes_per_token)},
          {"predicted_tok_s", 1 / outcome.forecast.seconds},
          {"predicted_prefill_tok_s", outcome.prefill_rate},
          {"predicted_deep_tok_s", outcome.deep_rate},
          {"predicted_parallel_tok_s", outcome.parallel_rate},
          {"predicted_drafted_tok_s", outcome.drafted_rate},
          {"fits", outcome.fits},
          {"layers_led_by_gpu", placement.layers.size() - placement.first_gpu_layer},
          {"head_on_gpu", placement.head_on_gpu}};
}

// "Will it run on my PC?"
std::string verdict(const Study& study) {
  const Outcome& outcome = study.chosen.split;
  const std::string devices = study.target.budget ? "with " + study.target.name : "on the CPU";
  if (outcome.fits) {
    const double rate = 1 / outcome.forecast.seconds;
    return fmt::format("Yes: {} it fits in {} of RAM, and should write {:.{}f} tokens a second and read {:.0f}.",
                       devices, format_bytes(study.ram), rate, rate < 10 ? 1 : 0, outcome.prefill_rate);
  }
  return fmt::format("{}: {} it needs {} of free RAM, and there is {} in all. {}",
                     study.model.config.has_router() ? "Only with experts read from disk, slowly" : "No", devices,
                     format_bytes(outcome.host_bytes), format_bytes(study.ram),
                     study.bits_that_fit ? fmt::format("A pack with --bits {:.1f} would fit.", *study.bits_that_fit)
                                         : "No pack of it would fit.");
}

// The share of each layer's reads that is the GPU's, and then the head's.
Json gpu_shares(const Outcome& outcome) {
  Json shares = Json::array();
  for (const Forecast::Reads& reads : outcome.forecast.layers)
    shares.push_back(share(reads.gpu, reads.cpu + reads.gpu));
  return shares;
}

Json describe_quality(const Study& study) {
  const Study::Quality& quality = *study.quality;
  Json points = Json::array();
  for (const QualityPoint& point : quality.points) {
    points.push_back({{study.model.packing ? "lambda" : "threshold_shift", point.setting},
                      {"in_use", point.in_use},
                      {"kl", point.kl},
                      {"top1", point.same_best},
                      {"bits_read_per_weight", 8 * point.layer_bytes / study.model.config.active_layer_weights()},
                      {"predicted_tok_s", 1 / quality.cpu_seconds[points.size()]}});
  }
  return {{"reference", quality.reference}, {"tokens", quality.tokens}, {"points", points}};
}

Json describe_model_fields(const Study& study) {
  const Model& model = study.model;
  const ModelConfig& config = model.config;
  return {{"name", model.name},
          {"architecture", config.architecture->name},
          {"parameters", config.parameters()},
          {"layers", config.layers},
          {"experts", config.has_router() ? config.most_experts() : 0},
          {"experts_used", config.has_router() ? config.most_experts_used() : 0},
          {"weights", model.packing ? "packed"
                      : model.exact ? "exact"
                                    : "stored"},
          {"bytes", study.model_bytes}};
}

// One panel of the heat map: a strip of cells for each layer, and the cells that a placement puts on the GPU.
struct Panel {
  enum Kind : uint8_t { plane, outputs, neurons, experts } kind;
  std::string_view name;  // the product's, if it shows one
  codes::Plane of = codes::coarse;

  // Null if the layer has no single matrix of that name.
  const ProductSpec* product_in(const Model& model, size_t layer) const {
    const std::vector<ProductSpec>& products = model.config.specs[layer].products;
    const auto found = std::ranges::find(products, name, &ProductSpec::name);
    return found != products.end() && !found->routed && !model.matrices(*found).empty() ? &*found : nullptr;
  }

  // For each row, neuron or expert, the share of tokens that read it; negative if it is not stored.
  std::vector<float> values(const Model& model, size_t index) const {
    const Layer& layer = model.layers[index];
    const LayerSpec& spec = model.config.specs[index];
    const ProductSpec* product = product_in(model, index);
    std::vector<float> all;
    if (kind == neurons && layer.neurons) {
      all = neuron_frequencies(*layer.neurons);
      std::sort(all.begin(), all.end(), std::greater());
    } else if (kind == experts && spec.has_router()) {
      for (const Matrix& expert : model.matrices(spec.gate_up())) all.push_back(use_frequency(expert));
    } else if (kind == outputs && product != nullptr) {
      all = {1};
    } else if (kind == plane && product != nullptr) {
      const PackedMatrix& matrix = model.packed(*product);
      const bool fine = of == codes::fine;
      for (const uint8_t frequency : fine ? matrix.fine_frequency : matrix.coarse_frequency) {
        all.push_back(fine && all.size() >= matrix.header.fine_rows ? -1.F : static_cast<float>(frequency) / 255);
      }
    }
    return all;
  }

  // The leading share of the strip; or for experts, a hexadecimal digit for each four of them.
  Json on_gpu(const Model& model, const Placement& placement, size_t index) const {
    const LayerPlacement& placed = placement.layers[index];
    const LayerSpec& spec = model.config.specs[index];
    if (kind == experts) {
      std::string mask(divide_up(spec.router().experts, 4), 0);
      for (const uint32_t expert : placed.frames) mask[expert / 4] |= 1 << expert % 4;
      for (char& digit : mask) digit = "0123456789abcdef"[static_cast<uint8_t>(digit)];
      return mask;
    }
    if (kind == neurons) return share(placed.neurons.size(), spec.all_neurons());
    const ProductSpec* product = product_in(model, index);
    if (product == nullptr) return 0;
    const RowSplit split = placed.rows[*product].front();
    return share(of == codes::fine ? split.fine : split.coarse,
                 RowSplit::all_of(model.matrices(*product).front()).coarse);
  }
};

// Two hexadecimal digits for each cell, from 00 to ff, or "--" where nothing is stored.
std::string encode_cells(std::span<const float> values, size_t most_columns) {
  const size_t columns = std::min(values.size(), most_columns);
  std::string cells;
  for (size_t column = 0; column < columns; ++column) {
    double total = 0, stored = 0;
    for (size_t i = column * values.size() / columns; i < (column + 1) * values.size() / columns; ++i) {
      if (values[i] >= 0) total += std::min(1.F, values[i]), ++stored;
    }
    cells += stored > 0 ? fmt::format("{:02x}", std::lround(255 * total / stored)) : "--";
  }
  return cells;
}

// The FFN's come first, since their rows differ the most.
std::vector<std::string_view> product_names(const ModelConfig& config) {
  std::vector<std::string_view> names = {config.specs.front().down().name, config.specs.front().gate_up().name};
  for (const LayerSpec& layer : config.specs) {
    for (const ProductSpec& product : layer.products) {
      if (std::ranges::count(names, product.name) == 0) names.push_back(product.name);
    }
  }
  return names;
}

Json describe_panels(const Study& study) {
  const Model& model = study.model;
  std::vector<Panel> panels = {{Panel::experts, "experts"}, {Panel::neurons, "neurons"}};
  for (const std::string_view name : product_names(model.config)) {
    panels.push_back({model.packing ? Panel::plane : Panel::outputs, name});
    if (model.packing) panels.push_back({Panel::plane, name, codes::fine});
  }
  Json list = Json::array();
  for (const Panel& panel : panels) {
    const bool of_experts = panel.kind == Panel::experts;
    Json entry = {{"matrix", panel.name},
                  {"plane", panel.kind != Panel::plane ? ""
                            : panel.of == codes::fine  ? "fine"
                                                       : "coarse"},
                  {"on_gpu", Json::array()}};
    size_t rows = 0;
    for (size_t layer = 0; layer < model.layers.size(); ++layer) {
      const std::vector<float> values = panel.values(model, layer);
      rows = std::max(rows, values.size());
      entry["cells"].push_back(encode_cells(values, of_experts ? max_experts : most_map_columns));
    }
    if (rows == 0) continue;
    entry["rows"] = rows;
    for (const BudgetOutcomes& step : study.sweep) {
      Json& strips = entry["on_gpu"].emplace_back();
      for (size_t layer = 0; layer < model.layers.size(); ++layer) {
        strips.push_back(panel.on_gpu(model, step.split.placement, layer));
      }
    }
    list.push_back(std::move(entry));
  }
  return list;
}

}  // namespace

Json describe_study(const Study& study, bool with_rows) {
  Json document = describe_outcome(study.chosen.split);
  Tallies totals;
  for (size_t layer = 0; layer < study.model.layers.size(); ++layer) {
    document["layers"].push_back(describe_layer(study, layer, with_rows, totals));
  }
  for (const auto& [name, tally] : totals) document["matrices"][name] = tally.describe();
  const double layer_bytes = totals["all"].read;
  const CostModel& costs = study.costs;
  document.update({{"hotrow", HOTROW_VERSION},
                   {"model", describe_model_fields(study)},
                   {"measured", study.profile ? describe_measurement(study, layer_bytes) : Json()},
                   {"bits_read_per_weight", 8 * layer_bytes / study.model.config.active_layer_weights()},
                   {"verdict", verdict(study)},
                   {"ram_bytes", study.ram},
                   {"bits_that_fit", study.bits_that_fit ? Json(*study.bits_that_fit) : Json()},
                   {"parallel", study.capacity.sequences},
                   {"context", study.capacity.context},
                   {"cache_bytes", CacheLayout(study.model, study.capacity).bytes()},
                   {"depth", study.workload.position},
                   {"cpu",
                    {{"name", study.machine.topology.name},
                     {"threads", study.machine.threads},
                     {"measured", study.cpu_measured},
                     {"product_gb_s", costs.cpu_bytes_per_second / 1e9},
                     {"cache_gb_s", costs.cpu_cache_bytes_per_second / 1e9},
                     {"head_gb_s", costs.cpu_head_bytes_per_second / 1e9}}},
                   {"gpu",
                    {{"name", study.target.name},
                     {"gb_s", study.target.gb_per_second},
                     {"budget_bytes", study.target.budget.value_or(0)}}},
                   {"gpu_share_by_layer", gpu_shares(study.chosen.split)},
                   {"cpu_only", describe_outcome(study.cpu_only)},
                   {"whole_layers", describe_outcome(study.chosen.whole_layers)},
                   {"experts_by_layer", study.experts_by_layer ? describe_outcome(*study.experts_by_layer) : Json()},
                   {"without_profile", study.without_profile ? describe_outcome(*study.without_profile) : Json()},
                   {"cards", Json::array()},
                   {"quality", study.quality ? describe_quality(study) : Json()},
                   {"assumptions", study.assumptions}});
  for (size_t i = 0; i < study.by_card.size(); ++i) {
    document["cards"].push_back({{"name", cards[i].name},
                                 {"size_bytes", cards[i].vram},
                                 {"gb_s", cards[i].gb_per_second},
                                 {"split", describe_outcome(study.by_card[i].split)},
                                 {"whole_layers", describe_outcome(study.by_card[i].whole_layers)}});
  }
  return document;
}

Json describe_study_for_page(const Study& study) {
  Json document = describe_study(study, false);
  document["panels"] = describe_panels(study);
  Json& sweep = document["sweep"] = Json::array();
  for (const BudgetOutcomes& step : study.sweep) {
    sweep.push_back({{"budget_bytes", step.budget},
                     {"split", describe_outcome(step.split)},
                     {"whole_layers", describe_outcome(step.whole_layers)},
                     {"gpu_share_by_layer", gpu_shares(step.split)}});
  }
  return document;
}

}  // namespace hotrow
