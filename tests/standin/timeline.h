#pragma once

// Queued work and the simulated clock. Nothing runs until the host asks for a result.

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <random>

#include "tests/standin/control.h"
#include "tests/standin/executor.h"
#include "tests/standin/memory.h"

namespace hotrow::standin {

enum class CopyEngine { none, to_device, to_host };

// A counter in pinned memory, and the value that it must reach.
struct AwaitedValue {
  uint32_t* counter = nullptr;
  uint32_t value = 0;

  bool is_reached() const;
};

// A kernel, a copy or memset, or neither: a mark to wait for, or a wait for the host.
struct Work {
  std::shared_ptr<const Launch> launch;
  std::function<void()> move_bytes;
  size_t bytes = 0;  // that move_bytes sends through its engine, or else through device memory
  CopyEngine engine = CopyEngine::none;
  uint64_t products = 0;  // of the library's, on tensor cores
  AwaitedValue awaited;
};

struct Queue;
struct Operation;
using OperationPtr = std::shared_ptr<Operation>;

struct Operation {
  Work work;
  Queue* queue = nullptr;
  OperationPtr runs_after;     // in another queue; dropped once it has run
  OperationPtr starts_after;   // the same, until it is timed
  OperationPtr previous_copy;  // an engine serves copies in the order they were queued
  double earliest_start = 0;
  double duration = 0;  // a kernel's is known only once it has run
  uint64_t number = 0;  // in the order of queueing
  bool done = false;
  std::optional<double> end;
};

struct Queue {
  std::deque<OperationPtr> not_run;
  std::deque<OperationPtr> not_timed;
  OperationPtr last;
  double time = 0;  // the end of the last timed operation
};

class Timeline {
 public:
  Timeline(const Settings& settings, Counters& counters)
      : settings_(settings), counters_(counters), random_(settings.seed) {}

  // Queues outlive their streams, as queued work does.
  Queue* new_queue() { return &queues_.emplace_back(); }
  OperationPtr enqueue(Queue& queue, Work work, const OperationPtr& after = nullptr);

  // Runs what `operation` needs and a random part of the rest, and moves the host's clock to its end. It may be null.
  void synchronize(const OperationPtr& operation);
  void synchronize_all();
  // Synchronises if the operation has ended by the host's clock.
  bool query(const OperationPtr& operation);

  // The host's writes are seen at its next call.
  void notice_host_writes();

  double host_time = 0;  // seconds
  int sticky_error = 0;
  std::map<std::string, KernelCost> kernel_costs;
  LaunchHook launch_hook;

 private:
  void run_through(const OperationPtr& operation);
  bool is_held(const OperationPtr& operation) const;
  void await_host(Operation& operation);
  void count_cost(const std::string& name, const KernelCost& cost);
  void run(Operation& operation);
  double end_of(const OperationPtr& operation);
  void finish_running();

  const Settings& settings_;
  Counters& counters_;
  std::mt19937_64 random_;
  std::list<Queue> queues_;
  std::vector<OperationPtr> held_;  // waits for values that have not been reached
  OperationPtr last_copy_[3];       // by CopyEngine
  uint64_t operations_ = 0;
  std::optional<DeviceAccess> access_;
};

}  // namespace hotrow::standin
