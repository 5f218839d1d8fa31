#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/kernels/kernels.h"
#include "cpu/machine/contention.h"
#include "runtime/base/function_ref.h"

namespace hotrow::cpu {

// The threads that compute, and the kernels that they run. The caller is thread 0. The others spin between jobs that
// come close together, so starting one costs a cache line, and otherwise they sleep.
class Team {
 public:
  using Task = FunctionRef<void(size_t task, size_t thread)>;

  Team(const Kernels& kernels, size_t threads);
  ~Team();

  const Kernels& kernels() const { return kernels_; }
  // Divide work by this. Fewer may be running it on a busy machine, which changes no result.
  size_t threads() const { return threads_; }

  // Runs tasks 0..count-1, each on whichever thread is free, and returns when all are done. Tasks must not throw.
  void run(size_t count, Task task);

 private:
  void serve(size_t thread);
  bool await_call(size_t thread);  // false if the team is stopping
  void work_until_idle(size_t thread);
  bool work_one(size_t thread);
  void call_up(size_t threads);
  void stop();

  const Kernels& kernels_;
  size_t threads_;
  ThreadAllowance allowance_;
  RunQueueClock run_queue_;
  std::vector<std::thread> workers_;

  struct alignas(64) {
    std::atomic<size_t> unclaimed = 0;
    const Task* task = nullptr;
    size_t count = 0;
    std::atomic<size_t> active = 1;  // threads with a lower number take tasks
  } job_;
  alignas(64) std::atomic<size_t> unfinished_ = 0;

  alignas(64) std::atomic<bool> someone_dozes_ = false;  // an active thread has gone to sleep for lack of work
  std::mutex mutex_;
  std::condition_variable called_;
  uint64_t calls_ = 0;
  bool stopping_ = false;
};

}  // namespace hotrow::cpu
