// The reference kernels: plain loops that say what the vector kernels must compute.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/trellis.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::cpu {
namespace {

// Returns the scale.
float quantize(const float* values, size_t count, int8_t* out) {
  float largest = 0;
  for (size_t i = 0; i < count; ++i) largest = std::max(largest, std::fabs(values[i]));
  const float inverse = 127 / std::max(largest, 1e-30F);
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<int8_t>(std::lrint(values[i] * inverse));
  return largest / 127;
}

void coefficients(const float* x, RowInputs rows, float* out) {
  for (size_t r = 0; r < rows.count; ++r)
    out[r] = (x[rows.input[r]] - to_float(rows.mean[r])) * to_float(rows.scale[r]);
}

void select_rows(const float* coefficients, size_t count, RowFilter filter, uint32_t first_row, RowList& list) {
  for (uint32_t r = 0; r < count; ++r) {
    if (std::fabs(coefficients[r]) < filter.threshold) continue;
    list.rows[list.count] = first_row + r;
    list.coefficients[list.count++] = coefficients[r] * filter.gain;
  }
}

void add_group(CodeRows plane, std::span<const uint32_t> rows, const float* coefficients, std::span<float> sums) {
  int8_t quantized[max_shared_group];
  const float scale = quantize(coefficients, rows.size(), quantized);
  for (size_t n = 0; n < sums.size(); ++n) {
    const size_t place = place_of(RowLayout::tiled, sums.size(), n);
    int total = 0;
    for (size_t r = 0; r < rows.size(); ++r) {
      total += quantized[r] * level_at(plane.code, plane.codes + rows[r] * plane.row_bytes, place);
    }
    sums[n] += static_cast<float>(total) * scale;
  }
}

void sum_groups(const CodeRuns& runs, const RowList& list, const float* coefficients, size_t most,
                std::span<float> sums) {
  std::ranges::fill(sums, 0.F);
  size_t first = 0;
  for (const codes::Code code : codes::all) {
    for (size_t start = first, size = 0; first < list.ends[code]; first += size) {
      size = group_after(first - start, list.ends[code] - first, most);
      add_group(runs.of[code], {list.rows + first, size}, coefficients + first, sums);
    }
  }
}

void sum_rows(const CodeRuns& runs, const RowList& list, size_t outputs, float* sums, int32_t* /*scratch*/) {
  sum_groups(runs, list, list.coefficients, group_rows, {sums, outputs});
}

size_t select_shared_rows(const float* coefficients, size_t count, const RowFilter* filters, uint32_t first_row,
                          SharedRowList& shared) {
  RowList& list = shared.list;
  size_t passed = 0;
  for (uint32_t r = 0; r < count; ++r) {
    const size_t before = passed;
    for (size_t use = 0; use < shared.uses; ++use) {
      const float value = coefficients[use * shared.stride + r];
      const bool skipped = std::fabs(value) < filters[use].threshold;
      list.coefficients[use * shared.stride + list.count] = skipped ? 0 : value * filters[use].gain;
      passed += skipped ? 0 : 1;
    }
    if (passed > before) list.rows[list.count++] = first_row + r;
  }
  return passed;
}

void sum_shared_rows(const CodeRuns& runs, const SharedRowList& shared, size_t outputs, float* sums,
                     size_t sum_stride) {
  for (size_t use = 0; use < shared.uses; ++use) {
    sum_groups(runs, shared.list, shared.list.coefficients + use * shared.stride, max_shared_group,
               {sums + use * sum_stride, outputs});
  }
}

size_t quantize_block(const float* coefficients, size_t count, RowFilter filter, bool merged, CoefficientBlock& block) {
  float kept[block_rows] = {};
  size_t passed = 0;
  for (size_t r = 0; r < count; ++r) {
    if (std::fabs(coefficients[r]) < filter.threshold) continue;
    kept[r] = coefficients[r];
    ++passed;
  }
  const int steps = merged ? 2 : 1;  // in a level
  block.scale = quantize(kept, block_rows, block.values) * filter.gain / static_cast<float>(steps);
  block.offset = -steps * codes::level_offset * std::accumulate(block.values, block.values + block_rows, 0);
  return passed;
}

void unpack_tile(CodeRows plane, const CodeRows* fine, TileShape shape, WeightTile& tile) {
  tile.level_offset = fine == nullptr ? codes::level_offset : 2 * codes::level_offset;
  for (size_t n = 0; n < shape.outputs; ++n) {
    const size_t place = place_of(RowLayout::tiled, shape.outputs, n);
    for (size_t r = 0; r < shape.rows; ++r) {
      const int level = level_at(plane.code, plane.codes + r * plane.row_bytes, place);
      tile.values[r / 4][n][r % 4] = static_cast<uint8_t>(level + codes::level_offset);
      if (fine == nullptr) continue;
      // Two fine levels make half a level. Ties go by the coarse level: a bias would all land on one output.
      const int rest = (level_at(fine->code, fine->codes + r * fine->row_bytes, place) + (level & 1)) >> 1;
      tile.values[r / 4][n][r % 4] = static_cast<uint8_t>(std::clamp(2 * (level + codes::level_offset) + rest, 1, 127));
    }
  }
}

void multiply_tile(const WeightTile& tile, TileShape shape, const CoefficientBlock* blocks, float* sums) {
  for (size_t token = 0; token < token_step; ++token) {
    for (size_t n = 0; n < shape.outputs; ++n) {
      int total = blocks[token].offset;
      for (size_t r = 0; r < shape.rows; ++r) total += blocks[token].values[r] * tile.values[r / 4][n][r % 4];
      sums[token * codes::tile + n] += static_cast<float>(total) * blocks[token].scale;
    }
  }
}

void hadamard_blocks(float* values, size_t blocks, size_t block) {
  for (size_t stride = 1; stride < block; stride *= 2) {
    for (size_t i = 0; i < blocks * block; ++i) {
      if ((i & stride) != 0) continue;
      const float low = values[i], high = values[i + stride];
      values[i] = low + high;
      values[i + stride] = low - high;
    }
  }
}

void mix_blocks(const Rotation& rotation, const float* values, IndexRange pairs, IndexRange columns, float* out) {
  for (size_t to = 0; to < rotation.blocks; ++to) {
    if (const size_t pair = std::min(to, rotation.blocks - to); pair < pairs.first || pair >= pairs.end) continue;
    std::fill(out + to * rotation.block + columns.first, out + to * rotation.block + columns.end, 0.F);
    for (size_t from = 0; from < rotation.blocks; ++from) {
      for (size_t i = columns.first; i < columns.end; ++i) {
        out[to * rotation.block + i] += rotation.mixer[to * rotation.blocks + from] * values[from * rotation.block + i];
      }
    }
  }
}

void finish(const Finish& task, const float* x, float* out) {
  for (size_t n = 0; n < task.length; ++n) {
    out[n] = task.rotated[n] * to_float(task.scale[n]) + task.offset[n];
    for (size_t r = 0; r < task.exact_rows; ++r) {
      out[n] += x[task.exact_input[r]] * to_float(task.exact[r * task.exact_stride + n]);
    }
  }
}

void dot_rows(CodeRows plane, const uint32_t* rows, size_t count, const int8_t* x, int32_t* dots) {
  const size_t length = 8 * plane.row_bytes / codes::bits_of(plane.code);
  for (size_t i = 0; i < count; ++i) {
    dots[i] = 0;
    for (size_t k = 0; k < length; ++k) {
      const size_t place = place_of(RowLayout::halves, length, k);
      dots[i] += x[k] * (level_at(plane.code, plane.codes + rows[i] * plane.row_bytes, place) + codes::level_offset);
    }
  }
}

// What trellis.h needs, for one ring at a time.
struct OneWord {
  using I = int16_t;
  static constexpr size_t lanes = 1;

