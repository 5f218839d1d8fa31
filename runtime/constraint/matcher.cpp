#include "runtime/constraint/matcher.h"

#include <algorithm>
#include <set>

namespace hotrow {
namespace {

using Edge = Grammar::Edge;

constexpr size_t crowd_of_positions = 4096;  // each has 1 KiB of successors
constexpr size_t crowd_of_items = 250'000;
constexpr size_t narrow_readings = 64;
constexpr size_t visit_work = 8, position_work = 128;

}  // namespace

uint32_t Matcher::Numbering::number(Items items) {
  std::sort(items.begin(), items.end());
  items.erase(std::unique(items.begin(), items.end()), items.end());
  const auto [entry, is_new] = ids_.emplace(std::move(items), sets_.size());
  if (is_new) {
    sets_.push_back(&entry->first);
    items_ += entry->first.size();
  }
  return entry->second;
}

Matcher::Matcher(std::shared_ptr<const Grammar> grammar) : grammar_(std::move(grammar)), successors_(1) {}

Matcher::Position Matcher::start() {
  allowance_ = SIZE_MAX;  // the grammar's size bounds this step
  Position position = settle({{grammar_->start, 0, outermost}});
  allowance_ = max_allowance;
  for (const char byte : grammar_->written) {
    if (is_crowded()) position = forget_all_but(position);
    position = next(position, byte);
    if (position == unknown) break;
  }
  return position;
}

bool Matcher::can_end(Position position) const {
  return position != dead && positions_[position].front().state == Grammar::end;
}

bool Matcher::is_crowded() const {
  return positions_.size() > crowd_of_positions ||
         positions_.items() + callers_.items() > 2 * kept_items_ + crowd_of_items;
}

Matcher::Position Matcher::forget_all_but(Position kept) { return restart_from(positions_[kept]); }

Matcher::Position Matcher::narrow(Position kept) {
  is_narrow_ = true;
  Items items = positions_[kept];
  items.resize(std::min(items.size(), narrow_readings));
  return restart_from(std::move(items));
}

// A set of callers refers only to sets with lower numbers.
Matcher::Position Matcher::restart_from(Items items) {
  std::vector<bool> is_used(callers_.size());
  for (const Item& item : items) is_used[item.callers] = true;
  for (size_t id = callers_.size() - 1; id > outermost; --id) {
    if (!is_used[id]) continue;
    for (const Item& item : callers_[id]) is_used[item.callers] = true;
  }
  Numbering kept;
  std::vector<uint32_t> new_ids(callers_.size());
  const auto renumbered = [&](Items list) {
    for (Item& item : list) item.callers = new_ids[item.callers];
    return list;
  };
  for (size_t id = outermost + 1; id < callers_.size(); ++id) {
    if (is_used[id]) new_ids[id] = kept.number(renumbered(callers_[id]));
  }
  callers_ = std::move(kept);
  positions_ = {};
  successors_.resize(1);
  kept_items_ = callers_.items() + items.size();
  return position_of(renumbered(std::move(items)));
}

// Also settles the bytes around `byte` that no edge tells from it.
Matcher::Position Matcher::explore(Position from, uint8_t byte) {
  Items moved;
  int low = 0, high = UINT8_MAX;
  for (const Item& item : positions_[from]) {
    if (!spend(grammar_->edges[item.state].size())) return unknown;
    for (const Edge& edge : grammar_->edges[item.state]) {
      if (edge.kind != Edge::Kind::read) continue;
      if (byte < edge.low) {
        high = std::min(high, edge.low - 1);
      } else if (byte > edge.high) {
        low = std::max(low, edge.high + 1);
      } else {
        low = std::max<int>(low, edge.low);
        high = std::min<int>(high, edge.high);
        moved.push_back({edge.to, item.count, item.callers});
      }
    }
  }
  const Position to = settle(std::move(moved));
  std::fill(successors_[from].begin() + low, successors_[from].begin() + high + 1, to);
  return to;
}

Matcher::Position Matcher::settle(Items pending) {
  std::set<Item> seen;
  Items settled;
  std::map<StateId, Items> calls;  // by rule
  size_t visits = 0;               // since rules were last entered
  while (!pending.empty()) {
    const Item item = pending.back();
    pending.pop_back();
    if (!spend(visit_work + grammar_->edges[item.state].size())) return unknown;
    ++visits;
    if (seen.insert(item).second) {
      bool waits = item.state == Grammar::end && item.callers == outermost;
      if (item.state == Grammar::end) {
        pending.insert(pending.end(), callers_[item.callers].begin(), callers_[item.callers].end());
      }
      for (const Edge& edge : grammar_->edges[item.state]) {
        waits |= edge.kind == Edge::Kind::read;
        if (edge.kind == Edge::Kind::read || (edge.limit > 0 && item.count >= edge.limit)) continue;
        Items& list = edge.kind == Edge::Kind::call ? calls[edge.rule] : pending;
        list.push_back({edge.to, item.count + (edge.limit > 0 ? 1 : 0), item.callers});
      }
      if (waits) settled.push_back(item);
    }
    const bool has_reading = !settled.empty() || !calls.empty();
    if (is_narrow_ && visits >= narrow_readings && has_reading) pending.clear();
    if (!pending.empty()) continue;
    for (auto& [rule, callers] : calls) {
      if (!spend(visit_work * callers.size())) return unknown;
      pending.push_back({rule, 0, callers_.number(std::move(callers))});
    }
    calls.clear();
    visits = 0;
  }
  return position_of(std::move(settled));
}

Matcher::Position Matcher::position_of(Items items) {
  const Position position = positions_.number(std::move(items));
  if (position < successors_.size()) return position;
  successors_.emplace_back().fill(unknown);
  spend(position_work);
  return position;
}

bool Matcher::spend(size_t work) {
  const bool is_covered = work <= allowance_;
  allowance_ -= std::min(work, allowance_);
  return is_covered || is_narrow_;
}

}  // namespace hotrow
