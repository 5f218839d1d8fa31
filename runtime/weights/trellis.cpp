#include "runtime/weights/trellis.h"

#include <emmintrin.h>

#include <cstring>

namespace hotrow {
namespace {

using Lanes = __m128i;  // one int16 for each ring
constexpr int states = 16;
constexpr int steps_per_level = 512;

// For each code, the squared error of the best path that ends in it, in 16ths, less that of the best of all.
struct PathCosts {
  Lanes of[states];
};

Lanes all_lanes_of(int value) { return _mm_set1_epi16(static_cast<int16_t>(value)); }

// Saturates at 32 levels, which is further than any good path strays.
Lanes squared_error(Lanes target, int level) {
  const Lanes error = _mm_subs_epi16(target, all_lanes_of(level * steps_per_level));
  const Lanes doubled = _mm_adds_epi16(error, error);
  return _mm_mulhi_epi16(doubled, doubled);
}

template <codes::Plane Plane>
void extend_paths(Lanes target, const PathCosts& before, PathCosts& after) {
  Lanes errors[2 * codes::greatest_level + 1];
#pragma GCC unroll 64
  for (int level = -codes::greatest_level; level <= codes::greatest_level; ++level) {
    errors[level + codes::greatest_level] = squared_error(target, level);
  }
  Lanes least = all_lanes_of(INT16_MAX);
  for (int code = 0; code < states; ++code) {
    const Lanes* error = errors + codes::greatest_level + codes::bases[Plane][code];
    Lanes best[2] = {all_lanes_of(INT16_MAX), all_lanes_of(INT16_MAX)};  // two, to halve the chain of dependencies
#pragma GCC unroll 16
    for (int earlier = 0; earlier < states; ++earlier) {
      best[earlier % 2] = _mm_min_epi16(best[earlier % 2], _mm_adds_epi16(before.of[earlier], error[earlier]));
    }
    after.of[code] = _mm_min_epi16(best[0], best[1]);
    least = _mm_min_epi16(least, after.of[code]);
  }
#pragma GCC unroll 16
  for (Lanes& cost : after.of) cost = _mm_subs_epi16(cost, least);
}

template <class Cost>
Lanes cheapest_code(Cost cost_of) {
  Lanes least = all_lanes_of(INT16_MAX), cheapest = all_lanes_of(0);
#pragma GCC unroll 16
  for (int code = 0; code < states; ++code) {
    const Lanes cost = cost_of(code);
    cheapest = _mm_max_epi16(cheapest, _mm_and_si128(_mm_cmplt_epi16(cost, least), all_lanes_of(code)));
    least = _mm_min_epi16(least, cost);
  }
  return cheapest;
}

// The code before `code` on its best path. Finding it again is cheaper than noting it for all 16.
Lanes earlier_code(codes::Plane plane, Lanes target, const PathCosts& before, Lanes code) {
  int16_t values[rings_at_once];
  std::memcpy(values, &code, sizeof code);
  for (int16_t& value : values) value = static_cast<int16_t>(codes::bases[plane][value] * steps_per_level);
  const Lanes rest = _mm_subs_epi16(
      target, _mm_setr_epi16(values[0], values[1], values[2], values[3], values[4], values[5], values[6], values[7]));
  return cheapest_code([&](int earlier) { return _mm_adds_epi16(before.of[earlier], squared_error(rest, earlier)); });
}

Lanes to_steps(const std::array<float, rings_at_once>& levels) {
  constexpr float reach = 1.5F * codes::greatest_level;
  const auto four = [&](size_t first) {
    const __m128 clamped =
        _mm_min_ps(_mm_max_ps(_mm_loadu_ps(&levels[first]), _mm_set1_ps(-reach)), _mm_set1_ps(reach));
    return _mm_cvtps_epi32(_mm_mul_ps(clamped, _mm_set1_ps(steps_per_level)));
  };
  return _mm_packs_epi32(four(0), four(4));
}

// A ring has no start. So a first search, `reach` places either side of the seam, fixes the last code, and a second
// goes round from there.
template <codes::Plane Plane>
Rings<int16_t> search_from_seam(const Rings<float>& levels, size_t reach) {
  Lanes targets[ring_size];
  for (size_t place = 0; place < ring_size; ++place) targets[place] = to_steps(levels[place]);
  PathCosts costs[ring_size + 1];
  costs[0] = {};
  const auto around = [&](size_t i) { return targets[(ring_size - reach + i) % ring_size]; };
  for (size_t i = 0; i < 2 * reach; ++i) extend_paths<Plane>(around(i), costs[i], costs[i + 1]);
  Lanes code = cheapest_code([&](int last) { return costs[2 * reach].of[last]; });
  for (size_t i = 2 * reach; i-- > reach;) code = earlier_code(Plane, around(i), costs[i], code);

  for (int last = 0; last < states; ++last) {
    costs[0].of[last] = _mm_andnot_si128(_mm_cmpeq_epi16(code, all_lanes_of(last)), all_lanes_of(INT16_MAX));
  }
  for (size_t place = 0; place + 1 < ring_size; ++place)
    extend_paths<Plane>(targets[place], costs[place], costs[place + 1]);
  Rings<int16_t> found;
  for (size_t place = ring_size; place-- > 0;) {
    std::memcpy(found[place].data(), &code, sizeof code);
    if (place > 0) code = earlier_code(Plane, targets[place], costs[place], code);
  }
  return found;
}

}  // namespace

// A reach of 4 leaves 4% more error than the whole ring, and 12 under 1%. The fine plane's error hardly counts.
Rings<int16_t> search_rings(codes::Plane plane, const Rings<float>& targets) {
  return plane == codes::coarse ? search_from_seam<codes::coarse>(targets, 12)
                                : search_from_seam<codes::fine>(targets, 4);
}

}  // namespace hotrow
