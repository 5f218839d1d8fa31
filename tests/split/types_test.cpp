#include <doctest/doctest.h>

#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

TEST_CASE("a model of any one type gives the CPU's logits on the GPU") {
  constexpr size_t count = 3;
  const TemporaryFolder folder;
  for (const WeightType type : all_weight_types()) {
    INFO(std::string(name_of(type)));
    const Path path = folder.path() / (name_of(type) + std::string(".gguf"));
    write_stored_model(path, {.layers = 1, .width = 256, .neurons = 512, .heads = 4, .head_size = 64}, {{type}});
    const Model model = open_gguf_model(path);
    const std::vector<Token> text = random_tokens(count, model.config.vocabulary, 1);
    const std::vector<Feed> feeds = {{Reading::every_row, count, 1}};
    cpu::Device cpu(test_team(), model, count, count);
    const auto gpu = open_gpu({.sm = 90, .sm_count = 2});
    SplitBackend split(*gpu, test_team(), model, place_share(model, count, 1));
    const std::vector<float> expected = logits_of(model, cpu, text, feeds);
    CHECK(median_divergence(model, expected, logits_of(model, split, text, feeds)) < 5e-4);
    CHECK(split.traffic().gpu_bytes > 0);
  }
}

}  // namespace
}  // namespace hotrow::test
