#pragma once

#include "gpu/kernels/attention_heads.h"

// A token's list of positions, as a run of pages that are gathered as they are fetched.
namespace hotrow::gpu::attention {

// The next page_tokens entries of a list.
struct ListedPage {
  const uint32_t* rows;
  uint32_t written;  // the entries that the list has left
  uint32_t kv_head;

  // Keys are transposed, so a thread's 16 entries are pieces of `Positions` neighbours.
  template <uint32_t Positions>
  __device__ __forceinline__ Fetched gather_keys(const AttentionArgs& args, uint32_t element) const {
    const VectorFormat format = args.format.keys;
    uint32_t halves[8] = {}, codes[4] = {};
#pragma unroll
    for (uint32_t i = 0; i < 16; i += Positions) {
      if (fetched_column() + i >= written) break;
      const uint32_t row = rows[fetched_column() + i], position = row % page_tokens;
      const uint8_t* start = head_in_page(args, row / page_tokens, kv_head);
      const uint8_t* code = start + format.code_at(position, element);
      const uint8_t* half = format.quantized() ? start + format.scale_at(position, element / cache_group) : code;
      if constexpr (Positions == 4) {
        const uint2 four = __ldcg(reinterpret_cast<const uint2*>(half));
        halves[i / 2] = four.x;
        halves[i / 2 + 1] = four.y;
        if (format.quantized()) codes[i / 4] = __ldcg(reinterpret_cast<const uint32_t*>(code));
      } else {
        halves[i / 2] |= uint32_t{__ldcg(reinterpret_cast<const uint16_t*>(half))} << i % 2 * 16;
        if (format.quantized()) codes[i / 4] |= uint32_t{__ldcg(code)} << i % 4 * 8;
      }
    }
    return {{make_uint4(halves[0], halves[1], halves[2], halves[3]),
             make_uint4(halves[4], halves[5], halves[6], halves[7])},
            make_uint4(codes[0], codes[1], codes[2], codes[3])};
  }

  __device__ __forceinline__ Fetched fetch_keys(const AttentionArgs& args, uint32_t chunk) const {
    const uint32_t element = chunk * tile_size + fetched_row();
    if (element >= args.format.keys.size) return {};
    return args.listed_block >= 4 ? gather_keys<4>(args, element) : gather_keys<1>(args, element);
  }

  __device__ __forceinline__ Fetched fetch_values(const AttentionArgs& args, uint32_t chunk) const {
    const uint32_t element = chunk * tile_size + fetched_column();
    if (element >= args.format.values.size || fetched_row() >= written) return {};
    const uint32_t row = rows[fetched_row()];
    return fetch_at(args.format.values, head_in_page(args, row / page_tokens, kv_head) + args.format.keys.bytes(),
                    row % page_tokens, element);
  }

  // Whole lines of its keys would be mostly other positions'.
  __device__ __forceinline__ void prefetch() const {}
};

struct ListedRun {
  __device__ __forceinline__ ListedRun(const AttentionArgs& args, uint32_t token)
      : rows(args.lists.rows + size_t{token} * args.lists.stride),
        length(args.lists.lengths[token]),
        place(args.places[token]),
        end_page((length + page_tokens - 1) / page_tokens) {}

  __device__ __forceinline__ ListedPage page(const AttentionArgs& /*args*/, uint32_t index, uint32_t kv_head) const {
    return {rows + index * page_tokens, length - index * page_tokens, kv_head};
  }
  // The entries stand for the positions that end with the token's own, so the causal mask ends the list.
  __device__ __forceinline__ Place first_place(uint32_t index) const {
    return {place.sequence, place.position + 1 - length + index * page_tokens};
  }

  const uint32_t* rows;
  uint32_t length;
  Place place;
  uint32_t first_page = 0;
  uint32_t end_page;
};

}  // namespace hotrow::gpu::attention
