#include "runtime/chat/jinja/printing.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "runtime/chat/jinja/operators.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::jinja {
namespace {

// `escape` gives a character's replacement, or nothing to keep it.
template <class Escape>
void print_escaped(Text& out, const Text& text, Escape escape) {
  spend_on_characters(text.size());
  size_t done = 0, offset = 0;
  for (Character next; (next = first_character(text.bytes().substr(offset))).size > 0; offset += next.size) {
    const std::string replacement = escape(next.code);
    if (replacement.empty()) continue;
    out.append(text, done, offset - done);
    out.append(replacement, text.origin(offset));
    done = offset + next.size;
  }
  out.append(text, done);
}

bool is_printable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

void print_quoted(Text& out, const Text& text) {
  const std::string_view bytes = text.bytes();
  const std::string quote = bytes.find('\'') != bytes.npos && bytes.find('"') == bytes.npos ? "\"" : "'";
  out.append(quote);
  print_escaped(out, text, [&](char32_t code) -> std::string {
    const auto number = static_cast<uint32_t>(code);
    if (code == '\\' || number == static_cast<uint32_t>(quote[0])) return {'\\', static_cast<char>(code)};
    if (code == '\n' || code == '\r' || code == '\t') return json_escape(static_cast<char>(code));
    if (is_printable(code)) return {};
    if (code < 0x100) return fmt::format("\\x{:02x}", number);
    return code < 0x10000 ? fmt::format("\\u{:04x}", number) : fmt::format("\\U{:08x}", number);
  });
  out.append(quote);
}

std::string number_text(const Value& value) {
  if (value.is_whole()) return fmt::format("{}", value.whole());
  if (std::isnan(value.number())) return "nan";
  const std::string text = fmt::format("{}", value.number());
  return text.find_first_of(".en") == text.npos ? text + ".0" : text;
}

// Python's repr().
void represent(Text& out, const Value& value) {
  const char* separator = "";
  if (value.is<Text>()) {
    print_quoted(out, value.text());
  } else if (const List* list = value.as<List>()) {
    const bool is_tuple = list->kind() == List::Kind::tuple;
    out.append(is_tuple ? "(" : "[");
    for (const Value& item : *list) {
      out.append(std::exchange(separator, ", "));
      represent(out, item);
    }
    out.append(!is_tuple ? "]" : list->size() == 1 ? ",)" : ")");
  } else if (const Dict* dict = value.as<Dict>()) {
    out.append("{");
    for (const auto& [key, item] : *dict) {
      out.append(std::exchange(separator, ", "));
      represent(out, key);
      out.append(": ");
      represent(out, item);
    }
    out.append("}");
  } else if (value.is<bool>()) {
    out.append(value.is_true() ? "True" : "False");
  } else if (value.is_number()) {
    out.append(number_text(value));
  } else {
    out.append(value.is<None>()        ? "None"
               : value.is<Undefined>() ? "Undefined"
                                       : fmt::format("<{}>", value.type_name()));
  }
}

class JsonWriter {
 public:
  JsonWriter(Text& out, const JsonStyle& style) : out_(out), style_(style) {}

  void write(const Value& value, size_t depth) {
    if (value.is<Text>()) return write_string(value.text());
    if (value.is<None>()) return out_.append("null");
    if (value.is<bool>()) return out_.append(value.is_true() ? "true" : "false");
    if (value.is_number()) {
      const double number = value.number();
      if (std::isfinite(number)) return out_.append(number_text(value));
      return out_.append(std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
    }
    if (const List* list = value.as<List>()) {
      return write_members("[]", list->size(), depth, [&](size_t i) { write((*list)[i], depth + 1); });
    }
    if (!value.is<Dict>()) value.refuse("write as JSON");
    std::vector<const Dict::Entry*> entries;
    for (const Dict::Entry& entry : *value.as<Dict>()) entries.push_back(&entry);
    if (style_.sort_keys) {
      std::stable_sort(entries.begin(), entries.end(), [](auto* a, auto* b) { return less(a->first, b->first); });
    }
    write_members("{}", entries.size(), depth, [&](size_t i) {
      const Value& key = entries[i]->first;
      key.is<Text>() ? write_string(key.text()) : write_string(to_json(key));
      out_.append(style_.colon);
      write(entries[i]->second, depth + 1);
    });
  }

 private:
  template <class Write>
  void write_members(std::string_view brackets, size_t count, size_t depth, Write write_member) {
    out_.append(brackets.substr(0, 1));
    for (size_t i = 0; i < count; ++i) {
      if (i > 0) out_.append(style_.comma);
      break_line(depth + 1);
      write_member(i);
    }
    if (count > 0) break_line(depth);
    out_.append(brackets.substr(1));
  }

  void break_line(size_t depth) {
    if (!style_.indent) return;
    out_.append("\n");
    for (size_t i = 0; i < depth; ++i) out_.append(*style_.indent);
  }

  void write_string(const Text& text) {
    out_.append("\"");
    print_escaped(out_, text, [&](char32_t character) -> std::string {
      const auto code = static_cast<uint32_t>(character);
      if (code < 0x7F) return json_escape(static_cast<char>(code));
      if (!style_.ascii_only) return {};
      if (code < 0x10000) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
    });
    out_.append("\"");
  }

  Text& out_;
  const JsonStyle& style_;
};

}  // namespace

void print(Text& out, const Value& value) {
  if (value.is<Text>()) return out.append(value.text());
  if (!value.is<Undefined>()) represent(out, value);
}

Text to_text(const Value& value) {
  Text out;
  print(out, value);
  return out;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text out;
  JsonWriter(out, style).write(value, 0);
  return out;
}

Text escape_html(const Text& text) {
  Text out;
  print_escaped(out, text, [](char32_t code) -> std::string {
    constexpr const char* entities[] = {"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
    const size_t index = std::u32string_view(U"&<>\"'").find(code);
    return index < std::size(entities) ? entities[index] : "";
  });
  return out;
}

}  // namespace hotrow::jinja
