#include "scheduler/plan/host_memory.h"

#include "cpu/device.h"
#include "gpu/driver/uploader.h"
#include "gpu/model/workspace.h"

namespace hotrow {

HostMemory host_memory(const Model& model, Capacity capacity, size_t batch, const Plan* plan) {
  const CacheLayout layout(model, capacity);
  uint64_t cache = 0;
  for (size_t layer = 0; layer < layout.layers.size(); ++layer) {
    if (plan == nullptr || !plan->placement.layers[layer].attention_on_gpu) cache += layout.bytes(layer);
  }
  const uint64_t pinned =
      plan != nullptr ? gpu::mailbox_bytes(model, batch, true) + gpu::Uploader::staging_bytes + plan->pinned_tile_bytes
                      : 0;
  return {cache, cpu::Device::activation_bytes(model.config, batch) + pinned};
}

uint64_t host_weight_bytes(const Model& model, const Plan* plan) {
  return model.resident_bytes() - std::min(model.resident_bytes(), plan != nullptr ? plan->gpu_weight_bytes : 0);
}

}  // namespace hotrow
