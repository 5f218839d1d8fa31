#include "runtime/generation/model_drafter.h"

#include <algorithm>

namespace hotrow {
namespace {

constexpr float first_usual_chance = 0.85F;  // as in code. It is a hope, since only trying corrects it
constexpr float hit_learning_rate = 1.F / 24;
// A drafter that is not worth asking learns nothing. So hope comes back, until it is tried again.
constexpr float recovery_rate = 1.F / 64;
constexpr float batched_token_steps = 0.2F;  // what a token costs the drafter in a batch

}  // namespace

ModelDrafter::ModelDrafter(DraftedBackend& backend, float step_cost, const DraftedAnswer& answer)
    : backend_(backend), step_cost_(step_cost), answer_(answer), usual_chance_(first_usual_chance) {}

// From every token that was proposed after right ones, whether or not a pass checked it.
void ModelDrafter::learn(std::span<const Token> history) {
  for (size_t i = 0; i < last_size_ && last_start_ + i < history.size(); ++i) {
    const bool hit = last_draft_[i].token == history[last_start_ + i];
    for (float* rate : {&hit_rates_[last_draft_[i].level], &usual_chance_})
      *rate += hit_learning_rate * (static_cast<float>(hit) - *rate);
    if (!hit) break;
  }
  last_size_ = 0;
  last_start_ = history.size();
}

std::optional<DraftToken> ModelDrafter::propose(std::span<const Token> text, size_t drafted) {
  if (drafted == 0) learn(text);
  const std::span<const float> logits = backend_.draft_logits(answer_.sequence, text, drafted);
  if (logits.empty()) return std::nullopt;
  const Sampler::Choice choice = answer_.sampler.sample_with_confidence(logits, text);
  const size_t level = std::min(levels - 1, static_cast<size_t>(choice.confidence * levels));
  last_draft_[drafted] = {choice.token, level};
  last_size_ = drafted + 1;
  return DraftToken{choice.token, hit_rates_[level]};
}

// The last pass's tokens are part of a usual step.
float ModelDrafter::catch_up_cost(size_t text_size) const {
  const size_t backlog = backend_.backlog(answer_.sequence, text_size);
  return step_cost_ * batched_token_steps * static_cast<float>(backlog - std::min(backlog, longest_pass + 1));
}

void ModelDrafter::skip() { usual_chance_ += recovery_rate * std::max(0.F, first_usual_chance - usual_chance_); }

}  // namespace hotrow
