// Experts that the card lacks: handed over to the CPU, or streamed.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include "runtime/loading/model_folder.h"
#include "scheduler/check/random_model.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/simulated_cards.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

// Three DeltaNet layers and one of attention, each with a gated shared expert: a small Qwen3.6-35B-A3B.
constexpr auto hybrid_experts = R"({"model_type": "qwen3_5_moe_text", "hidden_size": 64, "vocab_size": 128,
  "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "num_experts": 12,
  "num_experts_per_tok": 3, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 32,
  "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16})";

const Model& experts_model(bool packed) {
  static const RandomModel stored(hybrid_experts, {.branch_rms = 0.3F, .stored_types = {WeightType::q8_0}});
  if (!packed) return stored.model();
  static const Model pack = [] {
    Model model = ragged_experts().model;
    model.packing->lambda = 0;  // so that the devices differ only by their rounding
    return model;
  }();
  return pack;
}

// The card has all but two in three of the experts.
Placement with_some_experts(const Model& model, size_t context) {
  Placement placement = place_share(model, context, 1);
  for (size_t layer = 0; layer < placement.layers.size(); ++layer) {
    LayerPlacement& placed = placement.layers[layer];
    std::erase_if(placed.frames, [&](uint32_t expert) {
      placed.set_resident(model, layer, expert, expert % 3 == layer % 3);
      return expert % 3 != layer % 3;
    });
  }
  return placement;
}

std::unique_ptr<gpu::Context> open_gpu_with(const standin::Settings& settings, bool queue_ahead) {
  if (standin::Control* control = standin::find_control()) control->reset(settings);
  gpu::ProbeOptions options = probe_options();
  options.launch.queue_ahead = queue_ahead;
  return std::move(gpu::probe(options).context);
}

// The devices round a pack's coefficients differently, so each is judged by how far that takes it from the source.
void check_against_cpu(const Model& model, std::span<const Token> tokens, const std::vector<Feed>& feeds,
                       std::span<const float> logits, double margin) {
  const Model source = model.packing ? open_model_folder(ragged_experts().source()) : model;
  cpu::Device exact(test_team(), source, tokens.size(), tokens.size()),
      cpu(test_team(), model, tokens.size(), tokens.size());
  const std::vector<float> expected = logits_of(source, exact, tokens, feeds);
  CHECK(median_divergence(model, expected, logits) <
        2 * median_divergence(model, expected, logits_of(model, cpu, tokens, feeds)) + margin);
}

// Counts the uses of experts that the CPU takes.
struct TakenUses final : ProductObserver {
  void observe(const ProductSpec& product, size_t /*expert*/, std::span<const MatrixUse> uses) override {
    if (product.to == Port::neurons) counts.push_back(uses.size());
  }
  std::vector<size_t> counts;
};

}  // namespace

TEST_CASE("queueing ahead of the CPU's experts changes no bit of the logits, which match the CPU's") {
  const std::vector<Feed> feeds = {{Reading::every_row, 18}, {Reading::selected, 5}, {Reading::selected, SIZE_MAX, 1}};
  for (const bool packed : {true, false}) {
    const Model& model = experts_model(packed);
    const std::vector<Token> tokens = random_tokens(27, model.config.vocabulary, 1);
    std::vector<std::vector<float>> runs;
    for (const bool ahead : {true, false}) {
      const auto gpu = open_gpu_with({.sm_count = 2, .seed = runs.size() + 1}, ahead);
      SplitBackend split(*gpu, test_team(), model, with_some_experts(model, tokens.size()));
      runs.push_back(logits_of(model, split, tokens, feeds));
      CHECK(split.gpu().why_no_gate() == (ahead ? "" : "--no-queue-ahead"));
    }
    CHECK(runs[0] == runs[1]);
    check_against_cpu(model, tokens, feeds, runs[0], 1e-4);
  }
}

TEST_CASE("in a streamed batch, one launch takes many experts, and the CPU takes those with few tokens") {
  constexpr size_t count = 24;
  const TemporaryFolder folder;
  Reporter silent;
  for (const bool packed : {true, false}) {
    const Model& model = experts_model(packed);
    const std::vector<Token> tokens = random_tokens(count, model.config.vocabulary, 2);
    const std::vector<Feed> prompt = {{Reading::every_row}};
    for (const auto& [sm, tiled_experts] : {std::pair(61, false), {86, false}, {86, true}}) {
      const std::string name = fmt::format("packed {}, sm_{}, experts in tiles {}", packed, sm, tiled_experts);
      INFO(name);
      const auto gpu = open_gpu({.sm = sm, .sm_count = 2, .seed = static_cast<uint64_t>(sm)});
      const bool library = gpu->facts().sm >= 75;
      gpu::PrefillPath path =
          path_through(*gpu, model, gpu::tile_kernels[library ? 3 : 0], folder.path() / "cache", silent);
      const double added_error = path.kernel->added_error;
      if (!library && !packed) path.kernel.reset();
      path.least_expert_weights = tiled_experts ? 0 : SIZE_MAX;
      path.tile_weights = 64 * KiB;  // for about three experts
      path.streams_from = 10;
      const size_t least_uses = 3 * count * model.config.most_experts_used() / model.config.most_experts() / 2;
      path.least_streamed_uses = least_uses;
      Placement placement = with_some_experts(model, count);
      placement.max_batch = count / 2;
      placement.streamed_batch = count;
      SplitBackend split(*gpu, test_team(), model, placement, std::move(path));
      TakenUses taken;
      split.set_observer(&taken);
      check_against_cpu(model, tokens, prompt, logits_of(model, split, tokens, prompt), 2e-3 + 15 * added_error);
      CHECK(split.gpu().bytes_streamed() > 0);
      REQUIRE(!taken.counts.empty());
      CHECK(std::ranges::max(taken.counts) < least_uses);
      if (standin::find_control() == nullptr || packed || sm != 86 || tiled_experts) continue;
      const size_t matrices = 2 * model.config.layers * model.config.most_experts();
      CHECK(standin::control().take_kernel_costs().at("gemm_stored_mma").launches < matrices / 3);
    }
  }
}

