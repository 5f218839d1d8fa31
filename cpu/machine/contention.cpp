#include "cpu/machine/contention.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <utility>

namespace hotrow::cpu {
namespace {

constexpr double review_seconds = 0.025;  // several time slices
// A thread that shares its core waits for half of the time. A desktop's short bursts stay under this.
constexpr double tolerated_waiting = 0.3;
// The first trial comes soon, in case it was a burst. Failed ones become so rare that they cost about 1% of the speed.
constexpr double first_hold_seconds = 0.01;
constexpr double hold_growth = 6;
constexpr double longest_hold_seconds = 1.6;

}  // namespace

// A kernel without the file reports no waiting, and all the threads stay in use.
RunQueueClock::Account::Account() : schedstat(open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC), Path()) {
  take_seconds();
}

double RunQueueClock::Account::take_seconds() {
  std::array<char, 96> text{};  // nanoseconds running, nanoseconds waiting, time slices
  uint64_t waited = 0;
  if (pread(schedstat.descriptor(), text.data(), text.size() - 1, 0) <= 0) return 0;
  if (std::sscanf(text.data(), "%*u %" SCNu64, &waited) != 1) return 0;
  return 1e-9 * static_cast<double>(waited - std::exchange(taken_nanoseconds, waited));
}

void RunQueueClock::add_this_thread() {
  const std::lock_guard lock(mutex_);
  accounts_.emplace_back();
}

double RunQueueClock::waited_seconds() {
  thread_local Account caller;
  double seconds = caller.take_seconds();
  const std::lock_guard lock(mutex_);
  for (Account& account : accounts_) seconds += account.take_seconds();
  return seconds;
}

bool ThreadAllowance::is_due(double now) const { return now >= reviewed_ + review_seconds; }

void ThreadAllowance::review(double now, double waited) {
  const double missing_cores = waited / (now - reviewed_);
  reviewed_ = now;
  if (missing_cores > tolerated_waiting) {
    const auto cut = static_cast<size_t>(std::max(1.0, std::round(missing_cores)));
    threads_ -= std::min(cut, threads_ - 1);
    hold_ = std::clamp(hold_growth * hold_, first_hold_seconds, longest_hold_seconds);
    next_trial_ = now + hold_;
  } else if (threads_ == most_) {
    hold_ /= hold_growth;
  } else if (now >= next_trial_) {
    ++threads_;
  }
}

}  // namespace hotrow::cpu
