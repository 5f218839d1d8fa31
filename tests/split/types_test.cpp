#include <doctest/doctest.h>

#include "scheduler/observe/comparison.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/generated_model.h"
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

TEST_CASE("a long prompt of stored weights gives what short batches do, in a dense model or experts, streamed or not") {
  constexpr size_t count = 75;  // a tile of uses, and some
  const TinyShape dense{.layers = 1, .width = 160, .neurons = 224, .heads = 5, .kv_heads = 5, .head_size = 32};
  TinyShape wide = dense, experts = dense;
  wide.width = wide.neurons = 256;
  wide.heads = wide.kv_heads = 8;
  experts.experts = 3;
  experts.experts_used = 2;
  const std::pair<TinyShape, std::vector<WeightType>> cases[] = {
      {dense, {WeightType::q4_1, WeightType::f16, WeightType::q8_0}},
      {experts, {WeightType::q5_0}},
      {wide, {WeightType::q2_k, WeightType::q4_k, WeightType::q6_k, WeightType::iq2_xs, WeightType::nvfp4}}};
  for (const auto& each : cases) {
    const std::vector<WeightType>& types = each.second;
    const GeneratedModel generated(each.first, {.stored_types = types});
    const Model& model = generated.model();
    const std::vector<Token> text = random_tokens(count, model.config.vocabulary, 1);
    const auto logits_in = [&](size_t batch, bool streams) {
      const auto gpu = open_gpu({.sm_count = 1});
      Placement placement = place_share(model, count, 1);
      placement.max_batch = count;
      gpu::PrefillPath path;
      if (streams) {
        placement.layers.front().rows.front().front().coarse /= 2;
        path = {.tile_weights = 64 * KiB, .streams_from = 4};
      }
      SplitBackend split(*gpu, test_team(), model, placement, std::move(path));
      std::vector<float> logits = logits_of(model, split, text, {{Reading::every_row, count, batch}});
      CHECK((split.gpu().bytes_streamed() > 0) == streams);
      if (standin::Control* standin = standin::find_control())
        CHECK(standin->take_kernel_costs().contains("gemm_stored_prompt") == (batch == count));
      return logits;
    };
    const std::vector<float> expected = logits_in(15, false);
    for (const bool streams : {false, true}) {
      INFO(std::string(name_of(types.front())), ", streams ", streams);
      CHECK(compare_logits(test_team(), expected, logits_in(count, streams), model.config.vocabulary).kl < 1e-5);
    }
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