TEST_CASE("experts that are sent before the router has chosen give the same logits") {
  const Model& model = experts_model(false);
  // The one token leaves most experts unused, and those in the first tiles go all the same.
  const std::vector<Token> tokens(16, 5);
  const std::vector<Feed> prompt = {{Reading::every_row}};
  std::vector<uint64_t> streamed;
  for (const size_t least_uses : {1, 2}) {
    const auto gpu = open_gpu({.sm_count = 2, .seed = least_uses});
    SplitBackend split(*gpu, test_team(), model, with_some_experts(model, tokens.size()),
                       {.tile_weights = 40 * KiB, .streams_from = 4, .least_streamed_uses = least_uses});
    check_against_cpu(model, tokens, prompt, logits_of(model, split, tokens, prompt), 1e-4);
    streamed.push_back(split.gpu().bytes_streamed());
  }
  CHECK(streamed[0] > streamed[1]);
}

TEST_SUITE_BEGIN("standin");

TEST_CASE("a token has one host wait for each layer of experts, and ends sooner when its launches are queued ahead") {
  const Model& model = experts_model(false);
  standin::Control& driver = standin::control();
  std::vector<double> seconds;
  for (const bool ahead : {true, false}) {
    const auto gpu = open_gpu_with({.sm_count = 2, .call_us = 3, .latency_us = 10, .kernel_us = 6}, ahead);
    SplitBackend split(*gpu, test_team(), model, with_some_experts(model, 8));
    CpuClock cpu_clock(model, split.placement(), {.cpu_products_per_second = 1e12, .cpu_bytes_per_second = 1e9});
    split.set_observer(&cpu_clock);
    Decoder decoder(model.config, split);
    const uint64_t waits = driver.counters().host_waits;
    const double start = driver.now();
    decoder.decode(1);
    seconds.push_back(driver.now() - start);
    CHECK(driver.counters().host_waits - waits == model.config.layers + 1);  // and one for the logits
  }
  CHECK(seconds[0] < seconds[1]);
}

TEST_CASE(
    "where launches block or the driver cannot wait for the host, nothing is queued ahead, and the cause is named") {
  const Model& model = experts_model(false);
  for (const bool blocks : {true, false}) {
    const auto gpu = open_gpu({.sm_count = 1, .blocking_launches = blocks});
    if (!blocks) standin::control().inject("cuStreamWaitValue32", gpu::code::not_supported);
    SplitBackend split(*gpu, test_team(), model, with_some_experts(model, 8));
    CHECK(contains(split.gpu().why_no_gate(), blocks ? "launches block" : "cannot wait"));
    Decoder(model.config, split).decode(1);
    CHECK(standin::control().counters().deadlocks == 0);
  }
}

TEST_CASE("a fault behind a closed gate or among streamed experts is thrown, and nothing hangs or leaks") {
  const Model& model = experts_model(false);
  standin::Control& driver = standin::control();
  // Returns how many calls the two batches made.
  const auto run = [&](uint64_t nth) {
    const auto gpu = open_gpu({.sm_count = 1});
    gpu::PrefillPath path{.tile_weights = 64 * KiB, .least_tokens = 4, .streams_from = 4, .least_streamed_uses = 2};
    Placement placement = with_some_experts(model, 8);
    placement.layers.back().attention_on_gpu = false;
    SplitBackend split(*gpu, test_team(), model, placement, std::move(path));
    const uint64_t before = driver.counters().calls;
    if (nth > 0) driver.inject("*", nth % 2 == 0 ? gpu::code::out_of_memory : gpu::code::launch_failed, nth);
    const int code = driver_code_of([&] {
      Decoder decoder(model.config, split);
      decoder.prefill(std::vector<Token>{1, 2, 3, 4});
      decoder.decode(5);
    });
    CHECK((code != 0) == (nth > 0));
    return driver.counters().calls - before;
  };
  for (uint64_t nth = run(0); nth > 0; nth -= std::min<uint64_t>(nth, 17)) {
    run(nth);
    CHECK(driver.counters().deadlocks == 0);
    CHECK(driver.counters().live_handles == 0);
  }
}

TEST_SUITE_END();

}  // namespace hotrow::test
