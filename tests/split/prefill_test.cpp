// Long batches through whole models. The first case also runs on a real driver.
#include <doctest/doctest.h>

#include "runtime/decoder/decoder.h"
#include "runtime/loading/model_folder.h"
#include "scheduler/check/random_model.h"
#include "scheduler/engine/devices.h"
#include "scheduler/plan/prefill_planner.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/generated_model.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

using gpu::GemmRequest;

constexpr auto latent_expert_settings = R"({"model_type": "nemotron_h", "hybrid_override_pattern": "*EE",
  "hidden_size": 160, "vocab_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
  "n_routed_experts": 3, "moe_latent_size": 32, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 96})";

// A prompt, and one more token that reads what the prompt left in the KV cache.
std::vector<float> prompt_logits(const Model& model, Backend& backend, size_t count) {
  return logits_of(model, backend, random_tokens(count, model.config.vocabulary, 1),
                   {{Reading::every_row, count - 1}, {Reading::every_row}});
}

// As if it had been packed for a budget that gave this λ. The default is that of a real default pack.
Model with_threshold(Model model, float threshold = 0.004F) {
  model.packing->lambda = threshold;
  model.packing->prefill_merges_planes = true;
  return model;
}

// The report's line on prefill, or the error.
std::string prefill_line(const Model& model, standin::Settings card, GemmRequest gemm) {
  const TemporaryFolder folder;
  card.sm_count = 1;
  gemm.algorithm_cache = folder.path() / "cache";
  standin::control().reset(card);
  const Machine machine{.limits = {.installed_memory = UINT64_MAX}, .kernels = &test_team().kernels()};
  Reporter silent;
  std::string line;
  const std::string error = error_of([&] {
    Devices devices({.kind = DeviceRequest::Kind::cuda, .probe = probe_options(), .gemm = gemm}, false);
    devices.load(model, {64}, machine, test_team(), silent);
    for (const ReportLine& each : devices.report(model, machine)) line += each.topic == "prefill" ? each.text : "";
  });
  return line.empty() ? error : line;
}

}  // namespace

TEST_CASE(
    "tiles: a prompt is as close to the source as on the CPU, on every path, however the model is split, streamed or "
    "not") {
  constexpr size_t count = 14;
  std::vector<const Model*> models = {&ragged_dense().model, &ragged_experts().model, &wide_dense().model};
  for (const Model& model : stored_models()) models.push_back(&model);
  models.push_back(&ragged_shared_experts().model);
  const RandomModel latent_experts(latent_expert_settings, {.branch_rms = 0.3F, .stored_types = {WeightType::q8_0}});
  models.push_back(&latent_experts.model());
  const TemporaryFolder folder;
  Reporter silent;
  unsigned seed = 0;
  for (const Model* model : models) {
    Model source = model->packing ? open_model_folder(model->path.parent_path() / "source") : *model;
    source.exact = true;
    cpu::Device exact(test_team(), source, count, count), cpu(test_team(), *model, count, count);
    const std::vector<float> expected = prompt_logits(source, exact, count);
    const double cpus_kl = median_divergence(source, expected, prompt_logits(*model, cpu, count));
    for (const gpu::TileKernel& kernel : gpu::tile_kernels) {
      for (const bool streams : {false, true}) {
        const auto context = open_gpu({.sm = 90, .sm_count = 2});
        if (context->facts().sm < kernel.least_sm || (streams ? model->largest_rank() > 0 : !kernel.library)) continue;
        INFO(model->path, ", kernel ", &kernel - gpu::tile_kernels, ", streams ", streams, ", seed ", seed + 1);
        gpu::PrefillPath path = path_through(*context, *model, kernel, folder.path() / "cache", silent);
        if (streams) path.streams_from = 4;
        if (!kernel.library && !model->packing) path.kernel.reset();  // stored rows are then multiplied as they are
        SplitBackend split(*context, test_team(), *model, random_placement(*model, count, ++seed), std::move(path));
        const std::vector<float> actual = prompt_logits(*model, split, count);
        CHECK(median_divergence(*model, expected, actual, 0.2 + 5 * cpus_kl) <
              2 * cpus_kl + 3e-4 + 15 * kernel.added_error);
        const size_t last = model->config.vocabulary;
        CHECK(median_divergence(*model, std::span(expected).last(last), std::span(actual).last(last)) <
              0.02 + 5 * cpus_kl + 30 * kernel.added_error);
        CHECK((split.gpu().bytes_streamed() > 0) == streams);
        if (standin::Control* standin = standin::find_control(); standin != nullptr && streams)
          CHECK((standin->counters().library_products > 0) == kernel.library);
      }
    }
  }
}

TEST_SUITE_BEGIN("standin");

