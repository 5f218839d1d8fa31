#include "runtime/generation/speculator.h"

#include <algorithm>

#include "runtime/generation/prompt_lookup.h"

namespace hotrow {
namespace {

// Chances and costs are both estimates, so a draft must promise more than breaking even.
constexpr float cost_margin = 1.1F;
constexpr float speed_learning_rate = 1.F / 16;

}  // namespace

Speculation speculate_by_lookup(const PassCosts& costs) {
  return {{[](const DraftedAnswer& answer) { return std::make_unique<PromptLookup>(answer.prompt_size); }}, costs};
}

Speculator::Speculator(const Speculation& speculation, const DraftedAnswer& answer, size_t most_tokens)
    : costs_(speculation.costs) {
  for (const auto& make : speculation.drafters) drafters_.push_back(make(answer));
  if (speculation.is_on()) text_.reserve(most_tokens + longest_pass);
}

float Speculator::time_of(float cost) const {
  return cost * static_cast<float>(setting_.answers) / costs_[setting_.answers];
}

float Speculator::tokens_for_time() const { return std::max(cost_margin, mean_tokens_ / mean_time_); }

float Speculator::checking_time(size_t size) const {
  return time_of(costs_[setting_.other_tokens + size] - costs_[setting_.other_tokens + 1]);
}

// Whether some number of usual tokens, after the `drafted` ones, would beat the best draft.
bool Speculator::promises_more(const Drafter& drafter, size_t drafted, float tokens, float all_accepted,
                               const Draft& best) const {
  float drafting_time = 0;
  for (size_t size = drafted + 2; size <= setting_.room; ++size) {
    all_accepted *= drafter.usual_chance();
    tokens += all_accepted;
    drafting_time += time_of(drafter.cost());
    if (tokens - 1 - tokens_for_time() * (checking_time(size) + drafting_time) > best.gain) return true;
  }
  return false;
}

float Speculator::try_drafter(Drafter& drafter, Draft& best) {
  Draft draft{.pass = {text_.back()}};
  float all_accepted = 1;
  while (promises_more(drafter, draft.size - 1, draft.tokens, all_accepted, best)) {
    const std::optional<DraftToken> next = drafter.propose(text_, draft.size - 1);
    if (!next) break;
    text_.push_back(next->token);
    draft.pass[draft.size] = next->token;
    ++draft.size;
    all_accepted *= next->chance;
    draft.tokens += all_accepted;
    draft.gain = draft.tokens - 1 - tokens_for_time() * checking_time(draft.size);
    if (draft.gain > best.gain) best = draft;
  }
  const size_t drafted = draft.size - 1;
  if (drafted == 0) drafter.skip();
  text_.resize(text_.size() - drafted);
  return time_of(static_cast<float>(drafted) * drafter.cost());
}

std::span<const Token> Speculator::next_pass(std::span<const Token> history, const PassSetting& setting) {
  chosen_ = {.pass = {history.back()}};
  if (!drafters_.empty() && setting.room > 1) {
    setting_ = setting;
    setting_.room = std::min(setting.room, longest_pass);
    text_.insert(text_.end(), history.begin() + std::ssize(text_), history.end());
    float time = 1;
    for (const auto& drafter : drafters_) time += try_drafter(*drafter, chosen_);
    time += checking_time(chosen_.size);
    mean_tokens_ += speed_learning_rate * (chosen_.tokens - mean_tokens_);
    mean_time_ += speed_learning_rate * (time - mean_time_);
  }
  return std::span(chosen_.pass).first(chosen_.size);
}

}  // namespace hotrow
