#include "runtime/constraint/schema_rule.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/constraint/constraint.h"
#include "runtime/constraint/string_pattern.h"

namespace hotrow {
namespace {

using Values = std::vector<const OrderedJson*>;

constexpr size_t max_comparison_depth = 6;
constexpr uint64_t max_combined_step = 100'000;

// All that is asked of one value: each of `parts`, leaving aside what they refer to, and one schema of each choice.
struct Demands {
  Schema::List parts;
  std::vector<const Schema::List*> choices;

  bool operator<(const Demands& other) const { return std::tie(parts, choices) < std::tie(other.parts, other.choices); }
  bool has(const Schema& part) const { return std::ranges::count(parts, &part) > 0; }
  Demands with(const Schema& part) const {
    Demands more = *this;
    more.parts.push_back(&part);
    return more;
  }
  unsigned types() const {
    unsigned allowed = Types::all;
    for (const Schema* part : parts) allowed &= part->types;
    return allowed;
  }
  bool require(std::string_view name) const {
    return std::any_of(parts.begin(), parts.end(), [&](const Schema* part) { return part->required.contains(name); });
  }
};

template <class T>
void add_once(std::vector<T>& list, T item) {
  if (std::find(list.begin(), list.end(), item) == list.end()) list.push_back(item);
}

class Compiler {
 public:
  // With `members`, the outermost value is written so.
  Compiler(JsonSyntax& syntax, Strictness strictness, const MemberSyntax* members = nullptr)
      : syntax_(syntax), builder_(syntax.builder()), strictness_(strictness), members_(members) {}

  StateId compile(const OrderedJson& schema, unsigned types) {
    const SchemaDocument document(schema, strictness_, builder_);
    outermost_.types = types;
    Demands demands;
    add(demands, &document.root());
    add(demands, &outermost_);
    const StateId root = rule_for(demands);
    while (!unbuilt_.empty()) {
      const auto& [next, rule] = *unbuilt_.back();
      unbuilt_.pop_back();
      build(next, rule);
    }
    return root;
  }

 private:
  void add(Demands& demands, const Schema* schema) {
    if (schema == nullptr) return;
    builder_.spend(1 + demands.parts.size() + demands.choices.size());
    if (!schema->says_nothing_itself()) add_once(demands.parts, schema);
    for (const Schema::List* choice : {&schema->any_of, &schema->one_of}) {
      if (!choice->empty()) add_once(demands.choices, choice);
    }
    if (!schema->one_of.empty() && is_strict()) exclusive_.insert(&schema->one_of);
    for (const Schema* part : schema->all_of) add(demands, part);
  }

  // What `demands` asks of the property or item that `select` picks from a schema.
  template <class Select>
  Demands inside(const Demands& demands, Select select) {
    Demands result;
    builder_.spend(demands.parts.size());
    for (const Schema* part : demands.parts) add(result, select(*part));
    return result;
  }

  Demands of_property(const Demands& demands, std::string_view name) {
    return inside(demands, [&](const Schema& part) { return part.property(name); });
  }

  // The demands with their first choice made, in each way.
  std::vector<Demands> alternatives(const Demands& demands) {
    std::vector<Demands> all;
    for (const Schema* option : *demands.choices.front()) {
      all.push_back({demands.parts, {demands.choices.begin() + 1, demands.choices.end()}});
      add(all.back(), option);
    }
    return all;
  }

  StateId rule_for(const Demands& demands) {
    const auto [entry, is_new] = rules_.emplace(demands, Grammar::end);
    if (is_new) {
      entry->second = builder_.add_state();
      unbuilt_.push_back(&*entry);
    }
    return entry->second;
  }

  void build(const Demands& demands, StateId rule) {
    if (!demands.choices.empty()) return add_choice(demands, rule);
    if (const std::optional<Values> values = listed_values(demands)) return add_values(demands, *values, rule);
    unsigned types = demands.types(), described = 0;
    for (const Schema* part : demands.parts) described |= part->described;
    if (types == Types::all && described != 0) types = described;  // "properties" alone means an object
    // Templates that write each argument by itself often spell it as Python does.
    const auto add_word = [&](const char* word, const char* in_python) {
      builder_.skip(builder_.after_text(rule, word), Grammar::end);
      if (members_ != nullptr) builder_.skip(builder_.after_text(rule, in_python), Grammar::end);
    };
    if ((types & Types::null) != 0) add_word("null", "None");
    if ((types & Types::boolean) != 0) {
      add_word("true", "True");
      add_word("false", "False");
    }
    if ((types & Types::number) != 0) builder_.skip(rule, syntax_.number_rule(number_range(demands)));
    if ((types & Types::string) != 0) builder_.skip(rule, string_rule(demands));
    if ((types & Types::array) != 0) add_array(demands, rule);
    if ((types & Types::object) == 0) return;
    if (members_ != nullptr && demands.has(outermost_)) return add_members(demands, rule);
    add_object(demands, rule);
  }

