#include "gpu/driver/bandwidth.h"

#include <algorithm>
#include <cmath>

#include "gpu/kernels/transfer.h"
#include "runtime/base/function_ref.h"

namespace hotrow::gpu {
namespace {

double best_rate(Context& context, Stream& stream, size_t bytes, FunctionRef<void()> queue) {
  Event start(context, Event::Timing::on), stop(context, Event::Timing::on);
  double fastest = INFINITY;
  for (int repeat = 0; repeat < 5; ++repeat) {
    stream.record(start);
    queue();
    stream.record(stop);
    stop.synchronize();
    fastest = std::min(fastest, stop.seconds_since(start));
  }
  return static_cast<double>(bytes) / fastest;
}

}  // namespace

double read_bandwidth(Context& context, Stream& stream, Bytes memory, uint32_t* spare_word) {
  return best_rate(context, stream, memory.size(), [&] {
    stream.launch(context.kernels().read_memory, {8 * static_cast<size_t>(context.facts().sm_count), block_threads},
                  {memory.data(), memory.size() / 16, spare_word});
  });
}

double copy_bandwidth(Context& context, Stream& stream, void* device, Bytes pinned) {
  return best_rate(context, stream, pinned.size(),
                   [&] { stream.copy_to_device(device, pinned.data(), pinned.size()); });
}

}  // namespace hotrow::gpu
