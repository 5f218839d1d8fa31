#include "scheduler/split/guarded_backend.h"

#include <fmt/core.h>

#include "runtime/decoder/decoder.h"

namespace hotrow {

GuardedBackend::GuardedBackend(std::unique_ptr<gpu::Context> context, cpu::Team& team, const Model& model,
                               Placement placement, gpu::PrefillPath prefill, Recovery recovery, Reporter& reporter)
    : team_(team),
      model_(model),
      recovery_(recovery),
      reporter_(reporter),
      context_(std::move(context)),
      split_(std::make_unique<SplitBackend>(*context_, team, model, std::move(placement), std::move(prefill))) {}

Traffic GuardedBackend::traffic() const { return split_ ? split_->traffic() : cpu_->traffic() - traffic_offset_; }

void GuardedBackend::run(const Batch& batch) {
  try {
    current().run(batch);
  } catch (const gpu::DriverError& error) {
    recover(error, batch);
    batch.for_each_part(max_batch(), model_.config.vocabulary, [&](const Batch& part) { cpu_->run(part); });
  }
}

// Each sequence is computed again by itself, so the new pool has room for them without shared pages.
void GuardedBackend::rebuild_on_cpu(const Batch& batch) {
  const KvCache& lost = split_->cache();
  Capacity capacity = lost.layout().capacity;
  std::vector<size_t> lengths;  // before the batch
  size_t held = 0;
  for (size_t index = 0; index < capacity.sequences; ++index) {
    lengths.push_back(lost.sequence(index).size());
    held += round_up(lengths.back(), page_tokens);
  }
  for (size_t token = batch.tokens.size(); token-- > 0;) {
    lengths[batch.place(token).sequence] = batch.place(token).position;
  }
  capacity.pool_tokens += held;
  cpu_ = std::make_unique<cpu::Device>(team_, model_, capacity, split_->placement().max_batch);
  for (size_t index = 0; index < capacity.sequences; ++index) {
    const SequenceState& state = lost.sequence(index);
    Decoder decoder(model_.config, *cpu_, index);
    if (state.has_long_rope()) decoder.state().expect(SIZE_MAX);
    for (const size_t length : state.checkpoints()) decoder.state().checkpoint(length);
    decoder.state().begin_draft(state.draft_start());
    decoder.feed(state.tokens().first(lengths[index]), Reading::every_row, {});
  }
}

void GuardedBackend::recover(const gpu::DriverError& error, const Batch& batch) {
  const std::string problem = fmt::format("the GPU failed at token {}: {}", batch.place(0).position, error.what());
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
  rebuild_on_cpu(batch);
  split_.reset();
  context_.reset();
  traffic_offset_ = cpu_->traffic() - so_far;
}

}  // namespace hotrow
