#pragma once

#include <vector>

#include "runtime/base/file.h"
#include "runtime/base/function_ref.h"
#include "runtime/decoder/backend.h"

namespace hotrow {

// A file in Chrome's trace event format, which Perfetto opens. It appears only in publish().
class Trace {
 public:
  enum class Lane { tokens, cpu, gpu };

  explicit Trace(const Path& path);

  void name_lane(Lane lane, std::string_view name);
  // Times are now_seconds(). `name` must be a constant that JSON needs no escapes for. `layer` may be SIZE_MAX.
  void add(Lane lane, std::string_view name, size_t layer, double start, double end) {
    spans_.push_back({lane, name, layer, start, end});
  }
  void time(Lane lane, std::string_view name, size_t layer, FunctionRef<void()> work);
  // Call it between batches, where writing disturbs no span.
  void flush_if_full();
  void publish();

 private:
  struct Span {
    Lane lane;
    std::string_view name;
    size_t layer;
    double start;
    double end;
  };
  void flush();

  PendingFile file_;
  double origin_;
  std::vector<Span> spans_;
};

// Adds a span for each batch, and for each step if the CPU runs alone. A SplitBackend adds its own steps.
class TracedBackend final : public Backend {
 public:
  TracedBackend(Backend& inner, Trace& trace) : inner_(inner), trace_(trace) {}

  KvCache& cache() const override { return inner_.cache(); }
  size_t max_batch() const override { return inner_.max_batch(); }
  bool streams_weights() const override { return inner_.streams_weights(); }
  Traffic traffic() const override { return inner_.traffic(); }
  void run(const Batch& batch) override;
  size_t fork(size_t sequence, size_t source, size_t length) override { return inner_.fork(sequence, source, length); }

 private:
  Backend& inner_;
  Trace& trace_;
};

}  // namespace hotrow
