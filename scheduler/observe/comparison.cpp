#include "scheduler/observe/comparison.h"

#include <algorithm>
#include <vector>

namespace hotrow {

Comparison& Comparison::operator+=(const Comparison& other) {
  tokens += other.tokens;
  kl += other.kl;
  same_best += other.same_best;
  return *this;
}

Comparison compare_logits(cpu::Team& team, std::span<const float> reference, std::span<const float> actual,
                          size_t vocabulary) {
  const cpu::Kernels& kernels = team.kernels();
  std::vector<Comparison> each(reference.size() / vocabulary);
  team.run(each.size(), [&](size_t token, size_t /*thread*/) {
    const float *p = &reference[token * vocabulary], *q = &actual[token * vocabulary];
    const float kl =
        kernels.divergence(p, kernels.log_total(p, vocabulary), q, kernels.log_total(q, vocabulary), vocabulary);
    const bool same = std::max_element(p, p + vocabulary) - p == std::max_element(q, q + vocabulary) - q;
    each[token] = {1, kl, static_cast<size_t>(same)};
  });
  Comparison total;
  for (const Comparison& one : each) total += one;
  return total;
}

double median_kl(cpu::Team& team, std::span<const float> reference, std::span<const float> actual, size_t vocabulary) {
  std::vector<double> each;
  for (size_t at = 0; at < reference.size(); at += vocabulary)
    each.push_back(
        compare_logits(team, reference.subspan(at, vocabulary), actual.subspan(at, vocabulary), vocabulary).kl);
  std::ranges::sort(each);
  return each[each.size() / 2];
}

}  // namespace hotrow
