#pragma once

#include "cpu/kernels/kernels.h"

// The Viterbi search for the codes of runtime/weights/codes.h. It is written over W::I, a vector with an int16 for each
// of several rings, and every ISA gives the same result. As in vector_common.h, it calls no inline library function.
namespace hotrow::cpu {
namespace {

template <class W, codes::Code Code>
class RingSearch {
 public:
  // Takes the rings from `first` on that fit a vector.
  RingSearch(Rings& targets, Rings& nibbles, size_t first) : targets_(targets), nibbles_(nibbles), first_(first) {}

  void run() {
    constexpr uint32_t reach = seam_reach(Code);
    for (I& cost : costs_[0].of) cost = constant(0);
    const auto around = [](uint32_t i) { return (steps - reach + i) % steps; };
    for (uint32_t i = 0; i < 2 * reach; ++i) extend_paths(around(i), costs_[i], costs_[i + 1]);
    I nibble = cheapest(costs_[2 * reach]);
    for (uint32_t i = 2 * reach; i-- > reach;) nibble = nibble_before(around(i), costs_[i], nibble);

    for (int last = 0; last < states; ++last) {
      const I differs = W::min_words(W::multiply_words(minus(nibble, last), minus(nibble, last)), constant(1));
      costs_[0].of[last] = W::multiply_words(differs, constant(INT16_MAX));
    }
    for (uint32_t step = 0; step + 1 < steps; ++step) extend_paths(step, costs_[step], costs_[step + 1]);
    const I last = nibble;
    for (uint32_t step = steps; step-- > 0;) {
      const I before = step > 0 ? nibble_before(step, costs_[step], nibble) : last;
      W::store_ints(&nibbles_.at[step][first_], nibble, W::lanes);
      for (uint32_t place = first_place(step); place < first_place(step + 1); ++place) {
        const I rest = less_entry(less_entry(target(place), own(place), nibble), earlier(place), before);
        W::store_ints(&targets_.at[place][first_], rest, W::lanes);
      }
      nibble = before;
    }
  }

 private:
  using I = typename W::I;
  static constexpr int states = 16;
  static constexpr uint32_t bits = codes::bits_of(Code), steps = 8 * bits;

  // For each nibble, the squared error of the best path that ends in it, in 16ths, less that of the best of all.
  struct PathCosts {
    I of[states];
  };

  static I constant(int value) { return W::broadcast_word(static_cast<uint32_t>(value)); }
  static I minus(I values, int value) { return W::subtract_words(values, constant(value)); }
  static constexpr uint32_t first_place(uint32_t step) { return (4 * step + bits - 1) / bits; }
  static constexpr const int8_t* own(uint32_t place) {
    return codes::codebooks[Code].own[codes::table_of(bits, place)];
  }
  static constexpr const int8_t* earlier(uint32_t place) {
    return codes::codebooks[Code].before[codes::table_of(bits, place)];
  }
  I target(uint32_t place) const { return W::load_ints(&targets_.at[place][first_], W::lanes); }

  // The product drops each word's high byte.
  static I less_entry(I values, const int8_t* table, I nibbles) {
    return W::subtract_words(values,
                             W::multiply_words(W::look_up(W::byte_table(table), nibbles), constant(steps_per_level)));
  }

  // Saturates at 32 levels, which is further than any good path strays.
  static I squared_error(I values, int level) {
    const I error = minus(values, level * steps_per_level), doubled = W::add_words(error, error);
    return W::multiply_signed_words_high(doubled, doubled);
  }

  // For a step whose weights are like the `Weights` from place `First`.
  template <uint32_t First, uint32_t Weights>
  void extend_paths_like(uint32_t place, const PathCosts& before, PathCosts& after) const {
    constexpr int greatest = codes::greatest_level;
    I errors[Weights][2 * greatest + 1];
    for (uint32_t w = 0; w < Weights; ++w) {
      const I values = target(place + w);
#pragma GCC unroll 64
      for (int level = -greatest; level <= greatest; ++level)
        errors[w][level + greatest] = squared_error(values, level);
    }
    const PathCosts from = before;  // in registers
    I least = constant(INT16_MAX);
    for (int nibble = 0; nibble < states; ++nibble) {
      const I* first = errors[0] + greatest + own(First)[nibble];
      const I* last = errors[Weights - 1] + greatest + own(First + Weights - 1)[nibble];
      I best[2] = {constant(INT16_MAX), constant(INT16_MAX)};  // two, to halve the chain of dependencies
#pragma GCC unroll 16
      for (int state = 0; state < states; ++state) {
        I cost = W::add_words(from.of[state], first[earlier(First)[state]]);
        if constexpr (Weights > 1) cost = W::add_words(cost, last[earlier(First + 1)[state]]);
        best[state % 2] = W::min_words(best[state % 2], cost);
      }
      after.of[nibble] = W::min_words(best[0], best[1]);
      least = W::min_words(least, after.of[nibble]);
    }
#pragma GCC unroll 16
    for (I& cost : after.of) cost = W::subtract_words(cost, least);
  }

  void extend_paths(uint32_t step, const PathCosts& before, PathCosts& after) const {
    const uint32_t place = first_place(step);
    if constexpr (bits == 3) {
      if (step % 3 == 1) return extend_paths_like<2, 1>(place, before, after);
      if (step % 3 == 2) return extend_paths_like<3, 1>(place, before, after);
    }
    extend_paths_like<0, first_place(1)>(place, before, after);
  }

  // The first nibble with the least cost.
  static I cheapest(const PathCosts& costs) {
    I least = costs.of[0], found = constant(states);
#pragma GCC unroll 16
    for (const I& cost : costs.of) least = W::min_words(least, cost);
#pragma GCC unroll 16
    for (int nibble = 0; nibble < states; ++nibble) {
      const I costlier = W::min_words(W::subtract_words(costs.of[nibble], least), constant(1));
      found = W::min_words(found, W::add_words(W::multiply_words(costlier, constant(states)), constant(nibble)));
    }
    return found;
  }

  // On the best path to `nibble`. Finding it again is cheaper than noting it for all 16.
  I nibble_before(uint32_t step, const PathCosts& before, I nibble) const {
    PathCosts costs = before;
    for (uint32_t place = first_place(step); place < first_place(step + 1); ++place) {
      const I rest = less_entry(target(place), own(place), nibble);
#pragma GCC unroll 16
      for (int state = 0; state < states; ++state)
        costs.of[state] = W::add_words(costs.of[state], squared_error(rest, earlier(place)[state]));
    }
    return cheapest(costs);
  }

  Rings& targets_;
  Rings& nibbles_;
  size_t first_;
  PathCosts costs_[codes::ring + 1];
};

template <class W, codes::Code Code = codes::fine2>
void search_rings(codes::Code code, Rings& targets, Rings& nibbles) {
  if constexpr (Code > 0) {
    if (code != Code) return search_rings<W, static_cast<codes::Code>(Code - 1)>(code, targets, nibbles);
  }
  constexpr size_t rings_in_vector = sizeof(typename W::I) / 2;
  for (size_t first = 0; first < rings_at_once; first += rings_in_vector)
    RingSearch<W, Code>(targets, nibbles, first).run();
}

}  // namespace
}  // namespace hotrow::cpu
