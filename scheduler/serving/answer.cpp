#include "scheduler/serving/answer.h"

#include <algorithm>
#include <cmath>

#include "runtime/decoder/generation.h"

namespace hotrow::serving {
namespace {

Sampler sampler_for(const Lexicon& lexicon, const Job& job, size_t index) {
  SamplerOptions options = job.sampling;
  options.seed += index % job.answers_each;
  std::vector<Token> banned = lexicon.unused;
  if (job.ignore_end) banned.insert(banned.end(), lexicon.ends.begin(), lexicon.ends.end());
  return {options, lexicon.size, std::move(banned)};
}

float log_total(std::span<const float> logits) {
  const float peak = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - peak);
  return peak + static_cast<float>(std::log(total));
}

std::vector<TokenOdds::Entry> likeliest(const Tokenizer& tokenizer, std::span<const float> logits, float total,
                                        size_t count) {
  std::vector<TokenOdds::Entry> best;
  for (Token token = 0; count > 0 && static_cast<size_t>(token) < logits.size(); ++token) {
    const float value = logits[token] - total;
    if ((best.size() == count && value <= best.back().log_probability) || !tokenizer.has_token(token)) continue;
    if (best.size() == count) best.pop_back();
    const auto place =
        std::find_if(best.begin(), best.end(), [&](auto entry) { return entry.log_probability < value; });
    best.insert(place, {token, value});
  }
  return best;
}

}  // namespace

Lexicon::Lexicon(const Model& model, const Tokenizer& its_tokenizer)
    : tokenizer(its_tokenizer),
      size(model.config.vocabulary),
      ends(end_tokens(model, tokenizer)),
      unused(ids_without_tokens(tokenizer, size)),
      trie(tokenizer, ends) {}

Answer::Answer(const Lexicon& lexicon, const Job& job, size_t index, size_t context)
    : lexicon_(lexicon),
      job_(job),
      index_(index),
      room_(context + 1 - job.prompt_of(index).tokens.size()),
      sampler_(sampler_for(lexicon, job, index)),
      text_(lexicon.tokenizer, starts_text(lexicon.tokenizer, job.prompt_of(index).tokens)),
      stop_filter_(job.stops) {
  const ChatPrompt& prompt = job.prompt_of(index);
  for (const Token token : prompt.tokens) sampler_.accept(token);
  if (prompt.grammar) constraint_.emplace(lexicon.trie, prompt.grammar);
  if (prompt.format) parser_.emplace(prompt, lexicon.tokenizer);
}

void Answer::add_text(Reply reply, Piece& piece) {
  bytes_made_ += reply.content.size();
  reply.content = stop_filter_.push(reply.content);
  bytes_given_ += reply.content.size();
  piece.reply.append(reply);
}

std::optional<Ending> Answer::sample(std::span<float> logits, Piece& piece) {
  if (job_.max_tokens == 0) return Ending{.reason = Ending::token_limit};
  const Tokenizer& tokenizer = lexicon_.tokenizer;
  const float total = job_.alternatives ? log_total(logits) : 0;
  auto alternatives = likeliest(tokenizer, logits, total, job_.alternatives.value_or(0));
  if (constraint_) constraint_->mask(logits);
  token_ = sampler_.sample(logits);
  if (std::find(lexicon_.ends.begin(), lexicon_.ends.end(), token_) != lexicon_.ends.end()) return Ending{};
  if (tokenizer.is_control(token_)) {  // it has no text for the filter to find
    const auto stop = std::find(job_.stops.begin(), job_.stops.end(), tokenizer.piece(token_));
    if (stop != job_.stops.end()) return stopped_by(*stop);
  }

  ++tokens_;
  sampler_.accept(token_);
  if (constraint_) constraint_->accept(token_);
  if (job_.alternatives)
    held_odds_.push_back({bytes_made_, {{token_, logits[token_] - total}, std::move(alternatives)}});
  add_text(parser_ ? parser_->push(token_) : Reply{.content = text_.push(token_)}, piece);
  if (stop_filter_.match() != nullptr) return stopped_by(*stop_filter_.match());
  if (tokens_ == job_.max_tokens) return Ending{.reason = Ending::token_limit};
  if (tokens_ == room_) return Ending{.reason = Ending::context_full};
  return std::nullopt;
}

Piece Answer::advance(std::span<float> logits) {
  Piece piece{.answer = index_};
  piece.ending = sample(logits, piece);
  if (piece.ending && stop_filter_.match() == nullptr) {
    add_text(parser_ ? parser_->finish() : Reply{.content = text_.finish()}, piece);
    if (stop_filter_.match() != nullptr) piece.ending = stopped_by(*stop_filter_.match());
    piece.reply.content += stop_filter_.finish();
  }
  if (piece.ending) piece.ending->tokens = tokens_;

  const bool all_given = stop_filter_.match() == nullptr && !stop_filter_.holds_text();
  for (; !held_odds_.empty() && (all_given || held_odds_.front().text_start < bytes_given_); held_odds_.pop_front()) {
    piece.odds.push_back(std::move(held_odds_.front().odds));
  }
  return piece;
}

}  // namespace hotrow::serving
