#pragma once

#include <atomic>
#include <cstddef>

#include "cpu/kernels/kernels.h"
#include "runtime/base/function_ref.h"

namespace hotrow::cpu {

// The threads that compute, and the kernels that they run.
class Team {
 public:
  using Task = FunctionRef<void(size_t task, size_t thread)>;

  Team(const Kernels& kernels, size_t threads) : kernels_(kernels), threads_(threads) {}
  const Kernels& kernels() const { return kernels_; }
  size_t threads() const { return threads_; }

  // Runs `lead` on this thread inside one OpenMP region, while the others spin waiting for its tasks. A hand-over
  // then costs a cache line rather than a barrier.
  void stand_by(FunctionRef<void()> lead);

  // Runs tasks 0..count-1, each on whichever thread is free, and returns when all are done. Tasks must not throw.
  void run(size_t count, Task task);

 private:
  bool work_one(size_t thread);

  const Kernels& kernels_;
  size_t threads_;
  struct alignas(64) {
    std::atomic<size_t> unclaimed = 0;
    const Task* task = nullptr;
    size_t count = 0;
    std::atomic<bool> standing_by = false;
  } job_;
  alignas(64) std::atomic<size_t> unfinished_ = 0;
};

}  // namespace hotrow::cpu
