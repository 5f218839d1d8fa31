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

// What each of a backend's sequences holds, and which of them a new prompt should take. A job reuses only what its
// own owner left.
class Slots {
 public:
  explicit Slots(Backend& backend) : backend_(backend), slots_(backend.sequences()) {}

  size_t size() const { return slots_.size(); }
  std::span<const Token> tokens(size_t slot) const { return slots_[slot].tokens; }
  // How many of its first tokens owe nothing to decoding.
  size_t prefilled(size_t slot) const { return slots_[slot].prefilled; }

  // Takes a free slot, of which there must be one, and cuts it back to what `prompt` can reuse.
  size_t claim(std::span<const Token> prompt, const Job& job);
  // Copies a longer start of `prompt` from another slot, if that saves time. Returns the tokens gained.
  size_t borrow(size_t slot, std::span<const Token> prompt, const Job& job);
  void append(size_t slot, Token token, bool by_prefill);
  void truncate(size_t slot, size_t length);
  void release(size_t slot);

 private:
  struct Slot {
    std::vector<Token> tokens;
    Owner owner = 0;
    size_t prefilled = 0;
    size_t prompt_size = 0;
    uint64_t released = 0;  // when, by the count of releases
    bool busy = false;

    size_t offers(std::span<const Token> prompt, const Job& job) const;
  };

  Backend& backend_;
  std::vector<Slot> slots_;
  uint64_t releases_ = 0;
};

}  // namespace hotrow::serving
