#pragma once

#include <vector>

#include "gpu/driver/uploader.h"
#include "gpu/kernels/head.h"
#include "gpu/kernels/stored.h"
#include "gpu/model/cache_memory.h"
#include "predictor/placement/placement.h"

namespace hotrow::gpu {

// The card's copy of the weights that a placement gives it, and the KV cache beside them. footprint.h has the sizes.
class Weights {
 public:
  struct ProductMemory {
    size_t first_view = 0;            // among the packed views, or the stored ones
    const float* rotation = nullptr;  // the mixer of its Rotation, if it is packed
    uint64_t offset_in_frame = 0;     // if it is routed
  };
  struct StreamViews {
    size_t down = 0;  // with `inject` as a second part. Both have the division by the number of streams
    size_t up = 0;
  };
  // What a layer lacks is null.
  struct LayerMemory {
    PerVector<const float*> vectors{};
    const uint8_t* router = nullptr;
    PerProduct<ProductMemory> products;
    NeuronArgs neurons{};                         // with only the weights filled in
    size_t reduce_view = 0;                       // of their predictor
    std::array<size_t, max_ffns> expand_views{};  // the first of each FFN's: an expert has one
    size_t expert_down_view = 0;                  // these two are for experts in a latent space
    size_t expert_up_view = 0;
    size_t query_up_view = 0;  // these three are for latent attention. The last two have a view for each head
    size_t key_up_view = 0;
    size_t value_up_view = 0;
    StreamViews mixer_streams, ffn_streams;
    size_t ngram_view = 0;  // the keys, then the value
    uint8_t* frames = nullptr;
    uint64_t frame_bytes = 0;
  };

  // Copies everything, and releases the host's pages of the rows that it will no longer read. With `streams`, every
  // layer gets its small arrays, even where the placement gives the card no rows.
  Weights(Context& context, const Model& model, const Placement& placement, const KvCache& cache, bool streams);

  const LayerMemory& layer(size_t index) const { return layers_[index]; }
  const Placement& placement() const { return placement_; }
  CacheMemory& cache() { return cache_; }
  const CacheMemory& cache() const { return cache_; }
  const ProductMemory& product(const ProductSpec& spec) const { return layers_[spec.layer].products[spec]; }
  const MatrixView* packed_view(size_t index) const { return device_packed_views_ + index; }
  const StoredView* stored_view(size_t index) const { return device_stored_views_ + index; }
  const MatrixView& host_packed_view(size_t index) const { return packed_views_[index]; }
  const StoredView& host_stored_view(size_t index) const { return stored_views_[index]; }
  // The view of an expert whose frame pieces are at `place`; or, with null, of one that the card lacks.
  MatrixView packed_view_at(const ProductSpec& product, size_t expert, const uint8_t* place) const;
  StoredView stored_view_at(const ProductSpec& product, size_t expert, const uint8_t* place) const;
  const uint8_t* place_of(const ProductSpec& product, size_t expert) const;  // null unless it is resident
  Norm final_norm() const { return final_norm_; }
  const float* alibi_slopes() const { return alibi_slopes_; }
  size_t projection_view() const { return projection_view_; }
  const float* per_layer_norm() const { return per_layer_norm_; }  // with the division by sqrt(2)
  const HeadArgs& packed_head() const { return head_; }            // with only the weights filled in
  const StoredView* stored_head() const { return stored_view(stored_views_.size() - 1); }
  StreamViews head_streams() const { return head_streams_; }
  Bytes memory() const { return {memory_.device(), memory_.size()}; }

  // Fills a frame that no view points to. It may run on another thread, beside a token.
  void copy_expert(size_t layer, size_t frame, size_t expert);
  void finish_copies() const { uploader_.finish(); }
  // Makes the views follow the placement's frames and splits. No kernel may be running.
  void update_views(Stream& stream);

 private:
  class Loader;
  void lay_out(Loader& loader);
  void lay_out_layer(Loader& loader, size_t index);
  void lay_out_matrix(Loader& loader, const PackedMatrix& matrix, RowSplit split, const ProductSpec& product);
  void lay_out_matrix(Loader& loader, const SourceMatrix& matrix, RowSplit split, bool in_frame);
  void lay_out_predictor(Loader& loader, const LayerSpec& spec);
  void lay_out_neurons(Loader& loader, const LayerSpec& spec);
  size_t lay_out_dense(Loader& loader, const DenseMatrix& matrix, size_t heads = 1);
  size_t lay_out_joined(Loader& loader, std::initializer_list<DenseMatrix> parts);
  StreamViews lay_out_streams(Loader& loader, StreamMatrices matrices);
  void lay_out_per_layer(Loader& loader);
  void lay_out_head(Loader& loader);
  uint8_t* place_in_frame(const ProductSpec& product, size_t frame) const;
  void update_view(const ProductSpec& product, size_t expert);

  const Model& model_;
  const Placement& placement_;
  bool streams_;
  size_t first_layer_;
  std::vector<LayerMemory> layers_;
  CacheMemory cache_;
  std::vector<MatrixView> packed_views_;
  std::vector<StoredView> stored_views_;
  MatrixView* device_packed_views_ = nullptr;
  StoredView* device_stored_views_ = nullptr;
  Norm final_norm_{};
  const float* alibi_slopes_ = nullptr;
  size_t projection_view_ = 0;
  const float* per_layer_norm_ = nullptr;
  StreamViews head_streams_;
  HeadArgs head_{};
  DeviceBuffer memory_;
  PinnedBuffer pinned_views_;
  Uploader uploader_;
};

}  // namespace hotrow::gpu
