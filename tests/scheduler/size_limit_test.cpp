#include "scheduler/packing/size_limit.h"

#include <doctest/doctest.h>

#include "runtime/base/units.h"
#include "tests/support/generated_model.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

ModelConfig config_of(const TinyShape& shape) { return parse_config(tiny_config(shape), "config.json"); }

TEST_CASE("by default a pack that fits is limited to the size of Q4_K_M") {
  const ModelConfig config = config_of(shape_8b);
  const SizeLimit limit = size_limit(config, {.memory_bytes = 16 * GiB});
  CHECK(limit.reason == SizeLimit::baseline);
  CHECK(limit.bytes / 1e9 == doctest::Approx(4.91).epsilon(0.002));  // Llama 3 8B's, less its tokenizer
  CHECK(describe(limit, config, {}).empty());
}

TEST_CASE("one that nearly fits takes the room that there is, and says what that costs") {
  const ModelConfig config = config_of(shape_32b);
  const PackOptions options{.memory_bytes = 20 * GiB};
  const SizeLimit limit = size_limit(config, options);
  CHECK(limit.reason == SizeLimit::memory);
  CHECK(limit.bytes == 33 * GiB / 2);
  CHECK(contains(describe(limit, config, options), "times the KL of Q4_K_M"));
}

TEST_CASE("past four times the KL, experts page and a dense model is refused with the size that would fit") {
  const ModelConfig experts = config_of(shape_35b_a3b), dense = config_of(shape_70b);
  const SizeLimit limit = size_limit(experts, {.memory_bytes = 8 * GiB});
  CHECK(limit.reason == SizeLimit::paged);
  CHECK(limit.bytes == size_limit(experts, {}).bytes);
  CHECK(contains(error_of([&] { size_limit(dense, {.memory_bytes = 24 * GiB}); }), "--bits 2.43 would fit"));
  CHECK(contains(error_of([&] { size_limit(dense, {.memory_bytes = 16 * GiB}); }), "choose a smaller model"));
}

TEST_CASE("--bits and --max-kl do not depend on the machine") {
  const ModelConfig config = config_of(shape_70b);
  CHECK(size_limit(config, {.bits = 8, .memory_bytes = GiB}).bytes == config.parameters());
  CHECK(size_limit(config, {.max_kl = 0.05, .memory_bytes = GiB}).bytes == UINT64_MAX);
}

}  // namespace
}  // namespace hotrow::test
