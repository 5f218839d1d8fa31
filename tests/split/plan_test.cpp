#include <doctest/doctest.h>

#include <cmath>
#include <fstream>
#include <random>
#include <sstream>

#include "gpu/model/footprint.h"
#include "runtime/decoder/decoder.h"
#include "runtime/loading/packed_file.h"
#include "scheduler/plan/prefill_planner.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/generated_model.h"
#include "tests/support/simulated_cards.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

// Q4_K_M files of these shapes hold 4.8 bits for each weight, within 1%.
constexpr double q4_k_m_bits = 4.8;

// llama.cpp's split by whole layers, each with its KV cache, granted a workspace of no size.
double q4_k_m_cpu_bytes(const ModelConfig& config, size_t context, uint64_t budget) {
  const auto layers = static_cast<double>(config.layers),
             cache = static_cast<double>(context * 2 * config.specs[0].attention().keys() * sizeof(Half));
  const double layer = q4_k_m_bits / 8 * static_cast<double>(config.layer_weights()) / layers;
  const double head = 6.5625 / 8 * static_cast<double>(config.vocabulary * config.width);  // Q6_K, and offloaded first
  const double on_gpu = std::min(layers, std::floor((static_cast<double>(budget) - head) / (layer + cache)));
  return (layers - on_gpu) * (layer + cache / 2);
}

// Rows of 4 bits, with as many fine ones as give a file of Q4_K_M's size.
PrecisionMix mix_of_q4_k_m_size(const TinyShape& shape) {
  const auto mix_at = [](double share) { return PrecisionMix{{share, 0, 1 - share}}; };
  const auto bits_at = [&](double share) {
    const GeneratedModel generated(shape, {.mix = mix_at(share), .with_codes = false});
    return generated.model().config.bits_per_parameter(packed_file_size(generated.model()));
  };
  return mix_at((q4_k_m_bits - bits_at(0)) / (bits_at(1) - bits_at(0)));
}

uint64_t resident_bytes(const MappedFile& file) {
  std::ifstream maps("/proc/self/smaps");
  uint64_t total = 0;
  bool inside = false;
  for (std::string line; std::getline(maps, line);) {
    if (line.find(':') > line.find(' ')) inside = line.ends_with(file.path().native());
    if (inside && line.starts_with("Rss:")) total += std::stoull(line.substr(4)) * KiB;
  }
  return total;
}

}  // namespace

TEST_CASE("a pack of Q4_K_M's size fits the card where Q4_K_M does, and elsewhere leaves the CPU 20% fewer bytes") {
  constexpr size_t context = 4096;
  for (const TinyShape& shape : {shape_32b, shape_70b}) {
    // At this λ it reads as many bits as real packs of that size do.
    const GeneratedModel generated(shape, {mix_of_q4_k_m_size(shape), 0.004F, false});
    const Model& model = generated.model();
    for (const uint64_t card : {12 * GiB, 24 * GiB}) {
      const uint64_t budget = card - GiB;  // the context and the default margin
      const Plan plan = plan_split(model, {{context}, budget}).value();
      const double peer = q4_k_m_cpu_bytes(model.config, context, budget);
      MESSAGE(model.config.layers, " layers on ", card / GiB, " GiB, reading ", model.packing->bits_read_per_weight,
              " bits: the CPU reads ", plan.cpu_bytes_per_token / 1e9, " GB a token, against ", peer / 1e9);
      CHECK(plan.gpu_bytes <= budget);
      CHECK(plan.cpu_bytes_per_token <= 0.8 * peer);
      CHECK(packed_file_size(model) - plan.gpu_weight_bytes < 60 * GiB);
    }
  }
}

