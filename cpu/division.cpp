#include "cpu/division.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

// With several tasks for each thread, a slow one takes fewer. But a task's first reads are not prefetched.
constexpr size_t most_tasks_per_thread = 4;
constexpr uint64_t usual_task_bytes = 1536 * KiB, least_task_bytes = 48 * KiB;
// Two threads wait little for each other, so they gain more from long tasks.
constexpr uint64_t pair_task_bytes = 16 * MiB;
constexpr size_t least_strip_outputs = 4096;
// A job costs as much as reading this many from other cores. Of two threads, each has half of them already.
constexpr size_t least_shared_floats = 16384, least_pair_floats = 65536, least_task_floats = 1024;

}  // namespace

size_t tasks_for_reading(uint64_t bytes, size_t threads) {
  if (threads == 1) return 1;
  const uint64_t task_bytes = threads == 2 ? pair_task_bytes : usual_task_bytes;
  return threads * std::clamp<size_t>(bytes / (threads * task_bytes), 1, most_tasks_per_thread);
}

size_t tasks_for_floats(size_t floats, size_t threads) {
  const size_t least = threads == 2 ? least_pair_floats : least_shared_floats;
  return floats < least ? 1 : std::min(threads, floats / least_task_floats);
}

IndexRange part_of(size_t size, size_t part, size_t parts, size_t step) {
  const size_t steps = divide_up(size, step);
  const auto start = [&](size_t index) { return std::min(size, divide_up(steps * index, parts) * step); };
  return {start(part), start(part + 1)};
}

void for_each_slice(Team& team, size_t rows, size_t length, size_t arrays,
                    FunctionRef<void(size_t row, size_t first, size_t count)> action) {
  constexpr size_t usual_run = 8;
  const size_t tasks = std::max(divide_up(rows, usual_run), tasks_for_floats(arrays * rows * length, team.threads()));
  const size_t padded = round_up(length, line_floats);
  team.run(tasks, [&](size_t task, size_t /*thread*/) {
    const auto [first, end] = part_of(rows * padded, task, tasks, line_floats);
    team.note_shared_floats(arrays * (end - first));
    for (size_t start = first; start < end; start += padded - start % padded) {
      const size_t column = start % padded;
      action(start / padded, column, std::min(length - column, end - start));
    }
  });
}

Division divide(const ProductShape& shape, size_t threads) {
  const uint64_t bytes = shape.inputs * shape.length / 2;
  // A task leaves partial sums for each token, so several tokens need longer ones.
  size_t wanted = tasks_for_reading(shape.products * bytes / shape.tokens, threads);
  const bool uses_differ = shape.tokens > 1 && shape.products > 1;
  if (uses_differ && threads > 1) wanted = std::max(wanted, 2 * threads);
  // Where they stay long enough, the tasks of all the products fill whole rounds of the threads.
  size_t tasks = round_up(divide_up(wanted, shape.products), threads / std::gcd(threads, shape.products));
  if (bytes < tasks * least_task_bytes) tasks = divide_up(wanted, shape.products);

  size_t strips = std::clamp<size_t>(shape.length / least_strip_outputs, 1, divide_up(tasks, 2));
  while (tasks % strips != 0) --strips;
  const size_t parts = tasks / strips;
  return {strips, parts, parts == 1 ? shape.inputs : parts == 2 ? 128 : shape.inputs < 512 * parts ? 32 : 64};
}

size_t most_tasks(size_t products, size_t threads) { return (most_tasks_per_thread + products) * threads; }

}  // namespace hotrow::cpu
