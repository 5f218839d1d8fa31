#include "scheduler/serving/batcher.h"

#include <algorithm>

#include "runtime/base/units.h"

namespace hotrow::serving {
namespace {

using namespace std::chrono_literals;

// Tokens in a prefill batch. Nothing else can start or stop during one, and answers under way stand still.
constexpr size_t prefill_alone = 264;
constexpr size_t prefill_beside_decoding = 66;
constexpr size_t prefill_when_idle = 24;
constexpr auto idle_after = 250ms;

// Decoded tokens that are recomputed in one batch. More would take the kernels of prefill.
constexpr size_t replay_tokens = min_prefill - 1;

// A prompt waits for an older one to be prefilled if it can then share this many more tokens.
constexpr size_t worth_waiting = 4;

// At most `most` of `left` tokens. If `most` allows it, what remains is nothing or enough for another batch.
size_t cut(size_t left, size_t most) {
  return left <= most || most < 2 * min_prefill ? std::min(left, most) : std::min(most, left - min_prefill);
}

}  // namespace

Batcher::Sequence::Sequence(Queue::Task its_task)
    : task(std::move(its_task)), prefill_size(prompt().size()), readout(job(), prompt()) {}

Batcher::Batcher(Backend& backend, const TokenRules& rules, Speculation speculation, Queue& queue, Activity* activity,
                 bool has_router)
    : backend_(backend),
      rules_(rules),
      speculation_(std::move(speculation)),
      queue_(queue),
      activity_(activity),
      has_router_(has_router),
      slots_(backend),
      unsettled_(slots_.size()),
      added_(slots_.size()),
      logits_(std::max(slots_.size(), most_drafted_batch) * rules.vocabulary) {}

void Batcher::run() {
  try {
    while (!queue_.closed()) {
      if (step() || queue_.wait(idle_after)) continue;
      while (!queue_.wait(0ms)) {
        if (!settle()) queue_.wait(1h);
      }
    }
  } catch (...) {
    queue_.close(std::current_exception());
    throw;
  }
}

bool Batcher::step() {
  retire();
  schedule();
  if (running_.empty()) return false;
  change_to_long_rope();
  share_prefixes();
  make_room();
  prefill();
  replay();
  decode();
  return true;
}

void Batcher::retire() {
  waiting_.remove_if([&](const Sequence& waiting) { return !queue_.wanted(waiting.task); });
  running_.remove_if([&](const Sequence& running) {
    if (!running.ended && queue_.wanted(running.task)) return false;
    const std::span<const Token> held = slots_.state(running.slot).tokens();
    if (running.job().reuse == Reuse::prefilled) unsettled_[running.slot].assign(held.begin(), held.end());
    slots_.release(running.slot);
    return true;
  });
}

void Batcher::schedule() {
  for (Queue::Task& task : queue_.take()) waiting_.emplace_back(std::move(task));
  while (!waiting_.empty()) {
    const std::vector<Contender> running = contenders(running_), waiting = contenders(waiting_);
    const bool has_slot = running_.size() < slots_.size();
    const auto next = std::next(waiting_.begin(), next_to_run(running, waiting));
    if (has_slot && pool_holds(*next, nullptr)) {
      resume(next);
      continue;
    }
    const std::optional<Preemption> preemption = next_preemption(running, waiting);
    if (!preemption) break;
    const auto started = std::next(waiting_.begin(), preemption->started);
    const auto suspended = std::next(running_.begin(), preemption->suspended);
    if (!has_slot || !pool_holds(*started, nullptr)) {
      if (!pool_holds(*started, &*suspended)) break;
      suspend(suspended);
    }
    resume(started);
  }
}

// An estimate, in which an answer shares the whole pages that it has in common with an earlier one's prompt.
bool Batcher::pool_holds(const Sequence& joining, const Sequence* leaving) const {
  if (backend_.cache().free_pages() == SIZE_MAX) return true;
  std::vector<const Sequence*> all;
  for (const Sequence& running : running_) {
    if (&running != leaving) all.push_back(&running);
  }
  all.push_back(&joining);
  size_t pages = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    size_t shared = 0;
    for (const Sequence* earlier : std::span(all).first(i)) {
      if (earlier->job().owner != all[i]->job().owner || all[i]->job().reuse == Reuse::none) continue;
      shared = std::max(shared, reusable_length(earlier->to_prefill(), all[i]->to_prefill()));
    }
    const size_t growth = std::min<size_t>(page_tokens, all[i]->job().options.max_tokens - all[i]->sampled());
    pages += divide_up(all[i]->tokens().size() + growth, page_tokens) - shared / page_tokens;
  }
  return all.size() == 1 || pages <= divide_up(backend_.cache().layout().capacity.pool_tokens, page_tokens);
}

