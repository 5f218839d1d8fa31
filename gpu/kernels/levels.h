#pragma once

#include "gpu/kernels/common.h"

// From the codes of packed rows (runtime/weights/codes.h) to their levels, plus codes::level_offset.
namespace hotrow::gpu {

template <codes::Code Value>
struct CodeTag {
  static constexpr codes::Code code = Value;
  static constexpr codes::Plane plane = codes::plane_of(Value);
  static constexpr uint32_t bits = codes::bits_of(Value);
};

// Each code is a constant in its own copy of `action`, so no table needs a register, and no array an index.
template <class Action>
__device__ __forceinline__ void for_each_code(Action action) {
  action(CodeTag<codes::coarse4>());
  action(CodeTag<codes::coarse3>());
  action(CodeTag<codes::coarse2>());
  action(CodeTag<codes::fine4>());
  action(CodeTag<codes::fine2>());
}

// A narrow code's two tables share the offset, so that neither has a negative byte.
constexpr int own_offset(codes::Code code, uint32_t table) {
  int offset = 0;
  for (const int8_t entry : codes::codebooks[code].own[table]) offset = -entry > offset ? -entry : offset;
  return codes::bits_of(code) == 4 ? codes::level_offset : offset;
}

struct TablePair {
  ByteTable own;
  ByteTable before;
};
template <codes::Code Code, uint32_t Table>
constexpr TablePair table_pair = {
    byte_table(codes::codebooks[Code].own[Table], own_offset(Code, Table)),
    byte_table(codes::codebooks[Code].before[Table], codes::level_offset - own_offset(Code, Table))};

// For weight i of a chain.
template <codes::Code Code>
__device__ __forceinline__ TablePair tables_for(uint32_t i) {
  constexpr TablePair a = table_pair<Code, 0>, b = table_pair<Code, 1>, c = table_pair<Code, 2>,
                      d = table_pair<Code, 3>;
  const uint32_t table = codes::table_of(codes::bits_of(Code), i);
  return table == 0 ? a : table == 1 ? b : table == 2 ? c : d;
}

struct Ring {
  uint32_t words[4];

  // The word whose high nibbles come before the low ones of word q.
  __device__ __forceinline__ uint32_t word_before(uint32_t bits, uint32_t q) const {
    return q == 0 ? prmt(words[bits - 1], 0, 0x2103) : words[q - 1];
  }
};

// A ring is read once, so it need not stay in a cache. With 3 bits, a warp's three loads share their lines.
template <uint32_t Bits>
__device__ __forceinline__ Ring load_ring(const uint8_t* from) {
  if constexpr (Bits == 4) {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(from));
    return {{words.x, words.y, words.z, words.w}};
  } else if constexpr (Bits == 2) {
    const uint2 words = __ldcs(reinterpret_cast<const uint2*>(from));
    return {{words.x, words.y}};
  } else {
    const auto* words = reinterpret_cast<const uint32_t*>(from);
    return {{__ldg(words), __ldg(words + 1), __ldg(words + 2)}};
  }
}

// Where row 0 would start if all of its plane had this code. Only the rows of the code's own run lie where that
// implies.
__device__ __forceinline__ const uint8_t* origin_of(const MatrixView& matrix, codes::Code code, uint32_t length) {
  const codes::Plane plane = codes::plane_of(code);
  const uint32_t first = matrix.runs.first(code);
  return matrix.planes[plane] + (matrix.runs.bits_before(plane, first) - codes::bits_of(code) * first) * (length / 8);
}

// One ring of each of a run's rows.
template <codes::Code Code>
class RingColumn {
 public:
  __device__ __forceinline__ RingColumn(const uint8_t* origin, uint32_t length, uint32_t ring)
      : row_bytes_(length / 8 * bits), start_(origin + ring * 4 * bits) {}

  __device__ __forceinline__ Ring load(uint32_t row) const { return load_ring<bits>(start_ + row * row_bytes_); }

 private:
  static constexpr uint32_t bits = codes::bits_of(Code);
  uint32_t row_bytes_;
  const uint8_t* start_;
};

// For a kernel that goes through the runs in turn. In shared memory, it leaves the registers to the sums.
struct RunTable {
  const uint8_t* origins[codes::count];
  uint32_t ends[codes::count];  // of the kernel's own steps
};

__device__ __forceinline__ const uint8_t* coarse_row_at(const MatrixView& matrix, uint32_t length, uint32_t row,
                                                        uint32_t output) {
  const uint32_t bits = codes::bits_of(matrix.runs.code_at(codes::coarse, row));
  return matrix.planes[0] + (matrix.runs.bits_before(codes::coarse, row) * (length / 8) + output / 8 * bits);
}

