#pragma once

#include <vector>

#include "gpu/kernels/head.h"
#include "gpu/model/arena.h"
#include "gpu/model/uploader.h"
#include "predictor/placement.h"

namespace hotrow::gpu {

// The card's copy of the weights that a placement gives it, and the KV caches beside them.
class Weights {
 public:
  struct LayerMemory {
    const float* attention_norm = nullptr;
    const float* ffn_norm = nullptr;
    const std::byte* router = nullptr;
    PerRole<size_t> first_view{};
    uint8_t* slots = nullptr;
    uint16_t* keys = nullptr;
    uint16_t* values = nullptr;
  };

  // What each part takes on the card, at most. Rows take their own size.
  static uint64_t base_bytes(const Model& model);
  static uint64_t layer_bytes(const Model& model, size_t layer);  // with no rows and no cache
  static uint64_t slot_bytes(const ModelConfig& config);
  static uint64_t cache_bytes(const ModelConfig& config, size_t context);  // of one layer
  static uint64_t head_bytes(const Model& model);
  static uint32_t cache_stride(const ModelConfig& config) { return round_up(config.head_size, 8); }

  // Copies everything, and releases the host's pages of the rows that it will no longer read.
  Weights(Context& context, const Model& model, const Placement& placement);

  const LayerMemory& layer(size_t index) const { return layers_[index]; }
  const MatrixView* views(size_t layer, Role role) const { return device_views_ + layers_[layer].first_view[role]; }
  const float* mixer(Role role) const { return mixers_[role]; }
  const float* final_norm() const { return final_norm_; }
  const HeadArgs& head() const { return head_; }  // with only the weights filled in
  Bytes memory() const { return {memory_.device(), memory_.size()}; }

  // Fills a slot that no view points to. It may run on another thread, beside a token.
  void copy_expert(size_t layer, size_t slot, size_t expert);
  void finish_copies() const { uploader_.finish(); }
  // Makes the views follow the placement's slots and splits. No kernel may be running.
  void update_views(Stream& stream);

 private:
  class Loader;
  void lay_out(Loader& loader);
  void lay_out_layer(Loader& loader, size_t index);
  MatrixView lay_out_matrix(Loader& loader, const PackedMatrix& matrix, RowSplit split, bool in_slot) const;
  void lay_out_head(Loader& loader);
  uint8_t* slot_rows(size_t layer, size_t slot, Role role) const;

  const Model& model_;
  const Placement& placement_;
  std::vector<LayerMemory> layers_;
  std::vector<MatrixView> views_;
  MatrixView* device_views_ = nullptr;
  PerRole<const float*> mixers_{};
  const float* final_norm_ = nullptr;
  HeadArgs head_{};
  DeviceBuffer memory_;
  PinnedBuffer pinned_views_;
  Uploader uploader_;
};

}  // namespace hotrow::gpu
