#include "runtime/chat/jinja/template.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/chat/jinja/library.h"
#include "runtime/chat/jinja/operators.h"
#include "runtime/chat/jinja/parser.h"
#include "runtime/chat/jinja/printing.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::jinja {

struct Scope {
  std::shared_ptr<Scope> outer;
  std::map<std::string_view, Value> variables;
};

namespace {

using Kind = Node::Kind;

constexpr size_t max_source_bytes = 1 * MiB;
constexpr size_t max_open_nodes = 600;  // a macro that calls itself takes about eight for each call
constexpr size_t max_range = 100'000;
constexpr std::string_view functions[] = {"dict", "namespace", "raise_exception", "range", "strftime_now"};

List range(const List& bounds) {
  if (bounds.size() == 0 || bounds.size() > 3) throw Fault("range() takes one to three numbers");
  const Integer start = bounds.size() > 1 ? bounds[0].whole() : 0, stop = bounds[bounds.size() > 1 ? 1 : 0].whole();
  const Integer step = bounds.size() > 2 ? bounds[2].whole() : 1;
  if (step == 0) throw Fault("a range has a step of zero");
  List numbers;
  for (Integer i = start; step > 0 ? i < stop : i > stop; i += step) {
    if (numbers.size() == max_range) throw Fault(fmt::format("a range has more than {} numbers", max_range));
    numbers.add(Value::integer(i));
  }
  return numbers;
}

Dict make_dict(const Arguments& arguments) {
  Dict dict;
  for (const Value& source : arguments.positional) {
    const Value pairs = source.is<Dict>() ? source.as<Dict>()->items() : source.elements();
    for (const Value& pair : *pairs.as<List>()) {
      dict.set(item_of(pair, Value::integer(0)), item_of(pair, Value::integer(1)));
    }
  }
  for (const auto& [key, value] : arguments.named) dict.set(key, value);
  return dict;
}

Text format_time(const Text& format, std::time_t now) {
  std::tm local{};
  localtime_r(&now, &local);
  static const locale_t english = newlocale(LC_ALL_MASK, "C", nullptr);
  char buffer[256];
  spend_on_characters(format.size() + sizeof buffer);
  const size_t size = strftime_l(buffer, sizeof buffer, std::string(format.bytes()).c_str(), &local, english);
  return Text({buffer, valid_utf8_length({buffer, size})}, Origin::request);
}

class Evaluator {
 public:
  Evaluator(const Dict& globals, std::time_t now) : globals_(globals), now_(now) {}

  Text capture(const Node& block) {
    Text out;
    const Entered inner(scope_, scope_);
    run(block, out);
    return out;
  }
  int line() const { return line_; }

 private:
  enum class Flow { onward, next_item, leave_loop };

  // Makes a new scope inside `outer` the current one.
  class Entered {
   public:
    Entered(std::shared_ptr<Scope>& current, const std::shared_ptr<Scope>& outer)
        : current_(current), before_(std::exchange(current, std::make_shared<Scope>(Scope{outer}))) {
      spend(4);
    }
    Entered(const Entered&) = delete;
    ~Entered() { current_ = std::move(before_); }

   private:
    std::shared_ptr<Scope>& current_;
    std::shared_ptr<Scope> before_;
  };

  Flow run(const Node& node, Text& out) {
    const Nesting nesting(depth_, max_open_nodes);
    spend(1);
    const std::vector<Node>& parts = node.children;
    switch (node.kind) {
      case Kind::block:
        for (const Node& part : parts) {
          if (const Flow flow = run(part, out); flow != Flow::onward) return flow;
        }
        break;
      case Kind::branch:
        for (size_t i = 0; i < parts.size(); i += 2) {
          if (evaluate(parts[i]).is_true()) return run(parts[i + 1], out);
        }
        break;
      case Kind::loop:
        return run_loop(node, out);
      case Kind::jump:
        return node.name == "break" ? Flow::leave_loop : Flow::next_item;
      case Kind::assignment:
        assign(parts[0], evaluate(parts[1]));
        break;
      case Kind::macro:
        scope_->variables[node.name] = Macro{&node, scope_};
        break;
      default:
        print(out, evaluate(parts[0]));
    }
    return Flow::onward;
  }