  static I saturated(int value) { return static_cast<I>(std::clamp(value, INT16_MIN, INT16_MAX)); }
  static I broadcast_word(uint32_t value) { return static_cast<I>(value); }
  static I load_ints(const I* from, size_t /*count*/) { return *from; }
  static void store_ints(I* to, I value, size_t /*count*/) { *to = value; }
  static const int8_t* byte_table(const int8_t* entries) { return entries; }
  static I look_up(const int8_t* table, I index) { return static_cast<uint8_t>(table[index]); }
  static I add_words(I a, I b) { return saturated(a + b); }
  static I subtract_words(I a, I b) { return saturated(a - b); }
  static I min_words(I a, I b) { return std::min(a, b); }
  static I multiply_words(I a, I b) { return static_cast<I>(a * b); }
  static I multiply_signed_words_high(I a, I b) { return static_cast<I>(a * b >> 16); }
};

void multiply_dense(const DenseMatrix& weights, const MatrixUse* uses, size_t count, size_t first_output) {
  constexpr size_t chunk = 256;
  float row[chunk];
  for (size_t n = 0; n < weights.outputs; ++n) {
    for (size_t u = 0; u < count; ++u) {
      double total = 0;
      for (size_t first = 0; first < weights.inputs; first += chunk) {
        const size_t size = std::min(chunk, weights.inputs - first);
        read_weights(weights, n, first, size, row);
        total = std::inner_product(row, row + size, uses[u].input + first, total);
      }
      uses[u].output[first_output + n] = static_cast<float>(total);
    }
  }
}

float log_total(const float* values, size_t count) {
  const float largest = *std::max_element(values, values + count);
  double total = 0;
  for (size_t i = 0; i < count; ++i) total += std::exp(values[i] - largest);
  return largest + static_cast<float>(std::log(total));
}

float divergence(const float* p, float p_total, const float* q, float q_total, size_t count) {
  double total = 0;
  for (size_t i = 0; i < count; ++i) total += std::exp(p[i] - p_total) * ((p[i] - p_total) - (q[i] - q_total));
  return static_cast<float>(total);
}

float read_cached(const VectorFormat& format, const uint8_t* start, uint32_t position, uint32_t element) {
  const uint8_t* code = start + format.code_at(position, element);
  if (format.type == CacheType::f32) return *reinterpret_cast<const float*>(code);
  if (format.type == CacheType::f16) return to_float(*reinterpret_cast<const Half*>(code));
  const Half scale = *reinterpret_cast<const Half*>(start + format.scale_at(position, element / cache_group));
  return static_cast<float>(format.level_of(*code, element)) * to_float(scale);
}

void attend(const Attention& task) {
  const VectorFormat &keys = task.format.keys, &values = task.format.values;
  for (size_t q = 0; q < task.count; ++q) {
    RunningSoftmax& softmax = *task.softmaxes[q];
    for (size_t p = task.starts[q]; p < task.ends[q]; ++p) {
      const size_t page = p / page_tokens;
      float score = 0;
      for (size_t d = 0; d < keys.size; ++d)
        score += task.queries[q][d] * read_cached(keys, task.keys[page], p % page_tokens, d);
      for (size_t d = 0; task.latent_queries[q] != nullptr && d < values.size; ++d)
        score += task.latent_queries[q][d] * read_cached(values, task.values[page], p % page_tokens, d);
      score -= task.slopes[q] * static_cast<float>(task.positions[q] - p);
      const float peak = std::max(softmax.peak, score);
      const float kept = std::exp(softmax.peak - peak), weight = std::exp(score - peak);
      softmax.peak = peak;
      softmax.total = softmax.total * kept + weight;
      for (size_t d = 0; d < values.size; ++d) {
        softmax.mix[d] = softmax.mix[d] * kept + weight * read_cached(values, task.values[page], p % page_tokens, d);
      }
    }
  }
}

void rotate_head(const VectorFormat& format, float* head) {
  const size_t block = format.hadamard_block();
  std::array<float, 64> given{};
  for (float* first = head; first < head + format.size; first += block) {
    std::copy_n(first, block, given.begin());
    for (size_t i = 0; i < block; ++i) {
      first[i] = 0;
      for (size_t j = 0; j < block; ++j) first[i] += std::popcount(i & j) % 2 == 0 ? given[j] : -given[j];
      first[i] *= format.hadamard_scale();
    }
  }
}

void rope(float* head, const float* cos, const float* sin, size_t pairs) {
  for (size_t i = 0; i < pairs; ++i) {
    const float first = head[i], second = head[i + pairs];
    head[i] = first * cos[i] - second * sin[i];
    head[i + pairs] = second * cos[i] + first * sin[i];
  }
}

void to_halves(const float* values, size_t count, Half* out) { std::transform(values, values + count, out, to_half); }

float normalize(const float* x, const Norm& norm, float* out) {
  const auto size = static_cast<double>(norm.size);
  const double energy = std::inner_product(x, x + norm.size, x, 0.0);
  const double mean = norm.bias != nullptr ? std::accumulate(x, x + norm.size, 0.0) / size : 0;
  const double scale = 1 / std::sqrt(std::max(energy / size - mean * mean, 0.0) + norm.epsilon);
  for (size_t i = 0; i < norm.size; ++i) {
    out[i] = static_cast<float>((x[i] - mean) * scale) * norm.weight[i] + (norm.bias != nullptr ? norm.bias[i] : 0);
  }
  return static_cast<float>(std::sqrt(energy));
}

void activate(const NeuronRule& rule, float* first, const float* up, size_t count) {
  for (size_t i = 0; i < count; ++i) first[i] = rule(first[i], rule.gated ? up[i] : 1);
}

void add_scaled(float* sum, const float* values, float scale, size_t count) {
  for (size_t i = 0; i < count; ++i) sum[i] += values[i] * scale;
}

void add_product(const FloatProduct& p) {
  for (size_t m = 0; m < p.m; ++m) {
    for (size_t k = 0; k < p.k; ++k) {
      add_scaled(p.sums + m * p.sums_stride, p.right + k * p.right_stride,
                 p.left[m * p.left_row_stride + k * p.left_column_stride], p.n);
    }
  }
}

void gate(float* values, const float* gates, size_t count) {
  for (size_t i = 0; i < count; ++i) values[i] /= 1 + std::exp(-gates[i]);
}

void add_sparse_tile(const SparseTile& tile) {
  for (size_t use = 0; use < tile.uses; ++use) {
    for (size_t entry = tile.starts[use]; entry < tile.starts[use + 1]; ++entry) {
      add_scaled(tile.sums[use] + tile.first_column, tile.weights + tile.rows[entry] * SparseTile::stride,
                 tile.coefficients[entry], tile.columns);
    }
  }
}

void scan_state(const StateScan& scan) {
  for (size_t token = 0; token < scan.tokens; ++token) {
    const size_t at = token * scan.stride;
    for (size_t column = 0; column < scan.head_size; ++column) {
      const float x = scan.x[at + column];
      float out = scan.skip * x;
      for (size_t row = 0; row < scan.state_size; ++row) {
        float& element = scan.state[column * scan.state_size + row];
        element = scan.decays[token] * element + scan.b[at + row] * scan.time_steps[token] * x;
        out += scan.c[at + row] * element;
      }
      scan.out[token * scan.out_stride + column] = out;
    }
  }
}

void convolve(const Convolution& task) {
  for (size_t token = 0; token < task.tokens; ++token) {
    for (size_t channel = 0; channel < task.channels; ++channel) {
      float& value = task.values[token * task.stride + channel];
      float sum = task.bias != nullptr ? task.bias[channel] : 0;
      for (size_t tap = 0; tap < task.taps; ++tap) {
        const float input = tap + 1 < task.taps ? task.history[tap * task.channels + channel] : value;
        sum += task.weights[tap * task.weight_stride + channel] * input;
        if (tap > 0) task.history[(tap - 1) * task.channels + channel] = input;
      }
      value = sum;
    }
  }
}

void delta_rule(const DeltaRule& rule) {
  for (size_t token = 0; token < rule.tokens; ++token) {
    const size_t at = token * rule.stride;
    for (size_t j = 0; j < rule.value_size; ++j) {
      const std::span column(rule.state + j * rule.key_size, rule.key_size);
      for (float& element : column) element *= rule.decay[at];
      const float recalled = std::inner_product(column.begin(), column.end(), rule.key + at, 0.F);
      add_scaled(column.data(), rule.key + at, rule.beta[at] * (rule.value[at + j] - recalled), column.size());
      rule.out[token * rule.out_stride + j] = std::inner_product(column.begin(), column.end(), rule.query + at, 0.F);
    }
  }
}

uint32_t sum(const uint32_t* words, size_t count) { return std::reduce(words, words + count); }

}  // namespace

const Kernels scalar_kernels = {
    "scalar",
    "scalar reference loops",
    scalar_stored_kernels,
    coefficients,
    select_rows,
    sum_rows,
    select_shared_rows,
    sum_shared_rows,
    quantize_block,
    unpack_tile,
    multiply_tile,
    hadamard_blocks,
    mix_blocks,
    finish,
    dot_rows,
    search_rings<OneWord>,
    multiply_dense,
    add_product,
    add_sparse_tile,
    attend,
    rotate_head,
    rope,
    to_halves,
    delta_rule,
    scan_state,
    convolve,
    normalize,
    activate,
    gate,
    add_scaled,
    log_total,
    divergence,
    sum,
};

}  // namespace hotrow::cpu
