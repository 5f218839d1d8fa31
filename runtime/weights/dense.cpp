#include "runtime/weights/dense.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "runtime/weights/codebooks.h"
#include "runtime/weights/fp8.h"

namespace hotrow {
namespace {

template <class T>
T load(const std::byte* from) {
  T value{};
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Bits>
void widen(const std::byte* source, size_t step, size_t count, float* out) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) out[i] = to_float(load<Bits>(source + i * step * sizeof(Bits)));
}

const std::array<float, 256>& all_fp8_values() {
  static const std::array<float, 256> fp8_values = [] {
    std::array<float, 256> values{};
    for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = fp8_to_float(bits);
    return values;
  }();
  return fp8_values;
}

void widen(WeightType type, const std::byte* source, size_t step, size_t count, float* out) {
  if (type == WeightType::f16) return widen<Half>(source, step, count, out);
  if (type == WeightType::bf16) return widen<BFloat>(source, step, count, out);
  if (type == WeightType::f8_e4m3) {
    const std::array<float, 256>& values = all_fp8_values();
    for (size_t i = 0; i < count; ++i) out[i] = values[load<uint8_t>(source + i * step)];
    return;
  }
  for (size_t i = 0; i < count; ++i) out[i] = load<float>(source + i * step * sizeof(float));
}

template <WeightType Type>
float block_scale(const std::byte* block, uint32_t group) {
  constexpr BlockFormat format = format_of(Type);
  if (format.scaling == Scaling::exponent) return std::bit_cast<float>(fp4_scale_bits(load<uint8_t>(block)));
  if (format.scaling == Scaling::fp8)
    return fp8_scale_factor * to_float(Half{fp8_scale_half(load<uint8_t>(block + group))});
  return to_float(load<Half>(block + format.scale_at));
}

// Of weight i of the run of 16 that starts at weight `run`.
template <WeightType Type>
int level_of(const std::byte* block, uint32_t run, uint32_t i) {
  constexpr BlockFormat format = format_of(Type);
  const auto bits_of = [&](BitField field) {
    const uint32_t weight = field.span < 16 ? run + i : run, byte = field.byte(weight) + (field.span < 16 ? 0 : i);
    return static_cast<int>(load<uint8_t>(block + byte) >> field.shift(weight) & field.mask());
  };
  int code = 0;
  if constexpr (format.levels == Levels::trits) {
    const TritPlace place = trit_place(run + i);
    code = static_cast<int>(load<uint8_t>(block + place.byte) * place.power % 256 * 3 / 256);
  } else {
    code = bits_of(format.low);
  }
  if constexpr (format.high.bits > 0) code += bits_of(format.high) << format.low.bits;
  if constexpr (format.levels == Levels::signed_bytes) return (code ^ 128) - 128;
  if constexpr (format.levels == Levels::iq4_table) return int{iq4_levels[code]};
  if constexpr (format.levels == Levels::fp4_table) return int{fp4_levels[code]};
  return (format.levels == Levels::signs ? 2 * code : code) - static_cast<int>(format.offset);
}

// This and decode_entries() are the reference for every kernel: one group, from weight `first` of its block.
template <WeightType Type>
void decode_group(const std::byte* block, uint32_t first, float* out) {
  constexpr BlockFormat format = format_of(Type);
  const uint32_t group = first / format.group;
  float scale = block_scale<Type>(block, group);
  float shift = format.shifts ? to_float(load<Half>(block + format.scale_at + 2)) : 0;
  if constexpr (format.has_multipliers()) {
    const Multipliers multipliers = multipliers_of(
        format.scaling, group / 4, [&](size_t i) { return load<uint32_t>(block + format.multipliers_at + 4 * i); });
    scale *= static_cast<int8_t>(multipliers.scales >> group % 4 * 8);
    shift = -(shift * static_cast<int8_t>(multipliers.shifts >> group % 4 * 8));
  }
  for (uint32_t run = first; run < first + format.group; run += 16) {
#pragma omp simd
    for (uint32_t i = 0; i < 16; ++i) {
      const int level = level_of<Type>(block, run, i);
      out[run - first + i] = format.shifts ? scale * level + shift : scale * level;
    }
  }
}

uint32_t item_of(const std::byte* block, PackedItems items, uint32_t item) {
  const uint32_t bit = items.bit(item);
  const bool straddles = bit % 8 + items.bits > 8;
  return (straddles ? load<uint16_t>(block + bit / 8) : load<uint8_t>(block + bit / 8)) >> bit % 8 & items.mask();
}

// A byte for each weight of an entry.
template <CodebookName Name>
constexpr auto codes_of = tabulate<Name, uint64_t>([](uint32_t weight, uint64_t code) { return code << 8 * weight; });

template <WeightType Type>
void decode_entries(const std::byte* block, uint32_t first, float* out) {
  constexpr BlockFormat format = format_of(Type);
  constexpr CodebookFormat layout = codebook_format_of(Type);
  constexpr Codebook book = codebook_of(layout.name);
  static constexpr auto levels = [] {
    std::array<std::array<float, 8>, 2> by_sign{};
    for (uint32_t i = 0; i < 16; ++i)
      by_sign[i / 8][i % 8] = codebook_of(codebook_format_of(Type).name).level(i % 8, i >= 8);
    return by_sign;
  }();
  const std::byte* stored = block + format.scale_at;
  const Half half = layout.scattered_scale ? Half{gather_scale(load<uint64_t>(stored))} : load<Half>(stored);
  const float scale = to_float(half) * book.unit * (2 * item_of(block, layout.multipliers, first / format.group) + 1);
  for (uint32_t weight = first; weight < first + format.group; weight += book.weights) {
    const uint32_t entry = weight / book.weights;
    const uint32_t index = item_of(block, layout.indices, entry) | item_of(block, layout.high_indices, entry) << 8;
    uint32_t signs = item_of(block, layout.signs, weight / 8);
    if (layout.signs.bits == 7) signs |= __builtin_parity(signs) << 7;
    if (layout.signs.bits == 1) signs *= 255;
    const uint64_t codes = codes_of<layout.name>.entries[index];
#pragma GCC unroll 8
    for (uint32_t i = 0; i < book.weights; ++i) {
      out[weight - first + i] = scale * levels[signs >> (weight + i) % 8 & 1][codes >> 8 * i & 7];
    }
  }
}

template <WeightType Type>
void decode(const std::byte* row, size_t first, size_t count, float* out) {
  constexpr BlockFormat format = format_of(Type);
  for (size_t i = first; i < first + count; i += format.group) {
    const std::byte* block = row + i / format.weights * format.bytes;
    if constexpr (format.levels == Levels::codebook) {
      decode_entries<Type>(block, i % format.weights, out + (i - first));
    } else {
      decode_group<Type>(block, i % format.weights, out + (i - first));
    }
  }
}

void decode(WeightType type, const std::byte* row, size_t first, size_t count, float* out) {
  switch (type) {
#define HOTROW_CASE(name) \
  case WeightType::name:  \
    return decode<WeightType::name>(row, first, count, out);
    HOTROW_BLOCK_TYPES(HOTROW_CASE)
#undef HOTROW_CASE
    default:
      return widen(type, row + bytes_for(type, first), 1, count, out);
  }
}

// Byte j holds weights 2j and 2j + 1.
void decode_split_fp4(const std::byte* codes, const std::byte* exponents, size_t count, float* out) {
  for (size_t i = 0; i < count; ++i) {
    const auto scale = std::bit_cast<float>(fp4_scale_bits(load<uint8_t>(exponents + i / 32)));
    out[i] = scale * fp4_levels[load<uint8_t>(codes + i / 2) >> i % 2 * 4 & 15];
  }
}

void decode_scaled_bytes(const DenseMatrix& row, size_t first, size_t count, float* out) {
  const std::array<float, 256>& fp8_values = all_fp8_values();
  const ScaledBytes& bytes = row.bytes;
  for (size_t i = first; i < first + count;) {
    const size_t column = i / bytes.block_inputs,
                 at = bytes.first_output / bytes.block_outputs * bytes.columns + column;
    float scale = 0;
    widen(bytes.scale_type, bytes.scales + bytes_for(bytes.scale_type, at), 1, 1, &scale);
    for (const size_t end = std::min(first + count, (column + 1) * bytes.block_inputs); i < end; ++i) {
      out[i - first] = scale * (bytes.fp8 ? fp8_values[load<uint8_t>(row.data + i)] : load<int8_t>(row.data + i));
    }
  }
}

void encode_q8_0(std::span<const float> values, std::byte* out) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::fabs(value));
  const Half scale = to_half(largest / 127);
  std::memcpy(out, &scale, sizeof scale);
  const float inverse = to_float(scale) > 0 ? 1 / to_float(scale) : 0;
  for (size_t i = 0; i < values.size(); ++i) {
    out[sizeof scale + i] = static_cast<std::byte>(std::lrint(std::clamp(values[i] * inverse, -127.F, 127.F)));
  }
}

