#include "tests/standin/timeline.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>
#include <utility>

#include "gpu/driver/codes.h"

namespace hotrow::standin {
namespace {

constexpr double microsecond = 1e-6;
constexpr double query_seconds = 0.5 * microsecond;  // so that polling ends
constexpr double polling_seconds = 2 * microsecond;  // for the card to see what the host has written

double transfer_seconds(uint64_t bytes, double gb_s) { return static_cast<double>(bytes) / (gb_s * 1e9); }

}  // namespace

bool AwaitedValue::is_reached() const {
  return static_cast<int32_t>(std::atomic_ref(*counter).load(std::memory_order_acquire) - value) >= 0;
}

OperationPtr Timeline::enqueue(Queue& queue, Work work, const OperationPtr& after) {
  auto operation = std::make_shared<Operation>();
  operation->queue = &queue;
  operation->runs_after = operation->starts_after = after;
  operation->earliest_start = host_time + settings_.latency_us * microsecond;
  if (work.move_bytes) {
    const double gb_s = work.engine == CopyEngine::none ? settings_.vram_gb_s : settings_.pcie_gb_s;
    const double arithmetic = static_cast<double>(work.products) / (settings_.tensor_t_s * 1e12);
    operation->duration = settings_.kernel_us * microsecond + std::max(transfer_seconds(work.bytes, gb_s), arithmetic);
    if (work.products > 0) count_cost("cuBLASLt", {.launches = 1, .seconds = operation->duration});
  }
  // A copy that waits for the host does not hold up those of other streams.
  if (work.engine != CopyEngine::none && (held_.empty() || held_.front()->queue != &queue)) {
    operation->previous_copy = std::exchange(last_copy_[static_cast<int>(work.engine)], operation);
  }
  if (work.awaited.counter != nullptr && !work.awaited.is_reached()) held_.push_back(operation);
  operation->number = ++operations_;
  operation->work = std::move(work);
  queue.not_run.push_back(operation);
  queue.not_timed.push_back(operation);
  return queue.last = operation;
}

void Timeline::notice_host_writes() {
  std::erase_if(held_, [&](const OperationPtr& wait) {
    if (!wait->work.awaited.is_reached()) return false;
    wait->earliest_start = std::max(wait->earliest_start, host_time + polling_seconds);
    return true;
  });
}

// Whatever was queued after a wait counts as held by it, since a driver may put several streams in one queue.
bool Timeline::is_held(const OperationPtr& operation) const {
  return operation && !held_.empty() && held_.front()->number <= operation->number;
}

// Only another thread can end it.
void Timeline::await_host(Operation& operation) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(3);
  while (!operation.work.awaited.is_reached() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (operation.work.awaited.is_reached()) return notice_host_writes();
  std::fputs("stand-in driver: deadlock: the host waits for a stream that waits for the host\n", stderr);
  sticky_error = gpu::code::launch_timeout;
  ++counters_.deadlocks;
  held_.clear();
}

void Timeline::run(Operation& operation) {
  const Work& work = operation.work;
  if (!held_.empty() && held_.front().get() == &operation) await_host(operation);
  if (sticky_error != 0 || (!work.launch && !work.move_bytes)) return;
  if (!access_) access_.emplace();
  if (work.move_bytes) return work.move_bytes();

  const Launch& launch = *work.launch;
  const bool whole = launch_hook && launch_hook(launch.kernel->name, launch.arguments.data());
  const Outcome result = run_kernel(launch, settings_, whole ? 1 : settings_.sampling, random_);
  sticky_error = result.code;
  const uint64_t from_host = result.bytes_read[static_cast<int>(Space::pinned)];
  counters_.device_bytes_read += result.bytes_read[static_cast<int>(Space::device)];
  counters_.host_bytes_read += from_host;
  KernelCost cost = result.cost;
  cost.seconds =
      settings_.kernel_us * microsecond + std::max(cost.seconds, transfer_seconds(from_host, settings_.pcie_gb_s));
  operation.duration = cost.seconds;
  count_cost(launch.kernel->name, cost);
}

void Timeline::count_cost(const std::string& name, const KernelCost& cost) {
  KernelCost& total = kernel_costs[name];
  total.launches += cost.launches;
  total.seconds += cost.seconds;
  total.l2_bytes += cost.l2_bytes;
  total.dram_bytes += cost.dram_bytes;
}

void Timeline::run_through(const OperationPtr& operation) {
  while (operation && !operation->done) {
    const OperationPtr next = operation->queue->not_run.front();
    run_through(std::exchange(next->runs_after, nullptr));
    run(*next);
    next->done = true;
    next->queue->not_run.pop_front();
  }
}

// Kept apart from running, so that times do not depend on the order in which work happened to run.
double Timeline::end_of(const OperationPtr& operation) {
  if (!operation) return 0;
  Queue& queue = *operation->queue;
  while (!operation->end) {
    const OperationPtr next = queue.not_timed.front();
    const double start = std::max({queue.time, next->earliest_start, end_of(std::exchange(next->starts_after, nullptr)),
                                   end_of(std::exchange(next->previous_copy, nullptr))});
    if (next->work.launch) run_through(next);
    next->end = queue.time = start + next->duration;
    queue.not_timed.pop_front();
  }
  return *operation->end;
}

void Timeline::finish_running() {
  if (!access_) return;
  if (const Allocation* overrun = sticky_error == 0 ? find_overrun() : nullptr) {
    std::fprintf(stderr, "stand-in driver: a write just outside the allocation of %zu bytes at %p\n",
                 overrun->end - overrun->begin, reinterpret_cast<void*>(overrun->begin));
    sticky_error = gpu::code::illegal_address;
  }
  access_.reset();
}

void Timeline::synchronize(const OperationPtr& operation) {
  // Other queues mostly stay behind, which shows a read that did not wait; sometimes they run ahead, which shows
  // a write that did not.
  std::vector<OperationPtr> goals;
  for (const Queue& queue : queues_) {
    if (!queue.not_run.empty() && random_() % 2 == 0) goals.push_back(queue.not_run[random_() % queue.not_run.size()]);
  }
  std::erase_if(
      goals, [&](const OperationPtr& goal) { return is_held(goal) || (operation && goal->queue == operation->queue); });
  goals.push_back(operation);
  std::shuffle(goals.begin(), goals.end(), random_);
  for (const OperationPtr& goal : goals) run_through(goal);
  host_time = std::max(host_time, end_of(operation));
  finish_running();
}

void Timeline::synchronize_all() {
  for (const Queue& queue : queues_) {
    if (!queue.not_run.empty() || !queue.not_timed.empty()) synchronize(queue.last);
  }
}

bool Timeline::query(const OperationPtr& operation) {
  host_time += query_seconds;
  const bool ended = !is_held(operation) && end_of(operation) <= host_time;
  if (ended) synchronize(operation);
  finish_running();
  return ended;
}

}  // namespace hotrow::standin
