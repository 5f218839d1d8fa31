#include "runtime/chat/reply_parser.h"

#include <algorithm>
#include <random>

#include "runtime/base/error.h"
#include "runtime/chat/reply_format.h"
#include "runtime/constraint/grammar.h"
#include "runtime/tokenizer/text_stream.h"

namespace hotrow {
namespace {

constexpr size_t npos = std::string::npos;
constexpr std::string_view spaces = " \t\r\n";
constexpr size_t max_header_bytes = 256;  // between a call's marker and its JSON

std::string new_call_id() {
  constexpr std::string_view alphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 | std::random_device()());
  std::string id(9, ' ');
  for (char& c : id) c = alphabet[random() % alphabet.size()];
  return id;
}

std::string without_controls(std::string_view text) {
  std::string plain;
  bool inside = false;
  for (const char byte : text) {
    inside |= byte == control_start;
    if (!inside) plain += byte;
    inside &= byte != control_end;
  }
  return plain;
}

std::string_view without_leading_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(spaces), text.size()));
}

// The size of the longest end of `text` that more text could make into `marker`.
size_t unfinished_marker(std::string_view text, std::string_view marker) {
  size_t size = std::min(text.size(), marker.size());
  while (!text.ends_with(marker.substr(0, size))) --size;
  return size;
}

// `text` without the one of `markers` that it starts with, if any.
std::string_view after_marker(std::string_view text, const std::vector<std::string>& markers) {
  for (const std::string& marker : markers) {
    if (text.starts_with(marker)) return text.substr(marker.size());
  }
  return text;
}

// Finds where a JSON object or array ends, in text that grows.
class JsonExtent {
 public:
  // Its size, or npos while it is open.
  size_t scan(std::string_view text) {
    while (size_ < text.size()) {
      const char c = text[size_++];
      if (std::exchange(escaped_, false)) continue;
      escaped_ = quoted_ && c == '\\';
      quoted_ ^= c == '"';
      if (!quoted_) depth_ += static_cast<int>(c == '{' || c == '[') - static_cast<int>(c == '}' || c == ']');
      if (depth_ == 0) return size_;
    }
    return npos;
  }

 private:
  size_t size_ = 0;
  int depth_ = 0;
  bool quoted_ = false, escaped_ = false;
};

}  // namespace

// Each mode takes what it can from the front of `text_`, and returns whether another mode should go on.
class ReplyParser::State {
 public:
  State(const ChatPrompt& prompt, const Tokenizer& tokenizer)
      : format_(prompt.format), tokenizer_(tokenizer), stream_(tokenizer, !format_->continues) {
    if (is_harmony()) mode_ = format_->continues ? Mode::content : Mode::header;
    if (format_->starts_thinking) mode_ = Mode::reasoning;
    skips_space_ = format_->starts_thinking && !format_->continues;
  }

  Reply push(Token token) {
    text_ += tokenizer_.is_control(token) ? stream_.finish() + marked_piece(tokenizer_, token) : stream_.push(token);
    return drain();
  }

  Reply finish() {
    text_ += stream_.finish();
    finished_ = true;
    Reply reply = drain();
    if (mode_ == Mode::content && !has_called_) reply.content += std::exchange(held_space_, {});
    return reply;
  }

 private:
  enum class Mode { opening, header, reasoning, after_reasoning, content, call, after_call };

  bool is_harmony() const { return format_->style == CallStyle::harmony; }
  bool expects(CallStyle style) const { return format_->style == style && !format_->tools.empty(); }
  bool may_become(std::string_view text, std::string_view marker) const {
    return !finished_ && text.size() < marker.size() && marker.starts_with(text);
  }
  bool may_become(std::string_view text, const std::vector<std::string>& markers) const {
    return std::any_of(markers.begin(), markers.end(), [&](std::string_view one) { return may_become(text, one); });
  }

  Reply drain() {
    while (step()) {
    }
    return std::exchange(reply_, {});
  }

