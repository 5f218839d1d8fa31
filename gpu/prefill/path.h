#pragma once

#include <optional>

#include "gpu/blas/algorithm_cache.h"
#include "runtime/model/model.h"

// Which arithmetic multiplies a long batch on this card.
namespace hotrow::gpu {

struct TileKernel {
  Number number;
  bool library;  // cuBLASLt's, or ours
  int least_sm;
  float added_error;  // the relative squared error that rounding both operands adds to a product
};

// Every GEMM that the tiles of gpu/kernels/tiles.h can go through. Before sm_75, 16 bits are slow or absent.
constexpr TileKernel tile_kernels[] = {{Number::int8, false, 61, 3e-4F},
                                       {Number::int8, true, 75, 3e-4F},
                                       {Number::fp8, true, 89, 1.4e-3F},
                                       {Number::fp16, true, 75, 0},
                                       {Number::bf16, true, 80, 0}};

struct GemmRequest {
  enum Kind { automatic, own, int8, fp8, fp16 } kind = automatic;
  Path algorithm_cache;                // empty for the usual place
  std::vector<std::string> libraries;  // to try in place of the usual ones
};

// Settled at load. It must not outlive the context.
struct PrefillPath {
  // Without one, no product is tiled, and batches take the GEMMs that read the weights as they are.
  std::optional<TileKernel> kernel;
  std::unique_ptr<BlasLibrary> library;
  std::optional<AlgorithmCache> cache;
  std::string reason;
  bool forced = false;               // by the user, and so not to be given up
  bool prefers_own = false;          // the library was not looked for
  std::string_view own_instruction;  // with which those GEMMs multiply: "mma" or "dp4a"

  // Set by the plan.
  size_t tile_weights = 0;  // in a tile, at most
  size_t library_workspace = 0;
  size_t least_tokens = 32;  // in a batch, or on average for an expert; under that, unpacking costs too much
  size_t least_expert_weights = 1 << 22;  // smaller experts would be bound by their launches
  size_t streams_from = SIZE_MAX;         // from this many tokens, the CPU's rows are streamed to the card

  size_t least_streamed_uses = 0;  // in such a batch, the CPU is faster for an expert with fewer

  // If not, one launch takes many experts.
  bool tiles_experts_of(size_t weights) const { return library && weights >= least_expert_weights; }
  bool streams() const { return streams_from != SIZE_MAX; }
};

// Whether long batches go without the library even if it is there.
bool prefers_own_kernels(const Model& model, const DeviceFacts& facts, GemmRequest::Kind kind);
// Refuses a kind that the card lacks, with an Error. It needs no model, so it can come before a download.
void require_card_for(GemmRequest::Kind kind, const DeviceFacts& facts);
// The request has passed require_card_for(). A kind that was asked for and cannot be had for another cause is an
// Error. Otherwise `reason` says why the path is what it is.
PrefillPath choose_prefill_path(Context& context, const Model& model, const GemmRequest& request, Reporter& reporter);

// "int8 by int8 on tensor cores, through cuBLASLt 13.0.0"
std::string describe(const PrefillPath& path, const DeviceFacts& facts);

}  // namespace hotrow::gpu
