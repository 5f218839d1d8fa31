#include "runtime/generation/followed_backend.h"

#include <algorithm>
#include <cmath>

#include "runtime/generation/speculator.h"

namespace hotrow {
namespace {

constexpr size_t most_caught_up = 256;  // for one pass, which other answers wait for

}  // namespace

FollowedBackend::FollowedBackend(Backend& model, size_t vocabulary, Backend& drafter, const Model& drafters_model)
    : DraftedBackend(model),
      drafter_(drafter),
      vocabulary_(vocabulary),
      drafters_vocabulary_(drafters_model.config.vocabulary),
      width_(drafters_model.config.residual_floats()),
      settled_(model.sequences()),
      unfollowed_(model.sequences(), SIZE_MAX),
      prefilled_(model.sequences()),
      logits_(std::max(vocabulary, drafters_vocabulary_)) {
  std::ranges::fill(logits_.span(), -INFINITY);  // for the tokens that only the model has
  tokens_.reserve(drafter.max_batch());
  if (!drafters_model.mtp_input) return;
  hidden_.emplace(model.cache().layout(), width_);
  hidden_rows_ = Buffer<float>(std::max(model.max_batch(), drafter.max_batch()) * width_);
  heads_own_rows_ = Buffer<float>(drafter.max_batch() * width_);
}

uint64_t FollowedBackend::host_bytes() const { return hidden_ ? HiddenStates::bytes(cache().layout(), width_) : 0; }

size_t FollowedBackend::backlog(size_t sequence, size_t text_size) const {
  return entries_for(text_size) - std::min(entries_for(text_size), settled_[sequence]);
}

void FollowedBackend::run_for_hidden_states(const Batch& batch) {
  Batch with_hidden = batch;
  with_hidden.hidden = hidden_rows_.span().first(batch.tokens.size() * width_);
  with_hidden.hidden_floats = width_;
  hidden_->before(cache(), batch);
  model().run(with_hidden);
  hidden_->after(cache(), with_hidden);
}

void FollowedBackend::run(const Batch& batch) {
  const bool prefills = batch.reading == Reading::every_row;
  for (size_t token = 0; token < batch.tokens.size(); ++token) {
    const Place place = batch.place(token);
    // The drafter may have taken a pass's first token already.
    settled_[place.sequence] = std::min(settled_[place.sequence], entries_for(place.position + (prefills ? 0 : 1)));
    prefilled_[place.sequence] = prefills && !batch.drafter_waits;
    if (prefills && batch.drafter_waits)
      unfollowed_[place.sequence] = std::min(unfollowed_[place.sequence], settled_[place.sequence]);
  }
  if (hidden_) {
    run_for_hidden_states(batch);
  } else {
    model().run(batch);
  }
  for (size_t sequence = 0; sequence < prefilled_.size(); ++sequence) {
    if (prefilled_[sequence]) follow_prefill(sequence, batch.batch_invariant);
    prefilled_[sequence] = false;
  }
}

size_t FollowedBackend::fork(size_t sequence, size_t source, size_t length) {
  length = model().fork(sequence, source, length);
  settled_[sequence] = drafter_.fork(sequence, source, std::min(settled_[source], entries_for(length)));
  unfollowed_[sequence] = unfollowed_[source];
  return length;
}

void FollowedBackend::follow_prefill(size_t sequence, bool batch_invariant) {
  const SequenceState& followed = cache().sequence(sequence);
  SequenceState& state = drafted_state(sequence);
  settled_[sequence] = state.end_draft(std::min(settled_[sequence], unfollowed_[sequence]));
  unfollowed_[sequence] = SIZE_MAX;
  if (!make_room(sequence, entries_for(followed.size()))) return;
  for (const size_t length : followed.checkpoints()) {
    if (entries_for(length) >= state.size()) state.checkpoint(entries_for(length));
  }
  feed(followed.tokens(), {.reading = Reading::every_row, .sequence = sequence, .batch_invariant = batch_invariant},
       false);
  settled_[sequence] = state.size();
}

// The model's other sequences may have given pages back, of which the drafter has not heard.
bool FollowedBackend::make_room(size_t sequence, size_t entries) {
  const SequenceState& state = drafted_state(sequence);
  if (entries > state.seamless_length()) return false;
  const auto fits = [&] {
    return drafter_.cache().pages_to_append(sequence, entries - state.size()) <= drafter_.cache().free_pages();
  };
  for (size_t other = 0; other < settled_.size() && !fits(); ++other) {
    if (other == sequence) continue;
    const size_t held = entries_for(cache().sequence(other).size());
    settled_[other] = drafted_state(other).end_draft(std::min(settled_[other], held));
  }
  return fits();
}

void FollowedBackend::feed(std::span<const Token> text, const Batch& like, bool continues_draft) {
  const std::span<const Token> entries = text.last(entries_for(text.size()));
  for (size_t first = drafted_state(like.sequence).size(); first < entries.size(); first += tokens_.size()) {
    tokens_.clear();
    for (const Token token : entries.subspan(first, Batch::first_part(entries.size() - first, drafter_.max_batch())))
      tokens_.push_back(static_cast<size_t>(token) < drafters_vocabulary_ ? token : 0);
    Batch batch = like;
    batch.tokens = tokens_;
    batch.position = first;
    if (first + tokens_.size() < entries.size()) batch.logits = {};
    if (hidden_) {
      const std::span<float> earlier = hidden_rows_.span().first(tokens_.size() * width_);
      if (continues_draft) {
        std::copy_n(&heads_own_rows_[last_own_row_ * width_], width_, earlier.data());
      } else {
        hidden_->read(cache().sequence(like.sequence), first, earlier);
      }
      batch.earlier_hidden = earlier;
      batch.hidden_floats = width_;
      if (!batch.logits.empty()) batch.hidden = heads_own_rows_.span().first(earlier.size());
      last_own_row_ = tokens_.size() - 1;
    }
    drafter_.run(batch);
  }
}

std::span<const float> FollowedBackend::draft_logits(size_t sequence, std::span<const Token> text, size_t drafted) {
  SequenceState& state = drafted_state(sequence);
  const size_t entries = entries_for(text.size());
  if (drafted == 0) {
    // A model keeps the accepted part of its last draft. A head takes it again, with the true hidden states.
    size_t kept = std::min(settled_[sequence], entries - 1);
    while (!hidden_ && kept < std::min(state.size(), entries - 1) && state.tokens()[kept] == text[kept]) ++kept;
    settled_[sequence] = state.end_draft(kept);
  }
  if (drafted > drafter_.cache().layout().most_draft_tokens() || !make_room(sequence, entries)) return {};
  if (entries - state.size() > most_caught_up) {
    feed(text.first(text.size() - entries + state.size() + most_caught_up),
         {.reading = Reading::every_row, .sequence = sequence}, false);
    settled_[sequence] = state.size();
    return {};
  }
  const Reading reading = entries - state.size() > most_drafted_batch ? Reading::every_row : Reading::selected;
  feed(text, {.reading = reading, .logits = logits_.span().first(drafters_vocabulary_), .sequence = sequence},
       drafted > 0);
  if (drafted == 0) {
    settled_[sequence] = entries;
    state.begin_draft(entries);
  }
  return logits_.span().first(vocabulary_);
}

}  // namespace hotrow
