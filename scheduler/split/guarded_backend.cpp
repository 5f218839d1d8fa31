#include "scheduler/split/guarded_backend.h"

#include <fmt/core.h>

#include "runtime/decoder/decoder.h"

namespace hotrow {

GuardedBackend::GuardedBackend(std::unique_ptr<gpu::Context> context, cpu::Team& team, const Model& model,
                               Placement placement, Recovery recovery, Reporter& reporter)
    : team_(team),
      model_(model),
      recovery_(recovery),
      reporter_(reporter),
      context_(std::move(context)),
      split_(std::make_unique<SplitBackend>(*context_, team, model, std::move(placement))) {
  history_.reserve(split_->context());
}

Traffic GuardedBackend::traffic() const { return split_ ? split_->traffic() : cpu_->traffic() - traffic_offset_; }

void GuardedBackend::run(const Batch& batch) {
  history_.resize(batch.position);
  try {
    current().run(batch);
  } catch (const gpu::DriverError& error) {
    recover(error);
    current().run(batch);
  }
  history_.insert(history_.end(), batch.tokens.begin(), batch.tokens.end());
}

void GuardedBackend::recover(const gpu::DriverError& error) {
  const std::string problem = fmt::format("the GPU failed at token {}: {}", history_.size(), error.what());
  if (!recovery_.allowed) {
    throw Error(problem, error.fix() + "; with --device auto and no --vram-budget, the CPU would finish the answer");
  }
  if (recovery_.host_bytes > recovery_.host_limit) {
    throw Error(fmt::format("{}; the CPU cannot take over, since the model needs {} and this process may use {}",
                            problem, format_bytes(recovery_.host_bytes), format_bytes(recovery_.host_limit)),
                error.fix());
  }
  reporter_.note(fmt::format("notice: {}; going on with the CPU alone\n  fix: {}", problem, error.fix()));
  const Traffic so_far = split_->traffic();
  cpu_ = std::make_unique<cpu::Device>(team_, model_, context(), max_batch());
  split_.reset();
  context_.reset();
  Decoder(model_.config, *cpu_).feed(history_, Reading::every_row, {});
  traffic_offset_ = cpu_->traffic() - so_far;
}

}  // namespace hotrow
