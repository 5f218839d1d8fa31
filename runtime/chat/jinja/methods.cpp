#include <algorithm>
#include <span>

#include "runtime/chat/jinja/library.h"
#include "runtime/chat/jinja/operators.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::jinja {
namespace {

// transformers' sandbox hides the methods that change a list or a dict.
constexpr std::string_view string_methods[] = {
    "capitalize", "count",  "endswith", "find",       "join",       "lower", "lstrip", "removeprefix", "removesuffix",
    "replace",    "rstrip", "split",    "splitlines", "startswith", "strip", "title",  "upper"};
constexpr std::string_view dict_methods[] = {"get", "items", "keys", "values"};
constexpr std::string_view list_methods[] = {"count", "index"};
constexpr std::string_view loop_methods[] = {"cycle"};

Text part_of(const Text& text, std::string_view part) {
  return text.part(part.data() - text.bytes().data(), part.size());
}

size_t count_limit(const Value* count) {
  return count == nullptr || count->whole() < 0 ? SIZE_MAX : static_cast<size_t>(count->whole());
}

List split_at(const Text& text, std::string_view separator, size_t most) {
  if (separator.empty()) throw Fault("it splits at an empty separator");
  List parts;
  size_t done = 0;
  for (size_t found = 0; parts.size() < most && (found = find(text.bytes(), separator, done)) != std::string::npos;) {
    parts.add(text.part(done, found - done));
    done = found + separator.size();
  }
  parts.add(text.part(done));
  return parts;
}

List split_at_spaces(const Text& text, size_t most) {
  spend_on_characters(text.size());
  List parts;
  for (std::string_view rest = text.bytes(); !(rest = strip(rest, Ends::left)).empty();) {
    size_t size = 0;
    for (Character next; (next = first_character(rest.substr(size))).size > 0 && !is_space(next.code);) {
      size += next.size;
    }
    if (parts.size() == most || size == 0) size = rest.size();
    parts.add(part_of(text, rest.substr(0, size)));
    rest.remove_prefix(size);
  }
  return parts;
}

List split_lines(const Text& text) {
  constexpr std::u32string_view breaks = U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029";
  spend_on_characters(text.size());
  List lines;
  size_t start = 0, offset = 0;
  for (Character next; (next = first_character(text.bytes().substr(offset))).size > 0; offset += next.size) {
    if (breaks.find(next.code) == std::string::npos) continue;
    lines.add(text.part(start, offset - start));
    if (text.bytes().substr(offset).starts_with("\r\n")) ++offset;
    start = offset + next.size;
  }
  if (start < text.size()) lines.add(text.part(start));
  return lines;
}

bool has_affix(std::string_view text, const Value& affix, bool at_start) {
  if (const List* options = affix.as<List>()) {
    spend(options->size());
    return std::any_of(options->begin(), options->end(), [&](const Value& v) { return has_affix(text, v, at_start); });
  }
  spend_on_bytes(affix.text().size());
  return at_start ? text.starts_with(affix.text().bytes()) : text.ends_with(affix.text().bytes());
}

Value call_on_string(const Text& text, std::string_view name, const Arguments& arguments) {
  const std::string_view bytes = text.bytes();
  if (name.ends_with("strip")) {
    const Value* characters = arguments.given(0, "chars");
    const Ends ends = name == "strip" ? Ends::both : name == "lstrip" ? Ends::left : Ends::right;
    return part_of(text, characters != nullptr ? strip(bytes, ends, characters->text().bytes()) : strip(bytes, ends));
  }
  if (name == "split") {
    const Value* separator = arguments.given(0, "sep");
    const size_t most = count_limit(arguments.given(1, "maxsplit"));
    return separator != nullptr ? split_at(text, separator->text().bytes(), most) : split_at_spaces(text, most);
  }
  if (name == "replace") {
    return replace(text, arguments.required(0, "old").text().bytes(), arguments.required(1, "new").text(),
                   count_limit(arguments.given(2, "count")));
  }
  if (arguments.positional.size() > (name == "splitlines" ? 0 : 1)) {
    throw Fault("further arguments of " + std::string(name) + "() are not supported");
  }
  if (name == "splitlines") return split_lines(text);
  if (name == "lower" || name == "upper") return change_case(text, name == "lower" ? Case::lower : Case::upper);
  if (name == "title" || name == "capitalize")
    return change_case(text, name == "title" ? Case::title : Case::capitalized);

  const Value& argument = arguments.required(0, "value");
  if (name.ends_with("with")) return Value::boolean(has_affix(bytes, argument, name == "startswith"));
  if (name == "join") {
    Arguments separator;
    separator.positional.add(text);
    return apply_filter("join", argument, separator);
  }
  const std::string_view part = argument.text().bytes();
  if (name == "removeprefix") return text.part(has_affix(bytes, argument, true) ? part.size() : 0);
  if (name == "removesuffix") return text.part(0, bytes.size() - (has_affix(bytes, argument, false) ? part.size() : 0));
  if (name == "count") return Value::integer(split_at(text, part, SIZE_MAX).size() - 1);
  const size_t found = find(bytes, part);
  return Value::integer(found == std::string::npos ? -1
                                                   : static_cast<Integer>(count_characters(bytes.substr(0, found))));
}

Value call_on_dict(const Dict& dict, std::string_view name, const Arguments& arguments) {
  if (name == "items") return dict.items();
  if (name == "get") {
    const Value* found = dict.find(arguments.required(0, "key"));
    if (found == nullptr) found = arguments.find(1, "default");
    return found != nullptr ? *found : None();
  }
  List list;
  for (const auto& [key, value] : dict) list.add(name == "keys" ? key : value);
  return list;
}

Value call_on_list(const List& list, std::string_view name, const Arguments& arguments) {
  const auto matches = [&](const Value& item) { return equal(item, arguments.required(0, "value")); };
  if (name == "count") return Value::integer(std::count_if(list.begin(), list.end(), matches));
  const auto found = std::find_if(list.begin(), list.end(), matches);
  if (found == list.end()) throw Fault("index() does not find its value in the list");
  return Value::integer(found - list.begin());
}

}  // namespace

std::string_view find_method(const Value& receiver, std::string_view name) {
  std::span<const std::string_view> names;
  if (receiver.is<Text>()) names = string_methods;
  if (receiver.is<Dict>()) names = dict_methods;
  if (receiver.is<List>()) names = list_methods;
  if (receiver.is<Loop>()) names = loop_methods;
  const auto found = std::find(names.begin(), names.end(), name);
  return found != names.end() ? *found : "";
}

Value call_method(const Method& method, const Arguments& arguments) {
  const Value& receiver = method.receiver;
  if (receiver.is<Text>()) return call_on_string(receiver.text(), method.name, arguments);
  if (receiver.is<Dict>()) return call_on_dict(*receiver.as<Dict>(), method.name, arguments);
  if (receiver.is<List>()) return call_on_list(*receiver.as<List>(), method.name, arguments);
  return arguments.required(receiver.as<Loop>()->index % std::max<size_t>(arguments.positional.size(), 1), "items");
}

}  // namespace hotrow::jinja
