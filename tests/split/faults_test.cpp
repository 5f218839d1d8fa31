#include <doctest/doctest.h>

#include "runtime/decoder/decoder.h"
#include "scheduler/engine/devices.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"

namespace hotrow::test {
namespace {

struct Outcome {
  std::vector<float> logits;
  std::string said;  // the report, notices and any error
  bool failed = false;
};

// Loads the model, and runs a prompt and a few tokens: enough for a round of expert moves.
Outcome answer(const Model& model, DeviceRequest request, uint64_t host_memory = UINT64_MAX) {
  request.probe = probe_options();
  const Machine machine{.limits = {.installed_memory = host_memory}, .kernels = &test_team().kernels()};
  Notes notes;
  Outcome outcome;
  try {
    Devices devices(request, false);
    Decoder decoder(model.config, devices.load(model, {16}, machine, test_team(), notes));
    for (const ReportLine& line : devices.report(model, machine)) outcome.said += line.text + '\n';
    decoder.prefill(std::vector<Token>(8, 7));
    decoder.decode(1);
    const std::span<const float> logits = decoder.decode(2);
    outcome.logits.assign(logits.begin(), logits.end());
  } catch (const Error& error) {
    outcome.said += error.what() + ("; " + error.fix());
    outcome.failed = true;
  }
  outcome.said += notes.text;
  return outcome;
}

// It skips no rows, so its answer does not depend on which tokens a recovery runs again as prefill.
Model one_layer_of_experts() {
  static const PackedTinyModel packed({.layers = 1, .heads = 2, .experts = 8, .experts_used = 2, .tied_head = true});
  Model model = packed.model;
  model.packing->lambda = 0;
  return model;
}

const standin::Settings smallest_card{.sm_count = 1};
const DeviceRequest on_cpu{DeviceRequest::Kind::cpu}, automatic, on_cuda{DeviceRequest::Kind::cuda};

// Few budgets hold some of so small a model's experts but not all, and they shift with the pack's size.
DeviceRequest with_moving_experts(const Model& model) {
  for (uint64_t extra = 0; extra < 400 * KiB; extra += 4 * KiB) {
    DeviceRequest request{.vram_budget = least_budget(model) + extra};
    standin::control().reset(smallest_card);
    if (contains(answer(model, request).said, "move with demand")) return request;
  }
  throw std::logic_error("no budget makes experts move");
}

}  // namespace

TEST_SUITE_BEGIN("standin");

TEST_CASE("a fault at any driver call is named, and leaks nothing; the CPU finishes unless the GPU was demanded") {
  const Model model = one_layer_of_experts();
  const std::vector<float> expected = answer(model, on_cpu).logits;
  standin::Control& driver = standin::control();
  // The first runs as a graph. The second shares rows with the CPU and moves experts, on another thread.
  for (const DeviceRequest& request : {automatic, with_moving_experts(model)}) {
    driver.reset(smallest_card);
    REQUIRE(contains(answer(model, request).said, request.demands_gpu() ? "move with demand" : "as one CUDA graph"));
    const uint64_t calls = driver.counters().calls;
    size_t named = 0;
    for (uint64_t nth = 1; nth <= calls; ++nth) {
      const int code = nth % 2 == 0 ? gpu::code::out_of_memory : gpu::code::launch_failed;
      driver.reset(smallest_card);
      driver.inject("*", code, nth);
      const Outcome outcome = answer(model, request);
      INFO("call ", nth, ": ", outcome.said);
      const bool noticed =
          contains(outcome.said, "GPU failed") || contains(outcome.said, "not used:") || outcome.failed;
      named += static_cast<size_t>(noticed);
      CHECK(outcome.failed == (noticed && request.demands_gpu()));
      if (outcome.failed) CHECK(contains(outcome.said, gpu::code_name(code)));
      if (!outcome.failed) CHECK(relative_error(outcome.logits, expected) < 0.05);
      CHECK(driver.counters().live_handles == 0);
      CHECK(driver.counters().deadlocks == 0);
    }
    CHECK(named > calls * 2 / 3);  // the rest hit calls that free something, which cannot fail a run
  }
}

TEST_CASE("after a fault in mid-run the notice says where, and a host too small for the model stops with that reason") {
  const Model model = one_layer_of_experts();
  const auto fail_second_token = [&](const DeviceRequest& request, uint64_t host_memory) {
    standin::control().reset(smallest_card);
    standin::control().inject("cuGraphLaunch", gpu::code::illegal_address, 2);
    return answer(model, request, host_memory);
  };
  const Outcome recovered = fail_second_token(automatic, UINT64_MAX);
  CHECK(contains(recovered.said, "the GPU failed at token 9: cuGraphLaunch failed with CUDA_ERROR_ILLEGAL_ADDRESS"));
  CHECK(relative_error(recovered.logits, answer(model, on_cpu).logits) < 0.05);
  CHECK(fail_second_token(on_cuda, UINT64_MAX).failed);

  // Large enough that the weights outweigh the pinned buffers.
  const TemporaryFolder folder;
  write_file_atomically(folder.path() / "ballast", bytes_of(std::string(32 * MiB, 'x')));
  Model large = model;
  large.files.push_back(std::make_shared<MappedFile>(folder.path() / "ballast"));
  standin::control().reset(smallest_card);
  standin::control().inject("cuGraphLaunch", gpu::code::illegal_address);
  const Outcome stopped = answer(large, automatic, 16 * MiB);
  CHECK(stopped.failed);
  CHECK(contains(stopped.said, "the CPU cannot take over"));
}

TEST_CASE("a budget too small for anything is refused with the least that would do") {
  const Model& model = ragged_dense().model;
  standin::control().reset(smallest_card);
  const Outcome refused = answer(model, {.vram_budget = least_budget(model) - 1});
  CHECK(refused.failed);
  CHECK(contains(refused.said, "is too small: this model needs at least " + format_bytes(least_budget(model))));
  CHECK_FALSE(answer(model, {.vram_budget = least_budget(model)}).failed);

  standin::control().reset({.vram_mib = 1});
  const Outcome on_cpu_instead = answer(model, automatic);
  CHECK_FALSE(on_cpu_instead.failed);
  CHECK(contains(on_cpu_instead.said, "not used: a VRAM budget of"));
}

TEST_CASE("the card's peak memory never passes the budget") {
  for (const PackedTinyModel* packed : {&ragged_dense(), &ragged_experts()}) {
    const Model& model = packed->model;
    for (uint64_t extra = 0; extra < 2 * model.file_bytes(); extra += model.file_bytes() / 5) {
      standin::control().reset(smallest_card);
      const uint64_t budget = least_budget(model) + extra;
      CHECK_FALSE(answer(model, {.vram_budget = budget}).failed);
      CHECK(standin::control().counters().peak_device_bytes <= budget);
    }
  }
}

TEST_CASE("a budget of the whole card is cut to what cuBLASLt leaves, less the margin") {
  standin::control().reset({.vram_mib = 8192, .sm_count = 1, .library_mib = 256});
  const Outcome outcome = answer(ragged_dense().model, {.vram_budget = 8 * GiB});
  CHECK(contains(outcome.said, "of a budget of 7.25 GiB (7.75 GiB free, less a margin)"));
}

TEST_CASE("the host's memory is checked at load") {
  CHECK(contains(answer(ragged_dense().model, on_cpu, KiB).said, "of host memory, and this process may use 1.0 KiB"));
  CHECK(
      contains(answer(ragged_dense().model, on_cpu, ragged_dense().model.file_bytes()).said, "will be read from disk"));
}

TEST_SUITE_END();

}  // namespace hotrow::test
