#include "scheduler/engine/draft_costs.h"

#include <fmt/ranges.h>

#include <cmath>
#include <sstream>

#include "predictor/calibration/builtin_text.h"
#include "runtime/base/memo.h"
#include "runtime/decoder/decoder.h"
#include "scheduler/plan/draft_planner.h"

namespace hotrow {
namespace {

constexpr std::array<size_t, 6> timed_sizes = {1, 2, 3, 4, 8, 16};
constexpr size_t timed_prompt = 12, timed_singles = 4, timed_context = timed_prompt + most_drafted_batch;
// The best of several rounds counts. The first also pages the weights in.
constexpr size_t least_rounds = 2, most_rounds = 6;
constexpr double enough_seconds = 2;

// Seconds for each of timed_sizes, and then for a step of the drafter.
using Timings = std::array<double, timed_sizes.size() + 1>;

class CostMeter {
 public:
  explicit CostMeter(const DraftSetup& setup)
      : setup_(setup),
        decoder_(setup.model.config, setup.backend),
        text_(setup.tokenizer.encode(scoring_passages().front())),
        logits_(most_drafted_batch * setup.model.config.vocabulary) {
    for (Token& token : text_) token %= static_cast<Token>(setup.model.config.vocabulary);
    text_.resize(timed_context + 1);
    decoder_.state().checkpoint(timed_prompt);
    decoder_.feed(std::span(text_).first(timed_prompt), Reading::every_row, {});
  }

  Timings time_round() {
    Timings timings{};
    for (size_t i = 0; i < timed_sizes.size(); ++i) timings[i] = time_passes(timed_sizes[i]);
    if (setup_.drafted != nullptr) timings.back() = time_drafter();
    return timings;
  }

 private:
  double time_passes(size_t size) {
    const size_t passes = size == 1 ? timed_singles : 1;
    SequenceState& state = decoder_.state();
    state.truncate(timed_prompt);
    const double start = now_seconds();
    for (size_t pass = 0; pass < passes; ++pass) {
      if (size <= state.room_for_pass()) state.begin_draft(state.size() + 1);
      decoder_.feed(std::span(text_).subspan(state.size(), size), Reading::selected,
                    logits_.span().first(size * setup_.model.config.vocabulary));
      state.end_draft(state.size());
    }
    return (now_seconds() - start) / static_cast<double>(passes);
  }

  // Straight after a pass of the model, which has pushed the drafter out of the CPU's caches.
  double time_drafter() {
    constexpr size_t steps = 2;
    decoder_.state().truncate(timed_prompt);
    decoder_.decode(text_[timed_prompt]);
    const double start = now_seconds();
    for (size_t drafted = 0; drafted < steps; ++drafted)
      setup_.drafted->draft_logits(0, std::span(text_).first(timed_prompt + 2 + drafted), drafted);
    return (now_seconds() - start) / steps;
  }