  bool step() {
    switch (mode_) {
      case Mode::opening:
        return read_opening();
      case Mode::header:
        return read_header();
      case Mode::reasoning:
        return read_reasoning();
      case Mode::after_reasoning:
        return skip_repeated_think_end();
      case Mode::content:
        return read_content();
      case Mode::call:
        return read_call();
      default:
        return read_call_end();
    }
  }

  // Starts a part of the answer. White space between parts belongs to neither.
  bool begin(Mode mode) {
    mode_ = mode;
    held_space_.clear();
    skips_space_ = true;
    return true;
  }

  bool begin_call(size_t marker_size) {
    mode_ = Mode::call;
    marker_size_ = marker_size;
    extent_ = {};
    return true;
  }

  // Moves the first `size` bytes of the text to the reply.
  void emit(size_t size) {
    std::string plain = without_controls(std::string_view(text_).substr(0, size));
    text_.erase(0, size);
    if (skips_space_) plain.erase(0, plain.find_first_not_of(spaces));
    skips_space_ &= plain.empty();
    const bool is_reasoning = mode_ == Mode::reasoning;
    const size_t solid = is_reasoning || !format_->tools.empty() ? plain.find_last_not_of(spaces) + 1 : plain.size();
    if (solid > 0)
      (is_reasoning ? reply_.reasoning : reply_.content) += std::exchange(held_space_, {}) + plain.substr(0, solid);
    held_space_.append(plain, solid);
  }

  // Returns the size of the marker that the text now starts with, or 0.
  size_t emit_until(std::span<const std::string> markers) {
    size_t first = npos, first_size = 0, held = 0;
    for (const std::string& marker : markers) {
      const size_t found = text_.find(marker);
      if (found < first) std::tie(first, first_size) = std::pair(found, marker.size());
      if (!finished_) held = std::max(held, unfinished_marker(text_, marker));
    }
    emit(first != npos ? first : text_.size() - held);
    return first_size;
  }

  bool read_opening() {
    std::string_view rest = without_leading_space(text_);
    if (may_become(rest, format_->think_start)) return false;
    if (!format_->think_start.empty() && rest.starts_with(format_->think_start)) {
      text_ = std::string(rest.substr(format_->think_start.size()));
      return begin(Mode::reasoning);
    }
    if (expects(CallStyle::bare)) {
      if (may_become(rest, format_->call_starts)) return false;
      rest = without_leading_space(after_marker(rest, format_->call_starts));
      if (may_become(rest, "{")) return false;
      if (rest.starts_with('{')) return begin_call(text_.size() - rest.size());
    }
    mode_ = Mode::content;
    return true;
  }

  // A header names the channel, and for a call the function, in either order.
  bool read_header() {
    const size_t size = text_.find(format_->harmony.message);
    if (size == npos) {
      if (finished_ && text_.find(format_->harmony.channel) == npos && !text_.starts_with(format_->harmony.start)) {
        emit(text_.size());
      }
      return false;
    }
    const std::string header = text_.substr(0, size);
    text_.erase(0, size + format_->harmony.message.size());
    constexpr std::string_view recipient = "to=functions.";
    if (const size_t found = header.find(recipient); found != npos) {
      const size_t start = found + recipient.size();
      recipient_ = header.substr(start, header.find_first_of(std::string{' ', '<', control_start}, start) - start);
      return begin_call(0);
    }
    return begin(header.find(format_->harmony.channel + "analysis") != npos ? Mode::reasoning : Mode::content);
  }

  bool read_reasoning() {
    const std::string& end = is_harmony() ? format_->harmony.end : format_->think_end;
    if (emit_until({&end, 1}) == 0) return false;
    text_.erase(0, end.size());
    return begin(is_harmony() ? Mode::header : Mode::after_reasoning);
  }

  // SmolLM3 sometimes closes its reasoning twice.
  bool skip_repeated_think_end() {
    const std::string_view rest = without_leading_space(text_);
    if (may_become(rest, format_->think_end)) return false;
    if (!rest.starts_with(format_->think_end)) return begin(expects(CallStyle::bare) ? Mode::opening : Mode::content);
    text_ = std::string(rest.substr(format_->think_end.size()));
    return true;
  }

