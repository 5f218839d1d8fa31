#include "scheduler/plan/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "gpu/model/cache_memory.h"
#include "gpu/model/footprint.h"
#include "gpu/model/workspace.h"
#include "runtime/weights/codes.h"

namespace hotrow {
namespace {

constexpr size_t least_batch = 8, greatest_batch = CacheLayout::usual_max_batch;

// A stage is a part of a layer that waits for the slower device: the mixer, each of its products, and each FFN.
// The first is numbered 0, and the others 1 plus the index of their first product.
constexpr size_t mixer_stage = 0;

size_t stage_count(const LayerSpec& layer) { return 1 + layer.products.size(); }

size_t stage_of(const LayerSpec& layer, const ProductSpec& product) {
  return 1 + (product.branch() == Branch::ffn ? layer.gate_up(product.ffn) : product).index;
}

// How often the GPU launches work in a stage. 0 for an unused number.
double steps_in(const LayerSpec& layer, size_t stage) {
  const auto inside = [&](const ProductSpec& product) { return stage_of(layer, product) == stage; };
  if (stage == mixer_stage) return (layer.has_mixer() ? 1 : 0) + (layer.has_ngrams() ? 1 : 0);
  return static_cast<double>(std::ranges::count_if(layer.products, inside));
}

// If the CPU has a share of the stage. It takes an expert through both its products.
double handovers_in(const LayerSpec& layer, size_t stage) {
  return layer.has_router() && stage == stage_of(layer, layer.gate_up()) ? 1 : steps_in(layer, stage);
}

// Something that goes to the GPU whole or not at all.
struct Item {
  enum Kind : uint8_t { rows, frame, neurons, cache, head } kind;
  uint32_t layer = 0;
  size_t stage = 0;
  uint64_t bytes = 0;
  double reads = 0;                      // bytes for each token
  double value = 0;                      // reads saved for each byte stored
  const ProductSpec* product = nullptr;  // of rows
  uint32_t expert = 0;                   // of a frame
  codes::Plane plane = codes::coarse;
  uint32_t first_row = 0;
  uint32_t end_row = 0;
};

}  // namespace

struct Planner::Items {
  std::vector<Item> list;                          // most valuable first
  std::vector<std::vector<uint32_t>> hot_neurons;  // [layers] hottest first; an item's rows count in this order
};

namespace {

using Items = Planner::Items;

size_t rows_in(const Matrix& matrix, codes::Plane plane) { return RowSplit::all_of(matrix).of(plane); }

uint64_t bytes_of_rows(const Matrix& matrix, codes::Plane plane, size_t first, size_t end) {
  if (const auto* packed = std::get_if<PackedMatrix>(&matrix)) return packed->plane_rows(plane, first, end).size();
  uint64_t bytes = 0;
  size_t start = 0;
  for (const SourceMatrix::Part& part : std::get<SourceMatrix>(matrix).parts) {
    const size_t stop = start + part.weights.outputs;
    bytes += (std::clamp(end, start, stop) - std::clamp(first, start, stop)) * part.weights.row_bytes();
    start = stop;
  }
  return bytes;
}

double reads_of(const Matrix& matrix, codes::Plane plane, size_t first, size_t end) {
  const auto* packed = std::get_if<PackedMatrix>(&matrix);
  return use_frequency(matrix) * (packed != nullptr ? packed->reads(plane, first, end)
                                                    : static_cast<double>(bytes_of_rows(matrix, plane, first, end)));
}

// At a multiple of a pack's λ. The power is fitted to Granite.
double priced_reads(const Matrix& matrix, codes::Plane plane, size_t first, size_t end, float price) {
  const double in_full = use_frequency(matrix) * static_cast<double>(bytes_of_rows(matrix, plane, first, end));
  return price > 0 ? reads_of(matrix, plane, first, end) * std::pow(price, -0.2) : in_full;
}

// Cuts `rows` into runs, for which `measure` sets the bytes and the reads. A run is never worth more than the one
// before it, so the GPU's rows stay a prefix.
template <class Measure>
void add_runs(std::vector<Item>& items, Item item, size_t rows, size_t runs, Measure measure) {
  const size_t run = round_up(divide_up(rows, runs), 16);
  item.value = 1;
  for (size_t first = 0; first < rows; first += run) {
    item.first_row = static_cast<uint32_t>(first);
    item.end_row = static_cast<uint32_t>(std::min(rows, first + run));
    measure(item);
    item.value = std::min(item.value, item.reads / static_cast<double>(item.bytes));
    items.push_back(item);
  }
}

void add_rows(std::vector<Item>& items, const Item& like, const Matrix& matrix) {
  add_runs(items, like, rows_in(matrix, like.plane), 32, [&](Item& item) {
    item.bytes = bytes_of_rows(matrix, item.plane, item.first_row, item.end_row);
    item.reads = reads_of(matrix, item.plane, item.first_row, item.end_row);
  });
}

float frequency_of(const NeuronFfn& ffn, size_t neuron) {
  return ffn.frequency.empty() ? usual_neuron_share : ffn.frequency[neuron];
}

void add_neurons(Items& items, const NeuronFfn& ffn, uint32_t layer, size_t stage) {
  const auto frequency = [&](uint32_t neuron) { return frequency_of(ffn, neuron); };
  std::vector<uint32_t>& order = items.hot_neurons[layer];
  order.resize(ffn.down.weights.outputs);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) { return frequency(a) > frequency(b); });
  add_runs(items.list, {.kind = Item::neurons, .layer = layer, .stage = stage}, order.size(), 64, [&](Item& item) {
    item.bytes = (item.end_row - item.first_row) * gpu::footprint::neuron(ffn);
    item.reads = 0;
    for (size_t i = item.first_row; i < item.end_row; ++i)
      item.reads += frequency(order[i]) * static_cast<double>(ffn.neuron_bytes());
  });
}