// The levels reach one step further below zero than above it, so the largest weight takes the lowest level.
template <WeightType Type>
void encode_offset_levels(std::span<const float> values, std::byte* out) {
  constexpr BlockFormat format = format_of(Type);
  constexpr float offset = format.offset;
  const auto by_size = [](float a, float b) { return std::fabs(a) < std::fabs(b); };
  const Half scale = to_half(*std::max_element(values.begin(), values.end(), by_size) / -offset);
  std::fill_n(out, format.bytes, std::byte{});
  std::memcpy(out, &scale, sizeof scale);
  const float inverse = to_float(scale) != 0 ? 1 / to_float(scale) : 0;
  for (uint32_t i = 0; i < format.weights; ++i) {
    const auto code = static_cast<uint32_t>(std::clamp(values[i] * inverse + offset + 0.5F, 0.F, 2 * offset - 1));
    out[format.low.byte(i)] |= static_cast<std::byte>((code & format.low.mask()) << format.low.shift(i));
    if constexpr (format.high.bits > 0) {
      out[format.high.byte(i)] |= static_cast<std::byte>(code >> format.low.bits << format.high.shift(i));
    }
  }
}

}  // namespace

const char* name_of(WeightType type) {
  constexpr std::array<const char*, weight_types> names = {
      "F32",   "F16",     "BF16",  "Q4_0",   "Q4_1",   "Q5_0",  "Q5_1",  "Q8_0",  "Q2_K",    "Q3_K",
      "Q4_K",  "Q5_K",    "Q6_K",  "IQ4_NL", "IQ4_XS", "MXFP4", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS",
      "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0",  "TQ2_0",  "NVFP4", "Q1_0",  "Q2_0",  "F8_E4M3"};
  return names.at(static_cast<size_t>(type));
}

