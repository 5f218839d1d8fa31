#pragma once

#include <vector>

#include "predictor/router.h"
#include "runtime/base/buffer.h"
#include "runtime/model/model.h"

// Where each row lives, and what the two devices hand each other.
namespace hotrow {

// The leading, hottest rows of each plane that are on the GPU. The CPU has the rest.
struct RowSplit {
  uint32_t coarse = 0;
  uint32_t fine = 0;

  bool leaves_rows_of(const PackedMatrix& matrix) const {
    return coarse < matrix.rows() || fine < matrix.header.fine_rows;
  }
};

struct LayerPlacement {
  PerRole<std::vector<RowSplit>> rows;  // for each expert
  bool attention_on_gpu = false;        // with its KV cache
  // With a router, an expert's coarse rows are on the GPU whole or not at all. This is the expert in each slot there.
  std::vector<uint32_t> slots;

  bool leaves_rows_of(const Layer& layer, Role role) const {
    for (size_t expert = 0; expert < rows[role].size(); ++expert) {
      if (rows[role][expert].leaves_rows_of(layer.packed(role, expert))) return true;
    }
    return false;
  }
  void set_resident(const Layer& layer, uint32_t expert, bool resident) {
    for (const Role role : {Role::gate_up, Role::down}) {
      rows[role][expert].coarse = resident ? static_cast<uint32_t>(layer.packed(role, expert).rows()) : 0;
    }
  }
};

// The CPU embeds the tokens and runs the first layers alone. From `first_gpu_layer` on, the residual stays on the GPU,
// which leads: the CPU is handed the input of each product that it has rows of.
struct Placement {
  size_t context = 0;
  size_t max_batch = 0;
  size_t first_gpu_layer = 0;
  bool head_on_gpu = false;
  std::vector<LayerPlacement> layers;  // all of the model's
};

// The CPU's share of one product, in memory that both devices reach.
struct Handover {
  RowsView inputs;                        // a row for each token; for `down`, for each use
  std::span<const ExpertChoice> choices;  // [uses]; empty without a router
  const bool* sinks = nullptr;            // [tokens]
  RowsView sums;                          // [uses, length] for the answer: rotated back, but not yet scaled
};

}  // namespace hotrow
