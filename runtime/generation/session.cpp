#include "runtime/generation/session.h"

#include <fmt/core.h>

#include "runtime/base/units.h"
#include "runtime/tokenizer/prompt_limit.h"

namespace hotrow {

Session::Session(const Model& model, const Tokenizer& tokenizer, Decoder& decoder, Speculation speculation)
    : rules_(model, tokenizer),
      decoder_(decoder),
      speculation_(std::move(speculation)),
      logits_(longest_pass * rules_.vocabulary) {}

// Cuts the sequence back to the start of `prompt` that it holds, and returns that length. The last token is always run
// again, for its logits.
size_t Session::reuse_cache(std::span<const Token> prompt) {
  SequenceState& state = decoder_.state();
  state.end_draft(state.draft_start());  // of a pass that failed
  state.expect(prompt.size());
  state.truncate(state.reusable(prompt.first(prompt.size() - 1)));
  state.checkpoint_messages(prompt, rules_.end_tokens);
  return state.size();
}

void Session::prefill_batch(std::span<const Token> prompt) {
  const std::span<const Token> rest = prompt.subspan(decoder_.position());
  const size_t count = decoder_.first_batch(rest.size());
  decoder_.feed(rest.first(count), Reading::every_row, logits_for(count == rest.size() ? 1 : 0));
}

void Session::decode_pass(Generation& generation, Turn& turn, FunctionRef<bool(Piece)> emit) {
  const size_t position = decoder_.position();
  const double start = now_seconds();
  const std::span<const Token> pass = generation.pass_at(position, {.room = decoder_.state().room_for_pass()});
  decoder_.state().begin_draft(position + 1);
  const Traffic before = decoder_.traffic();
  decoder_.feed(pass, Reading::selected, logits_for(pass.size()));
  if (pass.size() > 1) {
    turn.speculative_seconds += now_seconds() - start;
    turn.speculative_bytes += (decoder_.traffic() - before).bytes();
  }
  const size_t kept = generation.advance(logits_for(pass.size()), emit);
  decoder_.state().end_draft(position + kept);
  turn.decoded_tokens += kept;
}

Turn Session::answer(const ChatPrompt& prompt, const GenerationOptions& options, FunctionRef<void(const Reply&)> emit,
                     FunctionRef<bool()> interrupted) {
  const size_t prompt_size = prompt.tokens.size(), context = decoder_.context();
  if (prompt_size == 0) throw UsageError("the prompt has no tokens", "give some text");
  if (prompt_size > context) throw PromptTooLong(fmt::format("{} tokens", prompt_size), context);
  Generation generation(rules_, prompt, options, context);
  generation.start_drafts(speculation_, decoder_.sequence());
  Piece whole;
  const auto take = [&](const Piece& piece) {
    whole.append(piece);
    emit(piece.reply);
    return !interrupted();
  };

  const double start = now_seconds();
  const size_t cached_tokens = reuse_cache(prompt.tokens);
  while (decoder_.position() < prompt_size && !interrupted()) prefill_batch(prompt.tokens);
  const double prefilled = now_seconds();
  const Traffic before = decoder_.traffic();
  Turn turn{.prompt_tokens = prompt_size};
  if (decoder_.position() == prompt_size) generation.advance(logits_for(1), take);
  while (!generation.ended() && !interrupted()) decode_pass(generation, turn, take);
  if (!generation.ended()) take(generation.interrupt());

  turn.reply = std::move(whole.reply);
  turn.logprobs = std::move(whole.logprobs);
  const std::span<const Token> answer_tokens = generation.tokens().subspan(prompt_size);
  turn.tokens.assign(answer_tokens.begin(), answer_tokens.end());
  turn.decode_traffic = decoder_.traffic() - before;
  turn.ending = *whole.ending;
  turn.ending.cached_tokens = cached_tokens;
  turn.ending.prefill_seconds = prefilled - start;
  turn.ending.decode_seconds = now_seconds() - prefilled;
  return turn;
}

}  // namespace hotrow
