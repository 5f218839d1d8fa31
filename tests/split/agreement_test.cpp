// A split gives the CPU's answers. These cases also run on a real driver.
#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>

#include "runtime/decoder/decoder.h"
#include "runtime/loading/model_folder.h"
#include "scheduler/observe/comparison.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/allocations.h"
#include "tests/support/generated_model.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

constexpr double replay_tolerance = 1e-3;  // the devices round coefficients to int8 in different groups

std::vector<Placement> placements_of(const Model& model, size_t context) {
  std::vector<Placement> placements;
  for (const double share : {0.0, 0.25, 0.5, 1.0}) placements.push_back(place_share(model, context, share));
  for (unsigned seed = 1; seed <= 4; ++seed) placements.push_back(random_placement(model, context, seed));
  return placements;
}

template <class Check>
void for_each_split(size_t context, Check check) {
  for (const PackedTinyModel* packed : {&ragged_dense(), &ragged_experts(), &ragged_shared_experts(), &wide_dense()}) {
    for (const Placement& placement : placements_of(packed->model, context)) {
      INFO("neurons ", packed->model.config.most_neurons(), ", experts ", packed->model.config.most_experts());
      const auto gpu = open_gpu(small_card);
      SplitBackend split(*gpu, test_team(), packed->model, placement);
      check(*packed, split);
    }
  }
}

double divergence(const Model& model, std::span<const float> reference, std::span<const float> actual) {
  return compare_logits(test_team(), reference, actual, model.config.vocabulary).mean_kl();
}

}  // namespace

TEST_CASE("decoding with the CPU's choices gives the CPU's logits, however the model is split") {
  for_each_split(10, [](const PackedTinyModel& packed, SplitBackend& split) {
    const std::vector<Token> tokens = random_tokens(10, packed.model.config.vocabulary, 1);
    CHECK(replayed_divergence(test_team(), packed.model, split, tokens) < replay_tolerance);
  });
}

TEST_CASE("running freely, a split is as close to the source as the CPU is, and reads as much") {
  static constexpr size_t count = 20;
  for_each_split(count, [](const PackedTinyModel& packed, SplitBackend& split) {
    const Model source = open_model_folder(packed.source());
    const std::vector<Token> tokens = random_tokens(count, source.config.vocabulary, 2);
    cpu::Device exact(test_team(), source, count, count), cpu(test_team(), packed.model, count, count);
    const std::vector<float> reference = logits_of(source, exact, tokens, {{Reading::selected}});
    for (const auto& [reading, batch_size] : {std::pair(Reading::every_row, count),
                                              {Reading::selected, count},
                                              {Reading::selected, 4},
                                              {Reading::selected, 1}}) {
      const double cpus_kl =
          divergence(source, reference, logits_of(source, cpu, tokens, {{reading, SIZE_MAX, batch_size}}));
      const double kl =
          divergence(source, reference, logits_of(source, split, tokens, {{reading, SIZE_MAX, batch_size}}));
      CHECK(kl < 1.5 * cpus_kl + 0.002);
    }
    CHECK(split.traffic().layer_bytes == doctest::Approx(cpu.traffic().layer_bytes).epsilon(0.02));
  });
}

TEST_CASE("outputs whose length has a large odd factor are rotated back as on the CPU") {
  // 193 * 64, as DeltaNet's input in Qwen3.6-35B-A3B; more blocks than a GPU's block has threads; and into the
  // residual.
  for (const auto& [width, neurons] : {std::pair<size_t, size_t>(64, 193 * 32), {64, 257 * 32}, {37 * 64, 64}}) {
    const GeneratedModel generated({.layers = 1, .width = width, .neurons = neurons, .head_size = 16},
                                   {.lambda = 0, .branch_rms = 0.6F});
    const Model& model = generated.model();
    INFO("width ", model.config.width, ", neurons ", model.config.most_neurons());
    const std::vector<Token> tokens = random_tokens(7, model.config.vocabulary, 1);
    const std::vector<Feed> feeds = {{Reading::selected, 3}, {Reading::selected, SIZE_MAX, 1}};
    const auto gpu = open_gpu(small_card);
    SplitBackend split(*gpu, test_team(), model, place_share(model, tokens.size(), 1));
    cpu::Device cpu(test_team(), model, tokens.size(), tokens.size());
    CHECK(divergence(model, logits_of(model, cpu, tokens, feeds), logits_of(model, split, tokens, feeds)) <
          replay_tolerance);
  }
}

