// The reference for stored.h. It goes by to_floats(), and so shares nothing with the vector kernels' unpacking.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/kernels/stored.h"

namespace hotrow::cpu {
namespace {

size_t weights_in(size_t inputs, size_t first) { return std::min(chunk_weights, inputs - first); }

const std::byte* chunk_of(const StoredRows& rows, size_t i, size_t first) {
  return rows.data + (rows.list != nullptr ? rows.list[i] : i) * rows.row_bytes + bytes_for(rows.type, first);
}

// Calls visit(row, input, weight) for every weight.
template <class Visit>
void for_each_weight(const StoredRows& rows, Visit visit) {
  float weights[chunk_weights];
  for (size_t i = 0; i < rows.count; ++i) {
    for (size_t first = 0; first < rows.inputs; first += chunk_weights) {
      to_floats(rows.type, chunk_of(rows, i, first), weights_in(rows.inputs, first), weights);
      for (size_t k = 0; k < weights_in(rows.inputs, first); ++k) visit(i, first + k, weights[k]);
    }
  }
}

void quantize_input(const float* x, size_t count, InputChunk* out) {
  for (size_t first = 0; first < count; first += 32) {
    InputChunk& chunk = out[first / chunk_weights];
    if (first % chunk_weights == 0) chunk = {};
    const size_t group = first % chunk_weights / 32, size = std::min<size_t>(32, count - first);
    float largest = 0;
    for (size_t i = 0; i < size; ++i) largest = std::max(largest, std::fabs(x[first + i])) + x[first + i] * 0;
    const float scale = chunk.scales[group] = largest / 127, inverse = 127 / std::max(largest, 1e-30F);
    int8_t* values = chunk.values + 32 * group;
    for (size_t i = 0; i < size; ++i) values[i] = static_cast<int8_t>(std::lrint(x[first + i] * inverse));
    for (size_t half = 0; half < 2; ++half) {
      const size_t run = 2 * group + half;
      chunk.sums[run] = static_cast<int16_t>(std::accumulate(values + 16 * half, values + 16 * (half + 1), 0));
      chunk.short_scales[run] = scale;
      chunk.short_totals[run] = scale * chunk.sums[run];
      chunk.totals[group] += chunk.short_totals[run];
    }
  }
}

void dot_blocks(const StoredRows& rows, const InputChunk* const* inputs, float* const* outputs, size_t uses) {
  for (size_t u = 0; u < uses; ++u) {
    std::fill_n(outputs[u], rows.count, 0.F);
    for_each_weight(rows, [&](size_t i, size_t k, float weight) {
      const InputChunk& chunk = inputs[u][k / chunk_weights];
      outputs[u][i] += weight * chunk.values[k % chunk_weights] * chunk.scales[k % chunk_weights / 32];
    });
  }
}

void dot_floats(const StoredRows& rows, const float* x, float* out) {
  std::fill_n(out, rows.count, 0.F);
  for_each_weight(rows, [&](size_t i, size_t k, float weight) { out[i] += weight * x[k]; });
}

void add_rows(const StoredRows& rows, const float* coefficients, float* sums) {
  for_each_weight(rows, [&](size_t i, size_t k, float weight) { sums[k] += weight * coefficients[i]; });
}

// Here a LevelChunk just keeps the stored bytes, which are fewer.
void unpack_chunks(const StoredRows& rows, size_t chunk, LevelChunk* out) {
  const size_t first = chunk * chunk_weights, bytes = bytes_for(rows.type, weights_in(rows.inputs, first));
  for (size_t i = 0; i < rows.count; ++i) std::memcpy(&out[i], chunk_of(rows, i, first), bytes);
}

void multiply_panels(WeightType type, const LevelChunk* rows, size_t row_count, size_t count, const InputPanel* panels,
                     size_t panel_count, float* sums) {
  const StoredRows stored{
      reinterpret_cast<const std::byte*>(rows), type, count, sizeof(LevelChunk), row_count, nullptr};
  for_each_weight(stored, [&](size_t i, size_t k, float weight) {
    for (size_t p = 0; p < panel_count; ++p) {
      for (size_t t = 0; t < panel_tokens; ++t) {
        const int8_t input = panels[p].values[k / 4][t][k % 4];
        sums[(p * row_count + i) * panel_tokens + t] += weight * input * panels[p].scales[k / 32][t];
      }
    }
  });
}

}  // namespace

const StoredKernels scalar_stored_kernels = {quantize_input, dot_blocks,    dot_floats,
                                             add_rows,       unpack_chunks, multiply_panels};

}  // namespace hotrow::cpu
