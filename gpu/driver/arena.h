#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/base/units.h"

namespace hotrow::gpu {

// Hands out pieces of one allocation. Run from address zero, the same code measures what the allocation must be.
class Arena {
 public:
  static constexpr size_t alignment = 256;

  explicit Arena(void* base = nullptr) : base_(reinterpret_cast<uintptr_t>(base)) {}
  size_t used() const { return used_; }

  template <class T>
  void take(T*& piece, size_t count) {
    piece = reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * sizeof(T), alignment);
  }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

template <class Layout, class... Arguments>
Layout laid_over(void* memory, const Arguments&... arguments) {
  Arena arena(memory);
  return Layout(arena, arguments...);
}

template <class Layout, class... Arguments>
size_t bytes_of_layout(const Arguments&... arguments) {
  Arena arena;
  const Layout measured(arena, arguments...);
  return arena.used();
}

}  // namespace hotrow::gpu
