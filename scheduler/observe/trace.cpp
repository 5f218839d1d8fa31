#include "scheduler/observe/trace.h"

#include <fmt/core.h>

#include "runtime/base/ordered_json.h"
#include "runtime/base/units.h"
#include "scheduler/observe/watched_steps.h"

namespace hotrow {
namespace {

constexpr size_t spans_in_memory = 1 << 16;

int thread_id(Trace::Lane lane) { return static_cast<int>(lane) + 1; }

}  // namespace

Trace::Trace(const Path& path) : file_(path), origin_(now_seconds()) {
  spans_.reserve(2 * spans_in_memory);
  file_.append(bytes_of(R"({"traceEvents":[{"ph":"M","pid":1,"name":"process_name","args":{"name":"hotrow"}})"));
  name_lane(Lane::tokens, "Tokens");
  name_lane(Lane::cpu, "CPU");
}

void Trace::name_lane(Lane lane, std::string_view name) {
  file_.append(
      bytes_of(fmt::format(",\n"
                           R"({{"ph":"M","pid":1,"tid":{},"name":"thread_name","args":{{"name":{}}}}})",
                           thread_id(lane), quote_json(name))));
}

void Trace::time(Lane lane, std::string_view name, size_t layer, FunctionRef<void()> work) {
  const double start = now_seconds();
  work();
  add(lane, name, layer, start, now_seconds());
}

void Trace::flush() {
  // Whole nanoseconds, so that rounding cannot make neighbours overlap.
  const auto nanoseconds = [&](double time) { return static_cast<uint64_t>((time - origin_) * 1e9); };
  std::string text;
  for (const Span& span : spans_) {
    const uint64_t start = nanoseconds(span.start), length = nanoseconds(span.end) - start;
    text += fmt::format(
        ",\n"
        R"({{"ph":"X","pid":1,"tid":{},"name":"{}","ts":{}.{:03},"dur":{}.{:03})",
        thread_id(span.lane), span.name, start / 1000, start % 1000, length / 1000, length % 1000);
    text += span.layer == no_layer ? "}" : fmt::format(R"(,"args":{{"layer":{}}}}})", span.layer);
  }
  file_.append(bytes_of(text));
  spans_.clear();
}

void Trace::flush_if_full() {
  if (spans_.size() >= spans_in_memory) time(Lane::cpu, "write the trace", no_layer, [&] { flush(); });
}

void Trace::publish() {
  flush();
  file_.append(bytes_of("]}\n"));
  file_.publish();
}

void TracedBackend::run(const Batch& batch) {
  const auto watch = [&](const CpuStep& step, FunctionRef<void()> work) {
    trace_.time(Trace::Lane::cpu, step.name, step.layer, work);
  };
  trace_.time(Trace::Lane::tokens, batch.reading == Reading::every_row ? "prefill" : "decode", no_layer, [&] {
    auto* cpu = dynamic_cast<cpu::Device*>(&inner_);
    cpu != nullptr ? WatchedSteps(*cpu, watch).run(batch, cpu->model().config.layers) : inner_.run(batch);
  });
  trace_.flush_if_full();
}

}  // namespace hotrow