// N-grams are added where the mixer runs, which keeps their convolution's state.
double mixer_reads(const Model& model, const CacheLayout& layout, size_t layer, size_t position) {
  return static_cast<double>(layout.layers[layer].bytes_seen(position) + model.layers[layer].ngrams.bytes());
}

uint64_t mixer_bytes(const Model& model, const CacheLayout& layout, size_t layer) {
  return gpu::CacheMemory::footprint(layout, layer) + gpu::footprint::ngrams(model.layers[layer]);
}

void add_layer(Items& all, const Model& model, uint32_t index, const CacheLayout& layout, const CostModel& costs) {
  std::vector<Item>& items = all.list;
  const LayerSpec& spec = model.config.specs[index];
  const Layer& layer = model.layers[index];
  for (const ProductSpec& product : spec.products) {
    if (product.routed || layer.matrices[product].empty()) continue;
    for (const codes::Plane plane : {codes::coarse, codes::fine}) {
      const Item like{
          .kind = Item::rows, .layer = index, .stage = stage_of(spec, product), .product = &product, .plane = plane};
      add_rows(items, like, layer.matrices[product].front());
    }
  }
  const size_t ffn_stage = stage_of(spec, spec.gate_up());
  if (layer.neurons) add_neurons(all, *layer.neurons, index, ffn_stage);
  const uint64_t frame_bytes = gpu::footprint::frame(model, index);
  for (uint32_t expert = 0; spec.has_router() && !layer.neurons && expert < spec.router().experts; ++expert) {
    Item item{.kind = Item::frame, .layer = index, .stage = ffn_stage, .bytes = frame_bytes, .expert = expert};
    for (const ProductSpec& product : spec.routed_products()) {
      const Matrix& matrix = layer.matrices[product][expert];
      for (const codes::Plane plane : {codes::coarse, codes::fine})
        item.reads += reads_of(matrix, plane, 0, rows_in(matrix, plane));
    }
    item.value = item.reads / static_cast<double>(item.bytes);
    // Where frequencies tie, as they do in a file that records none, the layers take turns.
    item.value *= 1 - 1e-6 * expert;
    items.push_back(item);
  }
  const Capacity& capacity = layout.capacity;
  Item cache{.kind = Item::cache,
             .layer = index,
             .stage = mixer_stage,
             .bytes = mixer_bytes(model, layout, index),
             .reads = mixer_reads(model, layout, index, planned_position(capacity.context))};
  const double sequences = static_cast<double>(capacity.pool_tokens) / static_cast<double>(capacity.context);
  const double handover =
      std::max(1.0, steps_in(spec, mixer_stage)) * costs.handover_seconds * costs.cpu_bytes_per_second;
  const auto writes = static_cast<double>(layout.layers[index].state_bytes);  // a token replaces all of a state
  // The layers that read one cache go together, at one value. The first has the bytes.
  const size_t owner = spec.attention().cache_source.value_or(index);
  const auto readers = std::ranges::count_if(model.config.specs, [&](const LayerSpec& other) {
    return other.attention().cache_source.value_or(other.index) == owner;
  });
  cache.value = static_cast<double>(readers) * ((cache.reads + writes) * sequences + handover) /
                static_cast<double>(std::max<uint64_t>(mixer_bytes(model, layout, owner), 1));
  items.push_back(cache);
}