  // Each item has a scope of its own, so that what the body sets is forgotten.
  Flow run_loop(const Node& node, Text& out) {
    const Node &target = node.children[0], &condition = node.children[2];
    Value items = evaluate(node.children[1]).elements();
    if (condition.kind != Kind::constant || !condition.constant.is_true()) {
      List kept;
      for (const Value& item : *items.as<List>()) {
        const Entered inner(scope_, scope_);
        assign(target, item);
        if (evaluate(condition).is_true()) kept.add(item);
      }
      items = std::move(kept);
    }
    const List& list = *items.as<List>();
    for (size_t i = 0; i < list.size(); ++i) {
      const Entered inner(scope_, scope_);
      scope_->variables["loop"] = Loop{items, i};
      assign(target, list[i]);
      if (run(node.children[3], out) == Flow::leave_loop) break;
    }
    const Entered inner(scope_, scope_);
    return list.size() == 0 ? run(node.children[4], out) : Flow::onward;
  }

  void assign(const Node& target, Value value) {
    spend_on_bytes(target.name.size());
    if (target.kind == Kind::variable) {
      scope_->variables[target.name] = std::move(value);
    } else if (target.kind == Kind::attribute) {
      const Value space = target.children[0].kind == Kind::variable ? evaluate(target.children[0]) : None();
      if (!space.is<Namespace*>()) space.refuse("set an attribute of");
      (*space.as<Namespace*>())->attributes.set(target.name, std::move(value));
    } else {
      const Value items = value.elements();
      if (items.length() != target.children.size()) {
        throw Fault(fmt::format("cannot give {} values to {} names", items.length(), target.children.size()));
      }
      for (size_t i = 0; i < target.children.size(); ++i) assign(target.children[i], (*items.as<List>())[i]);
    }
  }

  Value look_up(const std::string& name) const {
    for (const Scope* scope = scope_.get(); scope != nullptr; scope = scope->outer.get()) {
      spend_on_bytes(name.size());
      if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
    }
    if (const Value* global = globals_.find(name)) return *global;
    const auto* function = std::find(std::begin(functions), std::end(functions), name);
    return function != std::end(functions) ? Value(Function{*function}) : Undefined{name.substr(0, 40)};
  }

  Value evaluate(const Node& node) {
    const Nesting nesting(depth_, max_open_nodes);
    spend_on_bytes(node.name.size());
    line_ = node.line;
    const std::vector<Node>& parts = node.children;
    switch (node.kind) {
      case Kind::constant:
        return node.constant;
      case Kind::variable:
        return look_up(node.name);
      case Kind::captured:
        return capture(parts[0]);
      case Kind::conditional:
        return evaluate(parts[evaluate(parts[1]).is_true() ? 0 : 2]);
      case Kind::list:
      case Kind::tuple:
      case Kind::dict:
        return collect(node);
      default:
        return operate(node, evaluate(parts[0]));
    }
  }

  Value collect(const Node& node) {
    List items(node.kind == Kind::tuple ? List::Kind::tuple : List::Kind::list);
    for (const Node& part : node.children) items.add(evaluate(part));
    if (node.kind != Kind::dict) return items;
    Dict dict;
    for (size_t i = 0; i < items.size(); i += 2) dict.set(items[i], items[i + 1]);
    return dict;
  }

  // `first` is the value of the node's first child.
  Value operate(const Node& node, Value first) {
    const std::vector<Node>& parts = node.children;
    switch (node.kind) {
      case Kind::attribute:
        return attribute_of(first, node.name);
      case Kind::item:
        return item_of(first, evaluate(parts[1]));
      case Kind::negation:
        return Value::boolean(!first.is_true());
      case Kind::logical:
        return first.is_true() == (node.name == "or") ? first : evaluate(parts[1]);
      case Kind::arithmetic:
        return calculate(node.name, first, evaluate(parts[1]));
      case Kind::comparison:
        for (size_t i = 1; i < parts.size(); ++i) {
          Value next = evaluate(parts[i].children[0]);
          if (!compare(parts[i].name, first, next)) return Value::boolean(false);
          first = std::move(next);
        }
        return Value::boolean(true);
      default:
        return apply(node, first);
    }
  }

