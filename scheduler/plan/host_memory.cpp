#include "scheduler/plan/host_memory.h"

#include "cpu/device.h"
#include "gpu/driver/uploader.h"
#include "gpu/model/cache_memory.h"
#include "gpu/model/workspace.h"

namespace hotrow {

HostMemory host_memory(const Model& model, Capacity capacity, size_t batch, const Plan* plan) {
  const CacheLayout layout(model, capacity, plan != nullptr ? plan->placement.largest_batch() : batch);
  uint64_t cache = 0;
  for (size_t layer = 0; layer < layout.layers.size(); ++layer) {
    if (plan == nullptr || !plan->placement.layers[layer].attention_on_gpu) cache += layout.bytes(layer);
  }
  uint64_t activations =
      cpu::Device::activation_bytes(model.config, plan != nullptr ? std::min(batch, plan->placement.max_batch) : batch);
  if (plan == nullptr) return {cache, activations};
  const Placement& placement = plan->placement;
  activations += placement.streamed_batch * model.config.residual_floats() * sizeof(float);
  activations += gpu::mailbox_bytes(model, placement, true) + gpu::Uploader::staging_bytes + plan->pinned_tile_bytes;
  if (placement.streamed_batch > 0) activations += gpu::CacheMemory::visitors_pinned_bytes(layout, placement);
  return {cache, activations};
}

uint64_t host_weight_bytes(const Model& model, const Plan* plan) {
  return model.resident_bytes() - std::min(model.resident_bytes(), plan != nullptr ? plan->gpu_weight_bytes : 0);
}

}  // namespace hotrow