// Experts and streamed weights cost nearly as much for few tokens as for many.
size_t Batcher::longest_prefill() const {
  return has_router_ || backend_.streams_weights() ? backend_.max_batch() : prefill_alone;
}

void Batcher::make_room() {
  const auto pages_wanted = [&] {
    size_t pages = 0;
    for (const Sequence& running : running_) {
      if (prefilling(running) && awaits_shared_prefix(running)) continue;
      // A prompt's first token is decoded in the step that ends its prefill.
      const size_t left = running.tokens().size() - computed(running) + (prefilling(running) ? 1 : 0);
      const size_t drafts = speculation_.is_on() ? longest_pass - 1 : 0;
      const size_t count = std::min(left, longest_prefill() + replay_tokens + 1) + drafts;
      pages += backend_.cache().pages_to_append(running.slot, std::min(count, backend_.context() - computed(running)));
    }
    return pages;
  };
  while (pages_wanted() > backend_.cache().free_pages()) {
    if (slots_.evict_page()) continue;
    if (running_.size() == 1) return;  // the pool holds a whole context
    suspend(std::prev(running_.end()));
  }
}

// An answer that has outgrown LongRoPE's short factors is prefilled again.
void Batcher::change_to_long_rope() {
  for (Sequence& running : running_) {
    if (slots_.state(running.slot).suits(running.tokens().size())) continue;
    slots_.state(running.slot).expect(running.tokens().size());
    running.prefill_size = running.tokens().size() - 1;
    running.generation->start_drafts(speculation_, running.slot);  // as after a suspension
  }
}

std::vector<Contender> Batcher::contenders(const Sequences& sequences) const {
  std::vector<Contender> all;
  for (const Sequence& sequence : sequences) {
    const size_t held = &sequences == &running_ ? computed(sequence) : 0;
    const size_t room = backend_.context() + 1 - sequence.tokens().size();
    const size_t to_decode = sequence.tokens().size() - std::max(held, sequence.prefill_size);
    all.push_back({.job = &sequence.job(),
                   .new_job = sequence.task.answer == 0 && !sequence.generation,
                   .prompt_left = sequence.prefill_size - std::min(held, sequence.prefill_size),
                   .answer_left = std::min(room, sequence.job().options.max_tokens - sequence.sampled()) + to_decode,
                   .computed = held,
                   .length = sequence.tokens().size(),
                   .suspensions = sequence.suspensions,
                   .recomputation = sequence.recomputation});
  }
  return all;
}

void Batcher::resume(Sequences::iterator sequence) {
  const Job& job = sequence->job();
  if (!sequence->generation) {
    const Queue::Task& task = sequence->task;
    try {
      GenerationOptions options = job.options;
      options.sampling.seed += task.answer % job.answers_each;
      sequence->generation =
          std::make_unique<Generation>(rules_, job.prompt_of(task.answer), options, backend_.context());
    } catch (...) {
      queue_.fail(task, std::current_exception());
      waiting_.erase(sequence);
      return;
    }
    sequence->started = now_seconds();
    if (task.answer + 1 < job.answers()) waiting_.emplace_back(Queue::Task{task.order, task.answer + 1});
  }
  sequence->slot = slots_.claim(sequence->to_prefill(), sequence->tokens().size(), job);
  slots_.state(sequence->slot).checkpoint_messages(sequence->prompt(), rules_.end_tokens, min_prefill);
  sequence->generation->start_drafts(speculation_, sequence->slot);
  unsettled_[sequence->slot].clear();
  if (sequence->sampled() == 0) sequence->cached_tokens = computed(*sequence);
  queue_.set_running(sequence->task, true);
  running_.splice(running_.end(), waiting_, sequence);
}

