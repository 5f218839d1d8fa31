// GGUF and PowerInfer files, and several sequences at once. But for the last, these cases also run on a real driver.
#include <doctest/doctest.h>

#include <fstream>

#include "runtime/decoder/decoder.h"
#include "scheduler/engine/engine.h"
#include "scheduler/observe/comparison.h"
#include "tests/split/clear_picks.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/generated_model.h"
#include "tests/support/split_checks.h"
#include "tests/support/stored_model.h"

namespace hotrow::test {
namespace {

// A prompt through the GEMM, a few tokens together, then one at a time.
const std::vector<Feed> every_kernel = {
    {Reading::every_row, 11}, {Reading::selected, 3}, {Reading::selected, SIZE_MAX, 1}};

uint64_t anonymous_bytes() {
  std::ifstream maps("/proc/self/smaps");
  uint64_t total = 0;
  bool standins = false;
  for (std::string line; std::getline(maps, line);) {
    if (line.find(':') > line.find(' ')) standins = contains(line, "standin");
    if (!standins && line.starts_with("Anonymous:")) total += std::stoull(line.substr(10)) * KiB;
  }
  return total;
}

}  // namespace

TEST_CASE("decoding with stored weights gives the CPU's logits, however the model is split") {
  constexpr size_t count = 18;
  for (const Model& stored : stored_models()) {
    const std::vector<Token> tokens = random_tokens(count, stored.config.vocabulary, 1);
    const Model model = with_clear_picks(stored, tokens, every_kernel);
    cpu::Device cpu(test_team(), model, count, count);
    const std::vector<float> expected = logits_of(model, cpu, tokens, every_kernel);
    std::vector<Placement> placements = {place_share(model, count, 0.4), place_share(model, count, 1)};
    for (unsigned seed = 1; seed <= 3; ++seed) placements.push_back(random_placement(model, count, seed));
    for (Placement& placement : placements) {
      INFO(model.name, ", placement ", &placement - placements.data());
      placement.max_batch = count;
      const auto gpu = open_gpu(small_card);
      SplitBackend split(*gpu, test_team(), model, placement);
      const std::vector<float> actual = logits_of(model, split, tokens, every_kernel);
      CHECK(median_divergence(model, expected, actual) < 5e-4);
      const size_t decoded = 4 * model.config.vocabulary;
      CHECK(median_divergence(model, std::span(expected).last(decoded), std::span(actual).last(decoded)) < 2e-3);
      CHECK(split.traffic().gpu_bytes > 0);
      CHECK(split.traffic().layer_bytes == doctest::Approx(cpu.traffic().layer_bytes).epsilon(0.01));
    }
  }
}

TEST_CASE("the most often picked neurons go to the GPU, unless the split of neurons is off") {
  Model model = stored_models().back();
  for (Layer& layer : model.layers) {
    layer.neurons->frequency.assign(700, 0.01F);
    for (size_t neuron = 0; neuron < 700; neuron += 7) layer.neurons->frequency[neuron] = 0.9F;
  }
  const uint64_t budget = least_budget(model) + model.file_bytes() / 3;
  const Placement placement = plan_split(model, {{16}, budget}, free_handovers).value().placement;
  const std::vector<uint32_t>& placed = placement.layers.back().neurons;
  CHECK(placed.size() < 700);
  CHECK(std::ranges::count_if(placed, [](uint32_t neuron) { return neuron % 7 == 0; }) >= 96);
  CHECK(plan_split(model, {{16}, GiB, false}).value().placement.layers.back().neurons.empty());
}

TEST_CASE("sequences in one batch do not see each other, and a shared prefix continues as its source does") {
  for (const Model* model : {&stored_models()[1], &ragged_dense().model}) {
    constexpr size_t context = 24, prompt = 19;
    const size_t size = model->config.vocabulary;
    const std::vector<Token> a = random_tokens(prompt + 1, size, 1), b = random_tokens(8, size, 2);
    const auto check = [&](Backend& backend) {
      std::vector<float> alone(3 * size), together(3 * size);
      const auto run_alone = [&](std::span<const Token> tokens, size_t sequence, size_t row) {
        Decoder(model->config, backend, sequence)
            .feed(tokens, Reading::every_row, std::span(alone).subspan(row * size, size));
      };
      run_alone(random_tokens(context, size, 3), 1, 2);  // what the fork must replace
      run_alone(std::span(a).first(prompt - 1), 2, 2);
      run_alone(a, 2, 0);
      run_alone(b, 0, 1);
      REQUIRE(backend.cache().sequence(1).fork(backend.cache().sequence(2), prompt - 2) == prompt - 2);
      const Token tokens[] = {a.back(), b.back(), a[prompt - 2]};
      const Place places[] = {{2, prompt}, {0, 7}, {1, prompt - 2}};
      backend.run({.tokens = tokens, .reading = Reading::every_row, .logits = together, .places = places});
      CHECK(compare_logits(test_team(), alone, together, size).kl < 1e-4);
    };
    cpu::Device cpu(test_team(), *model, {.context = context, .sequences = 3}, context);
    check(cpu);
    for (Placement placement : {place_share(*model, context, 1), random_placement(*model, context, 1)}) {
      placement.capacity.sequences = 3;
      const auto gpu = open_gpu(small_card);
      SplitBackend split(*gpu, test_team(), *model, placement);
      check(split);
    }
  }
}

TEST_CASE("a Q4_0 file of 70B shape loads for a 24 GiB card in under 2 GB of private memory" *
          doctest::test_suite("standin") * doctest::skip()) {
  const TemporaryFolder folder;
  write_stored_model(folder.path() / "70b.gguf", shape_70b, {.sparse = true});
  standin::control().reset({});
  Reporter silent;
  const Engine engine({.model = {folder.path() / "70b.gguf"}, .devices = {DeviceRequest::Kind::cuda}}, silent);
  for (const ReportLine& line : engine.report()) MESSAGE(line.topic, ": ", line.text);
  MESSAGE("private memory: ", anonymous_bytes());
  CHECK(engine.model().file_bytes() > 39e9);
  CHECK(engine.devices().split()->placement().first_gpu_layer < 40);
  CHECK(anonymous_bytes() < 2e9);
}

}  // namespace hotrow::test