TEST_CASE("for 32B and 70B shapes on 12 and 24 GB, no attention of a long prompt runs on the CPU" *
          doctest::test_suite("standin")) {
  const TemporaryFolder folder;
  Reporter silent;
  const auto gpu = open_gpu(rtx_3060);
  for (const TinyShape& shape : {shape_32b, shape_70b}) {
    const GeneratedModel generated(shape, {usual_packing.mix, usual_packing.lambda, false});
    const Model& model = generated.model();
    for (const auto& [card, context] : {std::pair<uint64_t, size_t>(12, 4096), {24, 4096}, {12, 8192}, {24, 8192}}) {
      gpu::PrefillPath path =
          gpu::choose_prefill_path(*gpu, model, {.algorithm_cache = folder.path() / "cache"}, silent);
      const uint64_t budget = (card - 1) * GiB;
      const Plan plan =
          plan_with_prefill(model, {{context}, budget}, path, [] { return MachineRates::usual(8); }).value();
      const Placement& placement = plan.placement;
      MESSAGE(model.config.layers, " layers on ", card, " GiB, context ", context, ": the card keeps ",
              placement.gpu_attention_layers(), " caches, and batches have up to ", placement.largest_batch(),
              " tokens");
      CHECK(plan.gpu_bytes <= budget);
      const bool streams = Batch::first_part(4096, placement.largest_batch()) >= path.streams_from;
      const CacheLayout layout(model, placement.capacity);
      size_t cpu_mixers = 0;
      for (size_t layer = 0; layer < model.config.layers; ++layer) {
        const bool visits = streams && gpu::CacheMemory::is_visitor(layout, placement, layer);
        cpu_mixers += placement.layers[layer].attention_on_gpu || visits ? 0 : 1;
      }
      CHECK(cpu_mixers == 0);
    }
  }
}

TEST_CASE("a slower bus gets larger streamed batches, and leaves the CPU more experts" *
          doctest::test_suite("standin")) {
  const TemporaryFolder folder;
  Reporter silent;
  const auto gpu = open_gpu(rtx_3060);
  TinyShape shape = shape_35b_a3b;
  shape.layers = 8;
  const GeneratedModel generated(shape, {usual_packing.mix, usual_packing.lambda, false});
  const auto plan_for = [&](double bus) {
    gpu::PrefillPath path =
        gpu::choose_prefill_path(*gpu, generated.model(), {.algorithm_cache = folder.path() / "cache"}, silent);
    const MachineRates rates{.cpu_products_per_second = 4e11, .stream_bytes_per_second = bus};
    const Plan plan = plan_with_prefill(generated.model(), {{8192}, 3 * GiB}, path, [&] { return rates; }).value();
    return std::pair(plan.placement.streamed_batch, path.least_streamed_uses);
  };
  const auto [slow_batch, slow_uses] = plan_for(6e9);
  const auto [fast_batch, fast_uses] = plan_for(30e9);
  CHECK(slow_batch == 4096);
  CHECK(fast_batch < slow_batch);
  CHECK(slow_uses > 4 * fast_uses);
}

TEST_CASE("the hottest rows go first, and a larger budget leaves the CPU less") {
  const GeneratedModel generated(shape_8b, {.mix = {}, .with_codes = false});
  double cpu_bytes = INFINITY;
  for (uint64_t budget = GiB; budget <= 9 * GiB; budget += GiB) {
    const Plan plan = plan_split(generated.model(), {{4096}, budget}).value();
    CHECK(plan.cpu_bytes_per_token <= cpu_bytes);
    cpu_bytes = plan.cpu_bytes_per_token;
    const double stored =
        static_cast<double>(plan.gpu_bytes) / static_cast<double>(packed_file_size(generated.model()));
    const double read = plan.gpu_bytes_per_token / (plan.gpu_bytes_per_token + plan.cpu_bytes_per_token);
    CHECK(read >= std::min(1.5 * stored, 0.85));
  }
}

