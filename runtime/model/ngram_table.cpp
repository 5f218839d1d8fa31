#include "runtime/model/ngram_table.h"

#include <algorithm>

namespace hotrow {

NgramTable NgramTable::generated(const NgramSpec& spec, const DenseMatrix& rows) {
  NgramTable table;
  table.append(rows);
  for (uint64_t back = 1; back <= spec.length; ++back) table.multipliers.push_back(back * 0x9E3779B9U | 1U);
  table.head_rows.assign(spec.heads(), spec.rows / spec.heads());
  for (size_t head = 0; head < spec.heads(); ++head) table.head_offsets.push_back(head * table.head_rows[head]);
  return table;
}

uint64_t NgramTable::bytes() const {
  uint64_t total = 0;
  for (const Shard& shard : shards) total += bytes_in(shard.rows);
  return total;
}

bool NgramTable::suits(const NgramSpec& spec) const {
  for (size_t head = 0; head < spec.heads(); ++head) {
    if (head_rows[head] == 0 || head_rows[head] > size() || head_offsets[head] > size() - head_rows[head]) return false;
  }
  return size() == spec.rows;
}

DenseMatrix NgramTable::row(const NgramSpec& spec, std::span<const Token> tokens, size_t head) const {
  const size_t length = 2 + head / spec.heads_per_length;
  uint64_t hash = static_cast<uint64_t>(tokens.back()) * multipliers.front();
  bool ended = false;
  for (size_t back = 1; back < length; ++back) {
    ended = ended || back >= tokens.size() || tokens[tokens.size() - 1 - back] == spec.end_token;
    hash ^= static_cast<uint64_t>(ended ? spec.end_token : tokens[tokens.size() - 1 - back]) * multipliers[back];
  }
  const size_t index = head_offsets[head] + hash % head_rows[head];
  const Shard& shard = *std::prev(std::ranges::upper_bound(shards, index, {}, &Shard::first_row));
  return output_range(shard.rows, index - shard.first_row, 1);
}

}  // namespace hotrow
