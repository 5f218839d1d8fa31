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

TEST_CASE("a tensor's scale counts in the GPU's dot products, its GEMM and its tiles") {
  constexpr size_t count = 14;
  const TemporaryFolder folder;
  Reporter silent;
  const auto library = std::ranges::find_if(gpu::tile_kernels, [](const auto& kernel) { return kernel.library; });
  for (const WeightType type : {WeightType::nvfp4, WeightType::f8_e4m3}) {
    const Path path = folder.path() / (name_of(type) + std::string(".gguf"));
    write_stored_model(path, {.layers = 1, .width = 128, .neurons = 192, .heads = 4, .head_size = 32}, {{type}});
    Model model = open_gguf_model(path);
    float scale = 0.4F;
    for (std::vector<Matrix>& matrices : model.layers.front().matrices) {
      for (SourceMatrix::Part& part : std::get<SourceMatrix>(matrices.front()).parts) {
        scale += 0.2F;
        part.weights.scale = scale;
      }
    }
    std::get<DenseMatrix>(model.head).scale = 0.7F;
    const std::vector<Token> text = random_tokens(count, model.config.vocabulary, 1);
    cpu::Device cpu(test_team(), model, count, count);
    const std::vector<float> expected = logits_of(model, cpu, text, {{Reading::every_row}});
    for (const auto& [batch, tiles] : {std::pair(size_t{2}, false), {count, false}, {count, true}}) {
      const auto gpu = open_gpu({.sm = 90, .sm_count = 2});
      Placement placement = place_share(model, count, 1);
      placement.max_batch = count;
      SplitBackend split(
          *gpu, test_team(), model, placement,
          tiles ? path_through(*gpu, model, *library, folder.path() / "cache", silent) : gpu::PrefillPath());
      CHECK(median_divergence(model, expected, logits_of(model, split, text, {{Reading::every_row, count, batch}})) <
            2e-3);
    }
  }
}

}  // namespace
}  // namespace hotrow::test
