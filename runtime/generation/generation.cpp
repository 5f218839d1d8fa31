#include "runtime/generation/generation.h"

#include <algorithm>

namespace hotrow {
namespace {

std::vector<Token> banned_tokens(const TokenRules& rules, const GenerationOptions& options) {
  std::vector<Token> banned = rules.padding;
  if (options.ignore_end) banned.insert(banned.end(), rules.end_tokens.begin(), rules.end_tokens.end());
  return banned;
}

// Like an end token, a stop string of the model's must not cut JSON short.
std::vector<std::string> all_stops(const TokenRules& rules, const ChatPrompt& prompt,
                                   const GenerationOptions& options) {
  std::vector<std::string> stops = options.stops;
  if (options.ignore_end || prompt.has_schema) return stops;
  stops.insert(stops.end(), rules.end_strings.begin(), rules.end_strings.end());
  return stops;
}

}  // namespace

Generation::Generation(const TokenRules& rules, const ChatPrompt& prompt, const GenerationOptions& options,
                       size_t context)
    : rules_(rules),
      options_(options),
      context_(context),
      prompt_size_(prompt.tokens.size()),
      tokens_(prompt.tokens),
      sampler_(options.sampling, rules.vocabulary, banned_tokens(rules, options), prompt_size_,
               DryPenalty(options.sampling, rules.tokenizer, rules.vocabulary, context + longest_pass)),
      text_(rules.tokenizer, starts_text(rules.tokenizer, prompt.tokens)),
      stops_(rules.tokenizer, all_stops(rules, prompt, options)) {
  tokens_.reserve(prompt_size_ + std::min(options.max_tokens, context + 1 - prompt_size_));
  if (prompt.grammar) constraint_.emplace(rules.trie(), prompt.grammar);
  if (prompt.format) parser_.emplace(prompt, rules.tokenizer);
}

void Generation::start_drafts(const Speculation& speculation, size_t sequence) {
  speculator_ = Speculator(speculation, {prompt_size_, sequence, sampler_}, tokens_.capacity());
}

std::span<const Token> Generation::pass_at(size_t position, const PassSetting& setting) {
  pass_ = speculator_.next_pass(tokens().first(position + 1), setting);
  if (position + 1 == tokens_.size()) draft_tokens_ += pass_.size() - 1;
  return pass_;
}

size_t Generation::advance(std::span<float> logits, FunctionRef<bool(Piece)> emit) {
  const size_t vocabulary = rules_.vocabulary, rows = logits.size() / vocabulary;
  for (size_t taken = 1;; ++taken) {
    const bool wanted = emit(conclude(sample(logits.subspan((taken - 1) * vocabulary, vocabulary))));
    if (!wanted || ended_ || taken == rows || tokens_.back() != pass_[taken]) return taken;
    ++accepted_tokens_;
  }
}

Piece Generation::interrupt() { return conclude({.ending = Ending{.reason = StopReason::interrupted}}); }

Piece Generation::sample(std::span<float> logits) {
  if (options_.max_tokens == 0) return {.ending = Ending{.reason = StopReason::token_limit}};
  const float normalizer = options_.top_logprobs ? log_sum_exp(logits) : 0;
  std::vector<Logprob> top = top_logprobs(rules_.tokenizer, logits, normalizer, options_.top_logprobs.value_or(0));
  if (constraint_) constraint_->mask(logits, sampler_.shortlist(logits, tokens_));
  const Token token = sampler_.sample(logits, tokens_);

  const Logprob sampled{token, logits[token] - normalizer};
  if (std::ranges::binary_search(rules_.end_tokens, token)) {
    if (options_.scores_end) held_logprobs_.push_back({stops_.pushed(), {sampled, std::move(top)}});
    return {.ending = Ending{}};
  }
  if (rules_.tokenizer.is_control(token)) {
    if (const std::optional<size_t> stop = stops_.find(token)) return {.ending = stopped_by(*stop)};
  }
  if (options_.top_logprobs) held_logprobs_.push_back({stops_.pushed(), {sampled, std::move(top)}});
  return accept(token);
}

Piece Generation::accept(Token token) {
  tokens_.push_back(token);
  if (constraint_) constraint_->accept(token);
  Piece piece;
  add_text(parser_ ? parser_->push(token) : Reply{.content = text_.push(token)}, piece);
  if (rules_.tokenizer.is_control(token)) piece.reply.content += stops_.push_control(token);
  if (answer_size() == options_.max_tokens) {
    piece.ending = Ending{.reason = StopReason::token_limit};
  } else if (tokens_.size() > context_) {  // the last token needs no position
    piece.ending = Ending{.reason = StopReason::context_full};
  }
  return piece;
}

// Adds what was held back and is now certain, and completes the ending if there is one.
Piece Generation::conclude(Piece piece) {
  if (piece.ending && !stops_.match()) {
    add_text(parser_ ? parser_->finish() : Reply{.content = text_.finish()}, piece);
    piece.reply.content += stops_.finish();
  }
  if (const std::optional<size_t> stop = stops_.match()) piece.ending = stopped_by(*stop);

  const bool holds_text = stops_.released() < stops_.pushed();
  while (!held_logprobs_.empty() && (!holds_text || held_logprobs_.front().text_start < stops_.released())) {
    piece.logprobs.push_back(std::move(held_logprobs_.front().logprobs));
    held_logprobs_.pop_front();
  }
  if (!piece.ending) return piece;
  ended_ = true;
  piece.ending->tokens = answer_size();
  piece.ending->reasoning_tokens = reasoning_tokens_;
  piece.ending->draft_tokens = draft_tokens_;
  piece.ending->accepted_tokens = accepted_tokens_;
  return piece;
}

void Generation::add_text(Reply reply, Piece& piece) {
  if (!reply.reasoning.empty()) reasoning_tokens_ = answer_size();
  reply.content = stops_.push(reply.content);
  piece.reply.append(reply);
}

Ending Generation::stopped_by(size_t stop) const {
  if (stop >= options_.stops.size()) return {.reason = StopReason::end_of_text};
  return {.reason = StopReason::stop_string, .stop = options_.stops[stop]};
}

}  // namespace hotrow
