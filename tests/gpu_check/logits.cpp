// The GPU's logits against the CPU's, on each path that a token can take.
#include <fmt/core.h>

#include "runtime/decoder/decoder.h"
#include "scheduler/observe/comparison.h"
#include "tests/gpu_check/check.h"

namespace hotrow::test {
namespace {

// Both devices round their inputs to 8 bits, each in its own way. Among hundreds of experts, that changes some choice
// of most tokens: at the MoE's shape, hotrow's CPU and llama.cpp differ by 0.008.
constexpr double most_dense_kl = 0.005, most_routed_kl = 0.02;
constexpr size_t scored = 4;  // tokens on each path

struct TokenPath {
  const char* name;
  Reading reading;
  size_t batch;
};
constexpr TokenPath token_paths[] = {{"a prompt", Reading::every_row, SIZE_MAX},
                                     {"a batch of 4", Reading::selected, scored},
                                     {"decoding", Reading::selected, 1}};

size_t compared_context(const Rig& rig) { return rig.lengths.compared + (std::size(token_paths) - 1) * scored; }

// [paths, scored, vocabulary]
std::vector<float> logits_on_each_path(const Rig& rig, const ModelConfig& config, Backend& backend) {
  const std::vector<Token> tokens = random_tokens(compared_context(rig), config.vocabulary, 1);
  const size_t size = scored * config.vocabulary;
  std::vector<float> logits(std::size(token_paths) * size);
  Decoder decoder(config, backend);
  for (size_t path = 0; path < std::size(token_paths); ++path) {
    decoder.feed(std::span(tokens).subspan(decoder.position(), path == 0 ? rig.lengths.compared : scored),
                 token_paths[path].reading, std::span(logits).subspan(path * size, size), token_paths[path].batch);
  }
  return logits;
}

}  // namespace

bool compare_with_cpu(Rig& rig, const Subject& subject) {
  const ModelConfig& config = subject.model().config;
  const size_t context = compared_context(rig), size = scored * config.vocabulary;
  cpu::Device cpu(rig.team, subject.model(), context, context);
  const std::vector<float> expected = logits_on_each_path(rig, config, cpu);
  const auto logits_with = [&](const DeviceRequest& request) {
    return logits_on_each_path(rig, config, Loaded(rig, subject, {.context = context}, request).backend());
  };
  const double most_kl = config.has_router() ? most_routed_kl : most_dense_kl;
  bool agree = true;
  const auto compare = [&](std::string_view placement, std::span<const float> actual) {
    for (size_t path = 0; path < std::size(token_paths); ++path) {
      const double kl = median_kl(rig.team, std::span(expected).subspan(path * size, size),
                                  actual.subspan(path * size, size), config.vocabulary);
      print_figure(subject.name(), fmt::format("KL from the CPU, {}{}", token_paths[path].name, placement),
                   fmt::format("{:.1e}{}", kl, kl < most_kl ? "" : ": WRONG"));
      agree &= kl < most_kl;
    }
  };
  // The default budget follows the free memory, and both runs must have one plan.
  const uint64_t budget = rig.context->free_bytes() / 4 * 3;
  const std::vector<float> usual = logits_with({.vram_budget = budget});
  compare("", usual);
  const bool repeats =
      usual == logits_with({.vram_budget = budget,
                            .probe = {.launch = {.graphs = false, .dependent_launch = false, .queue_ahead = false}}});
  print_figure(subject.name(), "Logits without graphs and dependent launch", repeats ? "the same bits" : "DIFFERENT");
  compare(", with half on the card", logits_with({.vram_budget = least_budget(subject.model()) + subject.bytes() / 2}));
  return agree && repeats;
}

}  // namespace hotrow::test
