#include "apps/server/reading_turns.h"

#include "apps/http/http.h"
#include "runtime/base/units.h"

namespace hotrow::app {
namespace {

constexpr size_t small_body_bytes = 32 * KiB;
constexpr double yield_seconds_per_byte = 4.0 / MiB;  // a request gives way to smaller ones for only so long
constexpr ptrdiff_t most_turns_ahead = 64;            // each holds a connection

}  // namespace

ReadingTurns::Turn::Turn(ReadingTurns& turns, size_t body_bytes) {
  if (body_bytes <= small_body_bytes) return;
  const double due = now_seconds() + yield_seconds_per_byte * static_cast<double>(body_bytes);
  std::unique_lock lock(turns.mutex_);
  if (std::distance(turns.waiting_.begin(), turns.waiting_.upper_bound(due)) >= most_turns_ahead) {
    throw http::Refusal(429, "too many large requests wait to be read; try again", "", "queue_full");
  }
  const auto place = turns.waiting_.insert(due);
  turns.freed_.wait(lock, [&] { return !turns.taken_ && place == turns.waiting_.begin(); });
  turns.waiting_.erase(place);
  turns.taken_ = true;
  turns_ = &turns;
}

ReadingTurns::Turn::~Turn() {
  if (turns_ == nullptr) return;
  const std::lock_guard lock(turns_->mutex_);
  turns_->taken_ = false;
  turns_->freed_.notify_all();
}

}  // namespace hotrow::app
