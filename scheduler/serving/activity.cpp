#include "scheduler/serving/activity.h"

#include <algorithm>
#include <cmath>

namespace hotrow::serving {
namespace {

constexpr double watching_seconds = 5;
constexpr double remembered_tokens = 16;
constexpr size_t rows_tried_in_band = 16;

// The first tokens count in full.
double share_of_new(uint64_t earlier, size_t tokens) {
  const auto count = static_cast<double>(tokens);
  return count / (std::min(static_cast<double>(earlier), remembered_tokens) + count);
}

}  // namespace

Activity::Activity(const Model& model, const Devices& devices, bool has_one_owner)
    : model_(model), devices_(devices), has_one_owner_(has_one_owner) {
  for (const LayerSpec& spec : model.config.specs) {
    const size_t cells = spec.ffns.empty() ? 0 : spec.has_router() ? spec.router().experts : bands;
    unwatched_.layers.push_back({.has_experts = spec.has_router(), .on_gpu = std::vector<float>(cells)});
    batch_.push_back({.cells = std::vector<float>(cells)});
  }
  locate(unwatched_);
}

void Activity::locate(View& view) const {
  for (const LayerSpec& spec : model_.config.specs) {
    std::vector<float>& on_gpu = view.layers[spec.index].on_gpu;
    std::ranges::fill(on_gpu, 0.F);
    if (devices_.split() == nullptr || on_gpu.empty()) continue;
    const LayerPlacement& placed = devices_.split()->placement().layers[spec.index];
    const auto cells = static_cast<float>(on_gpu.size());
    if (model_.layers[spec.index].neurons) {
      const size_t neurons = spec.first_neuron(1);
      for (const uint32_t neuron : placed.neurons) {
        if (neuron < neurons) on_gpu[neuron * on_gpu.size() / neurons] += cells / static_cast<float>(neurons);
      }
      continue;
    }
    const ProductSpec& down = spec.down();
    for (size_t cell = 0; cell < on_gpu.size(); ++cell) {
      const size_t expert = spec.has_router() ? cell : 0;
      const float share = static_cast<float>(placed.rows[down][expert].coarse) /
                          static_cast<float>(RowSplit::all_of(model_.matrices(down)[expert]).coarse);
      on_gpu[cell] = spec.has_router() ? share : std::clamp(share * cells - static_cast<float>(cell), 0.F, 1.F);
    }
  }
}

Activity::View Activity::view(Owner owner) {
  const std::lock_guard lock(mutex_);
  Watcher& watcher = watchers_.try_emplace(owner, Watcher{unwatched_}).first->second;
  watcher.asked = now_seconds();
  return watcher.view;
}

bool Activity::is_watching(Owner owner) {
  const std::lock_guard lock(mutex_);
  const auto watcher = watchers_.find(owner);
  return watcher != watchers_.end() && now_seconds() - watcher->second.asked < watching_seconds;
}

void Activity::watch(std::span<const Owner> owners, FunctionRef<void()> decode) {
  if (owners.empty() || std::ranges::count(owners, owners.front()) < std::ssize(owners) || !is_watching(owners.front()))
    return decode();
  const Traffic before = devices_.backend().traffic();
  devices_.host().set_observer(this);
  decode();
  devices_.host().set_observer(nullptr);
  const Traffic read = devices_.backend().traffic() - before;

  const std::lock_guard lock(mutex_);
  View& view = watchers_.at(owners.front()).view;
  const double share = share_of_new(view.tokens, owners.size());
  const auto for_each_token = [&](uint64_t bytes) {
    return static_cast<double>(bytes) / static_cast<double>(owners.size());
  };
  view.cpu_bytes = std::lerp(view.cpu_bytes, for_each_token(read.bytes() - read.gpu_bytes), share);
  view.gpu_bytes = std::lerp(view.gpu_bytes, for_each_token(read.gpu_bytes), share);
  view.tokens += owners.size();
  for (size_t layer = 0; layer < batch_.size(); ++layer) {
    Counts& counts = batch_[layer];
    const auto tokens = static_cast<float>(std::exchange(counts.tokens, 0));
    if (tokens == 0) continue;
    std::vector<float>& heat = view.layers[layer].heat;
    heat.resize(counts.cells.size());
    for (size_t cell = 0; cell < heat.size(); ++cell)
      heat[cell] = std::lerp(heat[cell], std::exchange(counts.cells[cell], 0) / tokens, static_cast<float>(share));
  }
  if (has_one_owner_) locate(view);
}

void Activity::observe(const ProductSpec& product, size_t /*expert*/, std::span<const MatrixUse> uses) {
  const LayerSpec& spec = model_.config.specs[product.layer];
  if (spec.ffns.empty() || spec.has_router() || product.index != spec.down().index) return;
  Counts& counts = batch_[product.layer];
  counts.tokens += uses.size();
  if (!model_.packing) {
    std::ranges::fill(counts.cells, static_cast<float>(counts.tokens));
    return;
  }
  const PackedMatrix& matrix = model_.packed(product);
  constexpr size_t tried = bands * rows_tried_in_band;
  for (const MatrixUse& use : uses) {
    const Thresholds thresholds = thresholds_for(matrix.header, model_.packing->lambda, use);
    for (size_t i = 0; i < tried && matrix.rows() > 0; ++i) {
      const auto row = static_cast<uint32_t>(i * matrix.rows() / tried);
      const float input = use.input[matrix.row_input[row]] - to_float(matrix.row_mean[row]);
      if (std::abs(input * to_float(matrix.row_scale[row])) >= thresholds.of[matrix.runs().code_at(codes::coarse, row)])
        counts.cells[i / rows_tried_in_band] += 1.F / rows_tried_in_band;
    }
  }
}

void Activity::observe_choices(size_t layer, std::span<const ExpertChoice> choices) {
  batch_[layer].tokens += choices.size() / model_.config.specs[layer].router().used;
  for (const ExpertChoice choice : choices) ++batch_[layer].cells[choice.expert];
}

void Activity::observe_neurons(size_t layer, std::span<const float> /*input*/, std::span<const float> scores) {
  if (model_.config.specs[layer].has_router()) return;
  Counts& counts = batch_[layer];
  ++counts.tokens;
  for (size_t neuron = 0; neuron < scores.size(); ++neuron) {
    if (scores[neuron] >= model_.layers[layer].neurons->threshold)
      counts.cells[neuron * bands / scores.size()] += static_cast<float>(bands) / static_cast<float>(scores.size());
  }
}

}  // namespace hotrow::serving