  void add_choice(const Demands& demands, StateId rule) {
    const std::vector<Demands> all = alternatives(demands);
    for (size_t i = 0; i < all.size(); ++i) {
      builder_.skip(rule, rule_for(all[i]));
      for (size_t j = 0; j < i && exclusive_.contains(demands.choices.front()); ++j) {
        if (are_disjoint(all[i], all[j], 0)) continue;
        throw UsageError(
            fmt::format("the schema's \"oneOf\" cannot be enforced: a value might satisfy both options {} and {}",
                        j + 1, i + 1),
            "use \"anyOf\", or give the options different types or a required property with different constants");
      }
    }
  }

  // True only if it is certain that no value meets both.
  bool are_disjoint(const Demands& a, const Demands& b, size_t depth) {
    builder_.spend(1 + a.parts.size() + b.parts.size());
    const unsigned shared = a.types() & b.types();
    if (shared == 0 || lists_exclude(a, b) || lists_exclude(b, a)) return true;
    if (depth == max_comparison_depth) return false;
    for (const auto& [one, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
      for (size_t i = 0; shared == Types::object && i < one->parts.size(); ++i) {
        for (const std::string_view name : one->parts[i]->required) {
          if (are_disjoint(of_property(*one, name), of_property(*other, name), depth + 1)) return true;
        }
      }
    }
    if (a.choices.empty()) return !b.choices.empty() && are_disjoint(b, a, depth);
    const std::vector<Demands> all = alternatives(a);
    return std::all_of(all.begin(), all.end(), [&](const Demands& each) { return are_disjoint(each, b, depth + 1); });
  }

  // Whether `a` lists its values, and `b` allows none of them.
  bool lists_exclude(const Demands& a, const Demands& b) {
    const std::optional<Values> mine = listed_values(a), theirs = listed_values(b);
    if (!mine) return false;
    std::set<std::string> taken;
    for (const OrderedJson* value : theirs.value_or(Values())) taken.insert(loose_key(*value));
    return std::all_of(mine->begin(), mine->end(), [&](const OrderedJson* value) {
      return (Types::of(*value) & b.types()) == 0 || (theirs && !taken.contains(loose_key(*value)));
    });
  }

  // Equal for values that are equal, however they are written.
  static std::string loose_key(const OrderedJson& value) {
    if (const std::optional<double> number = number_in(value)) return fmt::format("{}", *number + 0.0);
    return value.is_structured() && !value.empty() ? "compound" : dump_spaced(value);
  }

  // The values that are in every "enum" and "const", if there is one.
  std::optional<Values> listed_values(const Demands& demands) {
    const auto key = [&](const OrderedJson* value) {
      std::string text = dump_spaced(*value);
      builder_.spend(1 + text.size() / 4);
      return value->is_number() && std::abs(value->get<double>()) < 0x1p53 ? loose_key(*value) : text;
    };
    std::optional<Values> values;
    for (const Schema* part : demands.parts) {
      for (const Values& list : part->enums) {
        std::set<std::string> keys;
        for (const OrderedJson* value : list) keys.insert(key(value));
        if (!values) values = list;
        std::erase_if(*values, [&](const OrderedJson* value) { return !keys.contains(key(value)); });
      }
    }
    return values;
  }

  bool is_strict() const { return strictness_ == Strictness::strict; }

  const Quotes& quotes_for(const Demands& demands) const {
    return demands.has(member_string_) ? *members_->string : syntax_.quotes();
  }

  std::string write(const OrderedJson& value, const Demands& demands) const {
    if (members_ != nullptr && demands.has(outermost_)) {
      throw UsageError("the schema's \"enum\" or \"const\" of all the arguments cannot be enforced for this model",
                       "give it for each property");
    }
    if (!demands.has(member_string_)) return syntax_.write(value);
    return members_->string->open + value.get<std::string>() + members_->string->close;
  }

  // Values that start alike share states, so that a long list is not as many readings.
  void add_values(const Demands& demands, const Values& values, StateId rule) {
    std::map<std::pair<StateId, char>, StateId> trie;
    for (const OrderedJson* value : values) {
      if (!satisfies(*value, demands)) continue;
      StateId state = rule;
      for (const char byte : write(*value, demands)) {
        const auto [child, is_new] = trie.try_emplace({state, byte});
        if (is_new) child->second = builder_.after_text(state, {&byte, 1});
        state = child->second;
      }
      builder_.skip(state, Grammar::end);
    }
  }

  bool satisfies(const OrderedJson& value, const Demands& demands) {
    const unsigned type = Types::of(value);
    builder_.spend(demands.parts.size());
    if ((type & demands.types()) == 0) return false;
    const auto describes = [&](const Schema* part) { return (part->described & type) != 0; };
    if (std::none_of(demands.parts.begin(), demands.parts.end(), describes)) return true;
    if (const std::optional<double> number = number_in(value)) return number_range(demands).contains(*number);
    if (type != Types::string) {
      if (!is_strict()) return true;
      throw UsageError(
          "the schema's \"enum\" or \"const\" of arrays or objects cannot be enforced together with "
          "keywords for their items or properties",
          "keep only the list of values");
    }
    const Language word = Language::only(string_in(value), builder_).intersect(string_language(demands), builder_);
    const uint32_t length = word.distances()[Language::start];
    return length != Language::unreachable && length <= max_length(demands);
  }

  static NumberRange number_range(const Demands& demands) {
    NumberRange range{.step = (demands.types() & Types::fraction) == 0 ? 1U : 0U};
    for (const Schema* part : demands.parts) {
      range.require_above(part->range.low, true);
      range.require_below(part->range.high, true);
      if (part->range.step == 0) continue;
      range.step = std::lcm(std::max(range.step, 1U), part->range.step);
      if (range.step > max_combined_step)
        throw UsageError("the schema has too many \"multipleOf\" for one number", "keep one");
    }
    return range;
  }

  static uint32_t max_length(const Demands& demands) {
    uint32_t length = JsonSyntax::any_length;
    for (const Schema* part : demands.parts) length = std::min(length, part->max_length);
    return length;
  }

  Language string_language(const Demands& demands) {
    uint32_t min_length = 0;
    for (const Schema* part : demands.parts) min_length = std::max(min_length, part->min_length);
    std::optional<Language> language;
    const auto narrow = [&](Language by) { language = language ? language->intersect(by, builder_) : std::move(by); };
    const auto narrow_by = [&](std::optional<std::string_view> keyword, auto language_of) {
      try {
        if (keyword) narrow(language_of(*keyword, builder_));
      } catch (const UsageError&) {
        if (is_strict()) throw;
      }
    };
    for (const Schema* part : demands.parts) {
      narrow_by(part->pattern, language_of_pattern);
      // zod names many formats of its own, and gives the pattern of each.
      if (!part->pattern || (part->format && is_known_format(*part->format)))
        narrow_by(part->format, language_of_format);
    }
    if (!language || language->distances()[Language::start] < min_length) {
      narrow(Language::at_least(min_length, builder_));
    }
    return std::move(*language);
  }

  StateId string_rule(const Demands& demands) {
    std::string key = quotes_for(demands).open;  // so that many dates share one rule
    for (const Schema* part : demands.parts) {
      if ((part->described & Types::string) == 0) continue;
      key += fmt::format("{} {} {} {};", part->min_length, part->max_length, quote_json(part->pattern.value_or("")),
                         part->format ? quote_json(*part->format) : "");
    }
    builder_.spend(key.size());
    const auto [known, is_new] = strings_.emplace(key, Grammar::end);
    if (is_new) known->second = syntax_.string_rule(string_language(demands), max_length(demands), quotes_for(demands));
    return known->second;
  }

  void add_closing(StateId from, char bracket) { builder_.read(from, bracket, bracket, Grammar::end); }
  StateId after_mark(StateId from, const char* mark) { return syntax_.after_space(builder_.after_text(from, mark)); }

  // Items that are required or have a schema of their own get a state each, and the rest share a counted loop.
  void add_array(const Demands& demands, StateId rule) {
    uint32_t least = 0, most = UINT32_MAX, distinct = 1;
    for (const Schema* part : demands.parts) {
      least = std::max(least, part->min_items);
      most = std::min(most, part->max_items);
      distinct = std::max({distinct, least, static_cast<uint32_t>(part->prefix_items.size())});
    }
    const auto item_rule = [&](size_t i) {
      return rule_for(inside(demands, [&](const Schema& part) { return part.item(i); }));
    };
    StateId state = after_mark(rule, "[");
    if (least == 0) add_closing(state, ']');
    for (uint32_t i = 0; i < std::min(distinct, most); ++i) {
      state = builder_.after_call(i == 0 ? state : after_mark(state, ","), item_rule(i));
      if (i + 1 >= least) add_closing(syntax_.after_space(state), ']');
    }
    if (most <= distinct) return;
    const StateId more = builder_.add_state();
    builder_.skip(state, more, most == UINT32_MAX ? 0 : most - distinct);
    builder_.call(after_mark(more, ","), item_rule(distinct), state);
  }

  std::vector<std::string> property_names(const Demands& demands) const {
    std::vector<std::string> names;
    std::set<std::string_view> seen;
    const auto add_all = [&](const auto& list) {
      for (const std::string_view name : list) {
        if (seen.insert(name).second) names.emplace_back(name);
      }
    };
    for (const Schema* part : demands.parts) add_all(part->property_order);
    for (const Schema* part : demands.parts) add_all(part->required);
    if (syntax_.has_bare_names()) std::ranges::sort(names);
    return names;
  }

  // Each of these goes from a state to the one that it returns.
  struct ObjectSteps {
    std::function<StateId(StateId)> open, separate;
    std::function<StateId(StateId, bool is_empty)> close;
    std::function<StateId(StateId, const std::string&)> name;
    std::function<StateId(StateId, Language)> other_name;
    std::function<StateId(StateId, const Demands&)> value;
  };

  // Two chains of states run through the properties: `empty` before any is written, and `filled` after.
  void add_properties(const Demands& demands, StateId rule, const ObjectSteps& after) {
    for (const Schema* part : demands.parts) builder_.spend(part->properties.size() + part->required.size());
    const std::vector<std::string> names = property_names(demands);
    StateId empty = after.open(rule), filled = builder_.add_state();
    const auto start_member = [&] {
      const StateId member = builder_.add_state();
      builder_.skip(after.separate(filled), member);
      builder_.skip(empty, member);
      return member;
    };
    for (const std::string& name : names) {
      const StateId member = allows_name(demands, name) ? start_member() : builder_.add_state();
      const StateId written = after.value(after.name(member, name), of_property(demands, name));
      const StateId still_empty = builder_.add_state();
      if (!demands.require(name)) {
        builder_.skip(empty, still_empty);
        builder_.skip(filled, written);
      }
      empty = still_empty;
      filled = written;
    }
    builder_.skip(after.close(empty, true), Grammar::end);
    builder_.skip(after.close(filled, false), Grammar::end);

    bool lists = false, invites = false;
    for (const Schema* part : demands.parts) {
      lists |= part->lists_properties;
      invites |= part->additional_properties != nullptr;
    }
    const Demands others = inside(demands, [](const Schema& part) { return part.additional_properties; });
    if ((lists && !invites) || others.types() == 0) return;
    const Language other_names = allowed_names(demands, Language::all_but(names, builder_));
    builder_.skip(after.value(after.other_name(start_member(), other_names), others), filled);
  }

  // Those of `names` that "propertyNames" and a name pattern allow.
  Language allowed_names(const Demands& demands, Language names) {
    for (const Schema* part : demands.parts) {
      if (part->name_pattern) names = names.intersect(language_of_pattern(*part->name_pattern, builder_), builder_);
    }
    const Demands of_name = inside(demands, [](const Schema& part) { return part.names; });
    if (of_name.parts.empty() && of_name.choices.empty()) return names;
    if (!of_name.choices.empty() && is_strict())
      throw UsageError("the schema's \"propertyNames\" cannot be enforced with alternatives",
                       "use one pattern or enum");
    if ((of_name.types() & Types::string) == 0) return {};
    if (const uint32_t most = max_length(of_name); most != JsonSyntax::any_length)
      names = names.intersect(Language::at_least(most + size_t{1}, builder_).complement(), builder_);
    if (const std::optional<Values> values = listed_values(of_name)) {
      std::vector<std::string> words;
      for (const OrderedJson* value : *values) {
        if (value->is_string()) words.push_back(value->get<std::string>());
      }
      names = names.intersect(Language::all_but(words, builder_).complement(), builder_);
    }
    return names.intersect(string_language(of_name), builder_);
  }

  bool allows_name(const Demands& demands, const std::string& name) {
    const auto limits_names = [](const Schema* part) { return part->names != nullptr || part->name_pattern; };
    return std::ranges::none_of(demands.parts, limits_names) ||
           allowed_names(demands, Language::only(name, builder_)).distances()[Language::start] != Language::unreachable;
  }

  StateId after_bare_name(StateId from, const Language& names, const Quotes& quotes) {
    constexpr uint32_t max_name_length = 128;
    const Language plain = names.intersect(Language::plain_names(), builder_);
    return builder_.after_call(from, syntax_.string_rule(plain, max_name_length, quotes));
  }

  void add_object(const Demands& demands, StateId rule) {
    const auto other_name = [&](StateId from, Language names) {
      const StateId written =
          syntax_.has_bare_names()
              ? after_bare_name(from, names, {.open = "", .close = "", .escapes = false})
              : builder_.after_call(from, syntax_.string_rule(std::move(names), JsonSyntax::any_length, {}));
      return builder_.after_optional(builder_.after_text(written, ":"), " ");
    };
    add_properties(
        demands, rule,
        {.open = [&](StateId from) { return after_mark(from, "{"); },
         .separate = [&](StateId from) { return after_mark(from, ","); },
         .close = [&](StateId from,
                      bool is_empty) { return builder_.after_text(is_empty ? from : syntax_.after_space(from), "}"); },
         .name = [&](StateId from, const std::string& name) { return syntax_.after_key(from, name); },
         .other_name = other_name,
         .value = [&](StateId from, const Demands& value) { return builder_.after_call(from, rule_for(value)); }});
  }

  StateId after_break(StateId from) { return members_->breaks_lines ? builder_.after_optional(from, "\n") : from; }

  StateId after_member_value(StateId from, const Demands& value) {
    const MemberSyntax& members = *members_;
    if (!members.string) return builder_.after_call(from, rule_for(value));
    if (members.value_open.starts_with('<') || members.value_open.starts_with(control_start)) from = after_break(from);
    const StateId to = builder_.after_call(from, rule_for(value.with(member_string_)));
    const StateId opened = builder_.after_text(from, members.value_open);
    const StateId written = builder_.after_call(opened, rule_for(value.with(member_of_other_type_)));
    builder_.skip(builder_.after_text(written, members.value_close), to);
    return to;
  }

  void add_members(const Demands& demands, StateId rule) {
    const MemberSyntax& members = *members_;
    const auto name = [&](StateId from, const std::string& text) {
      return builder_.after_text(after_break(from), members.name.open + text + members.name.close);
    };
    add_properties(
        demands, rule,
        {.open = [&](StateId from) { return builder_.after_text(from, members.open); },
         .separate = [&](StateId from) { return builder_.after_text(from, members.separator); },
         .close = [&](StateId from,
                      bool /*is_empty*/) { return builder_.after_text(after_break(from), members.close); },
         .name = name,
         .other_name = [&](StateId from,
                           const Language& names) { return after_bare_name(after_break(from), names, members.name); },
         .value = [&](StateId from, const Demands& value) { return after_member_value(from, value); }});
  }

  JsonSyntax& syntax_;
  GrammarBuilder& builder_;
  Strictness strictness_;
  const MemberSyntax* members_;
  // These limit a value's types, and tell where it stands.
  Schema outermost_;
  const Schema member_string_{.types = Types::string}, member_of_other_type_{.types = Types::all & ~Types::string};
  std::map<Demands, StateId> rules_;
  std::vector<const std::pair<const Demands, StateId>*> unbuilt_;
  std::set<const Schema::List*> exclusive_;  // the choices that are a "oneOf"
  std::map<std::string, StateId> strings_;
};

}  // namespace

StateId add_schema_rule(JsonSyntax& syntax, const OrderedJson& schema, unsigned types, Strictness strictness) {
  return Compiler(syntax, strictness).compile(schema, types);
}

StateId add_members_rule(JsonSyntax& syntax, const OrderedJson& schema, const MemberSyntax& members,
                         Strictness strictness) {
  return Compiler(syntax, strictness, &members).compile(schema, Types::object);
}

std::shared_ptr<const Grammar> compile_parsed_schema(const OrderedJson& schema, Strictness strictness) {
  GrammarBuilder builder;
  JsonSyntax syntax(builder);
  const StateId start = builder.add_state(), rule = add_schema_rule(syntax, schema, Types::all, strictness);
  builder.require_satisfiable(rule, "the schema");
  builder.call(syntax.after_space(start), rule, Grammar::end);
  return builder.finish(start);
}

std::shared_ptr<const Grammar> compile_json_schema(std::string_view schema) {
  return compile_parsed_schema(*parse_schema(schema));
}

std::shared_ptr<const OrderedJson> parse_schema(std::string_view text) {
  return std::make_shared<OrderedJson>(parse_ordered_json(text, "the schema"));
}

}  // namespace hotrow
