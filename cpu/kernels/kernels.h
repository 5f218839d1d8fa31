#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernels/stored.h"
#include "predictor/selection/selection.h"
#include "runtime/decoder/page_format.h"
#include "runtime/model/activation.h"
#include "runtime/weights/codes.h"

// Every CPU kernel, as a table with one instance for each ISA. scalar.cpp is the reference.
namespace hotrow::cpu {

constexpr size_t line_floats = 64 / sizeof(float);  // in a cache line

// How far a kernel may run past the last element of a list that it writes or pads.
constexpr size_t list_slack = 16;

// Rows that share one int8 scale: few for one token, and more for several, where each group costs a pass over every
// sum.
constexpr size_t group_rows = 16, max_shared_group = 32, block_rows = 128;
// The first rows of a run have the largest coefficients by far, and must not set the scale of many others.
static constexpr size_t group_after(size_t earlier, size_t left, size_t most) {
  const size_t size = earlier < group_rows ? group_rows : earlier < most ? earlier : most;
  return size < left ? size : left;
}
// Rows that are summed together. Those whose length is a power of two fall in the same sets of the L1 cache, which has
// as few as eight ways.
constexpr size_t pass_rows = 8;

// A run of a packed matrix's rows.
struct RowInputs {
  const uint16_t* input;
  const BFloat* mean;
  const BFloat* scale;
  size_t count;
};

// Keeps the coefficients of at least `threshold` in size, times `gain`.
struct RowFilter {
  float threshold;
  float gain;
};

struct RowList {
  uint32_t* rows;       // [count + list_slack] each counted from the start of its code's run
  float* coefficients;  // [count + list_slack]
  size_t count;
  size_t ends[codes::count];  // of the entries of each code, which are multiples of pass_rows
};
// A matrix's run of each code.
struct CodeRuns {
  CodeRows of[codes::count];
};

// The rows that any of a few uses selects. A use's coefficient is zero for each row that it skips.
struct SharedRowList {
  RowList list;  // its coefficients are [uses, stride]
  size_t uses;
  size_t stride;
};
constexpr size_t max_shared_uses = 16;

// One token's coefficients for one block of rows.
struct CoefficientBlock {
  int8_t values[block_rows];
  float scale;
  int32_t offset;    // cancels the tile's level_offset
  uint8_t safe_run;  // without VNNI: the quads of rows whose products can be summed in 16 bits
};

// Tokens in a batch are multiplied in multiples of this.
constexpr size_t token_step = 6;

// Up to block_rows rows by one tile of outputs. A weight is its level plus an offset, in half levels if planes are
// merged.
struct alignas(64) WeightTile {
  uint8_t values[block_rows / 4][codes::tile][4];
  int level_offset;
};
struct TileShape {
  size_t rows;
  size_t outputs;  // a tile or half of one
};

// The rings that one Viterbi search takes. Its targets are in these fractions of a level.
constexpr size_t rings_at_once = 32;
constexpr int steps_per_level = 512;
struct alignas(64) Rings {
  int16_t at[codes::ring][rings_at_once];  // by place, or by step
};
// A ring has no start. So a first search, this many steps either side of the seam, fixes the last nibble, and a second
// goes round from there. 4 steps leave 3% more error than trying every nibble, and 12 under 1%. A fine plane's error
// hardly counts.
static constexpr uint32_t seam_reach(codes::Code code) { return codes::plane_of(code) == codes::coarse ? 12 : 4; }

// out = rotated * scale + offset + the sum of exact rows times their inputs.
struct Finish {
  const float* rotated;         // [length]
  const BFloat* scale;          // [length]
  const float* offset;          // [length]
  const BFloat* exact;          // [exact_rows, exact_stride]
  const uint16_t* exact_input;  // [exact_rows]
  size_t exact_rows;
  size_t exact_stride;
  size_t length;  // a multiple of codes::unit
};

struct IndexRange {
  size_t first;
  size_t end;
};

// sums[m, n] += left[m, k] * right[k, n], in float. Strides count floats; those of `left` can also transpose it.
struct FloatProduct {
  const float* left;
  size_t left_row_stride;
  size_t left_column_stride;
  const float* right;
  size_t right_stride;
  float* sums;
  size_t sums_stride;
  size_t m, n, k;
};

// A tile of float rows, and for each of many uses a short list of them, with their coefficients.
struct SparseTile {
  static constexpr size_t max_rows = 64, max_columns = 256;
  static constexpr size_t stride = max_columns + 16;  // a power of two would collide in the cache

