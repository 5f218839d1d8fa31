#include "scheduler/split/planner.h"

#include <algorithm>
#include <numeric>

#include "gpu/model/weights.h"
#include "gpu/model/workspace.h"
#include "runtime/weights/codes.h"

namespace hotrow {
namespace {

constexpr size_t least_batch = 8, greatest_batch = 512;
constexpr double head_refined_share = 0.03;

// The parts of a layer that each wait for the slower device.
enum Step : uint8_t { qkv_step, attention_step, attention_out_step, ffn_step, step_count };
constexpr PerRole<Step> step_of{{qkv_step, attention_out_step, ffn_step, ffn_step}};

// Something that goes to the GPU whole or not at all.
struct Item {
  enum Kind : uint8_t { rows, slot, cache, head } kind;
  uint32_t layer = 0;
  Step step = ffn_step;
  uint64_t bytes = 0;
  double reads = 0;  // bytes for each token
  double value = 0;  // reads saved for each byte stored
  Role role = Role::qkv;
  uint32_t expert = 0;
  codes::Plane plane = codes::coarse;
  uint32_t first_row = 0;
  uint32_t end_row = 0;
};

double reads_of(const PackedMatrix& matrix, codes::Plane plane, size_t first, size_t end) {
  const std::span<const uint8_t> frequency = plane == codes::coarse ? matrix.coarse_frequency : matrix.fine_frequency;
  const uint64_t total = std::accumulate(frequency.begin() + first, frequency.begin() + end, uint64_t{0});
  return matrix.header.use_frequency * static_cast<double>(total * matrix.row_bytes()) / 255;
}

// Cuts a plane into runs. A run is never worth more than the one before it, so the GPU's rows stay a prefix.
void add_rows(std::vector<Item>& items, Item item, const PackedMatrix& matrix, size_t runs) {
  const size_t rows = item.plane == codes::coarse ? matrix.rows() : matrix.header.fine_rows;
  const size_t run = round_up(divide_up(rows, runs), 16);
  item.value = 1;
  for (size_t first = 0; first < rows; first += run) {
    item.first_row = static_cast<uint32_t>(first);
    item.end_row = static_cast<uint32_t>(std::min(rows, first + run));
    item.bytes = (item.end_row - first) * matrix.row_bytes();
    item.reads = reads_of(matrix, item.plane, first, item.end_row);
    item.value = std::min(item.value, item.reads / static_cast<double>(item.bytes));
    items.push_back(item);
  }
}

void add_layer(std::vector<Item>& items, const Model& model, uint32_t index, size_t context, const CostModel& costs) {
  const ModelConfig& config = model.config;
  const Layer& layer = model.layers[index];
  for (const Role role : roles) {
    for (uint32_t expert = 0; expert < config.matrices(role); ++expert) {
      for (const codes::Plane plane : {codes::coarse, codes::fine}) {
        if (plane == codes::coarse && config.routes(role)) continue;
        add_rows(
            items,
            {.kind = Item::rows, .layer = index, .step = step_of[role], .role = role, .expert = expert, .plane = plane},
            layer.packed(role, expert), config.routes(role) ? 4 : 32);
      }
    }
  }
  for (uint32_t expert = 0; config.has_router() && expert < config.experts; ++expert) {
    Item item{.kind = Item::slot, .layer = index, .bytes = gpu::Weights::slot_bytes(config), .expert = expert};
    for (const Role role : {Role::gate_up, Role::down}) {
      item.reads += reads_of(layer.packed(role, expert), codes::coarse, 0, layer.packed(role, expert).rows());
    }
    item.value = item.reads / static_cast<double>(item.bytes);
    items.push_back(item);
  }
  const auto cache = static_cast<double>(gpu::Weights::cache_bytes(config, context));
  items.push_back({Item::cache, index, attention_step, static_cast<uint64_t>(cache), cache / 2,
                   0.5 + costs.handover_seconds * costs.cpu_bytes_per_second / cache});
}

// Most valuable first.
std::vector<Item> list_items(const Model& model, size_t context, const CostModel& costs) {
  std::vector<Item> items;
  for (uint32_t layer = 0; layer < model.config.layers; ++layer) add_layer(items, model, layer, context, costs);
  const uint64_t bytes = gpu::Weights::head_bytes(model);
  const double share = (1 + head_refined_share) / 2;
  items.push_back({Item::head, static_cast<uint32_t>(model.config.layers), ffn_step, bytes,
                   share * static_cast<double>(bytes), share});
  std::stable_sort(items.begin(), items.end(), [](const Item& a, const Item& b) { return a.value > b.value; });
  return items;
}

// Puts the item on the GPU, unless rows before it were left out.
bool place(const Item& item, const Model& model, Placement& placement) {
  if (item.kind == Item::head) return placement.head_on_gpu = true;
  LayerPlacement& layer = placement.layers[item.layer];
  if (item.kind == Item::cache) return layer.attention_on_gpu = true;
  if (item.kind == Item::slot) {
    layer.slots.push_back(item.expert);
    layer.set_resident(model.layers[item.layer], item.expert, true);
    return true;
  }
  RowSplit& split = layer.rows[item.role][item.expert];
  uint32_t& rows = item.plane == codes::coarse ? split.coarse : split.fine;
  if (rows != item.first_row) return false;
  rows = item.end_row;
  return true;
}

struct StepLoad {
  double cpu_reads = 0;
  double gpu_reads = 0;
  bool cpu_has_share = false;
};

// Fills what is left of the budget, in a plan that so far holds only the fixed costs.
Plan fill(Plan plan, const Model& model, std::span<const Item> items, uint64_t budget, const CostModel& costs) {
  const size_t layers = model.config.layers, first_gpu_layer = plan.placement.first_gpu_layer;
  std::vector<StepLoad> loads((layers + 1) * step_count);  // the head counts as one more layer
  for (const Item& item : items) {
    StepLoad& load = loads[item.layer * step_count + item.step];
    if (item.layer >= first_gpu_layer && plan.gpu_bytes + item.bytes <= budget && place(item, model, plan.placement)) {
      plan.gpu_bytes += item.bytes;
      plan.gpu_weight_bytes += item.kind == Item::cache ? 0 : item.bytes;
      load.gpu_reads += item.reads;
    } else {
      load.cpu_reads += item.reads;
      load.cpu_has_share = true;
    }
  }
  for (size_t i = 0; i < loads.size(); ++i) {
    const StepLoad& load = loads[i];
    const size_t layer = i / step_count;
    plan.cpu_bytes_per_token += load.cpu_reads;
    plan.gpu_bytes_per_token += load.gpu_reads;
    plan.seconds += std::max(load.cpu_reads / costs.cpu_bytes_per_second, load.gpu_reads / costs.gpu_bytes_per_second);
    if (layer < first_gpu_layer || layer == layers) continue;
    plan.seconds += (i % step_count == ffn_step ? 2 : 1) *
                    (costs.gpu_step_seconds + (load.cpu_has_share ? costs.handover_seconds : 0));
  }
  plan.seconds += costs.handover_seconds;
  plan.cpu_only_seconds = (plan.cpu_bytes_per_token + plan.gpu_bytes_per_token) / costs.cpu_bytes_per_second;
  return plan;
}

// A larger batch makes prefill faster, but its activations displace weights that every token reads.
size_t batch_for(const ModelConfig& config, size_t context, uint64_t budget) {
  size_t batch = greatest_batch;
  while (batch > least_batch && gpu::workspace_bytes(config, batch) > budget / 25) batch /= 2;
  return std::min(batch, context);
}

}  // namespace

uint64_t least_budget(const Model& model) {
  return gpu::workspace_bytes(model.config, least_batch) + gpu::Weights::base_bytes(model) +
         gpu::Weights::layer_bytes(model, model.config.layers - 1) + MiB / 16;
}

std::optional<Plan> plan_split(const Model& model, size_t context, uint64_t budget, const CostModel& costs) {
  if (budget < least_budget(model)) return std::nullopt;
  const ModelConfig& config = model.config;
  const std::vector<Item> items = list_items(model, context, costs);
  LayerPlacement on_cpu;
  for (const Role role : roles) on_cpu.rows[role].resize(config.matrices(role));
  Plan empty{{context, batch_for(config, context, budget), config.layers, false, {config.layers, on_cpu}}};
  empty.gpu_bytes = gpu::workspace_bytes(config, empty.placement.max_batch) + gpu::Weights::base_bytes(model);

  // The more layers the GPU leads, the hotter its rows, and the more hand-overs. Try each number.
  std::optional<Plan> best;
  while (empty.placement.first_gpu_layer > 0) {
    empty.gpu_bytes += gpu::Weights::layer_bytes(model, --empty.placement.first_gpu_layer);
    if (empty.gpu_bytes > budget) break;
    Plan plan = fill(empty, model, items, budget, costs);
    // A model that fits goes wholly to the GPU, even one so small that the CPU would keep up.
    if (!best || plan.seconds <= best->seconds || plan.cpu_bytes_per_token == 0) best = std::move(plan);
  }
  return best;
}

}  // namespace hotrow
