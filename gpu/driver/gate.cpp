#include "gpu/driver/gate.h"

#include <atomic>
#include <future>

#include "gpu/driver/error.h"
#include "gpu/kernels/transfer.h"

namespace hotrow::gpu {

Gate::Gate(Context& context, Stream& stream)
    : context_(context), stream_(stream), counter_(context, sizeof(uint32_t), "hand-overs between the devices") {
  open();
}

void Gate::close() { stream_.wait(counter_.device<uint32_t>(), ++closings_); }

void Gate::open() { std::atomic_ref(*counter_.host<uint32_t>()).store(closings_, std::memory_order_release); }

std::optional<std::string> Gate::find_obstacle() {
  try {
    close();
  } catch (const DriverError& error) {
    if (error.code() != code::not_supported) throw;
    return "the driver cannot wait for host memory";
  }
  // If the launch waits for its kernel, only another thread can open the gate.
  std::promise<void> launched;
  std::future<bool> was_blocked = std::async(std::launch::async, [this, returned = launched.get_future()] {
    const bool late = returned.wait_for(std::chrono::milliseconds(500)) == std::future_status::timeout;
    open();
    return late;
  });
  stream_.launch(context_.kernels().publish_input, {1, block_threads}, {});  // of no tokens
  launched.set_value();
  stream_.synchronize();
  if (was_blocked.get()) return "launches block, as they do with CUDA_LAUNCH_BLOCKING or in a debugger";
  return std::nullopt;
}

}  // namespace hotrow::gpu
