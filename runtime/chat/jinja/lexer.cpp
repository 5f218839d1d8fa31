#include "runtime/chat/jinja/lexer.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "runtime/chat/jinja/text.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::jinja {
namespace {

constexpr size_t npos = std::string_view::npos;
constexpr std::string_view digit_characters = "0123456789_";
constexpr std::string_view name_characters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";

// Every line ends with \n, and the last with nothing.
std::string normalize_lines(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      size_t tag = 0;
      while ((tag = rest_.find('{', tag)) != npos && rest_.substr(tag + 1, 1).find_first_of("{%#") != 0) ++tag;
      take_text(tag);
      if (!rest_.empty()) take_tag();
    }
    add(Lexeme::Kind::end, "the end");
    return std::move(lexemes_);
  }

 private:
  [[noreturn]] void fail(const std::string& problem) const {
    Fault fault(problem);
    fault.line = line_;
    throw Fault(fault);
  }

  void add(Lexeme::Kind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line_}); }

  std::string_view advance(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool take(std::string_view text) { return rest_.starts_with(text) && !advance(text.size()).empty(); }
  void skip_space() { advance(rest_.size() - strip(rest_, Ends::left).size()); }

  // The text before the tag at `size`, less what the tag's start removes.
  void take_text(size_t size) {
    const bool starts_line = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    std::string_view text = advance(size);
    const std::string_view sign = rest_.empty() ? "+" : rest_.substr(2, 1);
    if (sign == "-") {
      text = strip(text, Ends::right);
    } else if (sign != "+" && rest_[1] != '{') {
      const size_t line = text.rfind('\n') + 1;
      if ((line > 0 || starts_line) && strip(text.substr(line), Ends::left).empty()) text = text.substr(0, line);
    }
    if (!text.empty()) add(Lexeme::Kind::text, text);
  }

  // Also takes what the tag's end removes.
  bool take_close(const std::string& mark) {
    if (take("-" + mark)) {
      skip_space();
      return true;
    }
    if (mark != "}}" && take("+" + mark)) return true;
    if (!take(mark)) return false;
    if (mark != "}}") take("\n");
    return true;
  }

  void take_tag() {
    const char kind = advance(2)[1];
    if (!take("-")) take("+");
    if (kind == '#') {
      const size_t end = rest_.find("#}");
      if (end == npos) fail("a comment is not closed");
      advance(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
      take_close("#}");
      return;
    }
    if (kind == '%' && is_bare_tag(rest_, "raw")) return take_raw();
    add(kind == '{' ? Lexeme::Kind::open_output : Lexeme::Kind::open_block, "a tag");
    const std::string mark = kind == '{' ? "}}" : "%}";
    for (int brackets = 0; skip_space(), brackets > 0 || !take_close(mark);) {
      if (rest_.empty()) fail(fmt::format("a tag has no closing {}", mark));
      brackets += static_cast<int>(std::string_view("([{").find(rest_[0]) != npos) -
                  static_cast<int>(std::string_view(")]}").find(rest_[0]) != npos);
      take_word();
    }
    add(Lexeme::Kind::close, mark);
  }

  // Whether `inside`, which follows "{%", is this name and the tag's end.
  static bool is_bare_tag(std::string_view inside, std::string_view name) {
    const auto past_sign = [](std::string_view text) { return text.substr(text.substr(0, 1).find_first_of("+-") + 1); };
    inside = strip(past_sign(inside), Ends::left);
    return inside.starts_with(name) && past_sign(strip(inside.substr(name.size()), Ends::left)).starts_with("%}");
  }

  void take_raw() {
    if (advance(rest_.find("%}") + 2).ends_with("-%}")) skip_space();
    size_t end = 0;
    while ((end = rest_.find("{%", end)) != npos && !is_bare_tag(rest_.substr(end + 2), "endraw")) ++end;
    if (end == npos) fail("raw has no endraw");
    take_text(end);
    advance(rest_.find("endraw") + std::string_view("endraw").size());
    skip_space();
    take_close("%}");
  }

  void take_word() {
    if (rest_[0] == '"' || rest_[0] == '\'') return take_string();
    if (rest_[0] >= '0' && rest_[0] <= '9') return take_number();
    if (name_characters.find(rest_[0]) != npos)
      return add(Lexeme::Kind::name, advance(rest_.find_first_not_of(name_characters)));
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (take(symbol)) return add(Lexeme::Kind::symbol, symbol);
    }
    if (std::string_view("+-*/%~<>=.,:|()[]{}").find(rest_[0]) == npos) {
      fail(fmt::format("unexpected \"{}\"", rest_.substr(0, first_character(rest_).size)));
    }
    add(Lexeme::Kind::symbol, advance(1));
  }

  void take_number() {
    const bool is_index = rest_.data()[-1] == '.';  // as in pairs.0.1
    size_t size = 0;
    const auto extend = [&](std::string_view start) {
      const size_t first = size + start.size();
      if (!rest_.substr(size).starts_with(start) || first >= rest_.size()) return;
      if (rest_[first] >= '0' && rest_[first] <= '9')
        size = std::min(rest_.find_first_not_of(digit_characters, first), rest_.size());
    };
    extend("");
    for (const std::string_view start : {".", "e", "e+", "e-", "E", "E+", "E-"}) {
      if (!is_index) extend(start);
    }
    add(Lexeme::Kind::number, advance(size));
    std::erase(lexemes_.back().text, '_');
  }

  void take_string() {
    const std::string_view quote = advance(1);
    std::string text;
    while (!take(quote)) {
      if (rest_.empty()) fail("a string is not closed");
      take("\\") ? take_escape(text) : void(text += advance(1));
    }
    add(Lexeme::Kind::string, text);
  }

  // Python's escapes. One that it does not know keeps its backslash.
  void take_escape(std::string& text) {
    constexpr std::string_view letters = "abfnrtv\\'\"", meanings = "\a\b\f\n\r\t\v\\'\"";
    if (rest_.empty() || take("\n")) return;
    if (const size_t index = letters.find(rest_[0]); index != npos) {
      advance(1);
      return text.push_back(meanings[index]);
    }
    const size_t hex_digits = take("x") ? 2 : take("u") ? 4 : take("U") ? 8 : 0;
    const std::string_view number = rest_.substr(0, hex_digits > 0 ? hex_digits : 3);
    uint32_t code = 0;
    const size_t size =
        std::from_chars(number.begin(), number.end(), code, hex_digits > 0 ? 16 : 8).ptr - number.begin();
    if (size < hex_digits || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) fail("a string has a bad escape");
    advance(size);
    append_character(text, size > 0 ? code : '\\');
  }

  std::string_view source_, rest_;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  const std::string text = normalize_lines(source);
  return Lexer(text).run();
}

}  // namespace hotrow::jinja
