#pragma once

#include <map>

#include "runtime/base/ordered_json.h"
#include "runtime/constraint/language.h"
#include "runtime/constraint/number_rule.h"

namespace hotrow {

// What encloses a string. Without escapes, its characters stand as they are, and never spell `close`.
struct Quotes {
  std::string open = "\"", close = "\"";
  bool escapes = true;
};

// Adds JSON's white space, strings and numbers to a grammar, sharing the rules that recur.
class JsonSyntax {
 public:
  static constexpr uint32_t any_length = UINT32_MAX;

  // With a `quote`, it is Gemma 4's variant: strings lie between those, and names are bare and in alphabetical order.
  explicit JsonSyntax(GrammarBuilder& builder, const std::string& quote = {});

  const Quotes& quotes() const { return quotes_; }
  bool has_bare_names() const { return !quotes_.escapes; }
  std::string write(const OrderedJson& value) const;

  GrammarBuilder& builder() const { return builder_; }
  // Nothing, a space, or a line break and an indent: a model cannot go on with white space for ever.
  StateId after_space(StateId from);
  // The quoted name, a colon, and an optional space.
  StateId after_key(StateId from, std::string_view name);
  StateId string_rule(Language language, uint32_t max_length, const Quotes& quotes);
  StateId number_rule(const NumberRange& range);

 private:
  StateId character_rule(const CharacterSet& set, bool escapes);
  void add_unicode_escapes(StateId after_u);

  GrammarBuilder& builder_;
  Quotes quotes_;
  StateId space_;
  std::map<std::pair<CharacterSet, bool>, StateId> characters_;
  std::map<NumberRange, StateId> numbers_;
};

}  // namespace hotrow
