// The product's kernels and the test kernels, compiled for the CPU. Every zero-initialised static in this file is
// taken for shared memory and poisoned (shared_memory.ld).

#include "tests/standin/shim.h"
#include "tests/standin/shim_mma.h"
// The shim must come first.
#include "gpu/module.cu"                  // NOLINT(bugprone-suspicious-include)
#include "tests/standin/test_kernels.cu"  // NOLINT(bugprone-suspicious-include)

namespace hotrow::standin {
namespace {

template <class Args, void (*kernel)(Args)>
void run_thread(const void* arguments) {
  kernel(*static_cast<const Args*>(arguments));
}

#define STANDIN_ENTRY(name, Args) {#name, sizeof(gpu::Args), run_thread<gpu::Args, gpu::name>},
constexpr KernelEntry entries[] = {HOTROW_KERNELS(STANDIN_ENTRY) HOTROW_TEST_KERNELS(STANDIN_ENTRY)};

}  // namespace

std::span<const KernelEntry> kernel_table() { return entries; }

}  // namespace hotrow::standin
