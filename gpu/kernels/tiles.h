#pragma once

#include "gpu/kernels/branch.h"
#include "gpu/kernels/stored.h"

// A long batch's product as a plain GEMM: the tokens are quantised, the weights are unpacked a tile of outputs at a
// time, and one kernel finishes each token. Both operands have their inputs along the last axis (TN).
namespace hotrow::gpu {

enum class Number : uint32_t { int8, fp8, fp16, bf16 };
HOTROW_SHARED constexpr uint32_t size_of(Number number) { return number >= Number::fp16 ? 2 : 1; }

// One scale must serve a whole row of int8, which an outlier would waste. So each run of 32 inputs, in both operands,
// takes these signs and a Hadamard transform: that spreads the outlier, and only multiplies their product by 32.
constexpr uint32_t run_inputs = 32, run_signs = 0x9D2C5681;
constexpr uint32_t tile_inputs = 128;  // `k` is a multiple of this

struct Operand {
  uint8_t* values;  // [rows, k]; zero past the inputs
  float* scales;    // [rows]; null if the values are not scaled
  uint32_t k;
  Number number;
};

// A block for each row of `out`.
struct TokenArgs {
  Input input;
  const uint32_t* list;  // the use for each row; or null
  // For a packed matrix, the first `rows` of its coefficients are taken in place of the input. Its rows are sorted
  // from hot to cold, so run j has every (k / 32)th from j on.
  const uint16_t* row_input;
  const uint16_t* row_mean;
  const uint16_t* row_scale;
  uint32_t rows;
  float gain;  // on the scales: undoes what unpacking multiplies the weights by
  Operand out;
};

// One plane. Its first rows are on the card for good, and some outputs of the next may have been streamed there.
struct PlaneTile {
  const uint8_t* resident;
  const uint8_t* streamed;
  uint32_t resident_rows;
  uint32_t rows;
};

// The grid is [outputs / codes::tile, k / tile_inputs].
struct UnpackPackedArgs {
  PlaneTile planes[2];
  codes::Runs runs;
  uint32_t length;  // of a resident row
  uint32_t first_output;
  uint32_t outputs;
  Operand out;
};
// What the GEMM's sums must be multiplied by, to be in levels.
HOTROW_SHARED constexpr float packed_gain(Number number) { return number == Number::fp8 ? 0.125F : 0.0625F; }

// A warp for each of `outputs`. Those that no part has are zero.
struct UnpackStoredArgs {
  StoredView view;
  uint32_t first_output;
  uint32_t outputs;
  uint32_t width;
  Operand out;
  float* bias;  // [outputs]
};

// Without cuBLASLt. The grid is [m / stored_tile, n / stored_tile], and m is a multiple of that.
struct TileGemmArgs {
  const uint8_t* weights;
  const uint8_t* tokens;
  uint32_t n;
  uint32_t k;
  int32_t* sums;  // [n, stride]
  uint32_t stride;
};

// What follows the GEMM, in this order; a null pointer leaves its step out. A block for each token.
constexpr uint32_t token_threads = 512, token_buffer = 8192;
struct FinishTokensArgs {
  const float* sums;  // [tokens, stride]
  uint32_t integer_sums;
  const float* token_scales;
  const float* output_scales;
  const float* bias;
  const uint32_t* list;  // the use for each token
  float* values;         // [uses, stride]; may be `sums`
  uint32_t stride;
  const float* host_sums;    // [uses, stride]
  uint32_t outputs_on_card;  // of a stored matrix
  uint32_t outputs;

  uint32_t chunk;      // a packed matrix's Hadamard transform is done in chunks of this size
  const float* mixer;  // and then across them, with the rest of what the matrix says
  uint32_t blocks;
  MatrixView matrix;
  Input input;

  BranchArgs branch;  // if it has a residual
  TokenArgs next;     // if it has values to write
  uint32_t bytes;     // that each token counts as read
  unsigned long long* bytes_read;
};

}  // namespace hotrow::gpu
