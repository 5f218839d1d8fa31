#include "scheduler/serving/queue.h"

#include <algorithm>
#include <utility>

namespace hotrow::serving {

class Queue::Order {
 public:
  explicit Order(Job asked) : job(std::move(asked)) {}

  const Job job;
  bool taken = false;
  size_t running = 0;  // answers
  size_t ended = 0;
  bool open = true;
  std::vector<Piece> pieces;
  std::exception_ptr failure;
  std::condition_variable changed;
};

const Job& Queue::Task::job() const { return order->job; }

std::unique_ptr<Queue::Ticket> Queue::submit(Job job) {
  auto order = std::make_shared<Order>(std::move(job));
  const std::lock_guard lock(mutex_);
  if (closed_) std::rethrow_exception(closed_);
  const auto same_owner = [&](const auto& other) { return other->job.owner == order->job.owner; };
  if (open_.size() >= capacity_ && std::any_of(open_.begin(), open_.end(), same_owner)) return nullptr;
  open_.push_back(order);
  arrival_.notify_one();
  return std::make_unique<Ticket>(*this, std::move(order));
}

Statistics Queue::statistics(std::optional<Owner> owner) const {
  const std::lock_guard lock(mutex_);
  const auto counted = statistics_.find(owner);
  Statistics now = counted == statistics_.end() ? Statistics() : counted->second;
  for (const auto& order : open_) {
    if (owner && order->job.owner != *owner) continue;
    now.running += order->running;
    now.waiting += order->job.answers() - order->running - order->ended;
  }
  return now;
}

void Queue::end(Order& order, const std::exception_ptr& failure) {
  if (!std::exchange(order.open, false)) return;
  order.failure = failure;
  order.changed.notify_one();
  open_.remove_if([&](const auto& other) { return other.get() == &order; });
}

void Queue::close(const std::exception_ptr& reason) {
  const std::lock_guard lock(mutex_);
  if (!closed_) closed_ = reason;
  while (!open_.empty()) end(*open_.front(), reason);
  arrival_.notify_one();
}

bool Queue::wait(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  return arrival_.wait_for(lock, limit, [&] { return closed_ || (!open_.empty() && !open_.back()->taken); });
}

bool Queue::closed() const {
  const std::lock_guard lock(mutex_);
  return closed_ != nullptr;
}

std::vector<Queue::Task> Queue::take() {
  const std::lock_guard lock(mutex_);
  std::vector<Task> tasks;
  for (const auto& order : open_) {
    if (!std::exchange(order->taken, true)) tasks.push_back({order, 0});
  }
  return tasks;
}

bool Queue::wanted(const Task& task) const {
  const std::lock_guard lock(mutex_);
  return task.order->open;
}

void Queue::set_running(const Task& task, bool running) {
  const std::lock_guard lock(mutex_);
  task.order->running += running ? 1 : -1;
}

void Queue::deliver(const Task& task, Piece piece) {
  Order& order = *task.order;
  const std::lock_guard lock(mutex_);
  if (!order.open) return;
  if (piece.ending) {
    --order.running;
    ++order.ended;
  }
  if (order.ended == order.job.answers()) end(order, nullptr);
  order.pieces.push_back(std::move(piece));
  order.changed.notify_one();
}

void Queue::fail(const Task& task, const std::exception_ptr& reason) {
  const std::lock_guard lock(mutex_);
  end(*task.order, reason);
}

void Queue::count(std::span<const Owner> items, FunctionRef<void(Statistics&, size_t items)> add) {
  std::map<std::optional<Owner>, size_t> counts{{std::nullopt, items.size()}};
  for (const Owner owner : items) ++counts[owner];
  const std::lock_guard lock(mutex_);
  for (const auto& [owner, own_items] : counts) add(statistics_[owner], own_items);
}

Queue::Ticket::~Ticket() {
  const std::lock_guard lock(queue_.mutex_);
  if (order_->open) {
    ++queue_.statistics_[order_->job.owner].abandoned_jobs;
    ++queue_.statistics_[std::nullopt].abandoned_jobs;
  }
  queue_.end(*order_, nullptr);
}

const Job& Queue::Ticket::job() const { return order_->job; }

std::vector<Piece> Queue::Ticket::collect(std::chrono::milliseconds limit) {
  std::unique_lock lock(queue_.mutex_);
  order_->changed.wait_for(lock, limit, [&] { return !order_->pieces.empty() || !order_->open; });
  if (order_->pieces.empty() && order_->failure) std::rethrow_exception(order_->failure);
  return std::exchange(order_->pieces, {});
}

bool Queue::Ticket::finished() const {
  const std::lock_guard lock(queue_.mutex_);
  return !order_->open && !order_->failure && order_->pieces.empty();
}

}  // namespace hotrow::serving
