#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

using StateId = uint32_t;

// Automata over bytes that may call one another. A rule is named by its first state, and every rule ends at `end`.
// A called rule reads at least one byte, and none calls itself before it has. Every state can reach the end.
struct Grammar {
  static constexpr StateId end = 0;

  struct Edge {
    enum class Kind : uint8_t { read, skip, call };
    Kind kind;
    uint8_t low = 0, high = 0;  // read: the range of bytes
    StateId to = end;
    StateId rule = end;  // call
    // Each use of a rule has a count. An edge with a limit adds one to it, and is closed once it reaches the limit.
    uint32_t limit = 0;
  };

  std::vector<std::vector<Edge>> edges;  // [state]
  StateId start = end;
  std::string written;  // the start of the text, which is in the prompt already
};

// Grammars see a control token as its piece between two bytes that UTF-8 never uses, so that no text can spell one.
constexpr char control_start = '\xFF', control_end = '\xFE';
std::string marked_piece(const Tokenizer& tokenizer, Token token);

// A grammar past the size limit is a UsageError.
class GrammarBuilder {
 public:
  // In errors, in place of "schema".
  void call_it(std::string_view name) { name_ = name; }

  StateId add_state();
  void read(StateId from, uint8_t low, uint8_t high, StateId to);
  // As UTF-8. The range has no surrogates.
  void read_characters(StateId from, char32_t low, char32_t high, StateId to);
  void skip(StateId from, StateId to, uint32_t limit = 0);
  void call(StateId from, StateId rule, StateId to, uint32_t limit = 0);

  // These return the state that follows.
  StateId after_text(StateId from, std::string_view text);
  StateId after_call(StateId from, StateId rule);
  StateId after_optional(StateId from, std::string_view text);

  // Counts the work of compiling, so that it has a limit too.
  void spend(size_t steps);

  // [state]: whether any text leads from it to the end.
  std::vector<bool> states_that_can_end() const;
  // A UsageError that names `what` if the finished `rule` matches nothing.
  void require_satisfiable(StateId rule, std::string_view what) const;
  // Removes every path that leads nowhere.
  std::shared_ptr<const Grammar> finish(StateId start, std::string_view written = {});

 private:
  void add_edge(StateId from, Grammar::Edge edge);

  Grammar grammar_{.edges = {{}}};
  size_t steps_ = 0;
  std::string_view name_ = "schema";
};

}  // namespace hotrow
