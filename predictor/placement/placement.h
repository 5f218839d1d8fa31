#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "predictor/selection/router.h"
#include "runtime/base/buffer.h"
#include "runtime/decoder/batch.h"
#include "runtime/decoder/cache_layout.h"
#include "runtime/model/model.h"

// Where each row lives, and what the two devices hand each other.
namespace hotrow {

// The leading rows that are on the GPU; the CPU has the rest. In a packed matrix they are the hottest of each plane.
// In a source matrix, `coarse` counts outputs.
struct RowSplit {
  uint32_t coarse = 0;
  uint32_t fine = 0;

  uint32_t of(codes::Plane plane) const { return plane == codes::coarse ? coarse : fine; }
  static RowSplit all_of(const Matrix& matrix) {
    const auto* packed = std::get_if<PackedMatrix>(&matrix);
    if (packed == nullptr) return {static_cast<uint32_t>(std::get<SourceMatrix>(matrix).outputs())};
    return {static_cast<uint32_t>(packed->rows()), packed->header.fine_rows};
  }
  bool leaves_rows_of(const Matrix& matrix) const {
    const RowSplit all = all_of(matrix);
    return coarse < all.coarse || fine < all.fine;
  }
};

struct LayerPlacement {
  PerProduct<std::vector<RowSplit>> rows;  // for each of the layer's matrices
  bool attention_on_gpu = false;           // with its KV cache
  // An expert is on the GPU whole or not at all. A frame is room there for any one of the layer's experts, and this is
  // the expert in each.
  std::vector<uint32_t> frames;
  // Of a NeuronFfn, with or without experts: those with all their rows on the GPU. The devices take them in ascending
  // order.
  std::vector<uint32_t> neurons;

  // Everything on the CPU.
  static LayerPlacement on_cpu(const Layer& layer) {
    LayerPlacement placement;
    for (const std::vector<Matrix>& matrices : layer.matrices) placement.rows.emplace_back(matrices.size());
    return placement;
  }
  bool leaves_rows_of(const Layer& layer, const ProductSpec& product) const {
    if (layer.uses_neurons_for(product)) return neurons.size() < layer.neurons->down.weights.outputs;
    for (size_t expert = 0; expert < rows[product].size(); ++expert) {
      if (rows[product][expert].leaves_rows_of(layer.matrices[product][expert])) return true;
    }
    return false;
  }
  void set_resident(const Model& model, size_t layer, uint32_t expert, bool resident) {
    for (const ProductSpec& product : model.config.specs[layer].routed_products()) {
      rows[product][expert] = resident ? RowSplit::all_of(model.matrices(product)[expert]) : RowSplit();
    }
  }
  bool is_resident(const LayerSpec& spec, size_t expert) const { return rows[spec.gate_up()][expert].coarse > 0; }
  // Whether the CPU has some of the layer's experts. Predicted neurons are shared in another way.
  bool leaves_experts_of(const Layer& layer, const LayerSpec& spec) const {
    return spec.has_router() && !layer.neurons && leaves_rows_of(layer, spec.gate_up());
  }
  bool moves_experts(const LayerSpec& spec) const { return !frames.empty() && frames.size() < spec.router().experts; }
};

// What each device multiplies a pack's λ by. SkipBudget keeps them within the pack's KL.
struct DevicePrices {
  enum Rule : uint8_t {
    one_price,
    by_device,       // the card reads its rows in full
    except_experts,  // likewise, but an expert has the CPU's price wherever it is
  } rule = one_price;
  float cpu = 1;
  float nudge = 0;  // added to the logits of resident experts, to choose them but not to weight them

  float on_gpu(const ProductSpec& product) const {
    return rule == one_price || (rule == except_experts && product.routed) ? cpu : 0;
  }
};

// The CPU embeds the tokens and runs the first layers alone. From `first_gpu_layer` on, the residual stays on the GPU,
// which leads: the CPU is handed the input of each product that it has rows of.
struct Placement {
  Capacity capacity;
  size_t max_batch = 0;
  size_t first_gpu_layer = 0;
  bool head_on_gpu = false;
  std::vector<LayerPlacement> layers;  // all of the model's
  // A batch for which the CPU's rows are streamed to the GPU may pass `max_batch`, up to this.
  size_t streamed_batch = 0;
  DevicePrices prices;

  bool moves_experts(const ModelConfig& config) const {
    return std::ranges::any_of(config.specs,
                               [&](const LayerSpec& spec) { return layers[spec.index].moves_experts(spec); });
  }
  // Prefill is not nudged.
  float nudge_in(const LayerSpec& spec, Reading reading) const {
    return reading == Reading::selected && layers[spec.index].moves_experts(spec) ? prices.nudge : 0;
  }
  size_t largest_batch() const { return std::max(max_batch, streamed_batch); }
  size_t gpu_attention_layers() const { return std::ranges::count(layers, true, &LayerPlacement::attention_on_gpu); }
};

// The CPU's share of one product, in memory that both devices reach.
struct Handover {
  RowsView inputs;                        // a row for each token; from neurons, for each use
  std::span<const ExpertChoice> choices;  // [uses]; empty without a router
  const bool* sinks = nullptr;            // [tokens]
  RowsView sums;  // [uses, length] for the answer. From a packed matrix it is rotated back, but not yet scaled
};

// The same for a layer's experts, which the CPU takes through both their products.
struct ExpertHandover {
  RowsView inputs;                        // [tokens]
  std::span<const ExpertChoice> choices;  // [uses], the GPU's too
  const bool* sinks = nullptr;            // [tokens]
  RowsView sums;                          // [tokens] for the answer: of the CPU's experts, with the router's weights
};

// The same for a NeuronFfn, whose predictor has run.
struct NeuronHandover {
  RowsView inputs;                        // [tokens, width]
  std::span<const ExpertChoice> choices;  // [uses]; empty without a router
  std::array<RowsView, max_ffns> scores;  // for each FFN, [uses, neurons]
  RowsView sums;  // [tokens, width] for the answer: of all the FFNs, with the router's weights and without the bias
};

}  // namespace hotrow
