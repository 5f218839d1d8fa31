#include "scheduler/packing/gradient/latent_gradient.h"

#include <algorithm>

#include "cpu/attention.h"
#include "cpu/products/dense.h"

namespace hotrow {
namespace {

// Here a key is a latent and then its part for RoPE, and so is a head's query after key_up.
class LatentPass {
 public:
  LatentPass(cpu::Team& team, const Model& model, const MixerRecord& record)
      : team_(team),
        model_(model),
        record_(record),
        spec_(model.config.specs[record.layer].latent_attention()),
        matrices_(model.layers[record.layer].latent),
        heads_(spec_.cached.heads),
        latent_size_(spec_.cached.latent_size),
        rope_size_(spec_.cached.head_size),
        angles_(record.tokens, model.config.angle_count()),
        keys_(record.tokens, size()),
        queries_(record.tokens, heads_ * size()),
        at_keys_(record.tokens, heads_ * size()),
        at_queries_(record.tokens, heads_ * size()) {}

  void take_back(RowsView at_outputs, RowsView at_inputs) {
    run_forwards();
    back_through_heads(at_outputs);
    back_through_queries(at_inputs);
    back_through_keys(at_inputs);
  }

 private:
  size_t size() const { return latent_size_ + rope_size_; }

  void multiply(const DenseMatrix& weights, RowsView from, RowsView to) const {
    std::vector<MatrixUse> uses(record_.tokens);
    for (size_t t = 0; t < record_.tokens; ++t) uses[t] = {from[t], to[t]};
    cpu::multiply_dense(team_, weights, uses);
  }

  void back_through(Vector norm, size_t first, RowsView at_inputs) const {
    const std::vector<float>& weight = model_.layers[record_.layer].vectors[norm];
    for (size_t t = 0; t < record_.tokens; ++t) {
      back_through_norm({weight.data(), nullptr, weight.size(), spec_.norm_epsilon}, record_.projected[t] + first,
                        at_inputs[t] + first);
    }
  }

  void run_forwards() {
    const Rows expanded(record_.tokens, spec_.queries());
    if (spec_.query_rank > 0) multiply(matrices_.query_up, record_.prepared, expanded);
    const RowsView given = spec_.query_rank > 0 ? expanded : record_.prepared, queries = queries_;
    for (size_t head = 0; head < heads_; ++head) {
      multiply(head_range(matrices_.key_up, head, heads_), given.from_column(head * spec_.query_size()),
               queries.from_column(head * size()));
    }
    for (size_t t = 0; t < record_.tokens; ++t) {
      model_.config.rope_angles(t, record_.long_rope, angles_[t]);
      std::copy_n(record_.prepared[t] + spec_.first_latent(), size(), keys_[t]);
      cpu::apply_rope(team_.kernels(), model_.config, spec_.cached, angles_[t], keys_[t] + latent_size_);
      for (size_t head = 0; head < heads_; ++head) {
        float* turning = queries[t] + head * size() + latent_size_;
        std::copy_n(given[t] + head * spec_.query_size() + spec_.key_size, rope_size_, turning);
        cpu::apply_rope(team_.kernels(), model_.config, spec_.cached, angles_[t], turning);
      }
    }
  }

  void back_through_heads(RowsView at_outputs) {
    const Rows at_mixes(record_.tokens, heads_ * size());
    const auto part = [&](RowsView rows, size_t head) { return rows.from_column(head * size()); };
    for (size_t head = 0; head < heads_; ++head) {
      cpu::add_transposed_product(team_, head_range(matrices_.value_up, head, heads_),
                                  at_outputs.from_column(head * spec_.value_size), record_.tokens,
                                  part(at_mixes, head));
    }
    team_.run(heads_, [&](size_t head, size_t /*thread*/) {
      HeadPass pass(team_.kernels(), model_, record_, size(), latent_size_);
      const HeadPass::Operand keys{keys_, part(at_keys_, head)};
      pass.set_keys_and_values(keys, keys);
      pass.take_back(head, {part(queries_, head), part(at_queries_, head)}, part(at_mixes, head));
    });
  }

  void back_through_queries(RowsView at_inputs) const {
    const Rows at_expanded(record_.tokens, spec_.queries());
    const RowsView at_given = spec_.query_rank > 0 ? at_expanded : at_inputs;
    for (size_t head = 0; head < heads_; ++head) {
      const RowsView from = RowsView(at_queries_).from_column(head * size()),
                     to = at_given.from_column(head * spec_.query_size());
      cpu::add_transposed_product(team_, head_range(matrices_.key_up, head, heads_), from, record_.tokens, to);
      for (size_t t = 0; t < record_.tokens; ++t) {
        std::copy_n(from[t] + latent_size_, rope_size_, to[t] + spec_.key_size);
        back_through_rope(team_.kernels(), model_.config, spec_.cached, angles_[t], to[t] + spec_.key_size);
      }
    }
    if (spec_.query_rank == 0) return;
    cpu::add_transposed_product(team_, matrices_.query_up, at_expanded, record_.tokens, at_inputs);
    back_through(Vector::query_rank_norm, 0, at_inputs);
  }

  void back_through_keys(RowsView at_inputs) const {
    for (size_t t = 0; t < record_.tokens; ++t) {
      for (size_t head = 0; head < heads_; ++head) {
        team_.kernels().add_scaled(at_inputs[t] + spec_.first_latent(), at_keys_[t] + head * size(), 1, size());
      }
      back_through_rope(team_.kernels(), model_.config, spec_.cached, angles_[t],
                        at_inputs[t] + spec_.first_rope_key());
    }
    back_through(Vector::latent_norm, spec_.first_latent(), at_inputs);
  }

  cpu::Team& team_;
  const Model& model_;
  const MixerRecord& record_;
  const LatentAttentionSpec& spec_;
  const LatentMatrices& matrices_;
  size_t heads_, latent_size_, rope_size_;
  Rows angles_;
  Rows keys_;     // [tokens, size]
  Rows queries_;  // [tokens, heads, size], like the two gradients
  Rows at_keys_, at_queries_;
};

}  // namespace

void back_through_latent_attention(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView at_outputs,
                                   RowsView at_inputs) {
  LatentPass(team, model, record).take_back(at_outputs, at_inputs);
}

}  // namespace hotrow
