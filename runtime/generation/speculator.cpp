#include "runtime/generation/speculator.h"

#include <algorithm>

#include "runtime/generation/prompt_lookup.h"

namespace hotrow {
namespace {

// Chances and costs are both estimates, so a draft must promise more than breaking even.
constexpr float least_speedup = 1.15F;

// The size of the pass that is expected to give the most tokens for its time.
size_t best_pass_size(std::span<const DraftToken> draft, const PassCosts& costs) {
  size_t best = 1, counted = 0;
  float best_speedup = least_speedup, all_accepted = 1, expected_tokens = 1;
  for (size_t i = 0; i < speculative_passes.size() && speculative_passes[i] <= 1 + draft.size(); ++i) {
    for (; 1 + counted < speculative_passes[i]; ++counted) {
      all_accepted *= draft[counted].chance;
      expected_tokens += all_accepted;
    }
    if (const float speedup = expected_tokens / costs[i]; speedup > best_speedup) {
      best_speedup = speedup;
      best = speculative_passes[i];
    }
  }
  return best;
}

}  // namespace

Speculation speculate_by_lookup(const PassCosts& costs) {
  return {[](size_t prompt_size) { return std::make_unique<PromptLookup>(prompt_size); }, costs};
}

Speculator::Speculator(const Speculation& speculation, size_t prompt_size)
    : drafter_(speculation.is_on() ? speculation.make_drafter(prompt_size) : nullptr), costs_(speculation.costs) {}

std::span<const Token> Speculator::next_pass(std::span<const Token> history, size_t room) {
  std::array<DraftToken, longest_pass - 1> draft{};
  size_t proposed = 0;
  if (drafter_ && room >= speculative_passes.front()) {
    proposed = drafter_->propose(history, std::span(draft).first(std::min(room - 1, draft.size())));
  }
  const size_t size = best_pass_size(std::span(draft).first(proposed), costs_);
  pass_[0] = history.back();
  for (size_t i = 1; i < size; ++i) pass_[i] = draft[i - 1].token;
  return std::span(pass_).first(size);
}

}  // namespace hotrow
