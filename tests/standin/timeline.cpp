#include "tests/standin/timeline.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "gpu/driver/codes.h"

namespace hotrow::standin {
namespace {

constexpr double microsecond = 1e-6;
constexpr double query_seconds = 0.5 * microsecond;  // so that polling ends

double transfer_seconds(uint64_t bytes, double gb_s) { return static_cast<double>(bytes) / (gb_s * 1e9); }

}  // namespace

OperationPtr Timeline::enqueue(Queue& queue, Work work, const OperationPtr& after) {
  auto operation = std::make_shared<Operation>();
  operation->queue = &queue;
  operation->runs_after = operation->starts_after = after;
  operation->earliest_start = host_time + settings_.latency_us * microsecond;
  if (work.move_bytes) {
    const double gb_s = work.engine == CopyEngine::none ? settings_.vram_gb_s : settings_.pcie_gb_s;
    operation->duration = settings_.kernel_us * microsecond + transfer_seconds(work.bytes, gb_s);
  }
  if (work.engine != CopyEngine::none) {
    operation->previous_copy = std::exchange(last_copy_[static_cast<int>(work.engine)], operation);
  }
  operation->work = std::move(work);
  queue.not_run.push_back(operation);
  queue.not_timed.push_back(operation);
  return queue.last = operation;
}

void Timeline::run(Operation& operation) {
  const Work& work = operation.work;
  if (sticky_error != 0 || (!work.launch && !work.move_bytes)) return;
  if (!access_) access_.emplace();
  if (work.move_bytes) return work.move_bytes();

  const Outcome result = run_kernel(*work.launch, random_);
  sticky_error = result.code;
  const uint64_t from_device = result.bytes_read[static_cast<int>(Space::device)];
  const uint64_t from_host = result.bytes_read[static_cast<int>(Space::pinned)];
  counters_.device_bytes_read += from_device;
  counters_.host_bytes_read += from_host;
  operation.duration = settings_.kernel_us * microsecond + std::max(transfer_seconds(from_device, settings_.vram_gb_s),
                                                                    transfer_seconds(from_host, settings_.pcie_gb_s));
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
  if (operation) std::erase_if(goals, [&](const OperationPtr& goal) { return goal->queue == operation->queue; });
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
  const bool ended = end_of(operation) <= host_time;
  if (ended) synchronize(operation);
  finish_running();
  return ended;
}

}  // namespace hotrow::standin
