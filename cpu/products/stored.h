#pragma once

#include <vector>

#include "cpu/products/product.h"
#include "cpu/team.h"
#include "runtime/base/buffer.h"

namespace hotrow::cpu {

// A panel costs about as much as this many tokens by dot products, however few of its lanes are in use.
constexpr size_t least_gemm_uses = 9;

// Products with weights as their source stores them. Quantised rows meet int8 inputs: a few tokens dot each row as it
// streams by, and many go through a GEMM. Float rows, and all rows if `exact`, are multiplied in float.
class StoredProducts {
 public:
  StoredProducts(Team& team, const ProductLimits& limits, bool exact);

  // All three return the bytes read, counted for each use. The outputs that the GPU has are left alone.
  // With `always_gemm`, a token's result does not depend on how many others use the same matrix.
  uint64_t multiply(std::span<const Product> products, bool always_gemm = false);
  uint64_t multiply(const SourceMatrix& matrix, std::span<const MatrixUse> uses);
  uint64_t multiply(const DenseMatrix& weights, std::span<const MatrixUse> uses);

 private:
  // The uses of one matrix, with their inputs in int8.
  struct Inputs {
    std::span<const MatrixUse> uses;
    size_t width = 0;
    bool gemm = false;
    bool quantized = false;
    InputChunk* chunks = nullptr;  // [uses, chunks] for a few
    InputPanel* panels = nullptr;  // [chunks, panels] for many
  };
  struct Job {
    DenseMatrix weights;
    const float* bias;  // or null
    size_t first_output;
    const Inputs* inputs;
    size_t unit_rows;  // tasks are made of whole units
    size_t first_unit = 0;
    size_t end_unit = 0;
  };
  struct Scratch {
    Buffer<InputChunk> chunks;
    Buffer<LevelChunk> levels;
    Buffer<float> sums;  // [panels, rows, panel_tokens]
  };

  void add_matrix(const SourceMatrix& matrix, std::span<const MatrixUse> uses, size_t skipped, bool always_gemm);
  void add_job(const DenseMatrix& weights, const float* bias, size_t first_output);
  bool takes_int8(const DenseMatrix& weights) const { return !exact_ && !is_float(weights.type); }
  uint64_t run();
  void quantize_inputs();
  void fill_panel(const Inputs& inputs, size_t panel, Scratch& scratch) const;
  void run_rows(const Job& job, size_t first_row, size_t end_row, Scratch& scratch) const;
  void dot(const StoredRows& rows, const Inputs& inputs, size_t first_output) const;
  void gemm(const StoredRows& rows, const Inputs& inputs, size_t first_output, Scratch& scratch) const;

  Team& team_;
  bool exact_;
  std::vector<Inputs> inputs_;
  std::vector<Job> jobs_;
  std::vector<std::pair<const Inputs*, size_t>> panel_tasks_;
  Buffer<InputChunk> chunks_;
  Buffer<InputPanel> panels_;
  std::vector<Scratch> scratch_;  // [threads]
};

}  // namespace hotrow::cpu