  Value apply(const Node& node, const Value& first) {
    Arguments arguments;
    for (size_t i = 1; i < node.children.size(); ++i) {
      const Node& part = node.children[i];
      if (part.kind == Kind::keyword) {
        arguments.named.set(part.name, evaluate(part.children[0]));
      } else if (part.kind == Kind::spread) {
        const Value entries = evaluate(part.children[0]);
        if (!entries.is<Dict>()) entries.refuse("spread");
        spend(entries.length());
        for (const auto& [key, value] : *entries.as<Dict>()) arguments.named.set(key, value);
      } else {
        arguments.positional.add(evaluate(part));
      }
    }
    const List& given = arguments.positional;
    if (node.kind == Kind::slice) return slice_of(first, given[0], given[1], given[2]);
    if (node.kind == Kind::filter) return apply_filter(node.name, first, arguments);
    if (node.kind == Kind::test) return Value::boolean(apply_test(node.name, first, arguments));
    if (first.is<Method>()) return call_method(*first.as<Method>(), arguments);
    if (first.is<Macro>()) return call_macro(*first.as<Macro>(), arguments);
    if (!first.is<Function>()) first.refuse("call");
    return call_function(first.as<Function>()->name, arguments);
  }

  Value call_macro(const Macro& macro, const Arguments& arguments) {
    const Node& definition = *macro.definition;
    const Entered inner(scope_, macro.scope.lock());
    if (!scope_->outer)
      throw Fault(fmt::format("{:.40}() is called outside the block that defines it", definition.name));
    size_t used = 0;
    for (size_t i = 0; i + 1 < definition.children.size(); ++i) {
      const Node& parameter = definition.children[i];
      spend_on_bytes(parameter.name.size());
      const Value* given = arguments.find(i, parameter.name);
      used += given != nullptr ? 1 : 0;
      Value value = given != nullptr              ? *given
                    : !parameter.children.empty() ? evaluate(parameter.children[0])
                                                  : Undefined{parameter.name.substr(0, 40)};
      scope_->variables[parameter.name] = std::move(value);
    }
    if (used < arguments.positional.size() + arguments.named.size()) {
      throw Fault(fmt::format("{:.40}() is given an argument that it does not take", definition.name));
    }
    return capture(definition.children.back());
  }

  Value call_function(std::string_view name, const Arguments& arguments) {
    if (name == "range") return range(arguments.positional);
    if (name == "dict") return make_dict(arguments);
    if (name == "strftime_now") return format_time(arguments.required(0, "format").text(), now_);
    if (name == "namespace") {
      namespaces_held_.grow(sizeof(Namespace));
      return &namespaces_.emplace_back(Namespace{make_dict(arguments)});
    }
    throw UsageError(fmt::format("the chat template refuses this conversation: {:.400}",
                                 to_text(arguments.required(0, "message")).bytes()),
                     "change the messages as it says");
  }

  const Dict& globals_;
  std::time_t now_;
  std::shared_ptr<Scope> scope_;
  std::deque<Namespace> namespaces_;
  Reservation namespaces_held_;
  size_t depth_ = 0;
  int line_ = 1;
};

}  // namespace

Template::Template(std::string_view source, std::string origin) : origin_(std::move(origin)) {
  constexpr auto fix = "correct the template, or give another with --chat-template";
  if (source.size() > max_source_bytes) {
    throw Error(fmt::format("{} is larger than the limit of {}", origin_, format_bytes(max_source_bytes)), fix);
  }
  require_utf8(source, origin_);
  try {
    root_ = std::make_shared<Node>(parse(source));
  } catch (const Fault& fault) {
    throw Error(fmt::format("{}, line {}: {}", origin_, fault.line, fault.what()), fix);
  }
}

Text Template::render(const Dict& variables, std::time_t now) const {
  const Limits limits;
  Evaluator evaluator(variables, now);
  constexpr auto fix = "check that the messages have what the template needs, or give another with --chat-template";
  const auto describe = [&](const Fault& fault) {
    return fmt::format("{} fails on this conversation, at line {}: {}", origin_, evaluator.line(), fault.what());
  };
  try {
    return evaluator.capture(*root_);
  } catch (const Exhaustion& fault) {
    throw LimitError(describe(fault), fix);
  } catch (const Fault& fault) {
    throw UsageError(describe(fault), fix);
  }
}

}  // namespace hotrow::jinja
