#include "runtime/constraint/gbnf.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/constraint/gbnf_parser.h"

namespace hotrow {
namespace {

// A Grammar's rules must read a byte. So each is compiled without its empty text, and its callers may skip it instead.
class GbnfCompiler {
 public:
  GbnfCompiler(GrammarBuilder& builder, std::vector<gbnf::Rule> rules)
      : builder_(builder), rules_(std::move(rules)), may_be_empty_(rules_.size()), first_calls_(rules_.size()) {}

  void add(StateId from) {
    find_empty_rules();
    for (size_t rule = 0; rule < rules_.size(); ++rule) starts_.push_back(builder_.add_state());
    for (current_ = 0; current_ < rules_.size(); ++current_) {
      const Reach end = after(*rules_[current_].body, {.at_start = true, .later = builder_.add_state()});
      builder_.skip(end.later, Grammar::end);
    }
    refuse_left_recursion();
    if (!may_be_empty_.front() && !builder_.states_that_can_end()[starts_.front()])
      throw UsageError("no text satisfies the grammar", "look for recursion that cannot end");
    builder_.call(from, starts_.front(), Grammar::end);
    if (may_be_empty_.front()) builder_.skip(from, Grammar::end);
  }

 private:
  // Where a rule may be: still at its start, or in a state that it has read something to reach.
  struct Reach {
    bool at_start;
    StateId later;
  };

  bool may_be_empty(const gbnf::Node& node) {
    builder_.spend(1);
    const auto part_may = [&](const gbnf::Node& part) { return may_be_empty(part); };
    switch (node.kind) {
      case gbnf::Node::Kind::reference:
        return may_be_empty_[node.rule];
      case gbnf::Node::Kind::sequence:
        return std::ranges::all_of(node.parts, part_may);
      case gbnf::Node::Kind::choice:
        return std::ranges::any_of(node.parts, part_may);
      case gbnf::Node::Kind::repeat:
        return node.least == 0 || may_be_empty(node.parts.front());
      default:
        return false;
    }
  }

  // Backwards, since a rule is mostly named before those that it uses.
  void find_empty_rules() {
    for (bool found = true; found;) {
      found = false;
      for (size_t rule = rules_.size(); rule-- > 0;) {
        if (may_be_empty_[rule] || !may_be_empty(*rules_[rule].body)) continue;
        may_be_empty_[rule] = true;
        found = true;
      }
    }
  }

  StateId entry(Reach from) {
    if (!from.at_start) return from.later;
    const StateId both = builder_.add_state();
    builder_.skip(starts_[current_], both);
    builder_.skip(from.later, both);
    return both;
  }

  void join(Reach from, Reach& to) {
    to.at_start |= from.at_start;
    builder_.skip(from.later, to.later);
  }

  Reach after(const gbnf::Node& node, Reach from) {
    builder_.spend(1);
    if (node.kind == gbnf::Node::Kind::text) return {false, builder_.after_text(entry(from), node.text)};
    if (node.kind == gbnf::Node::Kind::sequence) {
      for (const gbnf::Node& part : node.parts) from = after(part, from);
      return from;
    }
    Reach to{false, builder_.add_state()};
    if (node.kind == gbnf::Node::Kind::characters) {
      const StateId start = entry(from);
      for (const auto& [low, high] : node.characters.ranges()) builder_.read_characters(start, low, high, to.later);
    } else if (node.kind == gbnf::Node::Kind::reference) {
      if (from.at_start) first_calls_[current_].push_back(node.rule);
      builder_.call(entry(from), starts_[node.rule], to.later);
      if (may_be_empty_[node.rule]) join(from, to);
    } else if (node.kind == gbnf::Node::Kind::choice) {
      for (const gbnf::Node& part : node.parts) join(after(part, from), to);
    } else {
      add_repeat(node, from, to);
    }
    return to;
  }

  void add_repeat(const gbnf::Node& node, Reach from, Reach& to) {
    const gbnf::Node& part = node.parts.front();
    for (uint32_t count = 0; count < node.least; ++count) from = after(part, from);
    join(from, to);
    if (node.most == gbnf::Node::unlimited) return builder_.skip(after(part, to).later, to.later);
    for (uint32_t count = node.least; count < node.most; ++count) {
      from = after(part, from);
      join(from, to);
    }
  }

  // Takes away rules that no other starts with, until only circles are left.
  void refuse_left_recursion() const {
    std::vector<size_t> callers(rules_.size()), free;
    for (const std::vector<size_t>& calls : first_calls_) {
      for (const size_t rule : calls) ++callers[rule];
    }
    for (size_t rule = 0; rule < rules_.size(); ++rule) {
      if (callers[rule] == 0) free.push_back(rule);
    }
    for (size_t next = 0; next < free.size(); ++next) {
      for (const size_t rule : first_calls_[free[next]]) {
        if (--callers[rule] == 0) free.push_back(rule);
      }
    }
    if (free.size() == rules_.size()) return;
    const size_t rule = std::ranges::find_if(callers, [](size_t count) { return count > 0; }) - callers.begin();
    throw UsageError(fmt::format("the grammar has left recursion, at or before \"{:.60}\"", rules_[rule].name),
                     "write it as a repetition, with * or +");
  }

  GrammarBuilder& builder_;
  std::vector<gbnf::Rule> rules_;
  std::vector<bool> may_be_empty_;                // [rules]
  std::vector<std::vector<size_t>> first_calls_;  // [rules] those that it may call before it has read
  std::vector<StateId> starts_;                   // [rules]
  size_t current_ = 0;
};

}  // namespace

void add_gbnf(GrammarBuilder& builder, std::string_view text, const Tokenizer& tokenizer, StateId from) {
  builder.call_it("grammar");
  GbnfCompiler(builder, gbnf::parse(text, tokenizer, builder)).add(from);
}

std::shared_ptr<const Grammar> compile_gbnf(std::string_view text, const Tokenizer& tokenizer) {
  GrammarBuilder builder;
  const StateId start = builder.add_state();
  add_gbnf(builder, text, tokenizer, start);
  return builder.finish(start);
}

}  // namespace hotrow
