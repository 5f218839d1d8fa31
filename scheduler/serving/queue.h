#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/base/function_ref.h"
#include "scheduler/serving/job.h"

namespace hotrow::serving {

struct Statistics {
  // Now.
  uint64_t running = 0;
  uint64_t waiting = 0;
  // Since the start.
  uint64_t abandoned_jobs = 0;
  uint64_t suspensions = 0;
  uint64_t prefilled_tokens = 0;
  uint64_t cached_tokens = 0;
  uint64_t sampled_tokens = 0;
  uint64_t decode_batches = 0;
  uint64_t decoded_tokens = 0;
  uint64_t draft_tokens = 0;     // of those
  uint64_t accepted_tokens = 0;  // of those
  double prefill_seconds = 0;
  double decode_seconds = 0;
};

// Where clients' threads meet the one that runs the model. That one never waits for a client: pieces pile up here.
class Queue {
 public:
  class Order;
  class Ticket;

  // One answer of a job.
  struct Task {
    std::shared_ptr<Order> order;
    size_t answer;

    const Job& job() const;
  };

  // `capacity` counts jobs, running or waiting. An owner with none may always add one, so no other can shut it out.
  explicit Queue(size_t capacity) : capacity_(capacity) {}

  // For clients. Null if the queue is full; throws what close() was given.
  std::unique_ptr<Ticket> submit(Job job);
  // Of one owner's jobs, or of all.
  Statistics statistics(std::optional<Owner> owner = std::nullopt) const;
  // Ends all jobs with `reason`, and takes no more.
  void close(const std::exception_ptr& reason);

  // For the model's thread. wait() returns true if there is a job to take or the queue is closed.
  bool wait(std::chrono::milliseconds limit);
  bool closed() const;
  // The first answer of each job that has arrived since the last call.
  std::vector<Task> take();
  bool wanted(const Task& task) const;
  void set_running(const Task& task, bool running);
  void deliver(const Task& task, Piece piece);
  void fail(const Task& task, const std::exception_ptr& reason);
  // `items` gives the owner of each token or answer. Calls `add` for each owner and for the total, with their number.
  void count(std::span<const Owner> items, FunctionRef<void(Statistics&, size_t items)> add);

 private:
  void end(Order& order, const std::exception_ptr& failure);

  const size_t capacity_;
  mutable std::mutex mutex_;  // also guards the orders
  std::condition_variable arrival_;
  std::list<std::shared_ptr<Order>> open_;  // oldest first
  std::exception_ptr closed_;
  std::map<std::optional<Owner>, Statistics> statistics_;  // the total has no owner
};

// A client's claim on a job. Destroying it abandons what is left of the job.
class Queue::Ticket {
 public:
  Ticket(Queue& queue, std::shared_ptr<Order> order) : queue_(queue), order_(std::move(order)) {}
  Ticket(const Ticket&) = delete;
  ~Ticket();

  const Job& job() const;
  // The pieces that have arrived, after waiting up to `limit` for one. Throws the job's failure.
  std::vector<Piece> collect(std::chrono::milliseconds limit);
  // Whether all have been collected.
  bool finished() const;

 private:
  Queue& queue_;
  std::shared_ptr<Order> order_;
};

}  // namespace hotrow::serving
