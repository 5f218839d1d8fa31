#pragma once

#include <algorithm>
#include <map>

#include "gpu/blas/tuner.h"
#include "gpu/driver/arena.h"
#include "gpu/prefill/path.h"
#include "gpu/prefill/streamer.h"

namespace hotrow::gpu {

// One matrix, and the tokens of a long batch that use it.
struct TiledProduct {
  const Matrix* matrix = nullptr;
  const MatrixView* packed = nullptr;  // the card's rows, in the host's copy of one view or the other
  const StoredView* stored = nullptr;
  bool streams = false;  // the other rows are sent along, and do not stay with the CPU
  Input input{};
  uint32_t tokens = 0;
  const uint32_t* list = nullptr;  // each token's use, for an expert
  float* sums = nullptr;           // [tokens, stride]
  uint32_t stride = 0;
  std::optional<Activation> activation;  // one that may as well be applied at once
};

struct alignas(MatrixView) AnyView {
  std::byte room[std::max(sizeof(MatrixView), sizeof(StoredView))];
};

// The GEMMs of gpu/kernels/tiles.h, and their memory. It only queues work.
class TiledProducts {
 public:
  struct Limits {
    size_t tokens = 0;
    size_t inputs = 0;
    size_t length = 0;                   // the largest padded outputs
    size_t expert_length = 0;            // the same, of the experts
    double stored_bytes_per_weight = 0;  // of the largest type
    size_t experts = 0;
    size_t expert_bytes = 0;                 // of the largest matrix
    size_t least_expert_weights = SIZE_MAX;  // in `down`
    size_t most_expert_weights = 0;
  };
  static Limits limits_for(const Model& model, size_t tokens);
  static size_t least_tile_weights(const Limits& limits);
  static uint64_t device_bytes(const Limits& limits, const PrefillPath& path);
  static uint64_t pinned_bytes(const Limits& limits, const PrefillPath& path);

  TiledProducts(Context& context, Stream& stream, PrefillPath& path, const Limits& limits, Streamer::Parallel parallel);

  const PrefillPath& path() const { return path_; }
  float* expert_sums() const { return memory_.expert_sums; }
  Streamer& streamer() { return *streamer_; }
  void* expert_views() const { return memory_.expert_views; }  // room for those of both products
  uint64_t bytes_streamed() const { return streamer_ ? streamer_->bytes_sent() : 0; }

  // For quantize(), or for the finish() of the product before.
  TokenArgs token_args(const TiledProduct& product) const;
  void quantize(const TiledProduct& product);
  // Returns the start of finish()'s arguments: what is left to do of scales and bias, and of the rotation in chunks.
  FinishTokensArgs multiply(const TiledProduct& product);
  void finish(const FinishTokensArgs& args, size_t tokens);
  // Whether multiply() applies the product's activation.
  bool activates(const TiledProduct& product) { return first_gemm(product).activation != 0; }

  // Calls `queue` for each tile of a stored matrix, with a view of the tile's rows on the card.
  void for_each_tile(const TiledProduct& product,
                     FunctionRef<void(const StoredView&, uint32_t first, uint32_t count)> queue);

  // The different Gemms that multiply() would ask of the library. Throws an Error if it cannot do one.
  std::vector<Gemm> gemms_of(const TiledProduct& product);
  bool is_tuned(const Gemm& gemm) const { return path_.cache->find(gemm, path_.library_workspace).has_value(); }
  std::vector<TunedGemm> tune(std::span<const Gemm> gemms, bool exhaustive, Reporter& reporter);

 private:
  struct Memory {
    Memory(Arena& arena, const Limits& limits, const PrefillPath& path);
    uint8_t* weights = nullptr;  // a tile
    uint8_t* tokens = nullptr;
    float* token_scales = nullptr;
    float* output_scales = nullptr;  // of the whole matrix, as is the bias
    float* bias = nullptr;
    float* expert_sums = nullptr;
    uint8_t* library_workspace = nullptr;
    uint8_t* streamed = nullptr;
    AnyView* expert_views = nullptr;
  };

  uint32_t inputs_of(const TiledProduct& product) const;
  uint32_t outputs_of(const TiledProduct& product) const;
  uint32_t tile_outputs(const TiledProduct& product) const;
  bool scales_outputs(const TiledProduct& product) const;
  Gemm first_gemm(const TiledProduct& product);
  GemmMemory memory_at(float* sums, uint32_t first_output) const;
  const std::optional<lt::Algorithm>& algorithm_for(const Gemm& gemm);
  void multiply_tile(const TiledProduct& product, Gemm gemm, uint32_t first, uint32_t count);
  void unpack_packed(const TiledProduct& product, uint32_t first, uint32_t count);

  Context& context_;
  Stream& stream_;
  PrefillPath& path_;
  DeviceBuffer buffer_;
  Memory memory_;
  std::optional<Streamer> streamer_;
  std::vector<Streamer::Piece> pieces_;                      // of the stored tile that is being sent
  std::map<Gemm, std::optional<lt::Algorithm>> algorithms_;  // with none where the library has none
};

}  // namespace hotrow::gpu