TEST_CASE("moving experts beats a fixed set when topics change, and moves little when nothing does") {
  const Model& model = ragged_experts().model;
  const ModelConfig& config = model.config;
  const auto trace_with = [&](size_t topic_tokens) {
    std::mt19937 random(1);
    std::vector<ExpertChoice> trace;
    for (size_t token = 0; token < 4000; ++token) {
      for (size_t layer = 0; layer < config.layers; ++layer) {
        const size_t favourite = 3 * (token / topic_tokens) + layer;
        for (const size_t step : {size_t{0}, size_t{1}, 2 + random() % (config.most_experts() - 2)}) {
          trace.push_back({static_cast<uint32_t>((favourite + step) % config.most_experts())});
        }
      }
    }
    return trace;
  };
  const ExpertOutcome fixed = simulate_experts(model, trace_with(400), 2, false);
  const ExpertOutcome moving = simulate_experts(model, trace_with(400), 2, true);
  CHECK(moving.hit_share > 0.55);
  CHECK(moving.seconds_per_token < 0.7 * fixed.seconds_per_token);
  CHECK(simulate_experts(model, trace_with(4000), 2, true).moves_per_token < 0.002);
}

TEST_CASE("on the simulated clock, a split layer takes at most 1.15 times the slower device's share" *
          doctest::test_suite("standin")) {
  TinyShape shape = shape_8b;
  shape.layers = 2;  // what a token costs once, to start and to end, is counted too
  shape.vocabulary = 256;
  const GeneratedModel generated(shape,
                                 {.mix = {}, .lambda = 0.0028F});  // leaves the CPU work enough to dwarf the hand-overs
  const Model& model = generated.model();
  // A slow card too, whose share would add much to the CPU's if the two did not overlap.
  for (const auto& [share, gpu_gb_s] : {std::pair(0.25, 1008.0), {0.25, 35.0}, {0.5, 1008.0}}) {
    const auto gpu = open_gpu({.sm_count = 2, .vram_gb_s = gpu_gb_s});
    SplitBackend split(*gpu, test_team(), model, place_share(model, 64, share));
    CpuClock cpu_clock(model, split.placement(), MachineRates::usual(8));
    split.set_observer(&cpu_clock);
    Decoder decoder(model.config, split);
    decoder.prefill(std::vector<Token>(sink_positions, 1));
    cpu_clock.seconds = 0;
    const uint64_t bytes = standin::control().counters().device_bytes_read;
    const double start = standin::control().now();
    decoder.feed(std::vector<Token>{2}, Reading::selected, {});
    const double elapsed = standin::control().now() - start;
    const double gpu_seconds =
        static_cast<double>(standin::control().counters().device_bytes_read - bytes) / (gpu_gb_s * 1e9);
    MESSAGE("simulated, with ", share, " on the GPU: CPU ", cpu_clock.seconds, " s, GPU ", gpu_seconds,
            " s, both layers ", elapsed, " s");
    CHECK(std::min(cpu_clock.seconds, gpu_seconds) > 0);
    CHECK(elapsed <= 1.15 * std::max(cpu_clock.seconds, gpu_seconds));
  }
}

TEST_CASE("rows on the GPU no longer hold host memory") {
  const TemporaryFolder folder;
  GeneratedModel({.layers = 4, .width = 1024, .neurons = 4096, .heads = 8, .kv_heads = 8, .head_size = 128}, {})
      .write(folder.path() / "model.hotrow");
  const Container container(folder.path() / "model.hotrow");
  container.verify(1, true);
  const Model model = open_packed_model(container);
  const uint64_t whole = resident_bytes(*container.file());
  CHECK(whole >= model.file_bytes() * 0.99);

  const auto gpu = open_gpu({.sm_count = 2});
  SplitBackend split(*gpu, test_team(), model, place_share(model, 8, 0.5));
  Decoder(model.config, split).prefill(std::vector<Token>{1});  // reads every row that the CPU has
  CHECK(resident_bytes(*container.file()) < 0.6 * whole);
}

}  // namespace hotrow::test
