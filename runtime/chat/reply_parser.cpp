#include "runtime/chat/reply_parser.h"

#include <algorithm>
#include <random>

#include "runtime/chat/reply_format.h"
#include "runtime/constraint/grammar.h"
#include "runtime/tokenizer/text_stream.h"

namespace hotrow {
namespace {

constexpr size_t npos = std::string::npos;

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
  return text.substr(std::min(text.find_first_not_of(white_space), text.size()));
}

// `text` without the one of `markers` that it starts with, if any.
std::string_view after_marker(std::string_view text, const std::vector<std::string>& markers) {
  for (const std::string& marker : markers) {
    if (text.starts_with(marker)) return text.substr(marker.size());
  }
  return text;
}

}  // namespace

// Each mode takes what it can from the front of `text_`, and returns whether another mode should go on.
class ReplyParser::State {
 public:
  State(const ChatPrompt& prompt, const Tokenizer& tokenizer)
      : format_(prompt.format), tokenizer_(tokenizer), stream_(tokenizer, !format_->continues) {
    if (format_->has_messages()) mode_ = format_->continues ? Mode::content : Mode::header;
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

  CallStyle style() const { return format_->calls.style(); }
  bool has_tools() const { return !format_->calls.tools.empty(); }
  bool expects(CallStyle kind) const { return style() == kind && has_tools(); }
  bool has_call_marker() const { return has_tools() && style() != CallStyle::bare && style() != CallStyle::harmony; }
  bool may_list_calls() const {
    return style() == CallStyle::tagged || style() == CallStyle::listed || style() == CallStyle::python ||
           style() == CallStyle::bare;
  }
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

  bool begin_call(size_t marker_size, Mode part) {
    mode_ = Mode::call;
    calling_part_ = part;
    marker_size_ = marker_size;
    reader_.reset();
    call_id_.clear();
    sent_ = 0;
    return true;
  }

  // Moves the first `size` bytes of the text to the reply.
  void emit(size_t size) {
    std::string plain = without_controls(std::string_view(text_).substr(0, size));
    text_.erase(0, size);
    if (skips_space_) plain.erase(0, plain.find_first_not_of(white_space));
    skips_space_ &= plain.empty();
    const bool is_reasoning = mode_ == Mode::reasoning;
    const size_t solid = is_reasoning || has_tools() ? plain.find_last_not_of(white_space) + 1 : plain.size();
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
      if (rest.starts_with('{')) return begin_call(text_.size() - rest.size(), Mode::content);
    }
    mode_ = Mode::content;
    return true;
  }

  // gpt-oss's header names the channel, and for a call the function, in either order.
  bool read_header() {
    const auto& marks = format_->messages;
    const size_t size = text_.find(marks.message);
    if (size == npos) {
      const bool is_cut =
          text_.find(marks.channel) != npos || text_.starts_with(marks.start) || text_.starts_with(" to=");
      if (finished_ && !is_cut) emit(text_.size());
      return false;
    }
    const std::string header = text_.substr(0, size);
    text_.erase(0, size + marks.message.size());
    constexpr std::string_view recipient = "to=functions.";
    if (const size_t found = header.find(recipient); found != npos && style() == CallStyle::harmony) {
      const size_t start = found + recipient.size();
      recipient_ = header.substr(start, header.find_first_of(std::string{' ', '<', control_start}, start) - start);
      return begin_call(0, Mode::content);
    }
    const bool is_reasoning =
        style() == CallStyle::harmony ? header.find(marks.reasoning) != npos : header.ends_with(marks.reasoning);
    return begin(is_reasoning ? Mode::reasoning : Mode::content);
  }

  // Of reasoning or content, up to a call or to `end`. Returns true if another mode should go on.
  bool read_part(const std::string& end, bool may_call, Mode after_end) {
    std::vector<std::string> markers =
        may_call && has_call_marker() ? format_->call_starts : std::vector<std::string>();
    if (!end.empty()) markers.push_back(end);
    const size_t marker_size = emit_until(markers);
    if (marker_size == 0) return false;
    if (end.empty() || !text_.starts_with(end)) return begin_call(marker_size, mode_);
    text_.erase(0, end.size());
    return begin(after_end);
  }