  const float* weights;  // [max_rows, stride], with zeros up to max_columns
  size_t columns;
  size_t uses;
  const uint32_t* starts;  // [uses + 1] of each use's entries in the next two
  const uint8_t* rows;
  const float* coefficients;
  float* const* sums;  // [uses], which are added to from first_column on
  size_t first_column;
};

// The pages that one call of `attend` takes, at most.
constexpr size_t span_pages = 4;
constexpr size_t span_tokens = span_pages * page_tokens;
constexpr size_t max_queries = 4;

// A query's attention over the positions so far. Each has the weight exp(score - peak).
struct RunningSoftmax {
  float peak = -1e30F;
  float total = 0;       // of the weights
  float* mix = nullptr;  // [values.size] the sum of the values times their weights
};

// Queries that share one head of the KV cache. Positions count from the start of the first page.
struct Attention {
  HeadFormat format;
  // The head's part of each page. The one after the last is only prefetched.
  const uint8_t* keys[span_pages + 1];
  const uint8_t* values[span_pages];
  size_t count;
  const float* queries[max_queries];  // [keys.size] each, scaled, and rotated as the keys are
  // In latent attention, [values.size] each: what the values add to the scores. Otherwise null.
  const float* latent_queries[max_queries];
  RunningSoftmax* softmaxes[max_queries];
  size_t starts[max_queries];     // the first position that each sees
  size_t ends[max_queries];       // after its last, and after its start; ascending
  size_t positions[max_queries];  // its own
  float slopes[max_queries];      // what a score loses for each position of distance from that
};

// Consecutive tokens of one sequence, through one value head of a DeltaNetSpec.
struct DeltaRule {
  float* state;  // [key_size * value_size, rounded up to 64], in an order that is the kernel's own
  size_t key_size;
  size_t value_size;
  size_t tokens;
  // The first token's. The next one's are `stride` floats on.
  const float* query;  // [key_size]
  const float* key;    // [key_size]
  const float* value;  // [value_size]
  const float* beta;
  const float* decay;
  size_t stride;
  float* out;  // [tokens, out_stride]
  size_t out_stride;
};

// Consecutive tokens of one sequence, through one head of a MambaSpec.
struct StateScan {
  float* state;  // [state_size * head_size, rounded up to 32], in an order that is the kernel's own
  size_t state_size;
  size_t head_size;
  size_t tokens;
  // The first token's. The next one's are `stride` floats on.
  const float* x;  // [head_size]
  const float* b;  // [state_size]
  const float* c;  // [state_size]
  size_t stride;
  const float* time_steps;  // [tokens]
  const float* decays;      // [tokens]
  float skip;
  float* out;  // [tokens, out_stride]
  size_t out_stride;
};

// Consecutive tokens of one sequence, through some channels of a ConvolutionSpec.
struct Convolution {
  static constexpr size_t max_channels = 256, max_taps = 16;

  const float* weights;  // [taps, weight_stride], the oldest input's first
  size_t weight_stride;
  const float* bias;  // [channels], or null
  size_t taps;
  size_t channels;
  float* history;  // [taps - 1, channels] the inputs before the first token, the oldest first
  float* values;   // [tokens, stride]
  size_t stride;
  size_t tokens;
};

// RMSNorm; or, with a bias, LayerNorm.
struct Norm {
  const float* weight;
  const float* bias;
  size_t size;
  float epsilon;
};

struct Kernels {
  const char* name;  // as --isa spells it
  const char* description;
  const StoredKernels& stored;

  // out[r] = (x[input[r]] - mean[r]) * scale[r]; `out` has list_slack to spare.
  void (*coefficients)(const float* x, RowInputs rows, float* out);
  // Appends the rows that pass, numbered from `first_row`.
  void (*select_rows)(const float* coefficients, size_t count, RowFilter filter, uint32_t first_row, RowList& list);
  // sums[outputs] = the listed rows' levels times their coefficients. `outputs` is a multiple of codes::unit, and
  // `scratch` has as many.
  void (*sum_rows)(const CodeRuns& runs, const RowList& list, size_t outputs, float* sums, int32_t* scratch);

