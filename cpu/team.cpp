#include "cpu/team.h"

#include <immintrin.h>
#include <omp.h>
#include <sched.h>

#include <exception>

namespace hotrow::cpu {
namespace {

// After about 50 microseconds the wait is likely for a thread that has no core, so offer it this one.
void relax(unsigned& spins) {
  if (++spins < 2000) {
    _mm_pause();
  } else {
    sched_yield();
  }
}

}  // namespace

void Team::stand_by(FunctionRef<void()> lead) {
  if (job_.standing_by.exchange(true)) return lead();
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads_)
  if (const auto thread = static_cast<size_t>(omp_get_thread_num()); thread == 0) {
    try {
      lead();
    } catch (...) {
      failure = std::current_exception();
    }
    job_.standing_by = false;
  } else {
    for (unsigned spins = 0; job_.standing_by.load(std::memory_order_relaxed); relax(spins)) {
      while (work_one(thread)) spins = 0;
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void Team::run(size_t count, Task task) {
  if (count == 1) return task(0, 0);
  if (!job_.standing_by.load(std::memory_order_relaxed)) return stand_by([&] { run(count, task); });
  unfinished_.store(count, std::memory_order_relaxed);
  job_.task = &task;
  job_.count = count;
  job_.unclaimed.store(count, std::memory_order_release);
  while (work_one(0)) {
  }
  for (unsigned spins = 0; unfinished_.load(std::memory_order_acquire) != 0;) relax(spins);
}

bool Team::work_one(size_t thread) {
  size_t unclaimed = job_.unclaimed.load(std::memory_order_relaxed);
  do {
    if (unclaimed == 0) return false;
  } while (!job_.unclaimed.compare_exchange_weak(unclaimed, unclaimed - 1, std::memory_order_acquire));
  // The job cannot change until this task is finished, so it is read only after the claim.
  (*job_.task)(job_.count - unclaimed, thread);
  unfinished_.fetch_sub(1, std::memory_order_release);
  return true;
}

}  // namespace hotrow::cpu
