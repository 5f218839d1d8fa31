#include "scheduler/store/pack_check.h"

#include <algorithm>

#include "runtime/base/units.h"
#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

// Opening a matrix reads its header and its lists of inputs. For the usual widths, they lie within this.
constexpr size_t matrix_head_bytes = 32 * KiB;

// LAYER/PRODUCT/EXPERT, of a product that has a second expert.
bool is_expert_section(const Container& pack, std::string_view name) {
  const size_t first = name.find('/'), last = name.rfind('/');
  if (first == last) return false;
  const std::string_view product = name.substr(first + 1, last - first - 1);
  const FfnTensors& experts = tensor_registry().experts;
  return (product == experts.gate_up.name || product == experts.down.name) &&
         pack.sections().contains(std::string(name.substr(0, last)) + "/1");
}

}  // namespace

void check_pack(const Container& pack, const ModelRequest& request, size_t threads) {
  const auto is_expert = [&](std::string_view name) { return is_expert_section(pack, name); };
  if (pack.file()->bytes().size() <= request.available_memory ||
      std::ranges::none_of(pack.sections(), [&](const auto& entry) { return is_expert(entry.first); })) {
    return pack.verify(threads, request.keep_pages);
  }
  pack.file()->avoid_huge_pages();
  std::vector<Bytes> heads;
  for (const auto& [name, content] : pack.sections()) {
    if (is_expert(name)) heads.push_back(content.first(std::min(content.size(), matrix_head_bytes)));
  }
#pragma omp parallel for schedule(dynamic, 64) num_threads(threads)
  for (const Bytes head : heads) request_pages(head);
  pack.verify_except(is_expert, threads, request.keep_pages);
}

}  // namespace hotrow