void Batcher::suspend(Sequences::iterator sequence) {
  const Job& job = sequence->job();
  ++sequence->suspensions;
  sequence->recomputation += computed(*sequence);
  // Prefill is the quick way back, but it rounds differently, so an answer that must repeat is decoded again.
  if (job.reuse == Reuse::all && sequence->sampled() > 0) sequence->prefill_size = sequence->tokens().size() - 1;
  slots_.release(sequence->slot);
  queue_.set_running(sequence->task, false);
  queue_.count({&job.owner, 1}, [](Statistics& statistics, size_t answers) { statistics.suspensions += answers; });
  waiting_.splice(waiting_.begin(), running_, sequence);
}

bool Batcher::awaits_shared_prefix(const Sequence& running) const {
  if (running.job().reuse == Reuse::none) return false;
  for (auto older = running_.begin(); &*older != &running; ++older) {
    if (older->job().owner != running.job().owner || !prefilling(*older)) continue;
    const size_t shared = reusable_length(older->to_prefill(), running.to_prefill());
    if (computed(*older) < shared && computed(running) + worth_waiting <= shared) return true;
  }
  return false;
}

void Batcher::share_prefixes() {
  for (Sequence& running : running_) {
    if (!prefilling(running) || awaits_shared_prefix(running)) continue;
    const size_t borrowed = slots_.borrow(running.slot, running.to_prefill(), running.job());
    if (running.sampled() == 0) running.cached_tokens += borrowed;
  }
}

void Batcher::prefill() {
  std::vector<Sequence*> ready, finishing;
  bool others_decode = false;
  for (Sequence& running : running_) {
    others_decode |= !prefilling(running);
    if (prefilling(running) && !awaits_shared_prefix(running)) ready.push_back(&running);
  }
  if (ready.empty()) return;
  const Readout readout = ready.front()->job().readout;  // a batch gives one kind of row
  std::erase_if(ready, [&](const Sequence* running) { return running->job().readout != readout; });

  // Even shares, and what a short prompt leaves goes to the longer ones.
  const auto rest = [&](const Sequence* running) { return running->prefill_size - computed(*running); };
  std::stable_sort(ready.begin(), ready.end(), [&](auto* a, auto* b) { return rest(a) < rest(b); });
  const bool one_is_short = rest(ready.front()) <= prefill_beside_decoding && rest(ready.back()) > prefill_alone;
  const bool keeps_logits = readout == Readout::logprobs;  // which take much room
  const size_t alone = keeps_logits ? prefill_beside_decoding : longest_prefill();
  size_t room = std::min(others_decode || one_is_short ? prefill_beside_decoding : alone, backend_.max_batch());
  for (size_t i = 0; i < ready.size(); ++i) {
    const size_t share = std::max(2 * min_prefill, room / (ready.size() - i));
    const size_t count = cut(rest(ready[i]), std::min(share, backend_.max_batch()));
    if (count > room) break;
    room -= count;
    const bool needs_logits = count == rest(ready[i]) && ready[i]->sampled() == 0;
    if (needs_logits) finishing.push_back(ready[i]);
    add_next(*ready[i], needs_logits ? count - 1 : count);
  }
  for (const Sequence* running : finishing) add_next(*running, 1);  // logits are for a batch's last tokens
  const size_t batch_size = tokens_.size();

  if (readout == Readout::none) {
    compute({.reading = Reading::every_row, .logits = logit_rows(0, finishing.size())});
  } else {
    read_out(ready, readout);
  }
  if (readout == Readout::logprobs) {
    const std::span<const float> last = readout_rows_.span().subspan(
        (batch_size - finishing.size()) * rules_.vocabulary, finishing.size() * rules_.vocabulary);
    std::ranges::copy(last, logits_.data());
  }
  for (Sequence* running : finishing) {
    running->prefill_seconds = now_seconds() - running->started;
    queue_.count({&running->job().owner, 1}, [&](Statistics& statistics, size_t /*answers*/) {
      statistics.cached_tokens += running->cached_tokens;
    });
  }
  for (size_t i = 0; i < finishing.size(); ++i) advance(*finishing[i], logit_rows(i, 1));
}

