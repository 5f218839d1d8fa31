#include "gpu/model/state_runs.h"

#include <algorithm>

namespace hotrow::gpu {
namespace {

static_assert(no_state == no_page);

bool are_independent(std::span<const StateRun> runs) {
  return std::ranges::all_of(runs, [&](const StateRun& writer) {
    const auto touches = [&](const StateRun& run) { return run.from == writer.to || run.to == writer.to; };
    return std::ranges::count_if(runs, touches) == 1;
  });
}

}  // namespace

StateSchedule schedule_states(std::span<const StateUpdate> updates, StateRun* runs) {
  StateSchedule schedule{.runs = 0};
  for (uint32_t token = 0; token < updates.size(); ++token) {
    const auto [from, to] = updates[token];
    const bool continues = token > 0 && from == to && to == updates[token - 1].to;
    if (!continues) runs[schedule.runs++] = {.from = from, .to = to, .first_token = token};
    StateRun& run = runs[schedule.runs - 1];
    run.end_token = token + 1;
    schedule.longest_run = std::max(schedule.longest_run, run.end_token - run.first_token);
  }
  if (are_independent({runs, schedule.runs})) schedule.runs_at_once = schedule.runs;
  return schedule;
}

}  // namespace hotrow::gpu
