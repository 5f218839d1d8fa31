#include "scheduler/serving/slots.h"

#include <algorithm>
#include <optional>

namespace hotrow::serving {

size_t reusable_length(std::span<const Token> cached, std::span<const Token> prompt) {
  const auto most = prompt.first(prompt.size() - std::min(prompt.size(), min_prefill));
  return std::mismatch(most.begin(), most.end(), cached.begin(), cached.end()).first - most.begin();
}

size_t Slots::reusable(size_t slot, std::span<const Token> prompt, bool long_rope, const Job& job) const {
  const SequenceState& held = state(slot);
  if (job.reuse == Reuse::none || job.owner != slots_[slot].owner || held.has_long_rope() != long_rope) return 0;
  const size_t usable = job.reuse == Reuse::all ? held.size() : prefilled(slot);
  return held.reachable(reusable_length(held.tokens().first(usable), prompt));
}

size_t Slots::claim(std::span<const Token> prompt, size_t length, const Job& job) {
  const bool long_rope = length > backend_.cache().layout().short_rope_limit;
  // A prompt that repeats or continues a slot's own takes it over. One that shares only a start, such as a system
  // message, must not destroy that conversation: it takes the slot that has been free longest, and borrows the start.
  const auto rank = [&](size_t index) {
    const Slot& slot = slots_[index];
    const size_t reused = reusable(index, prompt, long_rope, job);
    const bool continues = 8 * (reused + min_prefill) >= 7 * std::min(slot.prompt_size, state(index).size());
    return std::tuple(!slot.busy, continues ? reused : 0, releases_ - slot.released);
  };
  size_t best = 0;
  for (size_t index = 1; index < size(); ++index) {
    if (rank(index) > rank(best)) best = index;
  }
  if (state(best).truncate(reusable(best, prompt, long_rope, job)) == 0) state(best).release();
  state(best).expect(length);
  slots_[best] = {.owner = job.owner, .prefilled = prefilled(best), .prompt_size = prompt.size(), .busy = true};
  return best;
}

size_t Slots::borrow(size_t slot, std::span<const Token> prompt, const Job& job) {
  const size_t before = state(slot).size();
  for (size_t source = 0; source < size(); ++source) {
    const size_t length = reusable(source, prompt, state(slot).has_long_rope(), job);
    if (length <= state(slot).size()) continue;
    backend_.fork(slot, source, length);
    slots_[slot].prefilled = std::min(prefilled(source), length);
  }
  return state(slot).size() - before;
}

void Slots::note_computed(Place place, bool by_prefill) {
  size_t& prefilled = slots_[place.sequence].prefilled;
  if (prefilled >= place.position) prefilled = place.position + (by_prefill ? 1 : 0);
}

void Slots::release(size_t slot) {
  slots_[slot].released = ++releases_;
  slots_[slot].busy = false;
}

bool Slots::evict_page() {
  std::optional<size_t> oldest;
  for (size_t index = 0; index < size(); ++index) {
    if (slots_[index].busy || state(index).size() == 0) continue;
    if (!oldest || slots_[index].released < slots_[*oldest].released) oldest = index;
  }
  if (!oldest) return false;
  state(*oldest).truncate((state(*oldest).size() - 1) / page_tokens * page_tokens);
  return true;
}

}  // namespace hotrow::serving