// A stage needs no hand-overs once all of it is on the GPU, which makes its last, coldest items worth more than their
// reads. So the coldest items get one common value: their reads plus that saving, over their bytes. The next coldest
// joins them for as long as that raises its value. `items` are those of one layer.
void reward_whole_stage(std::span<Item> items, const LayerSpec& layer, size_t stage, const CostModel& costs) {
  std::vector<Item*> coldest_first;
  for (Item& item : items) {
    if (item.stage == stage) coldest_first.push_back(&item);
  }
  std::sort(coldest_first.begin(), coldest_first.end(),
            [](const Item* a, const Item* b) { return a->value < b->value; });
  double gain = handovers_in(layer, stage) * costs.handover_seconds * costs.cpu_bytes_per_second, bytes = 0;
  size_t count = 0;
  for (; count < coldest_first.size() && coldest_first[count]->value * bytes <= gain; ++count) {
    gain += coldest_first[count]->value * static_cast<double>(coldest_first[count]->bytes);
    bytes += static_cast<double>(coldest_first[count]->bytes);
  }
  for (Item* item : std::span(coldest_first).first(count)) item->value = gain / bytes;
}

Items list_items(const Model& model, const CacheLayout& layout, const CostModel& costs) {
  Items items{.hot_neurons = std::vector<std::vector<uint32_t>>(model.config.layers)};
  for (uint32_t layer = 0; layer < model.config.layers; ++layer) {
    const size_t first = items.list.size();
    add_layer(items, model, layer, layout, costs);
    const LayerSpec& spec = model.config.specs[layer];
    for (size_t stage = mixer_stage + 1; costs.handover_seconds > 0 && stage < stage_count(spec); ++stage) {
      reward_whole_stage(std::span(items.list).subspan(first), spec, stage, costs);
    }
  }
  const uint64_t bytes = gpu::footprint::head(model);
  const double reads = head_reads(model, Workload().head_refined_share);
  items.list.push_back({.kind = Item::head,
                        .layer = static_cast<uint32_t>(model.config.layers),
                        .bytes = bytes,
                        .reads = reads,
                        .value = reads / static_cast<double>(bytes)});
  std::stable_sort(items.list.begin(), items.list.end(),
                   [](const Item& a, const Item& b) { return a.value > b.value; });
  return items;
}

// Puts the item on the GPU, unless rows before it were left out.
bool place(const Item& item, const Items& items, const Model& model, Placement& placement) {
  if (item.kind == Item::head) {
    placement.head_on_gpu = model.project_out.data == nullptr;  // no kernel projects
    return placement.head_on_gpu;
  }
  LayerPlacement& layer = placement.layers[item.layer];
  if (item.kind == Item::cache) {
    const std::optional<size_t> source = model.config.specs[item.layer].attention().cache_source;
    layer.attention_on_gpu = !source || placement.layers[*source].attention_on_gpu;
    return layer.attention_on_gpu;
  }
  if (item.kind == Item::frame) {
    layer.frames.push_back(item.expert);
    layer.set_resident(model, item.layer, item.expert, true);
    return true;
  }
  if (item.kind == Item::neurons) {
    if (layer.neurons.size() != item.first_row) return false;
    const std::vector<uint32_t>& order = items.hot_neurons[item.layer];
    layer.neurons.insert(layer.neurons.end(), order.begin() + item.first_row, order.begin() + item.end_row);
    return true;
  }
  RowSplit& split = layer.rows[*item.product].front();
  uint32_t& rows = item.plane == codes::coarse ? split.coarse : split.fine;
  if (rows != item.first_row) return false;
  rows = item.end_row;
  return true;
}

struct StageLoad {
  double cpu_reads = 0;
  double gpu_reads = 0;
  bool cpu_has_share = false;
};

// [layers + 1, stages]: the head counts as one more layer, of one stage.
using Loads = std::vector<std::vector<StageLoad>>;

