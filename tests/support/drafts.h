#pragma once

#include "runtime/generation/followed_backend.h"
#include "runtime/generation/model_drafter.h"

namespace hotrow::test {

// Each token after the first adds `share`.
inline PassCosts linear_costs(float share) {
  PassCosts costs{};
  for (size_t size = 1; size < costs.size(); ++size) costs[size] = 1 + share * static_cast<float>(size - 1);
  return costs;
}

// With no lookup. By default, drafts cost so little that they are always made.
inline Speculation speculate_by_model(DraftedBackend& backend, float step_cost = 0.001F, float share = 0.001F) {
  const auto make = [&backend, step_cost](const DraftedAnswer& answer) {
    return std::make_unique<ModelDrafter>(backend, step_cost, answer);
  };
  return {{make}, linear_costs(share)};
}

// All that a FollowedBackend reads of a drafter's model.
inline Model bare_drafter(size_t vocabulary, bool is_head, size_t width) {
  Model model{.config = {.width = width, .vocabulary = vocabulary}};
  if (is_head) model.mtp_input.emplace();
  return model;
}

}  // namespace hotrow::test
