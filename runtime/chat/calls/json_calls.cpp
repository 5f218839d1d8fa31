#include "runtime/chat/calls/json_calls.h"

#include <utility>

#include "runtime/base/ordered_json.h"
#include "runtime/constraint/grammar.h"

namespace hotrow {
namespace {

class JsonCallReader final : public CallReader {
 public:
  JsonCallReader(const CallFormat& format, std::string recipient)
      : format_(format), is_wrapped_(format.style() != CallStyle::named && format.style() != CallStyle::harmony) {
    name_ = std::move(recipient);
  }

  Status read(std::string_view text) override {
    if (format_.style() == CallStyle::named && at_ == 0 && !read_name(text))
      return text.size() < max_name_bytes ? Status::open : Status::malformed;
    while (at_ < text.size()) {
      if (depth_ == 0) start_ = at_;
      const char byte = text[at_++];
      if (byte == control_start) return Status::malformed;
      if (!quoted_ && white_space.find(byte) != white_space.npos) continue;
      if (depth_ == 0 && byte != '{') return Status::malformed;
      take(byte);
      if (depth_ == 0) return finish(text.substr(start_, at_ - start_));
    }
    return Status::open;
  }

 private:
  bool read_name(std::string_view text) {
    const size_t end = text.substr(0, max_name_bytes).find(format_.markers.name_end);
    if (end == text.npos) return false;
    const size_t start = text.find_first_not_of(white_space);
    name_ = text.substr(start, std::min(end, format_.id_start.empty() ? end : text.find(format_.id_start)) - start);
    at_ = end + format_.markers.name_end.size();
    return true;
  }

  void take(char byte) {
    const bool is_escaped = std::exchange(escaped_, false), was_quoted = quoted_;
    escaped_ = quoted_ && !is_escaped && byte == '\\';
    quoted_ ^= byte == '"' && !is_escaped;
    if (!was_quoted && (byte == '{' || byte == '[')) ++depth_;
    const bool in_arguments = !is_wrapped_ || (depth_ > 1 && (key_ == "arguments" || key_ == "parameters"));
    if (in_arguments && !has_arguments_) {
      arguments_ += byte;
      if (!was_quoted && (byte == ',' || byte == ':')) arguments_ += ' ';
    } else if (depth_ == 1) {
      take_in_wrapper(byte, was_quoted);
    }
    if (!was_quoted && (byte == '}' || byte == ']')) --depth_;
    has_arguments_ |= in_arguments && is_wrapped_ && depth_ == 1;
  }

  // Of the object that has the name and the arguments.
  void take_in_wrapper(char byte, bool was_quoted) {
    if (was_quoted && quoted_) string_ += byte;
    if (was_quoted && !quoted_ && key_ == "name" && name_.empty()) name_ = string_;
    if (was_quoted) return;
    if (byte == ':') key_ = string_;
    if (byte == ',') key_.clear();
    string_.clear();
  }

  Status finish(std::string_view text) {
    const std::optional<OrderedJson> call = try_parse_ordered_json(text);
    if (!call) return Status::malformed;
    if (!arguments_.empty()) return Status::complete;
    arguments_ = "{}";
    const bool has_others = find_member(*call, "arguments") != nullptr || find_member(*call, "parameters") != nullptr;
    return has_others ? Status::malformed : Status::complete;
  }

  const CallFormat& format_;
  bool is_wrapped_;
  size_t start_ = 0;
  int depth_ = 0;
  bool quoted_ = false, escaped_ = false, has_arguments_ = false;
  std::string key_, string_;
};

}  // namespace

std::unique_ptr<CallReader> read_json_call(const CallFormat& format, std::string recipient) {
  return std::make_unique<JsonCallReader>(format, std::move(recipient));
}

}  // namespace hotrow
