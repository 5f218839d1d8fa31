#pragma once

#include <array>
#include <functional>
#include <memory>

#include "runtime/generation/drafter.h"

namespace hotrow {

// A speculative pass has the last token and 3 or 7 draft tokens, since the kernels take tokens in fours.
constexpr std::array<size_t, 2> speculative_passes = {4, 8};
constexpr size_t longest_pass = speculative_passes.back();

// How long each of those takes, in passes of one token. Constants and never timings, so that a seed repeats its answer.
using PassCosts = std::array<float, speculative_passes.size()>;

// How a model's answers speculate. By default they do not.
struct Speculation {
  std::function<std::unique_ptr<Drafter>(size_t prompt_size)> make_drafter;
  PassCosts costs{};

  bool is_on() const { return make_drafter != nullptr; }
};

Speculation speculate_by_lookup(const PassCosts& costs);

// Decides, for each pass of one answer, how many of a drafter's tokens are worth checking.
class Speculator {
 public:
  Speculator(const Speculation& speculation, size_t prompt_size);

  // The last token of `history`, then any draft tokens, with at most `room` in all. Valid until the next call.
  std::span<const Token> next_pass(std::span<const Token> history, size_t room);

 private:
  std::unique_ptr<Drafter> drafter_;  // null if speculation is off
  PassCosts costs_;
  std::array<Token, longest_pass> pass_{};
};

}  // namespace hotrow