size_t bytes_for(WeightType type, size_t count) { return count / format_of(type).weights * format_of(type).bytes; }

void to_floats(WeightType type, const std::byte* source, size_t count, float* out) {
  decode(type, source, 0, count, out);
}

void from_floats(WeightType type, std::span<const float> values, std::byte* out) {
  using enum WeightType;
  if (!is_float(type) && type != q8_0 && type != q5_0 && type != q4_0) {
    throw std::invalid_argument("no encoder for this type");
  }
  const BlockFormat format = format_of(type);
  for (size_t i = 0; i < values.size(); i += format.weights, out += format.bytes) {
    const auto store = [&](auto bits) { std::memcpy(out, &bits, sizeof bits); };
    if (type == f32) store(values[i]);
    if (type == f16) store(to_half(values[i]));
    if (type == bf16) store(to_bfloat(values[i]));
    if (type == f8_e4m3) store(float_to_fp8(values[i]));
    if (type == q8_0) encode_q8_0(values.subspan(i, format.weights), out);
    if (type == q5_0) encode_offset_levels<q5_0>(values.subspan(i, format.weights), out);
    if (type == q4_0) encode_offset_levels<q4_0>(values.subspan(i, format.weights), out);
  }
}

size_t bytes_in(const DenseMatrix& matrix) { return matrix.outputs * matrix.row_bytes(); }

DenseMatrix output_range(const DenseMatrix& matrix, size_t first, size_t count) {
  DenseMatrix range = matrix;
  const size_t weights = first * matrix.output_step * (matrix.input_step > 1 ? 1 : matrix.inputs);
  range.outputs = count;
  range.bytes.first_output += first * matrix.output_step;
  range.data += matrix.bytes.scales != nullptr ? weights
                : matrix.exponents != nullptr  ? weights / 2
                                               : bytes_for(matrix.type, weights);
  if (matrix.exponents != nullptr) range.exponents += weights / 32;
  return range;
}

void read_weights(const DenseMatrix& matrix, size_t output, size_t first_input, size_t count, float* out) {
  const DenseMatrix row = output_range(matrix, output, 1);
  if (row.bytes.scales != nullptr) {
    decode_scaled_bytes(row, first_input, count, out);
  } else if (row.exponents != nullptr) {
    decode_split_fp4(row.data + first_input / 2, row.exponents + first_input / 32, count, out);
  } else if (row.input_step > 1) {
    widen(row.type, row.data + bytes_for(row.type, first_input * row.input_step), row.input_step, count, out);
  } else {
    decode(row.type, row.data, first_input, count, out);
  }
  for (size_t i = 0; row.scale != 1 && i < count; ++i) out[i] *= row.scale;
}

}  // namespace hotrow