  const DraftSetup& setup_;
  Decoder decoder_;
  std::vector<Token> text_;
  Buffer<float> logits_;
};

// Or the first answer would meet another placement than it does in later runs.
void hold_experts(const DraftSetup& setup, bool holds) {
  for (const Devices* devices : {&setup.devices, setup.drafters_devices}) {
    if (devices != nullptr && devices->split() != nullptr) devices->split()->hold_experts(holds);
  }
}

Timings measure_timings(const DraftSetup& setup, Reporter& reporter) {
  constexpr std::string_view task = "timing drafts, once for this model and machine";
  hold_experts(setup, true);
  CostMeter meter(setup);
  Timings best;
  best.fill(INFINITY);
  const double start = now_seconds();
  for (size_t round = 0; round < (now_seconds() - start < enough_seconds ? most_rounds : least_rounds); ++round) {
    reporter.progress(task, round, most_rounds);
    std::ranges::transform(best, meter.time_round(), best.begin(), [](double a, double b) { return std::min(a, b); });
  }
  reporter.progress(task, most_rounds, most_rounds);
  setup.backend.cache().sequence(0).release();
  hold_experts(setup, false);
  return best;
}

// Kernels take tokens in fours, so the sizes between follow the shape of the first four.
DraftCosts costs_from(const Timings& timings) {
  DraftCosts costs{.step = static_cast<float>(timings.back() / timings.front())};
  PassCosts& passes = costs.passes;
  for (size_t i = 0; i < timed_sizes.size(); ++i) {
    const float least = i > 0 ? passes[timed_sizes[i - 1]] : 0;
    passes[timed_sizes[i]] = std::max(least, static_cast<float>(timings[i] / timings.front()));
  }
  passes[12] = (passes[8] + passes[16]) / 2;
  for (size_t size = 5; size < passes.size(); ++size) {
    const size_t whole = size / 4 * 4;
    if (size > whole) passes[size] = std::lerp(passes[whole], passes[whole + 4], passes[size % 4] / passes[4]);
  }
  return costs;
}

DraftCosts predicted_costs(const DraftSetup& setup, std::string_view reason) {
  CostModel machine;  // few threads are bound by arithmetic
  machine.cpu_further_token_share =
      std::clamp(0.7 / static_cast<double>(setup.machine.threads), machine.cpu_further_token_share, 0.4);
  const auto seconds = [&](size_t tokens) { return pass_seconds(setup.model, setup.devices.plan(), tokens, machine); };
  DraftCosts costs{.origin = fmt::format("assumed, {}", reason)};
  const double of_one = seconds(1);
  for (size_t size = 1; size < costs.passes.size(); ++size)
    costs.passes[size] = static_cast<float>(seconds(size) / of_one);
  if (setup.drafter != nullptr)
    costs.step = static_cast<float>(pass_seconds(*setup.drafter, setup.drafters_devices->plan(), 1) / of_one);
  return costs;
}

// Free VRAM differs a little from run to run, so only the tenth of the reads that the CPU is left with counts.
std::string describe_for_key(const Model& model, const Devices& devices) {
  const Plan* plan = devices.plan();
  std::string file = fmt::format("{} {}", model.name, describe_status(model.path));
  if (plan == nullptr) return file;
  const double cpu_share = plan->cpu_bytes_per_token / (plan->cpu_bytes_per_token + plan->gpu_bytes_per_token);
  return fmt::format("{} {} {}", file, devices.gpu_facts().name, std::ceil(10 * cpu_share));
}

std::optional<Timings> read_timings(const Memo& memo) {
  std::istringstream text(memo.read());
  Timings timings{};
  for (double& seconds : timings) text >> seconds;
  const auto is_sound = [](double seconds) { return seconds >= 0 && seconds < 1e6; };
  return text && timings.front() > 0 && std::ranges::all_of(timings, is_sound) ? std::optional(timings) : std::nullopt;
}

}  // namespace

DraftCosts find_draft_costs(const DraftSetup& setup, Reporter& reporter) {
  const std::string wish = environment("HOTROW_DRAFT_COSTS");
  if (wish == "assume") return predicted_costs(setup, "as HOTROW_DRAFT_COSTS says");
  if (!wish.empty() && wish != "measure")
    throw UsageError(fmt::format("HOTROW_DRAFT_COSTS cannot be \"{}\"", wish), "use measure or assume, or unset it");
  if (setup.model.pages_experts) return predicted_costs(setup, "since the disk's times vary");
  const Machine& machine = setup.machine;
  const Memo memo{
      .kind = "drafts",
      .key = fmt::format("{} {} {} {}: {}; {}", HOTROW_VERSION, machine.topology.name, machine.kernels->name,
                         machine.threads, describe_for_key(setup.model, setup.devices),
                         setup.drafter != nullptr ? describe_for_key(*setup.drafter, *setup.drafters_devices) : "")};
  if (wish == "measure" || !read_timings(memo)) {
    if (setup.backend.cache().sequence(0).seamless_length() < timed_context)
      return predicted_costs(setup, "since the context is too short to time");
    memo.write("\n");
    if (memo.read() == "\n") memo.write(fmt::format("{:.3g}\n", fmt::join(measure_timings(setup, reporter), " ")));
  }
  const std::optional<Timings> timings = read_timings(memo);
  if (!timings) return predicted_costs(setup, "since the cache cannot keep a measurement");
  DraftCosts costs = costs_from(*timings);
  costs.origin = "measured";
  return costs;
}

}  // namespace hotrow
