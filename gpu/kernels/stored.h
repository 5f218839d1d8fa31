#pragma once

#include "gpu/kernels/operands.h"
#include "runtime/weights/types.h"

// Products with weights as a GGUF file stores them. The input is prepared once, then multiplied.
namespace hotrow::gpu {

constexpr uint32_t group_inputs = 32;
struct alignas(16) InputGroup {
  int32_t words[group_inputs / 4];
  float scale;
  float totals[2];  // of each half, times the scale
  float total;      // of both
};

// An Input, with its norm or activation applied, in int8 for quantised rows and in float for the others.
struct PreparedInput {
  InputGroup* groups;  // [rows, count]
  float* floats;       // [rows, count * group_inputs]; null if the model has no float rows
  uint32_t count;
  uint32_t width;
  uint32_t uses_per_row;
};

// The grid is [count / prepare_groups, rows].
constexpr uint32_t prepare_groups = block_threads / 8;
struct PrepareArgs {
  Input input;
  PreparedInput out;
};

// The card's rows of one tensor.
struct StoredPart {
  const uint8_t* rows;
  const float* bias;  // or null
  uint32_t row_bytes;
  uint32_t first_output;
  uint32_t outputs;
  WeightType type;
  float scale = 1;  // of every weight
};

// The card's part of a SourceMatrix: its leading outputs. Like a MatrixView, it lives in device memory.
constexpr uint32_t max_parts = 4;
struct StoredView {
  StoredPart parts[max_parts];
  uint32_t outputs;
};

// dot_stored_int8 has the grid [outputs of the largest part / dot_rows, uses, parts], and dot_threads.
// gemm_stored_int8 has [the same / stored_tile, tokens / stored_tile, experts * parts].
// gemm_stored_mma has [the same / mma_rows, any number that share the uses out, experts * parts], and an MmaStep of
// dynamic shared memory for each warp. It needs sm_75.
// gemm_stored_prompt, which does too, has [any number that share the uses out, the same / wide_rows, experts *
// parts]. take_host_outputs has [stride / block_threads, tokens].
constexpr uint32_t dot_threads = 128, dot_rows = 16, stored_tile = 64;
constexpr uint32_t mma_threads = 192, mma_rows = 16, mma_groups = 8, mma_uses = 32;
constexpr uint32_t wide_rows = 128, wide_uses = 64;
// Some groups of rows or of uses, in shared memory. Padded, so that a warp's loads fall in different banks.
template <uint32_t Rows, uint32_t Groups>
struct alignas(16) MmaOperand {
  int32_t levels[Rows][Groups * group_inputs / 4 + 8];
  float scalings[Groups][Rows + 1][4];  // of a row: the halves' scales, then their shifts
};
using MmaStep = MmaOperand<mma_rows, mma_groups>;
struct StoredArgs {
  const StoredView* views;
  const ExpertChoice* choices;  // [uses]; null if each token uses each of the first `heads` views in turn
  uint32_t heads = 1;
  uint32_t parts;
  PreparedInput input;
  float* out;  // [uses, stride]
  uint32_t stride;
  uint32_t outputs;  // of the whole matrix
  uint32_t tokens;
  const uint32_t* counts;  // as in GemmArgs
  const uint32_t* lists;
  const float* host_outputs;  // [tokens, stride]
  unsigned long long* bytes_read;
  StoredPart only_part;  // for a GEMM, if `views` is null
};

// The card's neurons of a NeuronFfn. Row i of each part is that of neuron ids[i]; biases are by neuron. The ids ascend,
// so each expert's rows are a range. The dense FFN, or the shared expert, counts as the expert after the last.
//
// A token has `candidates`: `expert_rows` for each expert that it uses, then the dense FFN's rows.
// dot_neurons_int8 has the grid [candidates / warps in a block, tokens].
// sum_neurons has [groups of the width / 32, parts, tokens], and leaves a sum for each part.
constexpr uint32_t max_neuron_parts = 32;
struct NeuronArgs {
  StoredPart first;
  StoredPart up;  // with no rows if there is no gate
  StoredPart down;
  const uint32_t* ids;
  const uint32_t* first_rows;  // [experts + 1]
  uint32_t experts;            // 0 without a router, and so is `used`
  uint32_t used;
  uint32_t expert_neurons;
  uint32_t dense_neurons;
  uint32_t expert_rows;  // the most that the card has of any one expert
  uint32_t candidates;
  float threshold;
  NeuronRule rule;
  PreparedInput input;
  const ExpertChoice* choices;  // [tokens, used]
  const float* expert_scores;   // [tokens, used, expert_neurons]
  const float* dense_scores;    // [tokens, dense_neurons]
  float* values;                // [tokens, candidates], times the router's weights
  float* sums;                  // [tokens, parts, stride]
  uint32_t stride;
  unsigned long long* bytes_read;
};

}  // namespace hotrow::gpu
