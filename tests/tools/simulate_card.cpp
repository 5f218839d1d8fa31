// Times the 8B, 35B-A3B and 70B shapes on the stand-in's clock. A few layers run, and stand for all of them.
#include <fmt/core.h>

#include <cmath>
#include <random>

#include "cpu/machine/isa.h"
#include "gpu/kernels/router.h"
#include "runtime/decoder/decoder.h"
#include "runtime/generation/speculator.h"
#include "runtime/loading/gguf_model.h"
#include "runtime/loading/packed_file.h"
#include "scheduler/plan/draft_planner.h"
#include "scheduler/plan/prefill_planner.h"
#include "scheduler/split/split_backend.h"
#include "tests/standin/fixture.h"
#include "tests/support/generated_model.h"
#include "tests/support/helpers.h"
#include "tests/support/simulated_cards.h"
#include "tests/support/split_checks.h"
#include "tests/support/stored_model.h"
#include "tests/tools/tool.h"

namespace hotrow::test {
namespace {

constexpr size_t sampling = 256, head_share = 16;

// The first layers of a shape, with a part of its head.
class Excerpt {
 public:
  Excerpt(TinyShape shape, size_t layers, const std::optional<RandomWeights>& pack)
      : repeats(static_cast<double>(shape.layers) / static_cast<double>(layers)) {
    shape.layers = layers;
    shape.vocabulary /= head_share;
    if (pack) {
      model = generated_.emplace(shape, *pack).model();
      return;
    }
    write_stored_model(folder_.path() / "model.gguf", shape, {.q4_k_m = true});
    model = open_gguf_model(folder_.path() / "model.gguf");
  }

  const double repeats;
  Model model;

 private:
  TemporaryFolder folder_;
  std::optional<GeneratedModel> generated_;
};

// 0 for the busiest expert. As in a real model, its number says nothing of that.
size_t rank_of(size_t expert) { return expert * 101 % shape_35b_a3b.experts; }

// Replaces the routers' scores. The busiest quarter of the experts then takes 48% of the uses, and the busiest half
// 79%. In a pass with drafts, a token has 18% more of its experts in common with the one before. All are as in Granite.
class SkewedRouter {
 public:
  bool operator()(std::string_view kernel, const void* arguments) {
    if (kernel != "choose_experts_by_rank")
      return kernel == "load_batch" || kernel == "group_uses" || kernel == "publish_input";
    const auto& args = *static_cast<const gpu::RouterArgs*>(arguments);
    const uint32_t experts = args.rule.experts;
    for (size_t at = 0; at < size_t{args.tokens} * experts; ++at) {
      const float rank = (static_cast<float>(rank_of(at % experts)) + 0.5F) / static_cast<float>(experts);
      const bool repeats = args.tokens <= longest_pass && at >= experts && repeats_(random_);
      args.logits[at] = repeats ? args.logits[at - experts] : 1.25F * std::log(1 - rank) + gumbel_(random_);
    }
    return true;
  }

