// The products for a few tokens, and what any product does with odd sizes and numbers.
#include <doctest/doctest.h>

#include <cmath>

#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/generated_model.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

// Each has other kernels. A real driver runs its own generation twice.
constexpr int generations[] = {61, 89};

Placement all_on_gpu(const Model& model, size_t tokens) {
  Placement placement = place_share(model, tokens, 1);
  placement.max_batch = tokens;
  return placement;
}

}  // namespace

TEST_CASE("a batch of any size gives the logits of its tokens one at a time") {
  constexpr size_t count = 35;
  // Several strips, the last one ragged; rows in several parts; and rotations with an odd factor.
  const GeneratedModel dense({.layers = 1, .width = 320, .neurons = 704, .heads = 2, .head_size = 64},
                             {.lambda = 0.008F});
  const GeneratedModel experts({.layers = 1, .width = 256, .neurons = 96, .experts = 12, .experts_used = 3},
                               {.lambda = 0.008F});
  for (const Model* model : {&dense.model(), &experts.model(), &stored_models()[0], &stored_models()[2]}) {
    const std::vector<Token> tokens = random_tokens(count, model->config.vocabulary, 1);
    cpu::Device cpu(test_team(), *model, count, 1);
    const std::vector<float> expected = logits_of(*model, cpu, tokens, {{Reading::selected}});
    const auto batch = [](size_t size) { return Feed{Reading::selected, size}; };
    for (const std::vector<Feed>& feeds :
         {std::vector{batch(2), batch(3), batch(5), batch(9), batch(16)}, {batch(count)}}) {
      for (const int sm : generations) {
        INFO(model->name, " with ", model->config.most_experts(), " experts, sm_", sm, ", in ", feeds.size(),
             " batches");
        const auto gpu = open_gpu({.sm = sm, .sm_count = 4});
        SplitBackend split(*gpu, test_team(), *model, all_on_gpu(*model, count));
        const std::vector<float> actual = logits_of(*model, split, tokens, feeds);
        CHECK(median_divergence(*model, expected, actual, model->packing ? 1e-3 : 0.2) <
              (model->packing ? 1.5e-4 : 5e-4));
      }
    }
  }
}

TEST_CASE("sixteen tokens read each weight once" * doctest::test_suite("standin")) {
  const TinyShape shape{.layers = 1, .width = 256, .neurons = 2048, .heads = 1, .kv_heads = 1, .head_size = 32};
  const TemporaryFolder folder;
  write_stored_model(folder.path() / "model.gguf", shape, {.q4_k_m = true});
  const Model stored = open_gguf_model(folder.path() / "model.gguf");
  const GeneratedModel packed(shape, {.lambda = 0.008F});
  for (const Model* model : {&packed.model(), &stored}) {
    const auto gpu = open_gpu({.sm_count = 1});
    SplitBackend split(*gpu, test_team(), *model, all_on_gpu(*model, 16));
    const auto bytes_for_tokens = [&](size_t count) {
      const uint64_t before = standin::control().counters().device_bytes_read;
      Decoder(model->config, split).feed(random_tokens(count, shape.vocabulary, 1), Reading::selected, {});
      return static_cast<double>(standin::control().counters().device_bytes_read - before);
    };
    // Constants and partial sums are read for each token.
    const double one = bytes_for_tokens(1);
    CHECK(bytes_for_tokens(4) < 1.4 * one);
    CHECK(bytes_for_tokens(16) < 3 * one);
  }
}

TEST_CASE("a number that is not finite reaches the logits from any product") {
  for (const float bad : {NAN, INFINITY}) {
    for (const size_t tokens : {1, 3, 20}) {
      for (const int sm : generations) {
        INFO(bad, " in a batch of ", tokens, " on sm_", sm);
        const GeneratedModel generated({.layers = 1}, {.lambda = 0.008F});
        Model model = generated.model();
        model.layers.front().vectors[Vector::ffn_norm][5] = bad;
        const auto gpu = open_gpu({.sm = sm, .sm_count = 2});
        SplitBackend split(*gpu, test_team(), model, all_on_gpu(model, tokens));
        std::vector<float> logits(model.config.vocabulary);
        const std::string error =
            error_of([&] { split.run({.tokens = std::vector<Token>(tokens, 1), .logits = logits}); });
        CHECK((error != "no error" || std::ranges::none_of(logits, [](float logit) { return std::isfinite(logit); })));
      }
    }
  }
}

TEST_CASE("packs as wide as Llama 3.1 405B run") {
  const TinyShape wide{.layers = 1, .width = 16384, .neurons = 64, .heads = 1, .kv_heads = 1, .vocabulary = 256};
  const TinyShape many_neurons{.layers = 1, .width = 64, .neurons = 53248, .heads = 1, .kv_heads = 1};
  for (const TinyShape& shape : {wide, many_neurons}) {
    const GeneratedModel generated(shape, {.lambda = 0.008F});
    const Model& model = generated.model();
    REQUIRE_FALSE(gpu::missing_kernel(model));
    const std::vector<Token> tokens = random_tokens(3, shape.vocabulary, 1);
    const std::vector<Feed> feeds = {{Reading::selected, 2}, {Reading::selected}};
    cpu::Device cpu(test_team(), model, tokens.size(), tokens.size());
    const auto gpu = open_gpu({.sm_count = 2});
    SplitBackend split(*gpu, test_team(), model, all_on_gpu(model, tokens.size()));
    CHECK(median_divergence(model, logits_of(model, cpu, tokens, feeds), logits_of(model, split, tokens, feeds), 1e-3) <
          1e-3);
  }
}

}  // namespace hotrow::test
