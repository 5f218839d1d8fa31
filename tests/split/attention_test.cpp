#include <doctest/doctest.h>

#include "cpu/device.h"
#include "scheduler/split/split_backend.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

// With float weights, so that attention is the only thing that the devices round differently.
struct FloatModel {
  explicit FloatModel(const TinyShape& shape) {
    write_stored_model(folder.path() / "model.gguf", shape, {{WeightType::f32}});
    model = open_gguf_model(folder.path() / "model.gguf");
  }
  TemporaryFolder folder;
  Model model;
};

// Prefills two sequences, forks a third in mid-page, and decodes them in several mixes. Returns the decoded logits.
std::vector<float> logits_of_a_busy_cache(const Model& model, Backend& backend) {
  const size_t size = model.config.vocabulary;
  Decoder(model.config, backend, 1).prefill(random_tokens(30, size, 1));
  Decoder(model.config, backend, 0).prefill(random_tokens(190, size, 2));
  backend.cache().sequence(2).fork(backend.cache().sequence(0), 170);
  std::vector<float> logits;
  for (const std::vector<uint32_t>& sequences : {std::vector<uint32_t>{2}, {0}, {0, 0, 0, 1, 2}, {0}, {1}, {2, 1}}) {
    append_logits(backend, size, sequences, Reading::selected, logits);
  }
  return logits;
}

}  // namespace

TEST_CASE("tiled attention matches the CPU for each cache type, with and without tensor cores") {
  using enum CacheType;
  struct Case {
    TinyShape shape;
    CacheTypes types;
  };
  const auto shape = [](size_t heads, size_t kv_heads, size_t head_size, size_t window) {
    return TinyShape{.layers = 1,
                     .width = 40,
                     .neurons = 32,
                     .heads = heads,
                     .kv_heads = kv_heads,
                     .head_size = head_size,
                     .window = window};
  };
  const Case cases[] = {{shape(6, 2, 20, 0), {}},
                        {shape(1, 1, 256, 70), {}},
                        {shape(3, 1, 512, 0), {}},
                        {shape(1, 1, 300, 70), {q8_0, q8_0}},
                        {shape(35, 1, 8, 70), {}},
                        {shape(2, 1, 128, 0), {q8_0, q8_0}},
                        {shape(3, 1, 80, 70), {q4_0, q4_0}},
                        {shape(2, 2, 48, 0), {q4_0, f16}},
                        {shape(2, 1, 20, 0), {f16, q8_0}}};
  for (const auto& [tiny, types] : cases) {
    const size_t head_size = tiny.head_size;
    const FloatModel source(tiny);
    const Model& model = source.model;
    Placement placement = place_share(model, 256, 1);
    placement.capacity = {.context = 256, .sequences = 3, .types = types};
    cpu::Device cpu(test_team(), model, placement.capacity, 256);
    const std::vector<float> expected = logits_of_a_busy_cache(model, cpu);
    for (const int sm : {61, 89}) {
      INFO("sm_", sm, ", heads of ", head_size);
      const auto gpu = open_gpu({.sm = sm, .sm_count = 3});
      SplitBackend split(*gpu, test_team(), model, placement);
      // Queries and weights are halves on the card. A code that rounding tips costs more.
      CHECK(relative_error(logits_of_a_busy_cache(model, split), expected) < (types.keys ? 3e-4 : 1e-4));
    }
  }
}

}  // namespace hotrow::test
