#include "scheduler/serving/fair_share.h"

#include <algorithm>
#include <vector>

namespace hotrow::serving {
namespace {

// Work is counted in decode steps. One takes about as long as prefilling this many tokens.
constexpr size_t prompt_tokens_per_step = 16;
constexpr size_t short_job_steps = 64;
constexpr size_t nearly_done_steps = 8;  // waiting for these is cheaper than recomputing

// Short jobs may pass an answer until they have cost it this much recomputation, in tokens.
constexpr size_t recomputation_allowed = 2048;
constexpr size_t recomputation_per_token = 2;  // more for each token of its length
constexpr size_t suspension_cost = 32;         // counted even if it discards nothing

// The slots that a contender's owner and its job hold.
struct Share {
  size_t of_owner = 0;
  size_t of_job = 0;

  auto operator<=>(const Share&) const = default;  // NOLINT(modernize-use-nullptr): misread by version 14
};

std::vector<Share> shares_of(std::span<const Contender> contenders, std::span<const Contender> running) {
  std::vector<Share> shares(contenders.size());
  for (size_t i = 0; i < contenders.size(); ++i) {
    for (const Contender& other : running) {
      if (other.job->owner == contenders[i].job->owner) ++shares[i].of_owner;
      if (other.job == contenders[i].job) ++shares[i].of_job;
    }
  }
  return shares;
}

size_t steps_left(const Contender& contender) {
  return contender.prompt_left / prompt_tokens_per_step + contender.answer_left;
}

bool evens_shares(const Contender& taker, Share takers, const Contender& giver, Share givers) {
  if (taker.job->owner != giver.job->owner) return takers.of_owner + 1 < givers.of_owner;
  return takers.of_job + 1 < givers.of_job;
}

bool may_pass(const Contender& taker, const Contender& giver) {
  const size_t steps = steps_left(taker) * taker.job->answers();
  const size_t cost_so_far = giver.recomputation + suspension_cost * giver.suspensions;
  return taker.new_job && steps <= short_job_steps && 2 * steps < steps_left(giver) &&
         cost_so_far < recomputation_allowed + recomputation_per_token * giver.length;
}

// The first waiting answer that `allows` a slot, and among those it could take, the one that discards least.
template <class Rule>
std::optional<Preemption> first_allowed(std::span<const Contender> running, size_t waiting, Rule allows) {
  for (size_t taker = 0; taker < waiting; ++taker) {
    std::optional<size_t> cheapest;
    for (size_t giver = 0; giver < running.size(); ++giver) {
      if (steps_left(running[giver]) <= nearly_done_steps || !allows(taker, giver)) continue;
      if (!cheapest || running[giver].computed <= running[*cheapest].computed) cheapest = giver;
    }
    if (cheapest) return Preemption{.suspended = *cheapest, .started = taker};
  }
  return std::nullopt;
}

}  // namespace

size_t next_to_run(std::span<const Contender> running, std::span<const Contender> waiting) {
  const std::vector<Share> shares = shares_of(waiting, running);
  return std::min_element(shares.begin(), shares.end()) - shares.begin();
}

std::optional<Preemption> next_preemption(std::span<const Contender> running, std::span<const Contender> waiting) {
  const std::vector<Share> takers = shares_of(waiting, running), givers = shares_of(running, running);
  const auto for_fairness = first_allowed(running, waiting.size(), [&](size_t taker, size_t giver) {
    return evens_shares(waiting[taker], takers[taker], running[giver], givers[giver]);
  });
  if (for_fairness) return for_fairness;
  return first_allowed(running, waiting.size(), [&](size_t taker, size_t giver) {
    // An owner that has a slot takes none from another: the first rule would hand it straight back.
    const bool same_owner = waiting[taker].job->owner == running[giver].job->owner;
    return (same_owner || takers[taker].of_owner == 0) && may_pass(waiting[taker], running[giver]);
  });
}

}  // namespace hotrow::serving
