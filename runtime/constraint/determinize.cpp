#include "runtime/constraint/determinize.h"

#include <algorithm>
#include <map>

namespace hotrow {
namespace {

class SubsetConstruction {
 public:
  SubsetConstruction(const Language& language, std::span<const StateCopy> copies, size_t max_steps,
                     GrammarBuilder& budget)
      : language_(language), copies_(copies), max_steps_(max_steps), budget_(budget) {}

  std::optional<Language> run() {
    unbuilt_.emplace_back(states_.emplace(closure({Language::start}), Language::start).first);
    while (!unbuilt_.empty() && has_steps()) {
      const auto& [subset, state] = *unbuilt_.back();
      unbuilt_.pop_back();
      add_edges(subset, state);
    }
    constexpr size_t steps_in_a_builders = 4;
    budget_.spend(steps_ / steps_in_a_builders);
    return has_steps() ? std::optional(std::move(result_)) : std::nullopt;
  }

 private:
  using Subset = std::vector<StateId>;
  using Ranges = std::vector<CharacterSet::Range>;

  bool has_steps() const { return steps_ <= max_steps_; }

  // For two copies of one state: whether `a` accepts all that `b` does.
  bool covers(StateId a, StateId b) const {
    return std::equal(copies_[a].ranks.begin(), copies_[a].ranks.end(), copies_[b].ranks.begin(), std::less_equal());
  }

  // The states that `pending` reaches without reading, and that read or end; sorted.
  Subset closure(Subset pending) {
    std::map<StateId, Subset> reached;  // by original
    while (!pending.empty() && has_steps()) {
      const StateId state = pending.back();
      pending.pop_back();
      Subset& others = reached[copies_[state].original];
      steps_ += 1 + others.size();
      if (std::any_of(others.begin(), others.end(), [&](StateId other) { return covers(other, state); })) continue;
      std::erase_if(others, [&](StateId other) { return covers(state, other); });
      others.push_back(state);
      for (const Language::Edge& edge : language_.edges[state]) {
        if (!edge.reads) pending.push_back(edge.to);
      }
    }
    const auto reads = [](const Language::Edge& edge) { return edge.reads.has_value(); };
    Subset subset;
    for (const auto& [original, states] : reached) {
      for (const StateId state : states) {
        const std::vector<Language::Edge>& edges = language_.edges[state];
        if (state == Language::end || std::any_of(edges.begin(), edges.end(), reads)) subset.push_back(state);
      }
    }
    std::sort(subset.begin(), subset.end());
    return subset;
  }

  // The characters that lead from `subset` to each set of states.
  std::map<Subset, Ranges> moves(const Subset& subset) {
    std::vector<std::pair<CharacterSet::Range, StateId>> reads;
    std::map<char32_t, Subset> targets;  // of the characters from this one up to the next key
    for (const StateId state : subset) {
      for (const Language::Edge& edge : language_.edges[state]) {
        if (!edge.reads) continue;
        for (const CharacterSet::Range& range : edge.reads->ranges()) {
          reads.emplace_back(range, edge.to);
          targets.try_emplace(range.first);
          targets.try_emplace(range.second + 1);
        }
      }
    }
    for (const auto& [range, to] : reads) {
      for (auto run = targets.find(range.first); run->first <= range.second && has_steps(); ++run) {
        run->second.push_back(to);
        ++steps_;
      }
    }
    std::map<Subset, Ranges> found;
    for (auto run = targets.begin(); run != targets.end(); ++run) {
      if (!run->second.empty()) found[run->second].emplace_back(run->first, std::next(run)->first - 1);
    }
    return found;
  }

  void add_edges(const Subset& subset, StateId from) {
    std::map<StateId, Ranges> edges;
    for (const auto& [targets, ranges] : moves(subset)) {
      const auto [entry, is_new] = states_.emplace(closure(targets), Language::start);
      if (is_new) {
        entry->second = result_.add_state(budget_);
        unbuilt_.emplace_back(entry);
      }
      Ranges& all = edges[entry->second];
      all.insert(all.end(), ranges.begin(), ranges.end());
    }
    for (auto& [to, ranges] : edges) result_.edges[from].push_back({CharacterSet(std::move(ranges)), to});
    if (std::binary_search(subset.begin(), subset.end(), Language::end)) {
      result_.edges[from].push_back({std::nullopt, Language::end});
    }
  }

  const Language& language_;
  std::span<const StateCopy> copies_;
  size_t max_steps_, steps_ = 0;
  GrammarBuilder& budget_;
  Language result_;
  std::map<Subset, StateId> states_;
  std::vector<std::map<Subset, StateId>::const_iterator> unbuilt_;
};

}  // namespace

std::optional<Language> determinize(const Language& language, std::span<const StateCopy> copies, size_t max_steps,
                                    GrammarBuilder& budget) {
  return SubsetConstruction(language, copies, max_steps, budget).run();
}

}  // namespace hotrow
