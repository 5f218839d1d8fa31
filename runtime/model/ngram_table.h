#pragma once

#include <span>
#include <vector>

#include "runtime/model/layer_spec.h"
#include "runtime/weights/dense.h"

namespace hotrow {

// The table of an NgramSpec, and its hash. It is far larger than memory needs to be: a token reads one row for each
// head.
struct NgramTable {
  struct Shard {
    size_t first_row = 0;
    DenseMatrix rows;
  };
  std::vector<Shard> shards;
  std::vector<uint64_t> multipliers;   // [length] for the token, then for each before it
  std::vector<uint64_t> head_rows;     // [heads]
  std::vector<uint64_t> head_offsets;  // [heads] the first row of each

  // For a generated model: its heads share the rows equally.
  static NgramTable generated(const NgramSpec& spec, const DenseMatrix& rows);

  void append(const DenseMatrix& rows) { shards.push_back({size(), rows}); }
  size_t size() const { return shards.empty() ? 0 : shards.back().first_row + shards.back().rows.outputs; }
  uint64_t bytes() const;
  // Whether it has the spec's rows, and every hash falls among them.
  bool suits(const NgramSpec& spec) const;

  // The row that a head has for the last of `tokens`.
  DenseMatrix row(const NgramSpec& spec, std::span<const Token> tokens, size_t head) const;
};

}  // namespace hotrow