// A hint to fetch some outputs of a row's coarse plane.
__device__ __forceinline__ void prefetch_coarse_row(const MatrixView& matrix, uint32_t length, uint32_t row,
                                                    uint32_t first_output, uint32_t outputs) {
  const uint32_t bits = codes::bits_of(matrix.runs.code_at(codes::coarse, row));
  prefetch_to_l2(coarse_row_at(matrix, length, row, first_output), outputs / 8 * bits);
}

// entries[e] has the table's bytes for that step of chain e in each of four rows.
__device__ __forceinline__ void look_up_step(const ByteTable& table, const Ring* rows, uint32_t step,
                                             uint32_t (&entries)[4]) {
  constexpr uint32_t low = 0x0F0F0F0F;
  const auto paired = [&](uint32_t first) {
    const uint32_t a = rows[first].words[step / 2], b = rows[first + 1].words[step / 2];
    return step % 2 == 0 ? (a & low) | (b << 4 & ~low) : (a >> 4 & low) | (b & ~low);
  };
  const uint2 first = table.look_up(prmt(paired(0), paired(2), 0x5140));
  const uint2 second = table.look_up(prmt(paired(0), paired(2), 0x7362));
  entries[0] = first.x;
  entries[1] = first.y;
  entries[2] = second.x;
  entries[3] = second.y;
}

// The same for the nibbles themselves.
__device__ __forceinline__ void nibbles_of_step(const Ring* rows, uint32_t step, uint32_t (&entries)[4]) {
  const uint32_t q = step / 2;
  transpose_bytes(rows[0].words[q], rows[1].words[q], rows[2].words[q], rows[3].words[q], entries);
#pragma unroll
  for (uint32_t& entry : entries) entry = entry >> step % 2 * 4 & 0x0F0F0F0F;
}

// A quarter of the rings of four rows. levels[4h + e] has the rows' levels for weight 2q + h of chain e.
template <codes::Code Code>
__device__ __forceinline__ void interleave_levels(const Ring* rows, uint32_t q, uint32_t (&levels)[8]) {
  constexpr uint32_t bits = codes::bits_of(Code);
#pragma unroll
  for (uint32_t h = 0; h < 2; ++h) {
    const TablePair tables = tables_for<Code>(2 * q + h);
    const uint32_t step = codes::step_of(bits, 2 * q + h), earlier = (step > 0 ? step : 2 * bits) - 1;
    uint32_t own[4], before[4];
    look_up_step(tables.own, rows, step, own);
    if constexpr (bits == 4) {
      nibbles_of_step(rows, earlier, before);
    } else {
      look_up_step(tables.before, rows, earlier, before);
    }
#pragma unroll
    for (uint32_t e = 0; e < 4; ++e) levels[4 * h + e] = own[e] + before[step > 0 ? e : (e + 3) % 4];
  }
}

// A ring of a row, or null for zeros.
struct RingPlace {
  const uint8_t* ring;
  codes::Code code;
};

// All four quarters, of rows whose codes may differ.
__device__ __forceinline__ void interleave_rings(const RingPlace (&places)[4], uint32_t (&levels)[4][8]) {
#pragma unroll
  for (uint32_t i = 0; i < codes::ring; ++i) levels[i / 8][i % 8] = codes::level_offset * 0x01010101;
  for_each_code([&](auto tag) {
    using Tag = decltype(tag);
    Ring rows[4] = {};
    uint32_t mask = 0;
#pragma unroll
    for (uint32_t r = 0; r < 4; ++r) {
      if (places[r].ring == nullptr || places[r].code != Tag::code) continue;
      rows[r] = load_ring<Tag::bits>(places[r].ring);
      mask |= 255U << 8 * r;
    }
    if (mask == 0) return;
#pragma unroll
    for (uint32_t q = 0; q < 4; ++q) {
      uint32_t quarter[8];
      interleave_levels<Tag::code>(rows, q, quarter);
#pragma unroll
      for (uint32_t i = 0; i < 8; ++i) levels[q][i] = (levels[q][i] & ~mask) | (quarter[i] & mask);
    }
  });
}

// The first of the four outputs that are weight i of a ring's chains: RowLayout::tiled, from the other side.
__device__ __forceinline__ uint32_t outputs_of_ring(uint32_t ring, uint32_t i, uint32_t length) {
  const uint32_t tile = ring / 4 * codes::tile, run = tile + codes::tile <= length ? 16 : 8;
  return tile + run * i + ring % 4 * 4;
}

}  // namespace hotrow::gpu
