#pragma once

#include <array>
#include <map>

#include "runtime/constraint/grammar.h"

namespace hotrow {

// Follows every reading of a text through a grammar at once. Each set of readings that it meets gets a number and a
// row of successors, so that a step that was taken before is one lookup.
class Matcher {
 public:
  using Position = uint32_t;
  static constexpr Position dead = 0;
  static constexpr Position unknown = UINT32_MAX;  // finding it would take more than the allowance

  // Work is counted in tests of a byte against an edge. A million take about 5 ms.
  static constexpr size_t max_allowance = 12'000'000;

  explicit Matcher(std::shared_ptr<const Grammar> grammar);

  // The position after the text that the grammar says is written.
  Position start();
  Position next(Position from, uint8_t byte) {
    const Position known = successors_[from][byte];
    return known != unknown ? known : explore(from, byte);
  }
  bool can_end(Position position) const;

  size_t allowance() const { return allowance_; }
  void set_allowance(size_t work) { allowance_ = work; }

  bool is_crowded() const;
  // Forgets every position but `kept`, and returns its new number.
  Position forget_all_but(Position kept);

  // The same, and until widen() each step follows only a few readings and needs no allowance. Every reading can be
  // finished, so that rules out some valid texts but lets no invalid one through.
  Position narrow(Position kept);
  void widen() { is_narrow_ = false; }

 private:
  static constexpr uint32_t outermost = 0;

  // One reading. All that enter a rule at the same byte share a set of callers, so that nested alternatives do not
  // multiply.
  struct Item {
    StateId state;
    uint32_t count;
    uint32_t callers;                               // the items to resume when this rule ends
    auto operator<=>(const Item&) const = default;  // NOLINT(modernize-use-nullptr): misread by version 14
  };
  using Items = std::vector<Item>;

  // Gives equal sets equal numbers. The empty set is 0.
  class Numbering {
   public:
    Numbering() { number({}); }
    uint32_t number(Items items);
    const Items& operator[](uint32_t id) const { return *sets_[id]; }
    size_t size() const { return sets_.size(); }
    size_t items() const { return items_; }

   private:
    std::map<Items, uint32_t> ids_;
    std::vector<const Items*> sets_;
    size_t items_ = 0;
  };

  Position explore(Position from, uint8_t byte);
  // Follows all that reads no byte.
  Position settle(Items pending);
  Position position_of(Items items);
  Position restart_from(Items items);
  // Returns whether the allowance covers it.
  bool spend(size_t work);

  std::shared_ptr<const Grammar> grammar_;
  Numbering callers_, positions_;
  std::vector<std::array<Position, 256>> successors_;  // [position][byte]
  size_t allowance_ = 0;
  size_t kept_items_ = 0;  // by the last restart
  bool is_narrow_ = false;
};

}  // namespace hotrow