TEST_CASE("a long batch and a long context match the CPU") {
  // More tokens than one GEMM tile takes, and enough positions for attention to be split.
  constexpr size_t prompt = 250, count = 256;
  for (const PackedTinyModel* packed : {&ragged_dense(), &ragged_experts()}) {
    const Model& model = packed->model;
    const std::vector<Token> tokens = random_tokens(count, model.config.vocabulary, 3);
    const auto gpu = open_gpu();
    SplitBackend split(*gpu, test_team(), model, place_share(model, count, 1));
    cpu::Device cpu(test_team(), model, count, count);
    const auto last_logits = [&](Backend& backend) {
      std::vector<float> logits((count - prompt) * model.config.vocabulary);
      Decoder decoder(model.config, backend);
      decoder.prefill(std::span(tokens).first(prompt));
      decoder.feed(std::span(tokens).subspan(prompt), Reading::every_row, logits, 1);
      return logits;
    };
    CHECK(median_divergence(model, last_logits(cpu), last_logits(split), 0.01) < 5e-4);
  }
}

TEST_CASE("experts move during a run, which still matches the CPU and repeats exactly") {
  const Model& model = ragged_experts().model;
  // Two topics, each of one repeated token, want different experts.
  std::vector<Token> tokens(40, 7);
  tokens.resize(80, 200);
  const Placement placement = place_share(model, tokens.size(), 0.45);
  std::vector<std::vector<float>> runs;
  for (const uint64_t seed : {1, 2}) {
    const auto gpu = open_gpu({.sm_count = 4, .seed = seed});
    SplitBackend split(*gpu, test_team(), model, placement);
    runs.push_back(logits_of(model, split, tokens, {{Reading::selected, SIZE_MAX, 1}}));
    const size_t moved = split.experts_moved();
    CHECK(moved > 0);
    if (seed == 1) continue;
    const std::vector<Token> other_order(tokens.rbegin(), tokens.rend());  // the first topic colours all that follows
    CHECK(replayed_divergence(test_team(), model, split, other_order) < replay_tolerance);
    CHECK(split.experts_moved() > moved);
  }
  CHECK(runs[0] == runs[1]);
}

TEST_CASE("decoding allocates nothing and copies no pageable memory, and a model that fits is one graph launch") {
  const Model& model = ragged_experts().model;
  for (const double share : {0.3, 1.0}) {
    const auto gpu = open_gpu(small_card);
    SplitBackend split(*gpu, test_team(), model, place_share(model, 64, share));
    CHECK(split.replays_graph() == (share == 1));
    Decoder decoder(model.config, split);
    decoder.decode(1);
    standin::Control* standin = standin::find_control();
    const standin::Counters before = standin != nullptr ? standin->counters() : standin::Counters();
    const size_t allocations = allocation_count();
    constexpr size_t tokens = 30;
    for (size_t i = 0; i < tokens; ++i) decoder.decode(7);
    if (standin == nullptr) {  // the stand-in's own queues use operator new
      CHECK(allocation_count() == allocations);
      continue;
    }
    const standin::Counters after = standin->counters();
    CHECK(after.allocations == before.allocations);
    CHECK(after.pageable_copies == 0);
    CHECK(after.graph_launches - before.graph_launches == (share == 1 ? tokens : 0));
    CHECK((after.launches == before.launches) == (share == 1));
  }
}

}  // namespace hotrow::test
