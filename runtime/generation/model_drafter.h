#pragma once

#include "runtime/generation/drafted_backend.h"
#include "runtime/generation/speculator.h"

namespace hotrow {

// Drafts by sampling from a small model or an MTP head, and learns how often it is right at each level of confidence.
class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(DraftedBackend& backend, float step_cost, const DraftedAnswer& answer);

  std::optional<DraftToken> propose(std::span<const Token> text, size_t drafted) override;
  float cost() const override { return step_cost_; }
  float catch_up_cost(size_t text_size) const override;
  float usual_chance() const override { return usual_chance_; }
  void skip() override;

 private:
  static constexpr size_t levels = 8;

  struct Proposal {
    Token token;
    size_t level;
  };

  void learn(std::span<const Token> history);

  DraftedBackend& backend_;
  float step_cost_;
  DraftedAnswer answer_;
  // Running means, by confidence. They start as SmolLM2-135M's are for SmolLM2-1.7B.
  std::array<float, levels> hit_rates_{0.15F, 0.15F, 0.22F, 0.35F, 0.55F, 0.68F, 0.75F, 0.95F};
  float usual_chance_;
  std::array<Proposal, longest_pass> last_draft_{};
  size_t last_size_ = 0;
  size_t last_start_ = 0;  // the position of its first token
};

}  // namespace hotrow
