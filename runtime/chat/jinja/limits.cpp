#include "runtime/chat/jinja/limits.h"

#include <fmt/core.h>

#include "runtime/base/units.h"

namespace hotrow::jinja {
namespace {

constexpr int64_t max_steps = 20'000'000;  // a message takes about a hundred
constexpr int64_t max_bytes = 256 * MiB;
constexpr int64_t unlimited = INT64_MAX / 2;

thread_local int64_t steps_left = unlimited, bytes_left = unlimited;

}  // namespace

Limits::Limits() {
  steps_left = max_steps;
  bytes_left = max_bytes;
}

Limits::~Limits() { steps_left = bytes_left = unlimited; }

void spend(size_t steps) {
  if (steps > static_cast<size_t>(steps_left)) throw Exhaustion(fmt::format("it takes more than {} steps", max_steps));
  steps_left -= static_cast<int64_t>(steps);
}

void Reservation::grow(size_t bytes) {
  if (bytes > static_cast<size_t>(bytes_left)) throw Exhaustion("it needs more than " + format_bytes(max_bytes));
  spend_on_bytes(bytes);
  bytes_left -= static_cast<int64_t>(bytes);
  bytes_ += bytes;
}

Reservation::~Reservation() { bytes_left += static_cast<int64_t>(bytes_); }

Nesting::Nesting(size_t& depth, size_t limit) : depth_(depth) {
  require_depth(depth + 1, limit);
  ++depth_;
}

void require_depth(size_t depth, size_t limit) {
  if (depth > limit) throw Fault(fmt::format("it nests more than {} levels deep", limit));
}

}  // namespace hotrow::jinja