Loads no_loads(const Model& model) {
  Loads loads;
  for (const LayerSpec& layer : model.config.specs) loads.emplace_back(stage_count(layer));
  loads.emplace_back(1);
  return loads;
}

// What the device that leads a layer reads by itself: the router, the predictor, the side matrices, and what finishes
// a packed product.
double leader_reads(const Layer& layer) {
  auto bytes = static_cast<double>(bytes_in(layer.router) + layer.latent.bytes() + layer.expert_latents.bytes() +
                                   layer.mixer_streams.bytes() + layer.ffn_streams.bytes());
  if (layer.neurons) bytes += layer.neurons->predictor_reads();
  for (const std::vector<Matrix>& matrices : layer.matrices) {
    for (const Matrix& matrix : matrices) {
      if (const auto* packed = std::get_if<PackedMatrix>(&matrix))
        bytes += packed->header.use_frequency * static_cast<double>(packed->fixed_bytes());
    }
  }
  return bytes;
}

// The GPU's steps in a layer that belong to no stage.
double leader_steps(const LayerSpec& spec, const Layer& layer) {
  constexpr double predictor = 2, streams = 4, indexer = 2;  // two matrices for each branch; scoring and choosing
  constexpr double latents = 2;                              // into the experts' space, and out of it
  return (layer.neurons ? predictor : 0) + (spec.expert_latent_size() > 0 ? latents : 0) +
         (spec.has_streams() ? streams : 0) + (spec.attention().indexer.heads > 0 ? indexer : 0);
}

Forecast price(const Model& model, size_t first_gpu_layer, const Loads& loads, const CostModel& costs) {
  const size_t layers = model.config.layers;
  Forecast result{.layers = std::vector<Forecast::Reads>(layers + 1)};
  const auto add = [&](size_t layer, double cpu, double gpu, double cpu_rate) {
    result.layers[layer].cpu += cpu;
    result.layers[layer].gpu += gpu;
    result.cpu_bytes_per_token += cpu;
    result.gpu_bytes_per_token += gpu;
    result.seconds += std::max(cpu / cpu_rate, gpu / costs.gpu_bytes_per_second);
    result.cpu_only_seconds += (cpu + gpu) / cpu_rate;
  };
  for (size_t layer = 0; layer < layers; ++layer) {
    const bool led = layer >= first_gpu_layer;
    const double alone = leader_reads(model.layers[layer]);
    add(layer, led ? 0 : alone, led ? alone : 0, costs.cpu_bytes_per_second);
    result.seconds += led ? leader_steps(model.config.specs[layer], model.layers[layer]) * costs.gpu_step_seconds
                          : costs.cpu_layer_seconds;
    result.cpu_only_seconds += costs.cpu_layer_seconds;
    for (size_t stage = 0; stage < loads[layer].size(); ++stage) {
      const StageLoad& load = loads[layer][stage];
      add(layer, load.cpu_reads, load.gpu_reads,
          stage == mixer_stage ? costs.cpu_cache_bytes_per_second : costs.cpu_bytes_per_second);
      if (!led) continue;
      result.seconds += steps_in(model.config.specs[layer], stage) * costs.gpu_step_seconds;
      if (load.cpu_has_share) result.seconds += handovers_in(model.config.specs[layer], stage) * costs.handover_seconds;
    }
  }
  const StageLoad& head = loads.back().front();
  add(layers, head.cpu_reads, head.gpu_reads, costs.cpu_head_bytes_per_second);
  if (first_gpu_layer < layers) result.seconds += costs.handover_seconds;
  return result;
}

// `loads` is [stages], of which it leaves out the mixer.
void load_layer(const Model& model, size_t index, const LayerPlacement& placed, const DevicePrices& prices,
                const Workload& workload, std::span<StageLoad> loads) {
  const LayerSpec& spec = model.config.specs[index];
  const Layer& layer = model.layers[index];
  for (const ProductSpec& product : spec.products) {
    StageLoad& load = loads[stage_of(spec, product)];
    load.cpu_has_share |= placed.leaves_rows_of(layer, product);
    for (size_t expert = 0; expert < layer.matrices[product].size(); ++expert) {
      const Matrix& matrix = layer.matrices[product][expert];
      const RowSplit split = placed.rows[product][expert];
      for (const codes::Plane plane : {codes::coarse, codes::fine}) {
        const size_t on_gpu = split.of(plane);
        load.gpu_reads += priced_reads(matrix, plane, 0, on_gpu, prices.on_gpu(product));
        load.cpu_reads += priced_reads(matrix, plane, on_gpu, rows_in(matrix, plane), prices.cpu);
      }
    }
  }
  if (!layer.neurons) return;
  const double bytes = static_cast<double>(layer.neurons->neuron_bytes()) * workload.neuron_rows_in(index);
  StageLoad& load = loads[stage_of(spec, spec.gate_up())];
  std::vector<bool> on_gpu(spec.all_neurons());
  for (const uint32_t neuron : placed.neurons) on_gpu[neuron] = true;
  for (size_t neuron = 0; neuron < on_gpu.size(); ++neuron) {
    (on_gpu[neuron] ? load.gpu_reads : load.cpu_reads) += bytes * frequency_of(*layer.neurons, neuron);
  }
}

