#include "gpu/kernels/residual.h"

namespace hotrow::gpu {

extern "C" __global__ void __launch_bounds__(widest_block) add_branch(BranchArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  add_to_residual(args, blockIdx.x, blockIdx.y, gridDim.y);
}

}  // namespace hotrow::gpu