  // Some models call a tool without closing their reasoning.
  bool read_reasoning() {
    if (format_->has_messages()) return read_part(format_->messages.end, false, Mode::header);
    return read_part(format_->think_end, true, Mode::after_reasoning);
  }

  // SmolLM3 sometimes closes its reasoning twice.
  bool skip_repeated_think_end() {
    const std::string_view rest = without_leading_space(text_);
    if (may_become(rest, format_->think_end)) return false;
    if (!rest.starts_with(format_->think_end)) return begin(expects(CallStyle::bare) ? Mode::opening : Mode::content);
    text_ = std::string(rest.substr(format_->think_end.size()));
    return true;
  }

  bool read_content() { return read_part(format_->messages.end, true, Mode::header); }

  bool read_call() {
    if (!reader_ && !start_reader()) return finished_ && abandon_call();
    const CallReader::Status status = reader_->read(std::string_view(text_).substr(marker_size_));
    const bool is_known = format_->calls.tools.contains(reader_->name());
    if (status == CallReader::Status::open && !finished_ && (is_known || reader_->name().empty())) {
      if (is_known) add_delta(false);
      return false;
    }
    const std::optional<OrderedJson> arguments =
        status == CallReader::Status::complete ? try_parse_ordered_json(reader_->arguments()) : std::nullopt;
    if (!is_known || !arguments || !arguments->is_object()) return abandon_call();
    add_delta(true);
    reply_.calls.push_back({call_id_, reader_->name(), reader_->arguments()});
    has_called_ = true;
    text_.erase(0, marker_size_ + reader_->size());
    mode_ = Mode::after_call;
    return true;
  }

  // Once it is clear whether a list of calls begins.
  bool start_reader() {
    const size_t first = text_.find_first_not_of(white_space, marker_size_);
    if (first == npos) return false;
    if (text_[first] == '[' && may_list_calls()) {
      in_list_ = true;
      marker_size_ = first + 1;
    }
    reader_ = CallReader::make(format_->calls, std::exchange(recipient_, {}));
    return true;
  }

  // A brace that may be the last waits until the call has proved valid.
  void add_delta(bool completes) {
    const std::string& arguments = reader_->arguments();
    const size_t end = arguments.size() - (!completes && arguments.ends_with('}') ? 1 : 0);
    CallDelta delta{.arguments = arguments.substr(sent_, end - sent_), .completes = completes};
    sent_ = end;
    if (call_id_.empty()) {
      call_id_ = new_call_id();
      delta.id = call_id_;
      delta.name = reader_->name();
    }
    if (!delta.id.empty() || !delta.arguments.empty()) reply_.append({.call_deltas = {std::move(delta)}});
  }

  bool abandon_call() {
    mode_ = calling_part_;
    in_list_ = false;
    emit(marker_size_);
    return true;
  }

  bool read_call_end() {
    text_.erase(0, text_.find_first_not_of(white_space));
    if (text_.empty() && !finished_) return false;
    if (in_list_ && text_.starts_with(',')) return begin_call(1, calling_part_);
    if (std::exchange(in_list_, false) && text_.starts_with(']')) {
      text_.erase(0, 1);
      return true;
    }
    const std::string& next_call = format_->calls.markers.name_start;
    const std::vector<std::string>& ends = format_->call_ends;
    if (may_become(text_, ends) || may_become(text_, next_call)) return false;
    if (style() == CallStyle::elements && !next_call.empty() && text_.starts_with(next_call))
      return begin_call(0, calling_part_);
    const bool is_cut_end = std::ranges::any_of(ends, [&](std::string_view end) { return end.starts_with(text_); });
    text_ = is_cut_end ? "" : std::string(after_marker(text_, ends));
    mode_ = style() == CallStyle::bare ? Mode::opening : calling_part_;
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
  // Of the call being read, which is at the front of the text.
  size_t marker_size_ = 0;
  Mode calling_part_ = Mode::content;
  bool in_list_ = false;
  std::string recipient_, call_id_;
  std::unique_ptr<CallReader> reader_;
  size_t sent_ = 0;  // bytes of its arguments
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
