#include "scheduler/serving/slots.h"

#include <algorithm>

namespace hotrow::serving {
namespace {

// Prefilling a token costs more than copying this many.
constexpr size_t copies_per_prefill = 64;

}  // namespace

size_t reusable_length(std::span<const Token> cached, std::span<const Token> prompt) {
  const auto most = prompt.first(prompt.size() - std::min(prompt.size(), min_prefill));
  return std::mismatch(most.begin(), most.end(), cached.begin(), cached.end()).first - most.begin();
}

size_t Slots::Slot::offers(std::span<const Token> prompt, const Job& job) const {
  if (job.reuse == Reuse::none || job.owner != owner) return 0;
  return reusable_length(std::span(tokens).first(job.reuse == Reuse::all ? tokens.size() : prefilled), prompt);
}

size_t Slots::claim(std::span<const Token> prompt, const Job& job) {
  // A prompt that repeats or continues a slot's own takes it over. One that shares only a start, such as a system
  // message, must not destroy that conversation: it takes the slot that has been free longest, and borrows the start.
  const auto rank = [&](const Slot& slot) {
    const size_t offered = slot.offers(prompt, job), kept = std::min(offered + min_prefill, slot.prompt_size);
    const bool continues = 8 * kept >= 7 * slot.prompt_size;
    return std::tuple(!slot.busy, continues ? offered : 0, releases_ - slot.released);
  };
  const auto best =
      std::max_element(slots_.begin(), slots_.end(), [&](const Slot& a, const Slot& b) { return rank(a) < rank(b); });
  const size_t index = best - slots_.begin();
  truncate(index, best->offers(prompt, job));
  best->prompt_size = prompt.size();
  best->owner = job.owner;
  best->busy = true;
  return index;
}

size_t Slots::borrow(size_t slot, std::span<const Token> prompt, const Job& job) {
  const auto source = std::max_element(slots_.begin(), slots_.end(), [&](const Slot& a, const Slot& b) {
    return a.offers(prompt, job) < b.offers(prompt, job);
  });
  Slot& target = slots_[slot];
  const size_t length = source->offers(prompt, job), gain = length - std::min(length, target.tokens.size());
  if (gain * copies_per_prefill <= length) return 0;
  backend_.copy_prefix(source - slots_.begin(), slot, length);
  target.tokens.assign(prompt.begin(), prompt.begin() + length);
  target.prefilled = std::min(source->prefilled, length);
  return gain;
}

void Slots::append(size_t slot, Token token, bool by_prefill) {
  Slot& target = slots_[slot];
  if (by_prefill && target.prefilled == target.tokens.size()) ++target.prefilled;
  target.tokens.push_back(token);
}

void Slots::truncate(size_t slot, size_t length) {
  slots_[slot].tokens.resize(length);
  slots_[slot].prefilled = std::min(slots_[slot].prefilled, length);
}

void Slots::release(size_t slot) {
  Slot& freed = slots_[slot];
  freed.prompt_size = std::min(freed.prompt_size, freed.tokens.size());  // its client may have left during prefill
  freed.released = ++releases_;
  freed.busy = false;
}

}  // namespace hotrow::serving