  // The same two for a few uses, from coefficients[uses, stride] and filters[uses], into sums[uses, sum_stride].
  // Selecting returns how many rows passed, counted for each use.
  size_t (*select_shared_rows)(const float* coefficients, size_t count, const RowFilter* filters, uint32_t first_row,
                               SharedRowList& shared);
  void (*sum_shared_rows)(const CodeRuns& runs, const SharedRowList& shared, size_t outputs, float* sums,
                          size_t sum_stride);

  // Quantises count <= block_rows coefficients, zeroing those that fail the filter. Returns how many passed.
  size_t (*quantize_block)(const float* coefficients, size_t count, RowFilter filter, bool merged,
                           CoefficientBlock& block);
  // Merges in `fine`, unless it is null.
  void (*unpack_tile)(CodeRows plane, const CodeRows* fine, TileShape shape, WeightTile& tile);
  // sums[token, codes::tile] += blocks[token] * tile, for token_step tokens.
  void (*multiply_tile)(const WeightTile& tile, TileShape shape, const CoefficientBlock* blocks, float* sums);

  // The two steps of rotate(). The second writes some columns of some pairs of blocks, in multiples of codes::unit.
  void (*hadamard_blocks)(float* values, size_t blocks, size_t block);
  void (*mix_blocks)(const Rotation& rotation, const float* values, IndexRange pairs, IndexRange columns, float* out);
  void (*finish)(const Finish& finish, const float* x, float* out);

  // dots[i] = the dot product of x with level + level_offset of row rows[i], laid out in halves, with 4 or 2 bits.
  void (*dot_rows)(CodeRows plane, const uint32_t* rows, size_t count, const int8_t* x, int32_t* dots);
  // Finds the nibbles whose levels are nearest to the targets, or nearly so, and takes those levels off the targets.
  void (*search_rings)(codes::Code code, Rings& targets, Rings& nibbles);
  // uses[u].output[first_output + n] = row n of `weights` . uses[u].input
  void (*multiply_dense)(const DenseMatrix& weights, const MatrixUse* uses, size_t count, size_t first_output);
  void (*add_product)(const FloatProduct& product);
  void (*add_sparse_tile)(const SparseTile& tile);

  // Adds a span of the cache to each query's running softmax.
  void (*attend)(const Attention& attention);
  // The Hadamard transform of a quantised format, which is its own inverse.
  void (*rotate_head)(const VectorFormat& format, float* head);
  // Turns head[i] and head[i + pairs] by the i-th angle.
  void (*rope)(float* head, const float* cos, const float* sin, size_t pairs);
  // Pads `out` with zeros, at most to a multiple of 16.
  void (*to_halves)(const float* values, size_t count, Half* out);
  // For each token: S = decay * S, then S += key * (beta * (value - S'key))', and out = S'query.
  void (*delta_rule)(const DeltaRule& rule);
  // For each token: S = decay * S + b * (time_step * x)', and out = S'c + skip * x.
  void (*scan_state)(const StateScan& scan);
  // Replaces the values by their convolution, and moves the history on past them.
  void (*convolve)(const Convolution& convolution);

  // Returns the Euclidean norm of x, which may be `out`.
  float (*normalize)(const float* x, const Norm& norm, float* out);
  // first = rule(first, up). `up` is not read without a gate.
  void (*activate)(const NeuronRule& rule, float* first, const float* up, size_t count);
  // values *= sigmoid(gates)
  void (*gate)(float* values, const float* gates, size_t count);
  void (*add_scaled)(float* sum, const float* values, float scale, size_t count);
  // log(sum(exp(values))), and the KL divergence of two distributions given as logits with those totals.
  float (*log_total)(const float* values, size_t count);
  float (*divergence)(const float* p, float p_total, const float* q, float q_total, size_t count);
  // The wrapping sum of `count` words, a multiple of 64: the plain read that measures memory bandwidth.
  uint32_t (*sum)(const uint32_t* words, size_t count);

  // Overwrites `values`.
  void rotate(const Rotation& rotation, float* values, float* out) const {
    hadamard_blocks(values, rotation.blocks, rotation.block);
    mix_blocks(rotation, values, {0, rotation.pairs()}, {0, rotation.block}, out);
  }
};

extern const Kernels scalar_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avxvnni_kernels;
extern const Kernels avx512_kernels;

}  // namespace hotrow::cpu