  bool read_content() {
    if (is_harmony()) {
      if (emit_until({&format_->harmony.end, 1}) == 0) return false;
      text_.erase(0, format_->harmony.end.size());
      return begin(Mode::header);
    }
    const bool has_marker = !format_->tools.empty() && format_->style != CallStyle::bare;
    const size_t marker_size =
        emit_until(std::span(format_->call_starts).first(has_marker ? format_->call_starts.size() : 0));
    return marker_size > 0 && begin_call(marker_size);
  }

  bool read_call() {
    std::string_view rest = std::string_view(text_).substr(marker_size_);
    if (format_->style == CallStyle::named) {
      const size_t size = rest.substr(0, max_header_bytes).find(format_->arguments_start);
      if (size == npos) return (finished_ || rest.size() >= max_header_bytes) && abandon_call();
      recipient_ = rest.substr(0, format_->id_start.empty() ? size : std::min(size, rest.find(format_->id_start)));
      rest.remove_prefix(size + format_->arguments_start.size());
    }
    rest = without_leading_space(rest);
    if (!rest.empty() && rest[0] != '{' && rest[0] != '[') return abandon_call();
    const size_t size = extent_.scan(rest);
    if (size == npos) return finished_ && abandon_call();
    const std::vector<ToolCall> calls = parse_calls(rest.substr(0, size));
    if (calls.empty()) return abandon_call();
    reply_.calls.insert(reply_.calls.end(), calls.begin(), calls.end());
    has_called_ = true;
    text_ = std::string(rest.substr(size));
    mode_ = Mode::after_call;
    return true;
  }

  bool abandon_call() {
    mode_ = Mode::content;
    emit(marker_size_);
    return true;
  }

  // Empty unless all are valid.
  std::vector<ToolCall> parse_calls(std::string_view text) const {
    OrderedJson json;
    try {
      json = parse_ordered_json(text, "");
    } catch (const UsageError&) {
      return {};
    }
    std::vector<ToolCall> calls;
    const auto add = [&](std::string_view name, const OrderedJson* arguments) {
      if (!format_->tools.contains(name) || (arguments != nullptr && !arguments->is_object())) return false;
      calls.push_back({new_call_id(), std::string(name), arguments != nullptr ? dump_spaced(*arguments) : "{}"});
      return true;
    };
    if (is_harmony() || format_->style == CallStyle::named) {
      add(without_leading_space(recipient_), &json);
      return calls;
    }
    if (!json.is_array()) json = OrderedJson::array({std::move(json)});
    for (const OrderedJson& call : json) {
      const OrderedJson *name = find_member(call, "name", JsonType::string),
                        *arguments = find_member(call, "arguments");
      if (name == nullptr || !add(string_in(*name), arguments != nullptr ? arguments : find_member(call, "parameters")))
        return {};
    }
    return calls;
  }

  bool read_call_end() {
    const std::vector<std::string>& ends = format_->call_ends;
    const std::string_view rest = without_leading_space(text_);
    if (may_become(rest, ends)) return false;
    const bool is_cut_end =
        std::any_of(ends.begin(), ends.end(), [&](std::string_view end) { return end.starts_with(rest); });
    text_ = is_cut_end ? "" : std::string(after_marker(rest, ends));
    mode_ = format_->style == CallStyle::bare ? Mode::opening : Mode::content;
    skips_space_ = true;
    return true;
  }

  std::shared_ptr<const ReplyFormat> format_;
  const Tokenizer& tokenizer_;
  TextStream stream_;
  Mode mode_ = Mode::opening;
  std::string text_;        // not yet given out, with control tokens marked
  std::string held_space_;  // given out only if more text of the same part follows
  bool skips_space_ = false, has_called_ = false, finished_ = false;
  size_t marker_size_ = 0;  // of the call being read, which is at the front of the text
  std::string recipient_;
  JsonExtent extent_;
  Reply reply_;
};

ReplyParser::ReplyParser(const ChatPrompt& prompt, const Tokenizer& tokenizer)
    : state_(std::make_unique<State>(prompt, tokenizer)) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

Reply ReplyParser::push(Token token) { return state_->push(token); }
Reply ReplyParser::finish() { return state_->finish(); }

}  // namespace hotrow