// A larger batch makes prefill faster, but its activations displace weights that every token reads.
size_t batch_for(const Model& model, size_t context, uint64_t budget) {
  size_t batch = greatest_batch;
  while (batch > least_batch && gpu::workspace_bytes(model, batch) > budget / 25) batch /= 2;
  return std::min({batch, context, gpu::most_batch_tokens(model.config)});
}

}  // namespace

size_t planned_position(size_t context) { return std::min<size_t>(context, 32768) / 2; }

uint64_t least_budget(const Model& model) {
  return gpu::workspace_bytes(model, least_batch) + gpu::footprint::base(model) +
         gpu::footprint::layer(model, model.config.layers - 1) + MiB / 16;
}

std::optional<Plan> plan_split(const Model& model, const PlanRequest& request, const CostModel& costs) {
  return Planner(model, request.capacity, request.split_neurons, costs, request.streamed_batch)
      .split(request.budget, request.gpu_layers);
}

Planner::Planner(const Model& model, Capacity capacity, bool split_neurons, const CostModel& costs,
                 size_t streamed_batch)
    : model_(model),
      capacity_(capacity),
      split_neurons_(split_neurons),
      costs_(costs),
      streamed_batch_(streamed_batch),
      items_(std::make_shared<Items>(list_items(model, CacheLayout(model, capacity, streamed_batch), costs))) {}

Plan Planner::empty_plan(uint64_t budget) const {
  Plan plan;
  plan.placement = {.capacity = capacity_,
                    .max_batch = batch_for(model_, capacity_.context, budget),
                    .first_gpu_layer = model_.config.layers,
                    .streamed_batch = streamed_batch_};
  for (const Layer& layer : model_.layers) plan.placement.layers.push_back(LayerPlacement::on_cpu(layer));
  plan.gpu_bytes =
      gpu::workspace_bytes(model_, plan.placement.max_batch, streamed_batch_) + gpu::footprint::base(model_);
  return plan;
}

// Fills what is left of the budget, in a plan that so far holds only the fixed costs.
Plan Planner::fill(Plan plan, uint64_t budget, bool with_neurons, bool with_head, size_t first_expert_layer) const {
  const size_t first_gpu_layer = plan.placement.first_gpu_layer;
  Loads loads = no_loads(model_);
  for (const Item& item : items_->list) {
    StageLoad& load = loads[item.layer][item.stage];
    const bool allowed = item.layer >= first_gpu_layer && (item.kind != Item::neurons || with_neurons) &&
                         (item.kind != Item::head || with_head) &&
                         (item.kind != Item::frame || item.layer >= first_expert_layer);
    if (allowed && plan.gpu_bytes + item.bytes <= budget && place(item, *items_, model_, plan.placement)) {
      plan.gpu_bytes += item.bytes;
      plan.gpu_weight_bytes += item.kind == Item::cache ? 0 : item.bytes;
      load.gpu_reads += item.reads;
    } else {
      load.cpu_reads += item.reads;
      load.cpu_has_share = true;
    }
  }
  for (const Layer& layer : std::span(model_.layers).subspan(first_gpu_layer)) {
    plan.gpu_weight_bytes += layer.neurons ? layer.neurons->predictor_bytes() : 0;
    plan.gpu_weight_bytes += layer.mixer_streams.bytes() + layer.ffn_streams.bytes() + layer.expert_latents.bytes();
  }
  static_cast<Forecast&>(plan) = price(model_, first_gpu_layer, loads, costs_);
  return plan;
}

