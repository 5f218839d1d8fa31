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
  for (const auto& make : speculation.drafters) sources_.push_back({make(answer)});
  if (speculation.is_on()) text_.reserve(most_tokens + longest_pass);
}

float Speculator::time_of(float cost) const {
  return cost * static_cast<float>(setting_.answers) / costs_[setting_.answers];
}

float Speculator::tokens_for_time() const { return std::max(cost_margin, mean_tokens_ / mean_time_); }

float Speculator::checking_time(size_t size) const {
  return time_of(costs_[setting_.other_tokens + size] - costs_[setting_.other_tokens + 1]);
}

// Of the best number of usual tokens after the `drafted` ones, or zero.
float Speculator::promised_gain(const Drafter& drafter, size_t drafted, float tokens, float all_accepted) const {
  float drafting_time = 0, gain = 0;
  for (size_t size = drafted + 2; size <= setting_.room; ++size) {
    all_accepted *= drafter.usual_chance();
    tokens += all_accepted;
    drafting_time += time_of(drafter.cost());
    gain = std::max(gain, tokens - 1 - tokens_for_time() * (checking_time(size) + drafting_time));
  }
  return gain;
}

// The answer may end, or others crowd its batch, at any time. So a drafter that has fallen behind waits until going
// without it has cost as much as catching up would. That loses at most twice what foresight would.
bool Speculator::is_worth_catching_up(Source& source, const Draft& best) const {
  const float price = tokens_for_time() * time_of(source.drafter->catch_up_cost(text_.size()));
  if (price > 0) {
    source.forgone_gain += std::max(0.F, promised_gain(*source.drafter, 0, 1, 1) - best.gain);
  } else {
    source.forgone_gain = 0;
  }
  return source.forgone_gain >= price;
}

float Speculator::try_drafter(Source& source, Draft& best) {
  Drafter& drafter = *source.drafter;
  const bool may_draft = is_worth_catching_up(source, best);
  Draft draft{.pass = {text_.back()}};
  float all_accepted = 1;
  while (may_draft && promised_gain(drafter, draft.size - 1, draft.tokens, all_accepted) > best.gain) {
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
  if (!sources_.empty() && setting.room > 1) {
    setting_ = setting;
    setting_.room = std::min(setting.room, longest_pass);
    text_.insert(text_.end(), history.begin() + std::ssize(text_), history.end());
    float time = 1;
    for (Source& source : sources_) time += try_drafter(source, chosen_);
    time += checking_time(chosen_.size);
    mean_tokens_ += speed_learning_rate * (chosen_.tokens - mean_tokens_);
    mean_time_ += speed_learning_rate * (time - mean_time_);
  }
  return std::span(chosen_.pass).first(chosen_.size);
}

}  // namespace hotrow
