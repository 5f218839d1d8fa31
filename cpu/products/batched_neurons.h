#pragma once

#include "cpu/products/neurons.h"
#include "cpu/products/stored.h"

namespace hotrow::cpu {

// A NeuronFfn for many uses of the same neurons, which then read each row once. Gate and up go through a GEMM, of which
// only the picked neurons count. A tile of `down` is unpacked for all the uses, and each adds the rows that fire.
class BatchedNeurons {
 public:
  // All three must outlive it.
  BatchedNeurons(Team& team, const ModelConfig& config, StoredProducts& stored, size_t max_batch);

  // Both return the bytes read, counted for each use. For `always_gemm`, see StoredProducts.
  // This one writes the scores, from inputs that are the outputs of `reduce`.
  uint64_t score(const NeuronFfn& ffn, std::span<const NeuronUse> uses, bool always_gemm);
  uint64_t multiply(const NeuronFfn& ffn, std::span<const NeuronUse> uses);

 private:
  // The entries of one block of SparseTile::max_rows neurons.
  struct Block {
    uint32_t* starts;
    uint8_t* rows;
    float* coefficients;
  };

  uint64_t multiply_range(const SourceMatrix::Part& part, const NeuronUse& neurons, size_t uses, bool always_gemm);
  Block block(size_t index, size_t uses) const;
  size_t list_firing(const NeuronFfn& ffn, std::span<const NeuronUse> uses, size_t index);
  void add_strip(const NeuronFfn& ffn, std::span<const NeuronUse> uses, size_t first_column, float* tile) const;

  Team& team_;
  const ModelConfig& config_;
  StoredProducts& stored_;
  Matrix range_ = SourceMatrix{{SourceMatrix::Part()}};  // the rows in use, as StoredProducts takes them
  std::vector<MatrixUse> matrix_uses_;                   // [uses]
  std::vector<float*> sums_;                             // [uses]
  Rows values_;                                          // [uses] the first sums, then those of up if there is a gate
  Buffer<uint32_t> starts_;
  Buffer<uint8_t> rows_;
  Buffer<float> coefficients_;
  Buffer<uint64_t> firing_;  // [blocks] a bit for each neuron that fires in any use
  Rows tiles_;               // [threads]
};

}  // namespace hotrow::cpu