// Runs the gathered batch, which has tokens of some of these answers, for a row from each token.
void Batcher::read_out(std::span<Sequence* const> batch, Readout readout) {
  const size_t size = readout == Readout::logprobs ? rules_.vocabulary : rules_.width;
  if (readout_rows_.size() < tokens_.size() * size) readout_rows_ = Buffer<float>(tokens_.size() * size);
  const std::span<float> rows = readout_rows_.span().first(tokens_.size() * size);
  const std::vector<Place> places = places_;
  compute(readout == Readout::logprobs ? Batch{.reading = Reading::every_row, .logits = rows}
                                       : Batch{.reading = Reading::every_row, .hidden = rows, .hidden_floats = size});
  for (size_t token = 0; token < places.size(); ++token) {
    Sequence& running = **std::ranges::find(batch, places[token].sequence, &Sequence::slot);
    if (running.readout.wants(places[token].position))
      running.readout.take(rows.subspan(token * size, size), rules_.tokenizer);
  }
}

// Decodes again some of the tokens that a resumed answer had decoded before. With one slot, an answer is promised the
// same text under any load. A batch's other tokens change its rounding, so it drafts the very passes again.
void Batcher::replay() {
  const auto behind = std::find_if(running_.begin(), running_.end(), [&](const Sequence& running) {
    return !running.ended && !prefilling(running) && !decoding(running);
  });
  if (behind == running_.end()) return;
  const size_t position = computed(*behind);
  if (slots_.size() > 1) {
    add_next(*behind, std::min({replay_tokens, backend_.max_batch(), behind->tokens().size() - 1 - position}));
    return compute({.reading = Reading::selected});
  }
  add_passes(std::array{&*behind});
  const auto decoded = behind->tokens().subspan(position, behind->tokens().size() - 1 - position);
  const auto kept = std::ranges::mismatch(tokens_, decoded).in1 - tokens_.begin();
  compute({.reading = Reading::selected});
  slots_.state(behind->slot).end_draft(position + static_cast<size_t>(kept));
}

void Batcher::add_passes(std::span<Sequence* const> batch) {
  const size_t most_tokens = std::min(most_drafted_batch, backend_.max_batch());
  size_t drafts_left =
      std::min(most_tokens - std::min(most_tokens, batch.size()), backend_.cache().layout().most_draft_tokens());
  pass_sizes_.clear();
  for (const Sequence* running : batch) {
    SequenceState& state = slots_.state(running->slot);
    const size_t later = batch.size() - pass_sizes_.size() - 1, share = divide_up(drafts_left, 1 + later);
    const std::span<const Token> pass = running->generation->pass_at(
        state.size(), {std::min(state.room_for_pass(), 1 + share), tokens_.size() + later, batch.size()});
    state.begin_draft(state.size() + 1);
    add(*running, pass);
    pass_sizes_.push_back(pass.size());
    drafts_left -= pass.size() - 1;
  }
}

void Batcher::decode_batch(std::span<Sequence* const> batch) {
  const double start = now_seconds();
  add_passes(batch);
  compute({.reading = Reading::selected, .logits = logit_rows(0, tokens_.size())}, start);
  size_t first_row = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    Sequence& running = *batch[i];
    const size_t size = pass_sizes_[i];
    queue_.count({&running.job().owner, 1},
                 [&](Statistics& statistics, size_t /*answers*/) { statistics.draft_tokens += size - 1; });
    const size_t kept = advance(running, logit_rows(first_row, size));
    slots_.state(running.slot).end_draft(computed(running) - size + kept);
    first_row += size;
  }
}

void Batcher::decode() {
  std::vector<Sequence*> all;
  for (Sequence& running : running_) {
    // Rounding depends on which answers decode together, and a cached prompt starts decoding sooner. So in a job that
    // must repeat, all answers wait while one is starting or ending. They do not wait for one that was suspended.
    const auto holds_back = [&](const Sequence& other) {
      const bool in_step = other.task.order == running.task.order && running.job().reuse != Reuse::all;
      return in_step && other.suspensions == 0 && !decoding(other);
    };
    if (decoding(running) && std::none_of(running_.begin(), running_.end(), holds_back)) all.push_back(&running);
  }
  for (std::span<Sequence* const> left = all; !left.empty();) {
    const auto batch = left.first(std::min(left.size(), backend_.max_batch()));
    left = left.subspan(batch.size());
    decode_batch(batch);
  }
}

