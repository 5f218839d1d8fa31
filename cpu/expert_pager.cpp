#include "cpu/expert_pager.h"

#include <algorithm>

#include "runtime/formats/container.h"

namespace hotrow::cpu {
namespace {

template <class Action>
void for_each_extent(const Matrix& matrix, Action action) {
  if (const auto* packed = std::get_if<PackedMatrix>(&matrix)) return action(packed->arrays());
  for (const SourceMatrix::Part& part : std::get<SourceMatrix>(matrix).parts) {
    action({part.weights.data, bytes_in(part.weights)});
  }
}

bool is_in_memory(const Matrix& matrix) {
  bool all = true;
  for_each_extent(matrix, [&](Bytes extent) { all = all && are_pages_cached(extent); });
  return all;
}

}  // namespace

ExpertPager::ExpertPager(Team& team, const Model& model)
    : team_(team), model_(model), in_memory_(model.config.most_experts()) {
  ready_.reserve(in_memory_.size());
  missed_.reserve(in_memory_.size());
}

// An expert's `down` is requested with its `gate_up`, and arrives while that is computed. Those that seem to be in
// memory are requested too: the system says so of every page of a file that this user cannot write.
void ExpertPager::request(const ProductSpec& product, std::span<const Product> experts) {
  const Matrix* first = model_.matrices(product).data();
  const std::vector<Matrix>& downs = model_.matrices(model_.config.specs[product.layer].down());
  team_.run(experts.size(), [&](size_t index, size_t /*thread*/) {
    in_memory_[index] = is_in_memory(*experts[index].matrix) ? 1 : 0;
    if (product.to == Port::neurons) for_each_extent(*experts[index].matrix, request_pages);
  });
  if (product.to != Port::neurons) return;
  team_.run(experts.size(), [&](size_t index, size_t /*thread*/) {
    for_each_extent(downs[experts[index].matrix - first], request_pages);
  });
}

void ExpertPager::await(std::span<const Product> experts) const {
  team_.run(experts.size(),
            [&](size_t index, size_t /*thread*/) { for_each_extent(*experts[index].matrix, map_pages); });
}

void ExpertPager::check(std::span<const Product> experts) const {
  const Container* pack = model_.container.get();
  if (pack == nullptr || pack->is_verified()) return;
  std::atomic<bool> sound = true;
  team_.run(experts.size(), [&](size_t index, size_t /*thread*/) {
    if (!pack->is_sound(experts[index].packed().arrays())) sound = false;
  });
  if (sound) return;
  for (const Product& expert : experts) pack->require_sound(expert.packed().arrays());
}

uint64_t ExpertPager::multiply(const ProductSpec& product, std::span<const Product> experts, Compute compute) {
  if (!model_.pages_experts) {
    check(experts);
    return compute(experts);
  }
  request(product, experts);
  ready_.clear();
  missed_.clear();
  for (size_t index = 0; index < experts.size(); ++index) {
    std::vector<Product>& list = in_memory_[index] != 0 ? ready_ : missed_;
    list.push_back(experts[index]);
    list.back().together = experts.size();
  }
  uint64_t bytes = 0;
  if (!ready_.empty()) {
    check(ready_);
    bytes += compute(ready_);
  }
  if (missed_.empty()) return bytes;
  await(missed_);
  check(missed_);
  return bytes + compute(missed_);
}

}  // namespace hotrow::cpu