 private:
  std::mt19937 random_{1};
  std::extreme_value_distribution<float> gumbel_;
  std::bernoulli_distribution repeats_{0.18};
};

std::unique_ptr<gpu::Context> open_simulated(standin::Settings card, bool sampled) {
  card.sampling = sampled ? sampling : 1;
  auto context = open_gpu(card);
  standin::control().set_launch_hook(SkewedRouter());
  return context;
}

cpu::Team& team() {
  static cpu::Team kept(cpu::choose_kernels("auto"), 1);
  return kept;
}

double seconds_of(Decoder& decoder, size_t tokens, Reading reading, size_t batch = SIZE_MAX) {
  standin::control().take_kernel_costs();
  const double start = standin::control().now();
  decoder.feed(random_tokens(tokens, 256, decoder.position()), reading, {}, batch);
  return standin::control().now() - start;
}

standin::KernelCost total_cost() {
  standin::KernelCost total;
  for (const auto& [name, cost] : standin::control().take_kernel_costs()) {
    if (name == "load_batch") continue;
    total.launches += cost.launches;
    total.seconds += cost.seconds;
  }
  return total;
}

void print_profile(double all_seconds) {
  for (const auto& [name, cost] : standin::control().take_kernel_costs()) {
    if (cost.seconds > 0.03 * all_seconds) fmt::print("    {:3.0f}% {}\n", 100 * cost.seconds / all_seconds, name);
  }
}

// For so many tokens, by a model that has next to nothing else.
double head_seconds(const standin::Settings& card, const TinyShape& like, bool packed, size_t tokens) {
  const Excerpt excerpt({1, like.width, 256, 2, 2, 128, like.vocabulary}, 1,
                        packed ? std::optional(usual_packing) : std::nullopt);
  const auto gpu = open_simulated(card, false);
  SplitBackend split(*gpu, team(), excerpt.model, place_share(excerpt.model, 64, 1));
  Decoder decoder(excerpt.model.config, split);
  seconds_of(decoder, tokens, Reading::selected);
  const standin::KernelCost without = total_cost();
  std::vector<float> logits(tokens * excerpt.model.config.vocabulary);
  decoder.feed(random_tokens(tokens, 256, 1), Reading::selected, logits);
  const standin::KernelCost with = total_cost();
  const double fixed = static_cast<double>(with.launches - without.launches) * card.kernel_us * 1e-6;
  return fixed + head_share * (with.seconds - without.seconds - fixed);
}

// Wholly on the card. A pack's tokens choose their rows, so all of its blocks have to run.
void simulate_dense(const standin::Settings& card, bool packed) {
  const Excerpt excerpt(shape_8b, packed ? 1 : 4, packed ? std::optional(usual_packing) : std::nullopt);
  std::map<size_t, double> seconds = {{1, 0}, {4, 0}};
  for (auto& [tokens, time] : seconds) time = head_seconds(card, shape_8b, packed, tokens);
  const auto gpu = open_simulated(card, !packed);
  SplitBackend split(*gpu, team(), excerpt.model, place_share(excerpt.model, 64, 1));
  Decoder decoder(excerpt.model.config, split);
  seconds_of(decoder, sink_positions, Reading::selected);
  for (auto& [tokens, time] : seconds) {
    seconds_of(decoder, tokens, Reading::selected);
    time += excerpt.repeats * total_cost().seconds;
  }
  fmt::print("8B {}: {:.0f} tok/s; four tokens cost {:.2f} times one\n", packed ? "pack" : "Q4_K_M", 1 / seconds[1],
             seconds[4] / seconds[1]);
  print_profile(seconds_of(decoder, 4, Reading::selected));
}

// Of 512 tokens, wholly on the card.
void simulate_prefill(const standin::Settings& card, std::string_view shape, bool packed) {
  constexpr size_t prompt = 512;
  const TemporaryFolder folder;
  Reporter silent;
  const Excerpt excerpt(shape_named(shape), 4, packed ? std::optional(usual_packing) : std::nullopt);
  const Model& model = excerpt.model;
  const auto gpu = open_simulated(card, true);
  gpu::PrefillPath path = gpu::choose_prefill_path(*gpu, model, {.algorithm_cache = folder.path() / "cache"}, silent);
  const Plan plan = plan_with_prefill(model, {{prompt}, card.vram_mib * MiB}, path, [] { return desktop_cpu; }).value();
  SplitBackend split(*gpu, team(), model, plan.placement, std::move(path));
  Decoder decoder(model.config, split);
  const double seconds = seconds_of(decoder, prompt, Reading::every_row);
  fmt::print("{} {}: prefill of {} at {:.0f} tok/s\n", shape, packed ? "pack" : "Q4_K_M", prompt,
             prompt / (excerpt.repeats * seconds));
  print_profile(seconds);
}

Placement with_hottest_experts(const Model& model, size_t context, size_t frames) {
  Placement placement = place_share(model, context, 1);
  for (size_t layer = 0; layer < placement.layers.size(); ++layer) {
    LayerPlacement& placed = placement.layers[layer];
    for (const uint32_t expert : placed.frames) placed.set_resident(model, layer, expert, rank_of(expert) < frames);
    std::erase_if(placed.frames, [&](uint32_t expert) { return rank_of(expert) >= frames; });
  }
  return placement;
}

// Of a pass through all the layers, if each has so many frames.
double token_seconds(const standin::Settings& card, const Excerpt& excerpt, size_t frames, const MachineRates& rates,
                     size_t pass = 1) {
  constexpr size_t tokens = 24;
  const size_t passes = tokens / pass;
  const auto gpu = open_simulated(card, true);
  SplitBackend split(*gpu, team(), excerpt.model, with_hottest_experts(excerpt.model, 64, frames));
  CpuClock cpu_clock(excerpt.model, split.placement(), rates);
  split.set_observer(&cpu_clock);
  Decoder decoder(excerpt.model.config, split);
  const uint64_t waits = standin::control().counters().host_waits;
  const double seconds = seconds_of(decoder, tokens, Reading::selected, pass);
  const size_t layers = excerpt.model.config.layers, runs = passes * layers;
  fmt::print(
      "  with {} frames: {:.0f} µs a layer, of which the CPU works {:.0f} on {:.1f} experts; {} host waits in {} "
      "layers\n",
      frames, 1e6 * seconds / static_cast<double>(runs), 1e6 * cpu_clock.seconds / static_cast<double>(runs),
      static_cast<double>(cpu_clock.expert_uses) / static_cast<double>(runs),
      (standin::control().counters().host_waits - waits) / passes, layers);
  print_profile(seconds);
  return excerpt.repeats * seconds / static_cast<double>(passes);
}

// With the experts of 26 layers on the CPU, and all else on the card.
void simulate_cpu_moe(const standin::Settings& card, const MachineRates& rates) {
  const Excerpt excerpt(shape_35b_a3b, 4, std::nullopt);
  const double on_cpu = token_seconds(card, excerpt, 0, rates);
  const double on_card = token_seconds(card, excerpt, shape_35b_a3b.experts, rates);
  const double head = head_seconds(card, shape_35b_a3b, false, 1);
  fmt::print("35B-A3B Q4_K_M: {:.1f} tok/s as --n-cpu-moe 26 places it, and {:.0f} if it all fitted\n",
             1 / ((26 * on_cpu + 14 * on_card) / 40 + head), 1 / (on_card + head));
}

size_t mean_frames(const Plan& plan) {
  size_t frames = 0;
  for (const LayerPlacement& layer : plan.placement.layers) frames += layer.frames.size();
  return frames / plan.placement.layers.size();
}

RandomWeights without_codes() {
  RandomWeights weights = usual_packing;
  weights.with_codes = false;
  return weights;
}

// As the planner places it. Sampled blocks leave no true activations to choose rows by, so both devices read them all.
void simulate_moe_pack(const standin::Settings& card, const MachineRates& rates) {
  constexpr size_t prompt = 8192;
  const TemporaryFolder folder;
  Reporter silent;
  const GeneratedModel whole(shape_35b_a3b, without_codes());
  Excerpt excerpt(shape_35b_a3b, 4, usual_packing);
  const Model& model = excerpt.model;
  size_t frames = 0;
  {
    const auto gpu = open_simulated(card, true);
    gpu::PrefillPath path = gpu::choose_prefill_path(*gpu, model, {.algorithm_cache = folder.path() / "cache"}, silent);
    const Plan plan =
        plan_with_prefill(whole.model(), {{prompt}, card.vram_mib * MiB - GiB}, path, [&] { return rates; }).value();
    frames = mean_frames(plan);
    fmt::print("35B-A3B pack of {:.2f} bits: batches of {}, attention or state of {} layers on the card\n",
               whole.model().config.bits_per_parameter(packed_file_size(whole.model())), plan.placement.largest_batch(),
               plan.placement.gpu_attention_layers());
    Placement placement = with_hottest_experts(model, prompt, frames);
    placement.streamed_batch = plan.placement.streamed_batch;
    SplitBackend split(*gpu, team(), model, placement, std::move(path));
    CpuClock cpu_clock(model, split.placement(), rates);
    split.set_observer(&cpu_clock);
    Decoder decoder(model.config, split);
    const double seconds = seconds_of(decoder, prompt, Reading::every_row);
    fmt::print("  prefill of {}: {:.0f} tok/s; the bus is busy {:.0f}% of the time, and the CPU's experts {:.0f}%\n",
               prompt, prompt / (excerpt.repeats * seconds),
               100 * static_cast<double>(split.gpu().bytes_streamed()) / (card.pcie_gb_s * 1e9) / seconds,
               100 * cpu_clock.seconds / seconds);
    print_profile(seconds);
  }
  excerpt.model.packing->lambda = 0;
  const double layers = token_seconds(card, excerpt, frames, rates);
  fmt::print("  decode: {:.1f} tok/s\n", 1 / (layers + head_seconds(card, shape_35b_a3b, true, 1)));
}

// With a head of Q8_0, whose chance gives the published 2.4 tokens a pass from three draft tokens.
void simulate_mtp(const standin::Settings& card, const MachineRates& rates) {
  constexpr double chance = 0.664;
  const GeneratedModel whole(shape_35b_a3b, without_codes());
  TinyShape block = shape_35b_a3b;
  block.layers = 1;
  block.attention_interval = 1;
  const Excerpt head(block, 1, RandomWeights{.stored_types = {WeightType::q8_0}});
  Model whole_head = head.model;
  whole_head.head = whole.model().head;
  whole_head.config.vocabulary = shape_35b_a3b.vocabulary;

  PlanRequest request{{.context = 4096, .draft_states = usual_draft_states}, card.vram_mib * MiB - GiB};
  const uint64_t planned = plan_drafter_budget(whole.model(), whole_head, request);
  const Plan heads_plan = plan_split(whole_head, request).value();
  request.budget -= heads_plan.gpu_bytes;
  Excerpt excerpt(shape_35b_a3b, 4, usual_packing);
  excerpt.model.packing->lambda = 0;
  fmt::print("35B-A3B pack. The planner gives its MTP head {}. With all {} of it on the card:\n", format_bytes(planned),
             format_bytes(heads_plan.gpu_bytes));

  const CacheLayout layout(whole.model(), request.capacity);
  double state_bytes = 0;  // which the clock does not count
  for (const CacheLayout::Layer& layer : layout.layers) state_bytes += static_cast<double>(layer.state_bytes);
  const auto projection_bytes = static_cast<double>(bytes_for(WeightType::q8_0, 2 * block.width * block.width));
  const double step = token_seconds(card, head, mean_frames(heads_plan), rates) +
                      projection_bytes / rates.cpu_bytes_per_second +
                      (heads_plan.placement.head_on_gpu ? head_seconds(card, shape_35b_a3b, true, 1)
                                                        : head_reads(whole_head, 0) / rates.cpu_bytes_per_second);
  const size_t frames = mean_frames(plan_split(whole.model(), request).value());
  double tokens = 1;
  for (size_t drafts = 1; drafts <= usual_draft_states; ++drafts) {
    const auto count = static_cast<double>(drafts);
    const double pass = token_seconds(card, excerpt, frames, rates, 1 + drafts) +
                        head_seconds(card, shape_35b_a3b, true, 1 + drafts) +
                        count * 2 * state_bytes / (card.vram_gb_s * 1e9);
    tokens += std::pow(chance, count);
    fmt::print("  {} draft tokens of {:.1f} ms, and a pass of {:.1f}: {:.1f} tok/s\n", drafts, 1e3 * step, 1e3 * pass,
               tokens / (pass + count * step));
  }
}

// Of passes of 1 to longest_pass tokens, with every row read. The layers have the share of the card that `plan` gives
// them.
PassCosts dense_pass_seconds(const standin::Settings& card, const TinyShape& shape, const Model& whole,
                             const Plan& plan, const MachineRates& rates) {
  Excerpt excerpt(shape, 1, usual_packing);
  excerpt.model.packing->lambda = 0;
  Placement placement = place_share(excerpt.model, 64, 1);
  for (const ProductSpec& product : excerpt.model.config.specs.front().products) {
    double share = 0;
    for (const LayerSpec& layer : whole.config.specs) {
      const ProductSpec& same = layer.products[&product - excerpt.model.config.specs.front().products.data()];
      share += plan.placement.layers[layer.index].rows[same].front().coarse /
               static_cast<double>(RowSplit::all_of(whole.matrices(same).front()).coarse * shape.layers);
    }
    RowSplit& rows = placement.layers.front().rows[product].front();
    rows = {static_cast<uint32_t>(std::lround(share * rows.coarse)),
            static_cast<uint32_t>(std::lround(share * rows.fine))};
  }
  PassCosts seconds{};
  for (size_t tokens = 1; tokens <= longest_pass; ++tokens)
    seconds[tokens] = static_cast<float>(head_seconds(card, shape, true, tokens));
  const auto gpu = open_simulated(card, true);
  SplitBackend split(*gpu, team(), excerpt.model, placement);
  CpuClock cpu_clock(excerpt.model, split.placement(), rates);
  split.set_observer(&cpu_clock);
  Decoder decoder(excerpt.model.config, split);
  for (size_t tokens = 1; tokens <= longest_pass; ++tokens)
    seconds[tokens] += static_cast<float>(excerpt.repeats * seconds_of(decoder, tokens, Reading::selected));
  return seconds;
}

// With drafts of a fixed length, each of whose tokens is right as often as SmolLM2-135M's are for SmolLM2-1.7B.
void simulate_draft_model(const standin::Settings& card, const MachineRates& rates) {
  const TinyShape shape_1b{16, 2048, 8192, 32, 8, 64, llama3_vocabulary, 8192};
  const GeneratedModel model(shape_70b, without_codes()), drafter(shape_1b, without_codes());
  PlanRequest request{{4096}, card.vram_mib * MiB - GiB};
  const double plain =
      dense_pass_seconds(card, shape_70b, model.model(), plan_split(model.model(), request).value(), rates)[1];
  const uint64_t budget = plan_drafter_budget(model.model(), drafter.model(), request);
  request.budget -= budget;
  const PassCosts passes =
      dense_pass_seconds(card, shape_70b, model.model(), plan_split(model.model(), request).value(), rates);
  const double step = dense_pass_seconds(card, shape_1b, drafter.model(),
                                         plan_split(drafter.model(), {request.capacity, budget}).value(), rates)[1];
  fmt::print(
      "70B pack: {:.2f} tok/s. Its 1B drafter has {}, and takes {:.1f} ms a token; 4 tokens cost {:.2f} times one\n",
      1 / plain, format_bytes(budget), 1e3 * step, passes[4] / plain);
  for (const auto& [kind, chance] : {std::pair("code", 0.84), {"chat", 0.66}}) {
    double best = 0, tokens = 0;
    for (size_t drafts = 0; drafts < longest_pass; ++drafts) {
      tokens += std::pow(chance, drafts);
      best = std::max(best, tokens / (passes[1 + drafts] + static_cast<double>(drafts) * step));
    }
    fmt::print("  {}, with {:.0f}% right: {:.2f} tok/s, or {:.2f} times\n", kind, 100 * chance, best, best * plain);
  }
}

void simulate_card(const std::vector<std::string>& arguments) {
  const std::map<std::string, standin::Settings> cards = {{"3060", rtx_3060}, {"3090", rtx_3090}, {"h100", h100}};
  if (!cards.contains(arguments[0])) throw std::invalid_argument("the cards are 3060, 3090 and h100");
  const standin::Settings& card = cards.at(arguments[0]);
  const std::string& job = arguments[1];
  if (job == "cpu-moe") return simulate_cpu_moe(card, desktop_cpu);
  if (job == "split") return simulate_moe_pack(card, desktop_cpu);
  if (job == "mtp") return simulate_mtp(card, desktop_cpu);
  if (job == "drafts") return simulate_draft_model(card, desktop_cpu);
  if (job != "decode" && job != "prefill")
    throw std::invalid_argument("the jobs are decode, prefill, cpu-moe, split, mtp and drafts");
  for (const bool packed : {true, false}) {
    if (job == "decode") simulate_dense(card, packed);
    if (job != "prefill") continue;
    for (const std::string_view shape : {"8b", "35b-a3b"}) simulate_prefill(card, shape, packed);
  }
}

}  // namespace
}  // namespace hotrow::test

int main(int argc, char** argv) {
  return hotrow::test::run_tool(argc, argv, 2, "CARD JOB", hotrow::test::simulate_card);
}
