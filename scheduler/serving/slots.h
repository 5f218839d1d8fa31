#pragma once

#include <span>
#include <vector>

#include "cpu/products/stored.h"
#include "gpu/model/launcher.h"
#include "runtime/decoder/backend.h"
#include "scheduler/serving/job.h"

namespace hotrow::serving {

// Smaller batches take the kernels of decoding, which round differently, so a prompt is never cut finer than this.
constexpr size_t min_prefill = std::max(cpu::least_gemm_uses, gpu::most_dot_tokens + 1);

// How many of the prompt's first tokens `cached` could stand in for.
size_t reusable_length(std::span<const Token> cached, std::span<const Token> prompt);

// Which of a backend's sequences a new prompt should take, and whose tokens each holds. A job reuses only what its own
// owner left.
class Slots {
 public:
  explicit Slots(Backend& backend) : backend_(backend), slots_(backend.sequences()) {}

  size_t size() const { return slots_.size(); }
  SequenceState& state(size_t slot) const { return backend_.cache().sequence(slot); }
  // How many of its first tokens owe nothing to decoding.
  size_t prefilled(size_t slot) const { return std::min(slots_[slot].prefilled, state(slot).size()); }

  // Takes a free slot, of which there must be one, and cuts it back to what `prompt` can reuse. Its first logits are
  // wanted at `length`.
  size_t claim(std::span<const Token> prompt, size_t length, const Job& job);
  // Shares a longer start of `prompt` with another slot, if one has it. Returns the tokens gained.
  size_t borrow(size_t slot, std::span<const Token> prompt, const Job& job);
  void note_computed(Place place, bool by_prefill);
  void release(size_t slot);
  // Takes a page's worth of tokens from the end of the slot that has been free longest. False if none has any.
  bool evict_page();

 private:
  struct Slot {
    Owner owner = 0;
    size_t prefilled = 0;
    size_t prompt_size = 0;
    uint64_t released = 0;  // when, by the count of releases
    bool busy = false;
  };

  size_t reusable(size_t slot, std::span<const Token> prompt, bool long_rope, const Job& job) const;

  Backend& backend_;
  std::vector<Slot> slots_;
  uint64_t releases_ = 0;
};

}  // namespace hotrow::serving
