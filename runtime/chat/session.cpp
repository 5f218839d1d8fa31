#include "runtime/chat/session.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/decoder/generation.h"

namespace hotrow {
namespace {

constexpr size_t prefill_step = 512;  // tokens between chances to interrupt

}  // namespace

Session::Session(const Model& model, const Tokenizer& tokenizer, Decoder& decoder)
    : model_(model),
      tokenizer_(tokenizer),
      decoder_(decoder),
      end_tokens_(end_tokens(model, tokenizer)),
      banned_(ids_without_tokens(tokenizer, model.config.vocabulary)) {}

// The last token is always run, for its logits. They are empty if it was interrupted.
std::span<const float> Session::prefill(std::span<const Token> prompt, Turn& turn, FunctionRef<bool()> interrupted) {
  SequenceState& state = decoder_.state();
  state.expect(prompt.size());
  turn.cached_tokens = state.truncate(state.reusable(prompt.first(prompt.size() - 1)));
  state.checkpoint_messages(prompt, end_tokens_);
  std::span<const float> logits;
  while (decoder_.position() < prompt.size()) {
    if (interrupted()) return {};
    const auto rest = prompt.subspan(decoder_.position());
    logits = decoder_.prefill(rest.first(std::min(prefill_step, rest.size())));
  }
  return logits;
}

Turn Session::answer(const ChatPrompt& prompt, size_t max_tokens, const SamplerOptions& sampling,
                     const Speculation& speculation, FunctionRef<void(Token)> emit, FunctionRef<bool()> interrupted) {
  if (prompt.tokens.empty()) throw UsageError("the prompt has no tokens", "give some text");
  if (prompt.tokens.size() > decoder_.context()) {
    throw UsageError(
        fmt::format("the prompt has {} tokens, and the context holds {}", prompt.tokens.size(), decoder_.context()),
        fmt::format("shorten it, or raise the context (this model allows {})", model_.config.max_context));
  }
  Sampler sampler(sampling, model_.config.vocabulary, banned_);
  for (const Token token : prompt.tokens) sampler.accept(token);
  std::optional<Constraint> constraint;
  std::vector<float> masked;  // [vocabulary]
  if (prompt.grammar) constraint.emplace(trie_ ? *trie_ : trie_.emplace(tokenizer_, end_tokens_), prompt.grammar);

  Turn turn{.prompt_tokens = prompt.tokens.size()};
  const double start = now_seconds();
  std::span<const float> logits = prefill(prompt.tokens, turn, interrupted);
  Speculator speculator(decoder_, model_.config.vocabulary, decoder_.state().tokens(), speculation);
  turn.prefill_seconds = now_seconds() - start;
  const auto run = [&] {
    if (logits.empty()) return Turn::End::interrupted;
    while (turn.answer_tokens < max_tokens) {
      if (constraint) {
        masked.assign(logits.begin(), logits.end());
        constraint->mask(masked);
      }
      const Token token = sampler.sample(constraint ? masked : logits);
      if (std::find(end_tokens_.begin(), end_tokens_.end(), token) != end_tokens_.end()) return Turn::End::end_of_text;
      if (constraint) constraint->accept(token);
      sampler.accept(token);
      emit(token);
      if (++turn.answer_tokens == max_tokens) break;
      if (interrupted()) return Turn::End::interrupted;
      if (speculator.position() == decoder_.context()) return Turn::End::context_full;
      logits = speculator.decode(token);
    }
    return Turn::End::token_limit;
  };
  turn.end = run();
  turn.guesses = speculator.guesses();
  turn.decode_seconds = now_seconds() - start - turn.prefill_seconds;
  return turn;
}

}  // namespace hotrow