TEST_CASE("the path follows the card, the model and --gemm, and the report says why") {
  const Model packed = with_threshold(ragged_dense().model), lossless = with_threshold(packed, 1e-4F);
  const Model& stored = stored_models().front();
  const TinyShape shape{.layers = 1, .width = 64, .neurons = 64, .head_size = 16};
  const GeneratedModel floats(shape, {.stored_types = {WeightType::f16}}),
      quantised(shape, {.stored_types = {WeightType::q8_0}});
  const GemmRequest no_library{.libraries = {"libcublasLt.so.absent"}};
  const GemmRequest only_standin{.libraries = {"libcublasLt.so.13"}};  // or the toolkit's own would be tried next
  const struct {
    const Model& model;
    standin::Settings card;
    GemmRequest gemm;
    std::string expected;
  } cases[] = {
      {packed, {.sm = 61}, {}, "dp4a, in hotrow's own kernels (this card has no int8 tensor cores)"},
      {packed, {.sm = 75}, {}, "int8 by int8 on tensor cores, through cuBLASLt 13.0.0"},
      {packed, {.sm = 86, .library_version = 120901}, {}, "through cuBLASLt 12.9.1"},
      {packed, {.sm = 86, .library_version = 110000}, only_standin, "is cuBLASLt 11.0.0, not version 12 or 13"},
      {packed, {}, no_library, "own kernels (no cuBLASLt: libcublasLt.so.absent was not found; fix: install"},
      {packed, {}, {GemmRequest::fp8}, "FP8 E4M3 by FP8 E4M3 on tensor cores"},
      {packed, {}, {GemmRequest::fp16}, "fp16 by fp16"},
      {packed, {.sm = 86}, {GemmRequest::fp8}, "FP8 E4M3 needs sm_89 or later"},
      {packed, {.sm = 61}, {GemmRequest::fp16}, "fp16 needs sm_75 or later"},
      {packed, {}, {GemmRequest::fp16, {}, no_library.libraries}, "--gemm fp8 and fp16 need cuBLASLt"},
      {lossless, {}, {}, "(8 bits would break this pack's quality budget)"},
      {lossless, {}, {GemmRequest::fp8}, "adds more error than this pack's quality budget has room for"},
      {stored, {.sm = 75}, {}, "fp16 by fp16"},
      {stored, {}, {}, "bf16 by bf16"},
      {quantised.model(), {.geforce = true}, {}, "mma, in hotrow's own kernels (they take the weights as stored"},
      {quantised.model(), {.geforce = true}, {GemmRequest::fp16}, "bf16 by bf16"},
      {floats.model(), {.geforce = true}, {}, "bf16 by bf16"},
      {packed, {.geforce = true}, {}, "through cuBLASLt"},
      {packed, {}, {GemmRequest::own}, "mma, in hotrow's own kernels (set by --gemm)"},
      {stored, {}, {GemmRequest::int8}, "it rounds the stored weights again"},
  };
  for (const auto& each : cases) {
    const std::string line = prefill_line(each.model, each.card, each.gemm);
    INFO(each.expected, " is not in: ", line);
    CHECK(contains(line, each.expected));
    CHECK(standin::control().counters().live_handles == 0);
  }
}

TEST_CASE("streaming is planned only where it beats the CPU, and stays within the budget") {
  const GeneratedModel generated({.layers = 32, .width = 256, .neurons = 1024, .heads = 4, .head_size = 64},
                                 {.mix = {}});
  const Model& model = generated.model();
  const uint64_t budget = 24 * MiB;
  const TemporaryFolder folder;
  Reporter silent;
  for (const double cpu_products_per_second : {1e11, 1e14}) {
    const auto context = open_gpu({.sm_count = 2});
    gpu::PrefillPath path =
        gpu::choose_prefill_path(*context, model, {.algorithm_cache = folder.path() / "cache"}, silent);
    const Plan plan =
        plan_with_prefill(model, {{40}, budget}, path, [&] { return MachineRates{cpu_products_per_second}; }).value();
    INFO(path.reason, ", batches of ", plan.placement.max_batch);
    REQUIRE(path.library);
    REQUIRE(path.streams() == (cpu_products_per_second == 1e11));
    SplitBackend split(*context, test_team(), model, plan.placement, std::move(path));
    Decoder(model.config, split).prefill(random_tokens(32, model.config.vocabulary, 1));
    CHECK((split.gpu().bytes_streamed() > MiB) == split.gpu().prefill_path().streams());
    CHECK(standin::control().counters().peak_device_bytes <= plan.gpu_bytes);
    CHECK(plan.gpu_bytes <= budget);
  }
}

TEST_CASE("a product that cuBLASLt fails is named, and the CPU finishes the prompt") {
  const Model model = with_threshold(ragged_dense().model);
  const TemporaryFolder folder;
  const Machine machine{.limits = {.installed_memory = UINT64_MAX}, .kernels = &test_team().kernels()};
  standin::control().reset({.sm_count = 1});
  standin::control().inject("cublasLtMatmul", gpu::code::launch_failed, 3);
  Notes notes;
  Devices devices({.probe = probe_options(), .gemm = {.algorithm_cache = folder.path() / "cache"}}, false);
  const std::vector<float> actual = prompt_logits(model, devices.load(model, {40}, machine, test_team(), notes), 40);
  CHECK(contains(notes.text, "cublasLtMatmul failed"));
  cpu::Device cpu(test_team(), model, 40, 40);
  CHECK(median_divergence(model, prompt_logits(model, cpu, 40), actual) < 1e-6);
  CHECK(standin::control().counters().live_handles == 0);
}

TEST_SUITE_END();

}  // namespace hotrow::test
