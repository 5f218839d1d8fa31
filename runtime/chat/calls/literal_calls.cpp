#include "runtime/chat/calls/literal_calls.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace hotrow {
namespace {

using Status = CallReader::Status;

constexpr size_t max_word_bytes = 256, max_literal_depth = 64;

std::string_view as_json_word(std::string_view word) {
  return word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
}

// Writes a literal in brackets as JSON. Names may lack quotes, and be followed by "=" in the parentheses of a call.
class LiteralTranslator {
 public:
  // `quote` opens and closes a string without escapes. `at` and `json` are where it reads and what it adds to.
  LiteralTranslator(std::string_view quote, bool is_call, size_t& at, std::string& json)
      : quote_(quote), is_call_(is_call), at_(at), json_(json) {}

  Status read(std::string_view text) {
    while (at_ < text.size()) {
      const size_t before = at_;
      if (!string_end_.empty()) {
        read_in_string(text.substr(at_));
      } else if (!read_outside(text.substr(at_))) {
        return Status::malformed;
      } else if (closers_.empty()) {
        return Status::complete;
      }
      if (at_ == before) break;
    }
    return Status::open;
  }

 private:
  void add(size_t size, std::string_view json) {
    at_ += size;
    json_ += json;
  }

  // The comma before it waited, since one may also come last.
  void start_item() {
    if (std::exchange(has_comma_, false)) json_ += ", ";
  }

  bool read_outside(std::string_view rest) {
    const char byte = rest.front();
    if (byte == '{' || byte == '[' || byte == '(') return open(byte);
    if (closers_.empty()) return false;
    if (byte == '}' || byte == ']' || byte == ')') {
      add(1, {&closers_.back(), 1});
      closers_.pop_back();
      has_comma_ = false;
      awaits_name_ = false;
    } else if (byte == ',') {
      add(1, "");
      has_comma_ = true;
      awaits_name_ = closers_.back() == '}';
    } else if (byte == ':' || byte == '=') {
      add(1, ": ");
      awaits_name_ = false;
    } else if (white_space.find(byte) != white_space.npos) {
      add(1, "");
    } else if (byte == '"' || byte == '\'' || (!quote_.empty() && rest.starts_with(quote_))) {
      string_end_ = byte == '"' ? "\"" : byte == '\'' ? "'" : quote_;
      start_item();
      add(string_end_.size(), "\"");
    } else {
      return read_word(rest);
    }
    return true;
  }

  bool open(char bracket) {
    awaits_name_ = bracket == '{' || (is_call_ && closers_.empty());
    start_item();
    add(1, awaits_name_ ? "{" : "[");
    closers_.push_back(awaits_name_ ? '}' : ']');
    return closers_.size() <= max_literal_depth;
  }

  bool read_word(std::string_view rest) {
    const size_t size = rest.substr(0, max_word_bytes).find_first_of(awaits_name_ ? ":=" : ",)]} \n");
    if (quote_.starts_with(rest) || size == rest.npos) return rest.size() < max_word_bytes;
    std::string_view word = rest.substr(0, size);
    word = word.substr(0, word.find_last_not_of(white_space) + 1);
    start_item();
    at_ += size;
    if (!awaits_name_) {
      json_ += as_json_word(word);
      return try_parse_ordered_json(as_json_word(word)).has_value();
    }
    json_ += '"';
    append_escaped(json_, word);
    json_ += '"';
    return true;
  }

  void read_in_string(std::string_view rest) {
    const bool has_escapes = string_end_ != quote_;
    if (has_escapes && rest.starts_with('\\')) return read_escape(rest);
    if (rest.starts_with(string_end_)) {
      const Status end =
          has_escapes && is_call_ && closers_.size() == 1 ? ends_argument(rest.substr(1)) : Status::complete;
      if (end == Status::open) return;
      if (end == Status::complete) return add(std::exchange(string_end_, {}).size(), "\"");
    } else if (string_end_.starts_with(rest)) {
      return;
    }
    append_escaped(json_, rest.substr(0, 1));
    ++at_;
  }

  void read_escape(std::string_view rest) {
    if (rest.size() < 2) return;
    if (rest[1] == '\'') return add(2, "'");
    if (rest[1] == 'x') return add(2, "\\u00");
    if (std::string_view(R"("\/bfnrtu)").find(rest[1]) != std::string_view::npos) return add(2, rest.substr(0, 2));
    add(1, "\\\\");
  }

  // LFM2.5's template escapes nothing, so a quote ends an argument only before the next, or before the call's end.
  static Status ends_argument(std::string_view after) {
    const auto next = [&](size_t from) { return std::min(after.find_first_not_of(white_space, from), after.size()); };
    const auto is_at = [&](size_t place, std::string_view bytes) {
      if (place == after.size()) return after.size() < max_word_bytes ? Status::open : Status::malformed;
      return bytes.find(after[place]) != bytes.npos ? Status::complete : Status::malformed;
    };
    const size_t first = next(0);
    if (const Status status = is_at(first, ",)"); status != Status::complete) return status;
    const size_t second = next(first + 1);
    if (after[first] == ')') return is_at(second, "],");
    const auto in_name = [](char byte) {
      return std::isalnum(static_cast<uint8_t>(byte)) != 0 || byte == '_' || byte == '-';
    };
    const size_t name_end = std::find_if_not(after.begin() + second, after.end(), in_name) - after.begin();
    return is_at(next(name_end), name_end == second ? ")" : "=");
  }

  std::string_view quote_;
  bool is_call_;
  size_t& at_;
  std::string& json_;
  std::vector<char> closers_;    // in JSON, of the open brackets
  std::string_view string_end_;  // empty outside a string
  bool awaits_name_ = false, has_comma_ = false;
};

class LiteralCallReader final : public CallReader {
 public:
  explicit LiteralCallReader(const CallFormat& format)
      : format_(format), translator_(format.markers.quote, format.style() == CallStyle::python, at_, arguments_) {}

  Status read(std::string_view text) override {
    if (at_ == 0) {
      const size_t bracket = text.substr(0, max_name_bytes).find(format_.style() == CallStyle::python ? '(' : '{');
      if (bracket == text.npos) return text.size() < max_name_bytes ? Status::open : Status::malformed;
      const size_t start = text.find_first_not_of(white_space);
      const std::string_view head = text.substr(start, bracket - start);
      if (!head.starts_with(format_.markers.name_start) || head.size() == format_.markers.name_start.size())
        return Status::malformed;
      name_ = head.substr(format_.markers.name_start.size());
      at_ = bracket;
    }
    return translator_.read(text);
  }

 private:
  const CallFormat& format_;
  LiteralTranslator translator_;
};

}  // namespace

std::unique_ptr<CallReader> read_literal_call(const CallFormat& format) {
  return std::make_unique<LiteralCallReader>(format);
}

std::optional<OrderedJson> parse_literal(std::string_view text) {
  size_t at = text.find_first_not_of(white_space);
  if (at == text.npos) return std::nullopt;
  text = text.substr(0, text.find_last_not_of(white_space) + 1);
  if (auto value = try_parse_ordered_json(as_json_word(text.substr(at)))) return value;
  std::string json;
  if (text[at] == '(' || LiteralTranslator("", false, at, json).read(text) != Status::complete || at < text.size())
    return std::nullopt;
  return try_parse_ordered_json(json);
}

}  // namespace hotrow