std::optional<Plan> Planner::split(uint64_t budget, size_t most_layers) const {
  if (budget < least_budget(model_)) return std::nullopt;
  // The more layers the GPU leads, the hotter its rows, and the more hand-overs. Try each number.
  Plan empty = empty_plan(budget);
  std::optional<Plan> best;
  for (size_t led = 0; led < std::min(most_layers, model_.config.layers); ++led) {
    empty.gpu_bytes += gpu::footprint::layer(model_, --empty.placement.first_gpu_layer);
    if (empty.gpu_bytes > budget) break;
    Plan plan = fill(empty, budget, split_neurons_, true);
    // A model that fits goes wholly to the GPU, even one so small that the CPU would keep up.
    if (!best || plan.seconds <= best->seconds || plan.cpu_bytes_per_token == 0) best = std::move(plan);
  }
  return best;
}

std::optional<Plan> Planner::whole_layers(uint64_t budget) const {
  const size_t layers = model_.config.layers;
  std::vector<uint64_t> sizes(layers + 1);
  for (const Item& item : items_->list) sizes[item.layer] += item.bytes;
  for (const bool with_head : {true, false}) {
    Plan plan = empty_plan(budget);
    uint64_t contents = with_head ? sizes[layers] : 0;
    for (size_t& first = plan.placement.first_gpu_layer; first > 0; --first) {
      const uint64_t fixed = gpu::footprint::layer(model_, first - 1);
      if (plan.gpu_bytes + contents + fixed + sizes[first - 1] > budget) break;
      plan.gpu_bytes += fixed;
      contents += sizes[first - 1];
    }
    if (plan.placement.first_gpu_layer < layers) return fill(std::move(plan), budget, true, with_head);
  }
  return std::nullopt;
}

std::optional<Plan> Planner::experts_by_layer(uint64_t budget) const {
  size_t first = model_.config.layers;
  Plan plan = empty_plan(budget);
  plan.placement.first_gpu_layer = 0;
  for (size_t layer = 0; layer < first; ++layer) plan.gpu_bytes += gpu::footprint::layer(model_, layer);
  uint64_t used = plan.gpu_bytes;
  std::vector<uint64_t> expert_bytes(first);
  for (const Item& item : items_->list) (item.kind == Item::frame ? expert_bytes[item.layer] : used) += item.bytes;
  if (used > budget) return std::nullopt;
  for (; first > 0 && used + expert_bytes[first - 1] <= budget; --first) used += expert_bytes[first - 1];
  return fill(std::move(plan), budget, true, true, first);
}

Forecast forecast(const Model& model, const Placement& placement, const Workload& workload, const CostModel& costs) {
  Loads loads = no_loads(model);
  const CacheLayout layout(model, placement.capacity);
  for (size_t layer = 0; layer < model.config.layers; ++layer) {
    load_layer(model, layer, placement.layers[layer], placement.prices, workload, loads[layer]);
    StageLoad& attention = loads[layer][mixer_stage];
    attention.cpu_has_share = !placement.layers[layer].attention_on_gpu;
    (attention.cpu_has_share ? attention.cpu_reads : attention.gpu_reads) =
        mixer_reads(model, layout, layer, workload.position);
  }
  StageLoad& head = loads.back().front();
  (placement.head_on_gpu ? head.gpu_reads : head.cpu_reads) = head_reads(model, workload.head_refined_share);
  return price(model, placement.first_gpu_layer, loads, costs);
}

double head_reads(const Model& model, double refined_share) {
  const auto projection = static_cast<double>(bytes_in(model.project_out) + model.head_streams().bytes());
  const auto* packed = std::get_if<PackedVocabulary>(&model.head);
  if (packed == nullptr) return projection + static_cast<double>(bytes_in(std::get<DenseMatrix>(model.head)));
  return projection + static_cast<double>(packed->coarse_pass_bytes()) +
         refined_share * static_cast<double>(packed->header.tokens * packed->fine_row_bytes());
}

double layer_reads(const Model& model, const Workload& workload) {
  double bytes = 0;
  for (size_t index = 0; index < model.config.layers; ++index) {
    std::vector<StageLoad> loads(stage_count(model.config.specs[index]));
    load_layer(model, index, LayerPlacement::on_cpu(model.layers[index]), {}, workload, loads);
    bytes += leader_reads(model.layers[index]);
    for (const StageLoad& load : std::span(loads).subspan(mixer_stage + 1)) bytes += load.cpu_reads;
  }
  return bytes;
}

}  // namespace hotrow
