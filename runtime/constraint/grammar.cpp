#include "runtime/constraint/grammar.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

using Edge = Grammar::Edge;

constexpr size_t max_states = 500'000;  // a property takes about 20
constexpr size_t max_steps = 5'000'000;
constexpr auto size_fix = "use a smaller one: fewer alternatives, shorter patterns, lower minimum lengths";

}  // namespace

std::string marked_piece(const Tokenizer& tokenizer, Token token) {
  const std::string piece(tokenizer.piece(token));
  return tokenizer.is_control(token) ? control_start + piece + control_end : piece;
}

StateId GrammarBuilder::add_state() {
  if (grammar_.edges.size() == max_states) {
    throw UsageError(fmt::format("the {} is too large: it needs more than {} states", name_, max_states), size_fix);
  }
  grammar_.edges.emplace_back();
  return static_cast<StateId>(grammar_.edges.size() - 1);
}

void GrammarBuilder::spend(size_t steps) {
  steps_ += steps;
  if (steps_ <= max_steps) return;
  throw UsageError(fmt::format("the {} is too large: it needs more than {} steps to compile", name_, max_steps),
                   size_fix);
}

void GrammarBuilder::add_edge(StateId from, Edge edge) {
  spend(1);
  grammar_.edges[from].push_back(edge);
}

void GrammarBuilder::read(StateId from, uint8_t low, uint8_t high, StateId to) {
  if (std::vector<Edge>& edges = grammar_.edges[from]; !edges.empty()) {
    Edge& last = edges.back();
    if (last.kind == Edge::Kind::read && last.to == to && last.high + 1 == low) {
      last.high = high;
      return;
    }
  }
  add_edge(from, {.kind = Edge::Kind::read, .low = low, .high = high, .to = to});
}

// Splits the range until, in each part, every byte varies independently of the others.
void GrammarBuilder::read_characters(StateId from, char32_t low, char32_t high, StateId to) {
  const auto split_after = [&](char32_t code) {
    read_characters(from, low, code, to);
    read_characters(from, code + 1, high, to);
  };
  for (const char32_t longest : {0x7F, 0x7FF, 0xFFFF}) {
    if (low <= longest && high > longest) return split_after(longest);
  }
  for (const char32_t tail : {0x3F, 0xFFF, 0x3FFFF}) {
    if (high < 0x80 || (low | tail) == (high | tail)) break;
    if ((low & tail) != 0) return split_after(low | tail);
    if ((high & tail) != tail) return split_after((high & ~tail) - 1);
  }
  std::string first, last;
  append_character(first, low);
  append_character(last, high);
  for (size_t i = 0; i < first.size(); ++i) {
    const StateId next = i + 1 == first.size() ? to : add_state();
    read(from, first[i], last[i], next);
    from = next;
  }
}

void GrammarBuilder::skip(StateId from, StateId to, uint32_t limit) {
  add_edge(from, {.kind = Edge::Kind::skip, .to = to, .limit = limit});
}

void GrammarBuilder::call(StateId from, StateId rule, StateId to, uint32_t limit) {
  add_edge(from, {.kind = Edge::Kind::call, .to = to, .rule = rule, .limit = limit});
}

StateId GrammarBuilder::after_text(StateId from, std::string_view text) {
  for (const char byte : text) {
    const StateId to = add_state();
    read(from, byte, byte, to);
    from = to;
  }
  return from;
}

StateId GrammarBuilder::after_call(StateId from, StateId rule) {
  const StateId to = add_state();
  call(from, rule, to);
  return to;
}

StateId GrammarBuilder::after_optional(StateId from, std::string_view text) {
  const StateId to = add_state();
  skip(from, to);
  skip(after_text(from, text), to);
  return to;
}

// An edge leads to the end if its target does, and for a call its rule too. Other edges have `end` for a rule.
std::vector<bool> GrammarBuilder::states_that_can_end() const {
  struct Use {
    StateId from;
    const Edge* edge;
  };
  std::vector<std::vector<Use>> uses(grammar_.edges.size());
  for (StateId from = 0; from < uses.size(); ++from) {
    for (const Edge& edge : grammar_.edges[from]) {
      uses[edge.to].push_back({from, &edge});
      if (edge.kind == Edge::Kind::call) uses[edge.rule].push_back({from, &edge});
    }
  }
  std::vector<bool> can_end(uses.size());
  can_end[Grammar::end] = true;
  for (std::vector<StateId> found = {Grammar::end}; !found.empty();) {
    const StateId state = found.back();
    found.pop_back();
    for (const Use& use : uses[state]) {
      if (can_end[use.from] || !can_end[use.edge->to] || !can_end[use.edge->rule]) continue;
      can_end[use.from] = true;
      found.push_back(use.from);
    }
  }
  return can_end;
}

void GrammarBuilder::require_satisfiable(StateId rule, std::string_view what) const {
  if (states_that_can_end()[rule]) return;
  throw UsageError(fmt::format("no JSON value satisfies {}", what),
                   "look for bounds or types that contradict each other, and for recursion that cannot end");
}

std::shared_ptr<const Grammar> GrammarBuilder::finish(StateId start, std::string_view written) {
  const std::vector<bool> can_end = states_that_can_end();
  for (std::vector<Edge>& edges : grammar_.edges) {
    std::erase_if(edges, [&](const Edge& edge) { return !can_end[edge.to] || !can_end[edge.rule]; });
  }
  grammar_.start = start;
  grammar_.written = written;
  return std::make_shared<Grammar>(std::move(grammar_));
}

}  // namespace hotrow
