#include "scheduler/check/self_check.h"

#include <doctest/doctest.h>

#include "scheduler/check/machine_rates.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/generated_model.h"

namespace hotrow::test {
namespace {

// Gives the user a new cache for as long as it lives.
class OwnCache {
 public:
  OwnCache() { setenv("XDG_CACHE_HOME", folder_.path().c_str(), 1); }
  OwnCache(const OwnCache&) = delete;
  ~OwnCache() { setenv("XDG_CACHE_HOME", before_.c_str(), 1); }

 private:
  std::string before_ = environment("XDG_CACHE_HOME");
  TemporaryFolder folder_;
};

}  // namespace

TEST_CASE("a sound card passes the whole self-check") {
  CHECK(check_all_kernels(*open_gpu({.sm_count = 1}), test_team()).value_or("") == "");
}

TEST_CASE("a machine's rates are measured once and kept, and assumed where they cannot be" *
          doctest::test_suite("standin")) {
  const OwnCache cache;
  const auto rates_with = [](double vram_gb_s, uint64_t budget, bool again) {
    const auto gpu = open_gpu({.vram_gb_s = vram_gb_s, .pcie_gb_s = 0.05, .sampling = 100});
    return kept_rates("a CPU", *gpu, test_team(), budget, again);
  };
  CHECK_FALSE(rates_with(100, 100 * MiB, false).measured);
  const MachineRates first = rates_with(100, GiB, false);
  CHECK(first.measured);
  // The stand-in runs each thread to its end, so a plain read fetches a sector for each of the two that share it.
  CHECK(first.gpu_bytes_per_second == doctest::Approx(100e9 / 2).epsilon(0.05));
  CHECK(first.stream_bytes_per_second == doctest::Approx(0.05e9).epsilon(0.05));
  const MachineRates second = rates_with(200, GiB, false);
  CHECK(second.gpu_bytes_per_second == first.gpu_bytes_per_second);
  CHECK(second.cpu_products_per_second == first.cpu_products_per_second);
  CHECK(rates_with(200, GiB, true).gpu_bytes_per_second == doctest::Approx(200e9 / 2).epsilon(0.05));
  setenv("XDG_CACHE_HOME", "/dev/null/cache", 1);
  CHECK_FALSE(rates_with(100, GiB, false).measured);
}

TEST_CASE("the self-check leaves room for the rounding of FP8" * doctest::test_suite("standin")) {
  const OwnCache cache;
  const GeneratedModel generated(shape_named("small-moe"), {.stored_types = {WeightType::q4_k}});
  Model model = generated.model();
  // Rounding can tip an indexer's choice of blocks, as it can a router's.
  model.config.specs.back().mixer = AttentionSpec{.indexer = {.heads = 1}};
  CHECK(check_kernels_for(model, *open_gpu({.sm_count = 1}), test_team(), {gpu::GemmRequest::fp8}).value_or("") == "");
}

TEST_CASE("the self-check catches a fault in each family of kernels, and remembers only what passed" *
          doctest::test_suite("standin")) {
  struct Case {
    MixerSpec mixer;
    bool packed;
    const char* caught_in;
    std::vector<const char*> kernels;
    bool geforce = false;
  };
  const Case cases[] = {
      {AttentionSpec(),
       true,
       "dense layers of a pack",
       {"gather_rows_int8", "sum_for_8_uses", "sum_for_16_uses", "unpack_packed", "attend", "attend_prompt",
        "head_pass_int8", "publish_input"}},
      {AttentionSpec(), true, "experts of a pack", {"score_experts"}},
      {AttentionSpec(), false, "dense layers of a GGUF file", {"dot_stored_int8", "gemm_stored_mma", "unpack_stored"}},
      {AttentionSpec(), false, "dense layers of a GGUF file", {"gemm_stored_prompt"}, true},
      {DeltaNetSpec(), true, "Gated DeltaNet", {"apply_delta_rule"}},
      {AttentionSpec(), true, "neuron predictors", {"dot_neurons_int8", "sum_neurons"}},
      {AttentionSpec(), true, "residual streams", {"normalize_streams", "mix_streams", "gate_ngrams", "convolve"}},
      {AttentionSpec{.indexer = {.heads = 1}},
       true,
       "indexed attention",
       {"append_index_keys", "pool_index_keys", "score_blocks", "attend_listed"}},
      {MambaSpec(), true, "Mamba-2", {"scan_states"}},
      {ShortConvolutionSpec(), true, "short convolutions", {"convolve"}},
      {LatentAttentionSpec(), true, "latent attention", {"attend_wide"}}};
  const OwnCache cache;
  for (const Case& tried : cases) {
    const std::vector<WeightType> types(tried.packed ? 0 : 1, WeightType::q8_0);
    const size_t experts = contains(tried.caught_in, "experts") ? 2 : 0;
    const GeneratedModel generated(
        {.layers = 1, .width = 64, .neurons = 64, .head_size = 16, .experts = experts, .experts_used = 1},
        {.stored_types = types});
    Model model = generated.model();
    model.config.specs.front().mixer = tried.mixer;
    if (contains(tried.caught_in, "predictors")) model.layers.front().neurons.emplace();
    if (contains(tried.caught_in, "streams")) model.config.specs.front().streams.count = 4;
    const auto outcome_without = [&](const char* kernel) {
      return check_kernels_for(model, *open_gpu({.sm_count = 1, .geforce = tried.geforce, .lost_kernel = kernel}),
                               test_team(), {})
          .value_or("passed");
    };
    for (const char* kernel : tried.kernels) {
      const std::string outcome = outcome_without(kernel);
      CHECK_MESSAGE(contains(outcome, tried.caught_in), std::string(kernel), ": ", outcome);
    }
    CHECK(outcome_without("") == "passed");
    CHECK(outcome_without(tried.kernels.front()) == "passed");
  }
}

}  // namespace hotrow::test
