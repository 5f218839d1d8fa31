#pragma once

#include <algorithm>
#include <span>

#include "gpu/kernels/stored.h"
#include "runtime/model/model.h"

namespace hotrow::gpu {

// The parts of a SourceMatrix that become one StoredPart, with their rows one after another.
struct JoinedPart {
  std::span<const SourceMatrix::Part> parts;
  uint32_t first_output = 0;
  uint32_t outputs = 0;

  const DenseMatrix& like() const { return parts.front().weights; }  // for the type, the scale and the size of a row
  // How many of its outputs come before that one of the matrix.
  uint32_t outputs_before(uint32_t output) const {
    return std::clamp(output, first_output, first_output + outputs) - first_output;
  }

  // Calls `visit(part, first, count)` for what each part has of the rows from `first` to before `end`.
  template <class Visit>
  void for_each_range(size_t first, size_t end, Visit visit) const {
    size_t start = 0;
    for (const SourceMatrix::Part& part : parts) {
      const size_t stop = start + part.weights.outputs;
      const size_t from = std::clamp(first, start, stop), to = std::clamp(end, start, stop);
      if (from < to) visit(part, from - start, to - from);
      start = stop;
    }
  }
};

// Calls `visit(index, joined)` for each StoredPart of the matrix, and returns their number. A matrix whose tensors were
// cut up to reorder their rows has more parts than a StoredView holds, so its neighbours of one type are joined.
template <class Visit>
size_t for_each_joined_part(const SourceMatrix& matrix, Visit visit) {
  const auto stay_apart = [&](const SourceMatrix::Part& a, const SourceMatrix::Part& b) {
    return matrix.parts.size() <= max_parts || a.weights.type != b.weights.type || a.weights.scale != b.weights.scale ||
           a.bias.empty() != b.bias.empty();
  };
  size_t index = 0;
  uint32_t first_output = 0;
  for (std::span<const SourceMatrix::Part> rest = matrix.parts; !rest.empty(); ++index) {
    const auto last = static_cast<size_t>(std::ranges::adjacent_find(rest, stay_apart) - rest.begin());
    JoinedPart joined{.parts = rest.first(std::min(last + 1, rest.size())), .first_output = first_output};
    for (const SourceMatrix::Part& part : joined.parts) joined.outputs += static_cast<uint32_t>(part.weights.outputs);
    visit(index, joined);
    first_output += joined.outputs;
    rest = rest.subspan(joined.parts.size());
  }
  return index;
}

}  // namespace hotrow::gpu
