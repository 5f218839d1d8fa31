#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/generation/drafter.h"
#include "runtime/generation/sampler.h"

namespace hotrow {

constexpr size_t longest_pass = 8;         // of one answer: its last token, and the draft
constexpr size_t most_drafted_batch = 16;  // of all answers together; the kernels of decoding take no more

// How long a batch takes, by its tokens, in passes of one. Never timed during an answer, so that a seed repeats it.
using PassCosts = std::array<float, most_drafted_batch + 1>;

// The answer that a drafter is made for.
struct DraftedAnswer {
  size_t prompt_size;
  size_t sequence;  // of the model's backend
  Sampler& sampler;
};

// How a model's answers speculate. By default they do not.
struct Speculation {
  std::vector<std::function<std::unique_ptr<Drafter>(const DraftedAnswer&)>> drafters;  // the cheapest first
  PassCosts costs{};

  bool is_on() const { return !drafters.empty(); }
};

Speculation speculate_by_lookup(const PassCosts& costs);

// The batch that a pass is part of.
struct PassSetting {
  size_t room = 1;          // for the pass's tokens
  size_t other_tokens = 0;  // with `room`, no more than most_drafted_batch
  size_t answers = 1;
};

// Decides, for each pass of one answer, which drafter to ask, and how many of its tokens are worth checking.
class Speculator {
 public:
  Speculator() = default;  // it drafts nothing
  // The answer, with its prompt, will have at most `most_tokens`.
  Speculator(const Speculation& speculation, const DraftedAnswer& answer, size_t most_tokens);

  // The last token of `history`, then any draft tokens. Valid until the next call, whose history must extend this one.
  std::span<const Token> next_pass(std::span<const Token> history, const PassSetting& setting);

 private:
  // Times are in those of the batch without drafts, divided among its answers.
  struct Draft {
    std::array<Token, longest_pass> pass{};
    size_t size = 1;
    float tokens = 1;  // expected of the pass
    float gain = 0;    // the draft's expected tokens, less those that the time for checking it would give otherwise
  };

  struct Source {
    std::unique_ptr<Drafter> drafter;
    float forgone_gain = 0;  // since it fell behind
  };

  float time_of(float cost) const;
  float tokens_for_time() const;
  float checking_time(size_t size) const;
  float promised_gain(const Drafter& drafter, size_t drafted, float tokens, float all_accepted) const;
  bool is_worth_catching_up(Source& source, const Draft& best) const;
  // Replaces `best` if it does better. Returns the time that it took.
  float try_drafter(Source& source, Draft& best);

  std::vector<Source> sources_;
  PassCosts costs_{};
  std::vector<Token> text_;  // the history, and then the draft under way
  PassSetting setting_;
  float mean_tokens_ = 1;  // of recent passes
  float mean_time_ = 1;
  Draft chosen_;
};

}  // namespace hotrow
