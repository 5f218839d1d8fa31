#pragma once

#include <cstddef>
#include <mutex>
#include <vector>

#include "runtime/base/file.h"

// A token is hundreds of short jobs, and a thread that loses its core holds one up for a whole time slice. So on a busy
// machine, fewer threads are faster.
namespace hotrow::cpu {

// How long some threads have been ready to run, but without a core.
class RunQueueClock {
 public:
  explicit RunQueueClock(size_t threads) { accounts_.reserve(threads); }

  void add_this_thread();
  // Of the added threads and the calling one, in all, since the last call.
  double waited_seconds();

 private:
  struct Account {
    Account();  // of the calling thread
    double take_seconds();

    File schedstat;
    uint64_t taken_nanoseconds = 0;
  };

  std::mutex mutex_;
  std::vector<Account> accounts_;
};

// How many threads to use: fewer while they wait for cores, and after a while one more again, as a trial.
class ThreadAllowance {
 public:
  explicit ThreadAllowance(size_t most) : most_(most), threads_(most) {}

  size_t threads() const { return threads_; }
  bool is_due(double now) const;
  // `waited` is the seconds that the threads have spent in a run queue since the last review.
  void review(double now, double waited);

 private:
  size_t most_;
  size_t threads_;
  double reviewed_ = 0;
  double hold_ = 0;  // seconds from a cut to the next trial
  double next_trial_ = 0;
};

}  // namespace hotrow::cpu
