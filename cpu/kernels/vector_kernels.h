#pragma once

#include "cpu/kernels/trellis.h"
#include "cpu/kernels/vector_attention.h"
#include "cpu/kernels/vector_delta.h"
#include "cpu/kernels/vector_float.h"
#include "cpu/kernels/vector_packed.h"
#include "cpu/kernels/vector_scan.h"
#include "cpu/kernels/vector_shared.h"
#include "cpu/kernels/vector_tiles.h"

namespace hotrow::cpu {
namespace {

template <class V>
constexpr Kernels vector_kernels(const char* name, const char* description, const StoredKernels& stored) {
  return {name,
          description,
          stored,
          coefficients<V>,
          select_rows<V>,
          sum_rows<V>,
          select_shared_rows<V>,
          sum_shared_rows<V>,
          quantize_block<V>,
          unpack_tile<V>,
          multiply_tile<V>,
          hadamard_blocks<V>,
          mix_blocks<V>,
          finish<V>,
          dot_rows<V>,
          search_rings<V>,
          multiply_dense<V>,
          add_product<V>,
          add_sparse_tile<V>,
          attend<V>,
          rotate_head<V>,
          rope<V>,
          to_halves<V>,
          delta_rule<V>,
          scan_state<V>,
          convolve<V>,
          normalize<V>,
          activate<V>,
          gate<V>,
          add_scaled<V>,
          log_total<V>,
          divergence<V>,
          sum<V>};
}

}  // namespace
}  // namespace hotrow::cpu