bool Batcher::settle() {
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    const std::span<const Token> whole = unsettled_[slot];
    const size_t first = slots_.state(slot).reachable(slots_.prefilled(slot));
    if (whole.size() < first + min_prefill) continue;
    const size_t count = cut(whole.size() - first, std::min(prefill_when_idle, backend_.max_batch()));
    if (backend_.cache().free_pages() < divide_up(count, page_tokens) + 1) continue;
    slots_.state(slot).truncate(first);
    for (const Token token : whole.subspan(first, count)) add(slot, token);
    compute({.reading = Reading::every_row});
    return true;
  }
  return false;
}

void Batcher::add(size_t slot, Token token) {
  tokens_.push_back(token);
  places_.push_back({static_cast<uint32_t>(slot), static_cast<uint32_t>(slots_.state(slot).size() + added_[slot]++)});
}

void Batcher::add(const Sequence& running, std::span<const Token> tokens) {
  for (const Token token : tokens) add(running.slot, token);
  owners_.insert(owners_.end(), tokens.size(), running.job().owner);
}

void Batcher::add_next(const Sequence& running, size_t count) {
  add(running, running.tokens().subspan(computed(running) + added_[running.slot], count));
}

std::span<float> Batcher::logit_rows(size_t first, size_t count) const {
  return logits_.span().subspan(first * rules_.vocabulary, count * rules_.vocabulary);
}

// Runs the gathered tokens, with the reading and the outputs of `batch`.
void Batcher::compute(Batch batch, double start) {
  const Reading reading = batch.reading;
  // Among several requests drafts may never pay, and idle work must be brief. A request that runs alone must repeat,
  // so its drafter prefills as the model does.
  const bool shared = std::ranges::any_of(
      running_, [&](const Sequence& running) { return running.task.order != running_.front().task.order; });
  batch.tokens = tokens_;
  batch.places = places_;
  batch.batch_invariant = reading == Reading::every_row;
  batch.drafter_waits = shared || running_.empty();
  if (activity_ != nullptr && reading == Reading::selected) {
    activity_->watch(owners_, [&] { backend_.run(batch); });
  } else {
    backend_.run(batch);
  }
  const double seconds_per_token = (now_seconds() - start) / static_cast<double>(tokens_.size());
  queue_.count(owners_, [&](Statistics& statistics, size_t tokens) {
    const double seconds = seconds_per_token * static_cast<double>(tokens);
    if (reading == Reading::every_row) {
      statistics.prefilled_tokens += tokens;
      statistics.prefill_seconds += seconds;
    } else {
      ++statistics.decode_batches;
      statistics.decoded_tokens += tokens;
      statistics.decode_seconds += seconds;
    }
  });
  const bool by_prefill = reading == Reading::every_row && tokens_.size() >= min_prefill;
  for (const Place place : places_) slots_.note_computed(place, by_prefill);
  tokens_.clear();
  places_.clear();
  owners_.clear();
  std::fill(added_.begin(), added_.end(), 0);
}

// Samples and delivers. Returns how many tokens of its pass belong in the KV cache.
size_t Batcher::advance(Sequence& running, std::span<float> logits) {
  bool follows_draft = false;
  const auto deliver = [&](Piece piece) {
    // First, so that a client who has its answer finds it counted.
    queue_.count({&running.job().owner, 1}, [&](Statistics& statistics, size_t /*answers*/) {
      ++statistics.sampled_tokens;
      if (follows_draft) ++statistics.accepted_tokens;
    });
    follows_draft = true;
    if (running.job().readout != Readout::none) {
      Piece first = running.readout.finish();
      first.append(piece);
      piece = std::move(first);
    }
    piece.answer = running.task.answer;
    if (piece.ending) {
      running.ended = true;
      piece.ending->cached_tokens = running.cached_tokens;
      piece.ending->prefill_seconds = running.prefill_seconds;
      piece.ending->decode_seconds = now_seconds() - running.started - running.prefill_seconds;
    }
    if (!piece.empty()) queue_.deliver(running.task, std::move(piece));
    return true;
  };
  try {
    return running.generation->advance(logits, deliver);
  } catch (...) {  // such as a NaN logit: the other answers go on
    running.ended = true;
    queue_.fail(running.task, std::current_exception());
    return 1;
  }
}

}  // namespace hotrow::serving
